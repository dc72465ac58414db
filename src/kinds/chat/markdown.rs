//! CommonMark, with GitHub's tables, task lists and strikethrough, reduced to text and the marks that chats share.

use std::mem::discriminant;
use std::ops::Range;

use pulldown_cmark::{CodeBlockKind, CowStr, Event, LinkType, Options, Parser, Tag, TagEnd};

use super::{Mark, Span, addresses};

/// Lists may nest without end, and their indentation must not.
const INDENT_LIMIT: usize = 8;

/// Gives what the reader is to see, and the marks on it.
pub fn parse(source: &str) -> (String, Vec<Span>) {
    let options = Options::ENABLE_STRIKETHROUGH | Options::ENABLE_TABLES | Options::ENABLE_TASKLISTS;
    let mut document = Document { source, ..Document::default() };
    let bare: Vec<_> = addresses::find(source, 0).filter(|span| !source[..span.range.start].ends_with("](")).collect();
    let is_bare =
        |at| bare.get(bare.partition_point(|span| span.range.end <= at)).is_some_and(|span| span.range.start < at);
    for (event, range) in Parser::new_ext(source, options).into_offset_iter() {
        // CommonMark knows no bare addresses, and would read `https://host/__init__.py` as bold.
        let in_address = is_bare(range.start) && is_bare(range.end.saturating_sub(1));
        let event = match event {
            Event::Start(tag) if in_address => marker(tag.to_end(), source, &range).unwrap_or(Event::Start(tag)),
            Event::End(tag) if in_address => marker(tag, source, &range).unwrap_or(Event::End(tag)),
            other => other,
        };
        // The parser gives a run of text in several events, and an address may lie across them.
        if !matches!(event, Event::Text(_)) {
            document.find_addresses();
        }
        match event {
            Event::Start(tag) => document.start(tag),
            Event::End(tag) => document.end(tag, range),
            Event::InlineHtml(html) if matches!(&*html, "<br>" | "<br/>" | "<br />") => document.write("\n"),
            // HTML is shown, not obeyed: in an agent's prose, `Vec<String>` is likelier than a tag.
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => document.write(&text),
            Event::Code(code) => {
                document.open(Some(Mark::Code));
                document.write(&code);
                document.close();
            }
            Event::SoftBreak | Event::HardBreak => document.end_line(1),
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

/// The characters that made an emphasis, as text.
fn marker<'a>(tag: TagEnd, source: &'a str, range: &Range<usize>) -> Option<Event<'a>> {
    let length = match tag {
        TagEnd::Emphasis => 1,
        TagEnd::Strong => 2,
        TagEnd::Strikethrough => 1 + usize::from(source[range.clone()].starts_with("~~")),
        _ => return None,
    };
    Some(Event::Text(source.get(range.start..range.start + length)?.into()))
}

#[derive(Default)]
struct Document<'a> {
    source: &'a str,
    text: String,
    spans: Vec<Span>,
    /// The spans that have not ended, by their place in `spans`.
    unfinished: Vec<usize>,
    /// For each open tag that may mark text, whether it does.
    marking: Vec<bool>,
    /// For each open link, where its words begin and the address to write after them.
    links: Vec<(usize, Option<CowStr<'a>>)>,
    /// For each open list, its next number.
    lists: Vec<Option<u64>>,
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
    fn start(&mut self, tag: Tag<'a>) {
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
                    self.lists_around_quote = self.lists.len();
                }
                self.open_lines(Mark::Quote);
            }
            Tag::CodeBlock(kind) => self.open_lines(Mark::Block(language(&kind).into())),
            Tag::List(first) => {
                self.end_block();
                self.lists.push(first);
            }
            Tag::Item => self.start_item(),
            Tag::TableCell if self.cell_end.is_some() => self.write(" | "),
            Tag::Link { link_type: LinkType::Autolink | LinkType::Email, .. } => {
                self.open(None);
                self.links.push((self.text.len(), None));
            }
            Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. } => {
                self.write("");
                self.open(addresses::link(&dest_url));
                let is_marked = self.marking.last() == Some(&true);
                self.links.push((self.text.len(), Some(dest_url).filter(|_| !is_marked)));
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
                self.lists.pop();
                self.end_block();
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

    fn start_item(&mut self) {
        self.end_line(1);
        let number = self.lists.pop().flatten();
        self.write(&number.map_or("• ".into(), |number| format!("{number}. ")));
        self.lists.push(number.map(|number| number + 1));
        self.after_marker = true;
    }

    /// An address that no mark carries is written out, so that it is not lost.
    fn end_link(&mut self) {
        let Some((start, unmarked)) = self.links.pop() else { return };
        let no_words = self.last_ink <= start;
        if let (true, Some(true), Some(&span)) = (no_words, self.marking.last(), self.unfinished.last())
            && let Mark::Link(address) = self.spans[span].mark.clone()
        {
            self.write(&address);
        }
        self.close();
        match unmarked {
            Some(address) if no_words => self.write(&address),
            Some(address) if !address.is_empty() && self.text[start..] != *address => {
                self.write(&format!(" ({address})"));
            }
            _ => {}
        }
    }

    fn write(&mut self, text: &str) {
        if self.owed > 0 && !self.text.is_empty() {
            self.pay_lines();
            if !self.is_within(&Mark::Block("".into())) {
                let depth = self.lists.len() - if self.is_within(&Mark::Quote) { self.lists_around_quote } else { 0 };
                self.text.extend(std::iter::repeat_n("   ", depth.min(INDENT_LIMIT)));
            }
        }
        self.text.push_str(text);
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
        self.end_line(if self.lists.is_empty() { 2 } else { 1 });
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
        if !self.unfinished.iter().any(is_literal) {
            self.spans.extend(addresses::find(&self.text[self.searched..], self.searched));
        }
        self.searched = self.text.len();
    }
}

fn language<'k>(kind: &'k CodeBlockKind) -> &'k str {
    let CodeBlockKind::Fenced(info) = kind else { return "" };
    let name = info.split(|c: char| !c.is_ascii_alphanumeric() && !"+#-_.".contains(c)).next();
    name.filter(|name| name.len() <= 32).unwrap_or("")
}
