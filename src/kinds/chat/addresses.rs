//! Addresses: of pages and people that stand in a text, and those that a link may lead to.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use url::Url;

use super::{Mark, Span};

/// A link's markup has to fit in the smallest piece, however it is escaped. A longer address is written out.
const LINK_LIMIT: usize = 750;

/// The web addresses and the mentions in a text, in order.
pub fn find_all(text: &str, offset: usize, mentions: &[String]) -> Vec<Span> {
    // Most runs between marks are short, and setting up a search would take longer than this.
    if !text.bytes().any(|byte| byte == b'/' || byte == b'@') {
        return Vec::new();
    }
    let mentioned = text.match_indices("<@").filter_map(|(start, _)| {
        let rest = &text[start + 2..];
        let written = &rest[..rest.find(['<', '>']).filter(|end| rest[*end..].starts_with('>'))?];
        // A Matrix id has an `@` of its own, which need not be written twice.
        let id = mentions.iter().find(|id| id.trim_start_matches('@') == written.trim_start_matches('@'))?;
        let range = offset + start..offset + start + written.len() + "<@>".len();
        Some(Span { range, mark: Mark::Mention(id.as_str().into()) })
    });
    let mut spans: Vec<_> = find(text, offset).chain(mentioned).collect();
    spans.sort_by_key(|span| span.range.start);
    spans
}

/// The web addresses that stand in a text, which itself begins at `offset`.
pub fn find(text: &str, offset: usize) -> impl Iterator<Item = Span> {
    let ends =
        |c: char| c.is_whitespace() || matches!(c, '<' | '>' | '"' | '`' | '|' | '、'..='〿' | '！'..='･' | '‘'..='‟');
    let mut done = 0;
    text.match_indices("http").filter_map(move |(start, _)| {
        let rest = Some(&text[start..]).filter(|_| start >= done)?;
        let after = rest.strip_prefix("https://").or(rest.strip_prefix("http://"))?;
        let mut tail = after.split(ends).next()?;
        done = text.len() - after.len() + tail.len();
        // Punctuation at the end belongs to the sentence, unless it closes a bracket of the address.
        let mut spare = tail.matches(')').count().saturating_sub(tail.matches('(').count());
        tail = tail.trim_end_matches(|last| match last {
            ')' => spare.checked_sub(1).map(|left| spare = left).is_some(),
            _ => ".,:;!?']*".contains(last),
        });
        let end = text.len() - after.len() + tail.len();
        (!tail.is_empty()).then(|| Span { range: offset + start..offset + end, mark: Mark::Address })
    })
}

/// Only an address on the web becomes a link: providers drop the others, or make mentions of them.
pub fn link(address: &str) -> Option<Mark> {
    const MARKUP: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'|').add(b'`').add(b'\\');
    let address = utf8_percent_encode(address, MARKUP).to_string();
    let is_web = address.starts_with("https://") || address.starts_with("http://");
    let has_domain = || Url::parse(&address).is_ok_and(|url| url.host_str().is_some_and(|host| host.contains('.')));
    (is_web && address.len() <= LINK_LIMIT && has_domain()).then(|| Mark::Link(address.into()))
}
