//! Tells the punctuation that a writer meant as text from that meant as Markdown.
//!
//! CommonMark finds markup in `2*3*4`, `__init__.py` and `C:\Users\_me`, and the reader loses characters. So before
//! the parser sees a text, such punctuation is hidden in Unicode's noncharacters, which exist for such private use.

use std::borrow::Cow;

/// Each of these hides in the noncharacter at the same distance from [`FIRST_HIDDEN`].
const PUNCTUATION: &str = r##"!"#$%&'()*+,-./:;<=>?@[\]^_`{|}~"##;
const FIRST_HIDDEN: u32 = 0xfdd0;
/// A letter to the parser, and nothing to the reader.
const FILLER: char = '\u{fffe}';
/// How many bytes are searched for the end of a word or a formula, which keeps the work linear.
const WORD_LIMIT: usize = 64;
const FORMULA_LIMIT: usize = 2048;
/// More emphasis than this is never open at once in a real text.
const OPEN_LIMIT: usize = 12;

/// The source for the parser.
pub fn hide(source: &str) -> String {
    Scan::of(source).out
}

/// The characters that would close the emphasis which a text leaves open.
pub fn closers(source: &str) -> String {
    Scan::of(source).open.chars().rev().collect()
}

/// What the parser gave, as the writer wrote it.
pub fn reveal(text: &str) -> Cow<'_, str> {
    // The first byte of every character that hides another.
    if !text.as_bytes().contains(&0xef) {
        return text.into();
    }
    text.chars().filter(|character| *character != FILLER).map(|c| hidden_in(c).unwrap_or(c)).collect()
}

fn hidden_in(character: char) -> Option<char> {
    let place = u32::from(character).checked_sub(FIRST_HIDDEN)?;
    PUNCTUATION.as_bytes().get(place as usize).map(|byte| char::from(*byte))
}

#[derive(Default)]
struct Scan<'a> {
    /// What is left of the source.
    rest: &'a str,
    /// The character before it.
    last: char,
    out: String,
    /// The marks of the emphasis that is open in this paragraph.
    open: String,
    /// Whether this line has shown that its backslashes belong to a path, a pattern or TeX.
    in_path: bool,
    in_address: bool,
    /// Whether the last `[` followed a name, as an index does.
    in_index: bool,
}

impl<'a> Scan<'a> {
    fn of(source: &'a str) -> Self {
        let mut scan = Self { rest: source, last: '\n', out: String::with_capacity(source.len()), ..Self::default() };
        while let Some(next) = scan.rest.chars().next() {
            scan.step(next);
        }
        scan
    }

    fn step(&mut self, next: char) {
        let rest = self.rest;
        self.in_address &= next.is_ascii_graphic() && !matches!(next, ')' | ']' | '>');
        match next {
            '*' | '_' | '~' => self.emphasis(next),
            '`' => self.code(),
            '\\' | '$' if formula(rest).is_some() => self.hide(formula(rest).unwrap_or(1)),
            '\\' => self.backslash(),
            // A link's definition would vanish, and with it a list of sources.
            ':' if self.last == ']' => self.hide(1),
            ':' if rest.starts_with("://") => {
                self.in_address = true;
                self.keep(1);
            }
            '[' => {
                self.in_index = self.last.is_ascii_alphanumeric() || matches!(self.last, '_' | ')' | ']');
                self.keep(1);
            }
            // `handlers[name](event)` and `[&](x)` are no links.
            '(' if self.last == ']' && !rest.starts_with("(http") && (self.in_index || is_name_in_brackets(rest)) => {
                self.hide(1);
            }
            // `Done![Here](https://...)` is no image.
            '!' if self.last.is_alphanumeric() => self.hide(1),
            // `>50%` and Python's `>>>` are no quotes.
            '>' if self.last == '\n' && (rest.starts_with(">>> ") || rest[1..].starts_with(is_amount)) => self.hide(1),
            '\n' => {
                self.in_path = false;
                if rest[1..].trim_start_matches([' ', '\r']).starts_with('\n') {
                    self.open.clear();
                }
                self.keep(1);
            }
            _ if next.is_ascii_alphanumeric() => self.keep(rest.bytes().take_while(u8::is_ascii_alphanumeric).count()),
            _ => self.keep(next.len_utf8()),
        }
    }

    fn keep(&mut self, length: usize) {
        self.take(length, |_| false);
    }

