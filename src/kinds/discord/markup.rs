//! Discord's Markdown, which cannot be switched off and is not CommonMark.

use crate::kinds::chat::{Mark, Piece, Span, Step, addresses};

pub fn markdown(piece: &Piece) -> String {
    /// Invisible. It keeps apart two marks that Discord would read as one, where no backslash works.
    const APART: &str = "\u{200b}";
    let (mut out, mut just_closed) = (String::new(), false);
    let spans = (0..piece.spans.len()).filter(|span| !ends_early(piece, &piece.spans[*span..]));
    Piece { spans: spans.map(|span| piece.spans[span].clone()).collect(), ..*piece }.walk(|step, around| {
        let from = out.len();
        match step {
            Step::Text(text) => match around.last() {
                Some(Mark::Address) => out.push_str(text),
                Some(Mark::Mention(id)) => out.push_str(id),
                Some(Mark::Code) => out.push_str(&text.replace("``", &["`", APART, "`", APART].concat())),
                Some(Mark::Block(_)) => out.push_str(&text.replace("```", &["`", "`", "`", ""].join(APART))),
                _ => literal(&mut out, text),
            },
            Step::Open(mark, text) | Step::Close(mark, text) => {
                let (open, close) = match mark {
                    Mark::Bold => ("**", "**"),
                    Mark::Italic => ("*", "*"),
                    Mark::Strike => ("~~", "~~"),
                    Mark::Code if text.contains('`') => ("`` ", " ``"),
                    Mark::Code => ("`", "`"),
                    Mark::Link(_) => ("[", "](<"),
                    Mark::Address => ("<", ">"),
                    Mark::Mention(_) => ("<@", ">"),
                    Mark::Quote => ("> ", ""),
                    Mark::Block(_) => ("```", "\n```"),
                };
                match (step, mark) {
                    (Step::Open(..), Mark::Block(language)) => out.extend([open, language, "\n"]),
                    (Step::Open(..), _) if just_closed && out.ends_with(&open[..1]) => out.extend([APART, open]),
                    (Step::Open(..), _) => out.push_str(open),
                    (_, Mark::Link(address)) => out.extend([close, address, ">)"]),
                    _ => out.push_str(close),
                }
            }
        }
        just_closed = matches!(step, Step::Close(..));
        if around.contains(&&Mark::Quote) {
            let quoted = out.split_off(from).replace('\n', "\n> ");
            out.push_str(&quoted);
        }
    });
    out
}

/// Whether the first span is emphasis that Discord would end at a character in its code or addresses.
fn ends_early(piece: &Piece, spans: &[Span]) -> bool {
    let enders: &[char] = match spans[0].mark {
        Mark::Bold | Mark::Italic => &['*', '\\'],
        Mark::Strike => &['~'],
        _ => return false,
    };
    spans.iter().take_while(|inner| inner.range.start < spans[0].range.end).any(|inner| match &inner.mark {
        Mark::Code | Mark::Address => piece.text[inner.range.clone()].contains(enders),
        Mark::Link(address) => address.contains(enders),
        _ => false,
    })
}

/// Discord takes all up to a space as part of an address, backslashes too, unless angle brackets set it apart.
fn literal(out: &mut String, text: &str) {
    let mut done = 0;
    for Span { range, .. } in addresses::find_all(text, 0, &[]) {
        escape(out, &text[done..range.start]);
        let next = text[range.end..].trim_start_matches(['.', ',', ':', ';', '"', '\'', ')']).chars().next();
        let (open, close) = if next.is_none_or(char::is_whitespace) { ("", "") } else { ("<", ">") };
        done = range.end;
        out.extend([open, &text[range], close]);
    }
    escape(out, &text[done..]);
}

fn escape(out: &mut String, text: &str) {
    // Headings, quotes and lists begin after a line's indentation, and a numbered list after its digits.
    let mut leading = true;
    for (at, character) in text.char_indices() {
        let is_markup = match character {
            '\\' | '*' | '_' | '~' | '`' | '|' | '[' | ']' | '<' => true,
            '#' | '>' | '-' | '+' => leading,
            '.' => leading && text[at + 1..].starts_with(' ') && text[..at].ends_with(|c: char| c.is_ascii_digit()),
            _ => false,
        };
        if is_markup {
            out.push('\\');
        }
        out.push(character);
        leading = character == '\n' || leading && matches!(character, ' ' | '\t' | '0'..='9');
    }
}
