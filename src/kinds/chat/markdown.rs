//! CommonMark, with GitHub's tables, task lists and strikethrough, reduced to text and the marks that chats share.

use std::collections::HashMap;
use std::mem::discriminant;
use std::ops::Range;

use pulldown_cmark::{BrokenLink, CodeBlockKind, CowStr, Event, LinkType, Options, Parser, Tag, TagEnd};

use super::literal::{hide, reveal};
use super::{Mark, Span, addresses};

/// Lists may nest without end, and their indentation must not.
const INDENT_LIMIT: usize = 8;

/// Gives what the reader is to see, and the marks on it.
pub fn parse(written: &str, mentions: &[String]) -> (String, Vec<Span>) {
    let options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TABLES | Options::ENABLE_TASKLISTS;
    // A text that was read from a file may begin with a byte order mark.
    let written = written.trim_start_matches('\u{feff}');
    let source = &hide(written);
    let is_diff = written.starts_with("+ ") || written.contains("\n+ ");
    let mut document = Document { source, mentions, is_diff, ..Document::default() };
    // A link's definition is shown as text, so the parser has to be told of it.
    let definitions = definitions(written);
    let define = |link: BrokenLink| {
        let address = definitions.get(&reveal(&link.reference).to_lowercase())?;
        let is_definition = reveal(&source[link.span.end..source.ceil_char_boundary(link.span.end + 1)]) == ":";
        (!is_definition).then(|| (address.as_str().into(), "".into()))
    };
    for (event, range) in Parser::new_with_broken_link_callback(source, options, Some(define)).into_offset_iter() {
        // The parser gives a run of text in several events, and an address may lie across them.
        if !matches!(event, Event::Text(_)) {
            document.find_addresses();
        }
        match event {
            Event::Start(tag) => document.start(tag, range),
            Event::End(tag) => document.end(tag, range),
            Event::InlineHtml(html) if matches!(&*html, "<br>" | "<br/>" | "<br />") => document.write("\n"),
            // HTML is shown, not obeyed: in an agent's prose, `Vec<String>` is likelier than a tag.
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => document.write(&text),
            Event::Code(code) => {
                document.open(Some(Mark::Code));
                document.write(&code);
                document.close();
            }
            Event::SoftBreak | Event::HardBreak => document.break_line(range.end),
            Event::Rule => {
                document.end_block();
                document.write("———");
                document.end_block();
            }
            Event::TaskListMarker(done) => {
                document.write(if done { "☑ " } else { "☐ " });
                document.after_marker = true;
            }
            Event::InlineMath(_) | Event::DisplayMath(_) | Event::FootnoteReference(_) => unreachable!("not enabled"),
        }
    }
    (document.text, document.spans)
}

/// The web addresses that lines such as `[1]: https://example.com` define, by their labels in lower case.
fn definitions(written: &str) -> HashMap<String, String> {
    let parser = Parser::new(if written.contains("]:") { written } else { "" });
    let on_the_web = parser.reference_definitions().iter().filter(|(_, link)| addresses::link(&link.dest).is_some());
    on_the_web.map(|(label, link)| (label.to_lowercase(), link.dest.to_string())).collect()
}

#[derive(Default)]
struct Document<'a> {
    source: &'a str,
    mentions: &'a [String],
    /// Whether lines begin with `+`, so that a `-` there may be a sign too.
    is_diff: bool,
    text: String,
    spans: Vec<Span>,
    /// The spans that have not ended, by their place in `spans`.
    unfinished: Vec<usize>,
    /// For each open tag that may mark text, whether it does.
    marking: Vec<bool>,
    /// For each open link, where its words begin, the address to write after them, and its closing bracket.
    links: Vec<(usize, Option<CowStr<'a>>, &'static str)>,
    /// How many lists are open.
    lists: usize,
    /// A quote begins at the margin, so these lists do not indent it.
    lists_around_quote: usize,
    /// Line ends that are due before any further text.
    owed: usize,
    /// Whether the line has only a list's marker so far.
    after_marker: bool,
    /// Where the last write that was not blank ended.
    last_ink: usize,
    /// How far the text has been searched for addresses.
    searched: usize,
    /// Where, in the source, the row's last cell ended.
    cell_end: Option<usize>,
}

