//! The HTML body of a Matrix message.

use crate::kinds::chat::{Mark, Piece, Step, escape};

pub fn html(piece: &Piece) -> String {
    let mut out = String::new();
    piece.walk(|step, around| match step {
        Step::Text(_) if matches!(around.last(), Some(Mark::Mention(_))) => {}
        Step::Text(code) if matches!(around.last(), Some(Mark::Block(_))) => escape(&mut out, code),
        Step::Text(mut text) => {
            // A block brings its own line ends.
            if out.ends_with("</pre>") || out.ends_with("</blockquote>") {
                text = text.trim_start_matches('\n');
            }
            for (number, line) in text.split('\n').enumerate() {
                let words = if number == 0 { line } else { line.trim_start_matches(' ') };
                out.push_str(if number == 0 { "" } else { "<br>" });
                out.extend(std::iter::repeat_n('\u{a0}', line.len() - words.len()));
                escape(&mut out, words);
            }
        }
        Step::Open(mark @ (Mark::Link(_) | Mark::Address), words) => {
            out.push_str("<a href=\"");
            escape(&mut out, if let Mark::Link(address) = mark { address } else { words });
            out.push_str("\">");
        }
        Step::Open(Mark::Mention(id), _) => out.extend(["<a href=\"https://matrix.to/#/", id, "\">", id]),
        Step::Open(mark, _) | Step::Close(mark, _) => {
            let (open, close) = match mark {
                Mark::Bold => ("<strong>", "</strong>"),
                Mark::Italic => ("<em>", "</em>"),
                Mark::Strike => ("<del>", "</del>"),
                Mark::Code => ("<code>", "</code>"),
                Mark::Link(_) | Mark::Address | Mark::Mention(_) => ("", "</a>"),
                Mark::Quote => ("<blockquote>", "</blockquote>"),
                Mark::Block(_) => ("<pre><code>", "</code></pre>"),
            };
            if matches!(step, Step::Open(Mark::Quote | Mark::Block(_), _)) {
                out.truncate(out.trim_end_matches("<br>").len());
            }
            match step {
                Step::Open(Mark::Block(language), _) if !language.is_empty() => {
                    out.extend(["<pre><code class=\"language-", language, "\">"]);
                }
                Step::Open(..) => out.push_str(open),
                _ => out.push_str(close),
            }
        }
    });
    out
}
