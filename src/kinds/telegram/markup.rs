//! Telegram's HTML: a few tags, with line ends and spaces kept as they are.

use std::ops::Range;

use serde_json::{Value, json};

use crate::kinds::chat::{Mark, Piece, Step, addresses, escape};

pub fn html(piece: &Piece) -> String {
    let mut out = String::new();
    piece.walk(|step, around| match step {
        Step::Text(_) if matches!(around.last(), Some(Mark::Mention(_))) => {}
        Step::Text(text) if around.iter().any(|mark| matches!(mark, Mark::Code | Mark::Block(_) | Mark::Link(_))) => {
            escape(&mut out, text);
        }
        Step::Text(text) => {
            let mut done = 0;
            for name in usernames(text) {
                escape(&mut out, &text[done..name.start]);
                done = name.end;
                out.extend(["<code>", &text[name], "</code>"]);
            }
            escape(&mut out, &text[done..]);
        }
        Step::Open(Mark::Mention(id), _) if id.bytes().all(|byte| byte.is_ascii_digit()) => {
            out.extend(["<a href=\"tg://user?id=", id, "\">@", id, "</a>"]);
        }
        Step::Open(Mark::Mention(username), _) => out.extend(["@", username.trim_start_matches('@')]),
        Step::Open(Mark::Link(address), _) => {
            out.push_str("<a href=\"");
            escape(&mut out, address);
            out.push_str("\">");
        }
        Step::Open(Mark::Block(language), _) if !language.is_empty() => {
            out.extend(["<pre><code class=\"language-", language, "\">"]);
        }
        Step::Close(Mark::Block(language), _) if !language.is_empty() => out.push_str("</code></pre>"),
        Step::Open(mark, _) | Step::Close(mark, _) => {
            let tag = match mark {
                // Telegram finds addresses itself, and allows no code within a link.
                Mark::Address | Mark::Mention(_) => return,
                Mark::Code if around.iter().any(|mark| matches!(mark, Mark::Link(_))) => return,
                Mark::Bold => "b",
                Mark::Italic => "i",
                Mark::Strike => "s",
                Mark::Code => "code",
                Mark::Link(_) => "a",
                Mark::Quote => "blockquote",
                Mark::Block(_) => "pre",
            };
            out.extend([if matches!(step, Step::Open(..)) { "<" } else { "</" }, tag, ">"]);
        }
    });
    out
}

/// Where Telegram would find an `@username` and notify that user. It does not look in code, so they are shown as code.
pub fn usernames(text: &str) -> Vec<Range<usize>> {
    const SHORTEST: usize = 3;
    if !text.contains('@') {
        return Vec::new();
    }
    let mut addresses = addresses::find(text, 0).peekable();
    let username = |(at, _): (usize, &str)| {
        while addresses.next_if(|address| address.range.end <= at).is_some() {}
        let is_in_address = addresses.peek().is_some_and(|address| address.range.start < at);
        let is_in_word = text[..at].ends_with(|last: char| last.is_alphanumeric() || last == '_');
        let length = text[at + 1..].bytes().take_while(|byte| byte.is_ascii_alphanumeric() || *byte == b'_').count();
        (!is_in_address && !is_in_word && length >= SHORTEST).then_some(at..at + 1 + length)
    };
    text.match_indices('@').filter_map(username).collect()
}

/// Marks the usernames of a plain text as code. Telegram counts in UTF-16 units.
pub fn entities(text: &str) -> Vec<Value> {
    let (mut counted, mut offset) = (0, 0);
    let entity = |name: Range<usize>| {
        offset += text[counted..name.start].encode_utf16().count();
        counted = name.start;
        json!({"type": "code", "offset": offset, "length": name.len()})
    };
    usernames(text).into_iter().map(entity).collect()
}
