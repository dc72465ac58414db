//! Slack's two forms of marked text.

use serde_json::{Value, json};

use super::escape;
use crate::kinds::chat::{Mark, Piece, Step};

/// Slack's older markup, which notifications show. Escaping disarms `<!channel>` and every other mention.
pub fn mrkdwn(piece: &Piece) -> String {
    let mut out = String::new();
    piece.walk(|step, around| match step {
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
        Step::Close(Mark::Link(_) | Mark::Address, _) => out.push('>'),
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
pub fn rich_text(piece: &Piece) -> Vec<Value> {
    let mut blocks: Vec<(&str, Vec<Value>)> = Vec::new();
    let mut at_edge = true;
    piece.walk(|step, around| {
        let mut text = match step {
            Step::Text(text) => text,
            Step::Open(mark, _) | Step::Close(mark, _) => {
                return at_edge |= matches!(mark, Mark::Quote | Mark::Block(_));
            }
        };
        let (mut block, mut element) = ("rich_text_section", json!({"type": "text"}));
        for mark in around {
            match mark {
                Mark::Quote => block = "rich_text_quote",
                Mark::Block(_) => block = "rich_text_preformatted",
                Mark::Bold => element["style"]["bold"] = true.into(),
                Mark::Italic => element["style"]["italic"] = true.into(),
                Mark::Strike => element["style"]["strike"] = true.into(),
                Mark::Code => element["style"]["code"] = true.into(),
                Mark::Link(address) => (element["type"], element["url"]) = ("link".into(), (**address).into()),
                Mark::Address => (element["type"], element["url"]) = ("link".into(), text.into()),
            }
        }
        if at_edge {
            // A block begins on a line of its own, and Slack refuses an empty text.
            text = text.trim_start_matches('\n');
            if text.is_empty() {
                return;
            }
            blocks.push((block, Vec::new()));
            at_edge = false;
        }
        element["text"] = text.into();
        blocks.last_mut().expect("a block was begun").1.push(element);
    });
    blocks.into_iter().map(|(block, elements)| json!({"type": block, "elements": elements})).collect()
}
