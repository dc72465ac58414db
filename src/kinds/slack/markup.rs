//! Slack's two forms of marked text.

use std::ops::Not;

use serde::Serialize;

use crate::kinds::chat::{Mark, Piece, Step, escape};

/// Slack's older markup, which notifications show. Escaping disarms `<!channel>` and every other mention.
pub fn mrkdwn(piece: &Piece) -> String {
    let mut out = String::new();
    piece.walk(|step, around| match step {
        Step::Text(_) if matches!(around.last(), Some(Mark::Mention(_))) => {}
        Step::Text(text) if around.contains(&&Mark::Quote) => {
            for (line, text) in text.split('\n').enumerate() {
                out.push_str(if line == 0 { "" } else { "\n> " });
                escape(&mut out, text);
            }
        }
        Step::Text(text) => escape(&mut out, text),
        Step::Open(Mark::Link(address), _) => {
            out.push('<');
            escape(&mut out, address);
            out.push('|');
        }
        Step::Open(Mark::Address, _) => out.push('<'),
        Step::Open(Mark::Mention(id), _) => out.extend(["<@", id]),
        Step::Close(Mark::Link(_) | Mark::Address | Mark::Mention(_), _) => out.push('>'),
        Step::Open(Mark::Quote, _) => out.push_str("> "),
        Step::Close(Mark::Quote, _) => {}
        Step::Open(Mark::Block(_), _) => out.push_str("```\n"),
        Step::Close(Mark::Block(_), _) => out.push_str("\n```"),
        Step::Open(Mark::Bold, _) | Step::Close(Mark::Bold, _) => out.push('*'),
        Step::Open(Mark::Italic, _) | Step::Close(Mark::Italic, _) => out.push('_'),
        Step::Open(Mark::Strike, _) | Step::Close(Mark::Strike, _) => out.push('~'),
        Step::Open(Mark::Code, _) | Step::Close(Mark::Code, _) => out.push('`'),
    });
    out
}

/// The plain text that [`mrkdwn`] escaped.
pub fn unescape(text: &str) -> String {
    text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

/// What Slack shows. Unlike `mrkdwn`, it can hold a literal `*`, a backtick in code, or bold within a word.
#[derive(Serialize)]
#[serde(tag = "type", rename = "rich_text")]
pub struct RichText<'a> {
    elements: Vec<Section<'a>>,
}

#[derive(Serialize)]
struct Section<'a> {
    r#type: &'static str,
    elements: Vec<Element<'a>>,
}

#[derive(Default, Serialize)]
struct Element<'a> {
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    url: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user_id: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    style: Option<Style>,
}

#[derive(Default, Serialize)]
struct Style {
    #[serde(skip_serializing_if = "Not::not")]
    bold: bool,
    #[serde(skip_serializing_if = "Not::not")]
    italic: bool,
    #[serde(skip_serializing_if = "Not::not")]
    strike: bool,
    #[serde(skip_serializing_if = "Not::not")]
    code: bool,
}

impl<'a> RichText<'a> {
    pub fn of(piece: &'a Piece) -> Self {
        let (mut sections, mut at_edge) = (Vec::<Section>::new(), true);
        piece.walk(|step, around| {
            let text = match step {
                // A section begins on a line of its own.
                Step::Text(text) if at_edge => text.trim_start_matches('\n'),
                Step::Text(text) => text,
                Step::Open(mark, _) | Step::Close(mark, _) => {
                    return at_edge |= matches!(mark, Mark::Quote | Mark::Block(_));
                }
            };
            // Slack refuses an empty text.
            if text.is_empty() {
                return;
            }
            let mut section = "rich_text_section";
            let mut element = Element { r#type: "text", text: Some(text), ..Element::default() };
            for mark in around {
                match mark {
                    Mark::Quote => section = "rich_text_quote",
                    Mark::Block(_) => section = "rich_text_preformatted",
                    Mark::Bold => element.style.get_or_insert_default().bold = true,
                    Mark::Italic => element.style.get_or_insert_default().italic = true,
                    Mark::Strike => element.style.get_or_insert_default().strike = true,
                    Mark::Code => element.style.get_or_insert_default().code = true,
                    Mark::Link(address) => (element.r#type, element.url) = ("link", Some(&**address)),
                    Mark::Address => (element.r#type, element.url) = ("link", Some(text)),
                    Mark::Mention(id) => (element.r#type, element.user_id, element.text) = ("user", Some(&**id), None),
                }
            }
            match sections.last_mut().filter(|_| !at_edge) {
                Some(last) => last.elements.push(element),
                None => sections.push(Section { r#type: section, elements: vec![element] }),
            }
            at_edge = false;
        });
        Self { elements: sections }
    }
}
