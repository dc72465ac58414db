//! WhatsApp's markup, which has no escapes and no links.

use crate::kinds::chat::{Mark, Piece, Span, Step};

pub fn marked(piece: &Piece) -> String {
    let mut out = String::new();
    let spans = piece.spans.iter().filter(|span| would_show(piece.text, span)).cloned().collect();
    Piece { spans, ..*piece }.walk(|step, around| match step {
        Step::Text(_) if matches!(around.last(), Some(Mark::Mention(_))) => {}
        Step::Text(text) if around.contains(&&Mark::Quote) && !matches!(around.last(), Some(Mark::Block(_))) => {
            out.push_str(&text.replace('\n', "\n> "));
        }
        Step::Text(text) => out.push_str(text),
        Step::Open(Mark::Mention(id), _) => out.extend(["@", id]),
        Step::Open(Mark::Quote, _) => out.push_str("> "),
        Step::Close(Mark::Link(address), words) if **address != *words => out.extend([" (", address, ")"]),
        Step::Open(mark, _) | Step::Close(mark, _) => out.push_str(sign(mark)),
    });
    out
}

fn sign(mark: &Mark) -> &'static str {
    match mark {
        Mark::Bold => "*",
        Mark::Italic => "_",
        Mark::Strike => "~",
        Mark::Code => "`",
        Mark::Block(_) => "```",
        Mark::Link(_) | Mark::Address | Mark::Mention(_) | Mark::Quote => "",
    }
}

/// Within a word, across lines or around its own sign, WhatsApp would show a mark's signs. Such a mark is left off.
fn would_show(text: &str, span: &Span) -> bool {
    let (sign, inside) = (sign(&span.mark), &text[span.range.clone()]);
    let is_in_word = text[..span.range.start].ends_with(char::is_alphanumeric)
        || text[span.range.end..].starts_with(char::is_alphanumeric);
    match span.mark {
        _ if sign.is_empty() => true,
        Mark::Block(_) => !inside.contains(sign),
        _ => !inside.contains(sign) && !inside.contains('\n') && !is_in_word,
    }
}