    fn hide(&mut self, length: usize) {
        self.take(length, |_| true);
    }

    fn take(&mut self, length: usize, hides: impl Fn(char) -> bool) {
        let (taken, rest) = self.rest.split_at(length);
        for character in taken.chars() {
            let place = if hides(character) { PUNCTUATION.find(character) } else { None };
            self.out.push(match place {
                Some(place) => char::from_u32(FIRST_HIDDEN + place as u32).expect("a noncharacter is a char"),
                None if hidden_in(character).is_some() => char::REPLACEMENT_CHARACTER,
                None => character,
            });
            self.last = character;
        }
        self.rest = rest;
    }

    /// Code is taken whole. A `|` in it would end a table's cell.
    fn code(&mut self) {
        let (ticks, after) = self.rest.split_at(run(self.rest, '`'));
        let end = after.find(['`', '\n']).filter(|end| run(&after[*end..], '`') == ticks.len());
        let code = &after[..end.map_or(0, |end| end + ticks.len())];
        let is_escaped = code.contains("\\|");
        self.take(ticks.len() + code.len(), |character| character == '|' && !is_escaped);
    }

    /// A backslash is an escape only before what could be markup, and not in a path.
    fn backslash(&mut self) {
        let word = word(self.rest);
        let starts_path = matches!(self.last, ':' | '.' | '%' | '~' | '¯') && !word.starts_with("\\*\\*");
        self.in_path |= starts_path || word.split('\\').skip(1).any(|part| part.starts_with(char::is_alphanumeric));
        let mut after = self.rest[1..].chars();
        let is_escape = match after.next() {
            Some('*' | '_' | '~' | '`' | '#' | '|' | '[' | ']' | '<' | '>' | '$' | '&' | '!' | '+' | '-') => true,
            Some('.' | ')') => after.next().is_none_or(char::is_whitespace),
            // After a space it continues a shell's command.
            Some('\n' | '\r') => self.last != ' ',
            _ => false,
        };
        match is_escape && !self.in_path {
            true if self.rest[1..].starts_with(['\n', '\r']) => self.keep(1),
            true => self.keep(2),
            false => self.hide(run(self.rest, '\\')),
        }
    }

    fn emphasis(&mut self, mark: char) {
        let length = run(self.rest, mark);
        let after = &self.rest[length..];
        let (last, next) = (self.last, after.chars().next().unwrap_or('\n'));
        if mark == '~' && length == 1 {
            return self.hide(1);
        }
        if self.closes(mark, length, next) {
            let start = self.open.rmatch_indices(mark).nth(length - 1).map_or(0, |(start, _)| start);
            self.open.truncate(start);
            // CommonMark sees no end between punctuation and a letter, as in `**「これ」**です` or `**Note:**this`.
            if mark != '_' && next.is_alphanumeric() {
                self.out.push(FILLER);
            }
            self.keep(length);
        } else if next.is_whitespace() && last.is_whitespace() || mark == '~' && length > 2 {
            // A list's marker, a rule or a fence.
            self.keep(length);
        } else if let Some(name) = special_name(self.rest) {
            self.hide(name);
        } else if self.opens(mark, length, after) {
            self.open.push_str(&self.rest[..length]);
            self.keep(length);
            if mark != '_' && last.is_alphanumeric() {
                self.out.push(FILLER);
            }
        } else if next.is_whitespace() && matches!(last, '>') {
            // A list's marker in a quote.
            self.keep(length);
        } else {
            self.hide(length);
        }
    }

    fn closes(&self, mark: char, length: usize, next: char) -> bool {
        let (last, open) = (self.last, self.open.matches(mark).count());
        let is_within_word = match mark {
            '_' => next.is_alphanumeric(),
            _ => length == 1 && ends_operand(last) && starts_operand(next) || self.in_address && next == '/',
        };
        let is_wildcard = length == 1 && matches!(last, '/' | '\\');
        let is_open = if length == 1 { open % 2 == 1 } else { open >= length };
        is_open && !last.is_whitespace() && !matches!(last, '(' | '[') && !is_within_word && !is_wildcard
    }

