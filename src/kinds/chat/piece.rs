//! Text with marks on it, in no provider's markup yet.

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

/// What every chat provider can show.
#[derive(Clone, Debug, PartialEq)]
pub enum Mark {
    Bold,
    Italic,
    Strike,
    Code,
    /// Words that lead to a web address, which holds no space, quote or angle bracket.
    Link(Rc<str>),
    /// A web address that stands in the text itself.
    Address,
    /// A person to notify, by the id in `mentions`. It covers the `<@ID>` in the text.
    Mention(Rc<str>),
    /// Whole lines.
    Quote,
    /// Whole lines of code, with the name of their language or nothing.
    Block(Rc<str>),
}

/// A mark on a range of bytes. Spans nest, the outer one is listed first, and no mark lies within its like.
#[derive(Clone, Debug, PartialEq)]
pub struct Span {
    pub range: Range<usize>,
    pub mark: Mark,
}

/// What goes into one of a provider's messages.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    /// Its place among the pieces, from 0.
    pub number: usize,
    /// What the reader is to see.
    pub text: &'a str,
    /// None of them is empty. Plain text has none.
    pub spans: Vec<Span>,
}

/// One step through a piece. A mark comes with the text that it covers.
#[derive(Clone, Copy)]
pub enum Step<'a> {
    Open(&'a Mark, &'a str),
    Text(&'a str),
    Close(&'a Mark, &'a str),
}

impl<'a> Piece<'a> {
    /// For readers who see no marks: the text, with each link's address after its words.
    pub fn plain(&self) -> String {
        let mut out = String::new();
        self.walk(|step, around| match step {
            Step::Text(_) if matches!(around.last(), Some(Mark::Mention(_))) => {}
            Step::Open(Mark::Mention(id), _) => out.extend(["@", id.trim_start_matches('@')]),
            Step::Text(text) => out.push_str(text),
            Step::Close(Mark::Link(address), words) if **address != *words => out.extend([" (", address, ")"]),
            _ => {}
        });
        out
    }

    /// The ids of the people whom it mentions, each once.
    pub fn mentions(&self) -> BTreeSet<&str> {
        self.spans
            .iter()
            .filter_map(|span| if let Mark::Mention(id) = &span.mark { Some(&**id) } else { None })
            .collect()
    }

    /// A range of a marked text. A span that crosses an edge ends there, so each piece's markup is whole.
    pub(super) fn clip<'s>(
        number: usize,
        text: &'a str,
        range: Range<usize>,
        spans: impl Iterator<Item = &'s Span>,
    ) -> Self {
        let is_newline = |character| character == '\n';
        let Range { start, end } = trim(text, range, is_newline, char::is_whitespace);
        let clip = |span: &Span| {
            let range = span.range.start.clamp(start, end)..span.range.end.clamp(start, end);
            let range = match span.mark {
                // Half an address leads somewhere else.
                Mark::Address | Mark::Mention(_) if range != span.range => return None,
                Mark::Quote | Mark::Block(_) => trim(text, range, is_newline, is_newline),
                // Markdown dialects do not see a mark that has a space on its inner side.
                _ => trim(text, range, char::is_whitespace, char::is_whitespace),
            };
            (!range.is_empty()).then(|| Span { range: range.start - start..range.end - start, mark: span.mark.clone() })
        };
        Self { number, text: &text[start..end], spans: spans.filter_map(clip).collect() }
    }

    /// Visits the piece in reading order. Each step comes with the marks around it, the outermost first.
    pub fn walk<'p>(&'p self, mut visit: impl FnMut(Step<'p>, &[&'p Mark])) {
        let (mut around, mut ranges) = (Vec::new(), Vec::<&Range<usize>>::new());
        let mut spans = self.spans.iter().peekable();
        let mut at = 0;
        loop {
            let close = ranges.last().map_or(self.text.len(), |range| range.end);
            let open = spans.next_if(|span| span.range.start < close);
            let stop = open.map_or(close, |span| span.range.start);
            if at < stop {
                visit(Step::Text(&self.text[at..stop]), &around);
                at = stop;
            }
            if let Some(span) = open {
                visit(Step::Open(&span.mark, &self.text[span.range.clone()]), &around);
                around.push(&span.mark);
                ranges.push(&span.range);
            } else if let Some((mark, range)) = around.pop().zip(ranges.pop()) {
                visit(Step::Close(mark, &self.text[range.clone()]), &around);
            } else {
                return;
            }
        }
    }
}

fn trim(text: &str, range: Range<usize>, front: fn(char) -> bool, back: fn(char) -> bool) -> Range<usize> {
    let rest = text[range.clone()].trim_start_matches(front);
    let start = range.end - rest.len();
    start..start + rest.trim_end_matches(back).len()
}