impl<'a> Document<'a> {
    fn start(&mut self, tag: Tag<'a>, source: Range<usize>) {
        match tag {
            Tag::Paragraph | Tag::HtmlBlock | Tag::Table(_) if !self.after_marker => self.end_block(),
            Tag::Heading { .. } | Tag::TableHead => {
                if !self.after_marker {
                    self.end_block();
                }
                self.open(Some(Mark::Bold));
            }
            Tag::Strong => self.open(Some(Mark::Bold)),
            Tag::Emphasis => self.open(Some(Mark::Italic)),
            Tag::Strikethrough => self.open(Some(Mark::Strike)),
            Tag::BlockQuote(_) => {
                if !self.is_within(&Mark::Quote) {
                    self.lists_around_quote = self.lists;
                }
                self.open_lines(Mark::Quote);
            }
            Tag::CodeBlock(kind) => self.open_lines(Mark::Block(language(&kind).into())),
            Tag::List(_) => {
                // Another sign begins another list, with no blank line that the writer did not make.
                let before = &self.source[..source.start];
                if before.ends_with("\n\n") || before.ends_with("\n\r\n") {
                    self.end_block();
                }
                self.lists += 1;
            }
            Tag::Item => self.start_item(&self.source[source]),
            Tag::TableCell if self.cell_end.is_some() => self.write(" | "),
            // The brackets of `Vec<std::string>` and `Ana <ana@example.com>` are text.
            Tag::Link { link_type: LinkType::Autolink | LinkType::Email, dest_url, .. } => {
                let (open, close) = if dest_url.starts_with("http") { ("", "") } else { ("<", ">") };
                self.open(None);
                self.write(open);
                self.links.push((self.text.len(), None, close));
            }
            Tag::Link { link_type, dest_url, .. } | Tag::Image { link_type, dest_url, .. } => {
                // So are those of a citation, such as `[1]`.
                let (open, close) = if link_type == LinkType::ShortcutUnknown { ("[", "]") } else { ("", "") };
                self.write("");
                self.open(addresses::link(&reveal(&dest_url)));
                self.write(open);
                let is_marked = self.marking.last() == Some(&true);
                self.links.push((self.text.len(), Some(dest_url).filter(|_| !is_marked), close));
            }
            _ => {}
        }
    }

    fn end(&mut self, tag: TagEnd, source: Range<usize>) {
        match tag {
            TagEnd::Strong | TagEnd::Emphasis | TagEnd::Strikethrough => self.close(),
            TagEnd::Link | TagEnd::Image => self.end_link(),
            TagEnd::Heading(_) | TagEnd::BlockQuote(_) | TagEnd::CodeBlock => {
                self.close();
                self.end_block();
            }
            TagEnd::List(_) => {
                self.lists -= 1;
                self.end_line(1);
            }
            TagEnd::TableCell => self.cell_end = Some(source.end),
            TagEnd::TableHead => {
                self.close();
                self.cell_end = None;
                self.end_line(1);
            }
            TagEnd::TableRow => {
                // The parser drops the cells that the head has no column for.
                let rest = self.cell_end.take().and_then(|end| self.source.get(end..source.end)).unwrap_or("");
                if let Some(rest) = Some(rest.trim().trim_matches('|').trim()).filter(|rest| !rest.is_empty()) {
                    self.write(" | ");
                    self.write(rest);
                }
                self.end_line(1);
            }
            _ => self.end_block(),
        }
    }

    /// An item keeps the number or the sign that it was written with.
    fn start_item(&mut self, item: &str) {
        self.end_line(1);
        let marker = item.trim_start_matches([' ', '\t', '\n', '\r', '>']).split(char::is_whitespace).next();
        let marker = match marker.unwrap_or_default() {
            sign @ ("+" | "-") if self.is_diff => sign,
            number if number.ends_with(['.', ')']) => number,
            _ => "•",
        };
        self.lists -= 1;
        self.write(&format!("{marker} "));
        self.lists += 1;
        self.after_marker = true;
    }