    fn opens(&self, mark: char, length: usize, after: &str) -> bool {
        let (last, next) = (self.last, after.chars().next().unwrap_or('\n'));
        let is_quoted = last == next && matches!(last, '"' | '\'');
        if next.is_whitespace() || matches!(next, ')' | ']' | ',' | ';') || is_quoted || self.in_address {
            return false;
        }
        if length > 3 || self.open.len() >= OPEN_LIMIT || last == '\\' {
            return false;
        }
        let starts_word = last.is_whitespace() || "([\"'*_~>|".contains(last) || !last.is_ascii() && !is_greek(last);
        match (mark, length) {
            ('_', _) => starts_word && !last.is_alphanumeric() && !matches!(next, '.' | '/' | '{' | '-'),
            // `*.txt`, `/* note */` and `***-**-1234`.
            (_, 1 | 3) => (starts_word || !next.is_ascii()) && !matches!(next, '.' | '/' | '-' | '@' | '?' | '='),
            // `x**2` is a power, but `un**believ**able` is bold.
            _ if ends_operand(last) && starts_operand(next) => {
                let letters = word(after).trim_start_matches(char::is_alphabetic);
                mark == '*' && last.is_alphabetic() && next.is_alphabetic() && letters.starts_with("**")
            }
            _ => last != '/' || next.is_alphanumeric(),
        }
    }
}

/// How many times an ASCII character stands at the start of a text.
fn run(text: &str, character: char) -> usize {
    text.bytes().take_while(|byte| char::from(*byte) == character).count()
}

fn word(text: &str) -> &str {
    text[..text.floor_char_boundary(WORD_LIMIT)].split(char::is_whitespace).next().unwrap_or_default()
}

/// The length of a name such as `__init__`, `__FILE__` or the `_config_` of `_config_.yml` at the start of a text.
fn special_name(text: &str) -> Option<usize> {
    let word = text.starts_with('_').then(|| word(text))?;
    let after = word.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    let name = &word[..word.len() - after.len()];
    let has_one_case = !(name.contains(char::is_lowercase) && name.contains(char::is_uppercase));
    let is_used = after.starts_with('(') || after.strip_prefix('.').is_some_and(|a| a.starts_with(char::is_alphabetic));
    let is_special = run(name, '_') == 2 && name.ends_with("__") && has_one_case || name.ends_with('_') && is_used;
    (is_special && name.contains(char::is_alphanumeric)).then_some(name.len())
}

/// The length of the TeX formula at the start of a text. Prices and `\[1\]` are none.
fn formula(text: &str) -> Option<usize> {
    const BRACKETS: [(&str, &str); 4] = [("\\(", "\\)"), ("\\[", "\\]"), ("$$", "$$"), ("$", "$")];
    let (open, close) = BRACKETS.into_iter().find(|(open, _)| text.starts_with(open))?;
    let rest = &text[open.len()..text.floor_char_boundary(FORMULA_LIMIT)];
    // Another opening ends the search, so that no stretch is searched twice.
    let mut brackets = rest.match_indices(&open[..1]).map(|(at, _)| rest.split_at(at));
    let (inside, after) = brackets.find(|(_, after)| after.starts_with(close) || after.starts_with(open))?;
    let after = after.strip_prefix(close)?;
    let has_signs = inside.contains(['\\', '^', '_', '=']);
    let is_formula = match open {
        "$" => {
            let is_tight = inside.trim() == inside && !after.starts_with(|next: char| next.is_ascii_alphanumeric());
            has_signs && is_tight && !inside.contains('\n') && !inside.contains("**")
        }
        "\\[" => has_signs || inside.starts_with(char::is_whitespace),
        _ => true,
    };
    let leaves_block = ["`", "~~~", "\n\n", "\n\r\n", "\n>"].iter().any(|end| inside.contains(end));
    (is_formula && !leaves_block).then_some(open.len() + inside.len() + close.len())
}

fn is_name_in_brackets(text: &str) -> bool {
    let after = word(text)[1..].trim_start_matches(|c: char| c.is_ascii_alphanumeric() || c == '_');
    after.starts_with(')') && !text.starts_with("()")
}

fn is_amount(first: char) -> bool {
    first.is_ascii_digit() || matches!(first, '=' | '$' | '€' | '£')
}

fn ends_operand(last: char) -> bool {
    last.is_ascii_alphanumeric() || is_greek(last) || matches!(last, ')' | ']' | '}' | '²' | '³' | '%')
}

fn starts_operand(next: char) -> bool {
    next.is_ascii_alphanumeric() || is_greek(next) || matches!(next, '(' | '$' | '√')
}

fn is_greek(character: char) -> bool {
    matches!(character, 'Α'..='ω')
}