    /// Outside lists and quotes, the line that begins at `at` keeps its indentation: it may be code without a fence.
    fn break_line(&mut self, at: usize) {
        self.end_line(1);
        if self.lists == 0 && !self.is_within(&Mark::Quote) {
            let line = &self.source[at..];
            self.write(&line[..line.len() - line.trim_start_matches([' ', '\t']).len()]);
        }
    }

    /// An address that no mark carries is written out, so that it is not lost.
    fn end_link(&mut self) {
        let Some((start, unmarked, bracket)) = self.links.pop() else { return };
        if !bracket.is_empty() {
            self.write(bracket);
        }
        let no_words = self.last_ink <= start;
        if let (true, Some(true), Some(&span)) = (no_words, self.marking.last(), self.unfinished.last())
            && let Mark::Link(address) = self.spans[span].mark.clone()
        {
            self.write(&address);
        }
        self.close();
        match unmarked {
            Some(address) if no_words => self.write(&address),
            Some(address) if !address.is_empty() && self.text[start..] != *reveal(&address) => {
                self.write(&format!(" ({address})"));
            }
            _ => {}
        }
    }

    fn write(&mut self, text: &str) {
        if self.owed > 0 && !self.text.is_empty() {
            self.pay_lines();
            if !self.is_within(&Mark::Block("".into())) {
                let depth = self.lists - if self.is_within(&Mark::Quote) { self.lists_around_quote } else { 0 };
                self.text.extend(std::iter::repeat_n("   ", depth.min(INDENT_LIMIT)));
            }
        }
        self.text.push_str(&reveal(text));
        if !text.trim_start().is_empty() {
            self.last_ink = self.text.len();
        }
        (self.owed, self.after_marker) = (0, false);
    }

    fn pay_lines(&mut self) {
        let paid = self.text.bytes().rev().take(self.owed).take_while(|byte| *byte == b'\n').count();
        if !self.text.is_empty() {
            self.text.extend(std::iter::repeat_n('\n', self.owed - paid));
        }
    }

    fn end_line(&mut self, line_ends: usize) {
        self.owed = self.owed.max(line_ends);
    }

    fn end_block(&mut self) {
        self.end_line(if self.lists == 0 { 2 } else { 1 });
    }

    /// Opens a mark that covers whole lines.
    fn open_lines(&mut self, mark: Mark) {
        self.end_block();
        self.open(Some(mark));
    }

    /// Leaves out a mark within its like, which no provider shows. That also bounds the depth.
    fn open(&mut self, mark: Option<Mark>) {
        let mark = mark.filter(|mark| !self.is_within(mark));
        self.marking.push(mark.is_some());
        if let Some(mark) = mark {
            self.pay_lines();
            self.unfinished.push(self.spans.len());
            self.spans.push(Span { range: self.text.len()..self.text.len(), mark });
        }
    }

    fn close(&mut self) {
        self.find_addresses();
        if self.marking.pop() == Some(true)
            && let Some(span) = self.unfinished.pop()
        {
            self.spans[span].range.end = self.text.len();
        }
    }

    fn is_within(&self, mark: &Mark) -> bool {
        self.unfinished.iter().any(|span| discriminant(&self.spans[*span].mark) == discriminant(mark))
    }

    fn find_addresses(&mut self) {
        let is_literal = |span: &usize| matches!(self.spans[*span].mark, Mark::Code | Mark::Block(_) | Mark::Link(_));
        if self.searched < self.text.len() && !self.unfinished.iter().any(is_literal) {
            self.spans.extend(addresses::find_all(&self.text[self.searched..], self.searched, self.mentions));
        }
        self.searched = self.text.len();
    }
}

fn language<'k>(kind: &'k CodeBlockKind) -> &'k str {
    let CodeBlockKind::Fenced(info) = kind else { return "" };
    let name = info.split(|c: char| !c.is_ascii_alphanumeric() && !"+#-_.".contains(c)).next();
    name.filter(|name| name.len() <= 32).unwrap_or("")
}
