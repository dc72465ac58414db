//! What the chat kinds share: the message, CommonMark, and the cutting of a long text into pieces.

pub(super) mod addresses;
mod button;
mod draft;
mod file;
mod id;
mod literal;
mod markdown;
mod message;
mod payload;
mod piece;
mod split;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use uuid::Uuid;

use super::Rendered;
use super::http::{Client, Request};
use crate::effect::{Outcome, piece_key};
use crate::evidence::Reference;
pub(super) use button::{Button, ButtonLimits};
pub use draft::draft;
pub use file::is_file;
pub(super) use file::{File, unseen};
pub(super) use id::id_in;
pub use message::Chat;
use message::Format;
pub(super) use message::{bad, check, is_for_worker};
pub use payload::{addressed, path_and_body};
pub(super) use payload::{body_of, receipt};
pub use piece::{Mark, Piece, Span, Step};

/// What a provider's message holds.
#[derive(Clone, Copy)]
pub(super) enum Content<'a> {
    /// Only the last piece of a text has buttons.
    Text(&'a Piece<'a>, &'a [Button]),
    File,
}

impl Chat<'_> {
    /// The key under which the barrier will send a piece.
    pub fn key(&self, piece: &Piece) -> Uuid {
        self.key_of(piece.number)
    }

    pub(super) fn key_of(&self, number: usize) -> Uuid {
        piece_key(self.key, number)
    }

    /// What a provider's callbacks are to call a piece.
    pub(super) fn reference(&self, number: usize) -> String {
        Reference { key: self.key, piece: number.try_into().unwrap_or(u16::MAX) }.to_string()
    }

    /// Cuts the text into pieces that the provider takes. Buttons become links, and what is not text is refused.
    ///
    /// `write` gives a piece's whole payload, or `None` if that would pass one of the provider's limits. So the
    /// limits are checked on the very bytes that are sent, after escaping, in whatever unit the provider counts.
    pub fn render(&self, write: impl Fn(&Piece) -> Option<String>) -> Result<Rendered, String> {
        if !self.attachments.is_empty() {
            return Err(bad("`attachments`: this destination cannot send files"));
        }
        let (text, spans, marked) = self.marked_text(self.links()?);
        let pieces = split::split(&text, &spans, marked, |piece| write(piece).is_some())?;
        Ok(rendered(pieces.iter().filter_map(write).collect()))
    }

    /// Renders for a provider that takes files: the pieces of the text, and then one for each file.
    ///
    /// `links` are written after the text, and `buttons` go to `write` with its last piece. `fits` is asked several
    /// times for each piece, so it should be quick; `write` is asked once, and is told the piece's number.
    pub(super) fn render_all(
        &self,
        (links, buttons): (&[Button], &[Button]),
        fits: impl Fn(&Piece) -> bool,
        write: impl Fn(usize, Content) -> String,
    ) -> Result<Rendered, String> {
        let (text, spans, marked) = self.marked_text(links);
        let pieces = split::split(&text, &spans, marked, fits)?;
        let texts = pieces.iter().map(|piece| {
            write(piece.number, Content::Text(piece, if piece.number + 1 == pieces.len() { buttons } else { &[] }))
        });
        let files = (0..self.attachments.len()).map(|at| file::piece(at, &write(pieces.len() + at, Content::File)));
        Ok(rendered(texts.chain(files).collect()))
    }

    /// The buttons, for a provider that can show them only as links.
    pub(super) fn links(&self) -> Result<&[Button], String> {
        match self.buttons.iter().any(|button| button.data.is_some()) {
            true => Err(bad("`buttons`: this destination has none that send `data`, and shows a `url` as a link")),
            false => Ok(&self.buttons),
        }
    }

    /// What the reader is to see, the spans on it, and whether they are marks or only say where not to cut.
    fn marked_text(&self, links: &[Button]) -> (Cow<'_, str>, Vec<Span>, bool) {
        let parsed = (self.format == Format::Markdown).then(|| markdown::parse(&self.text, &self.mentions));
        // Some texts, such as a lone `#`, are nothing but markup. They go as they were written.
        let (mut text, mut spans, mut marked) = match parsed.filter(|(text, _)| !text.trim_start().is_empty()) {
            Some((text, spans)) => (Cow::Owned(text), spans, true),
            None => (Cow::Borrowed(&*self.text), addresses::find_all(&self.text, 0, &self.mentions), false),
        };
        marked |= !links.is_empty() || spans.iter().any(|span| matches!(span.mark, Mark::Mention(_)));
        for (place, (words, url)) in links.iter().filter_map(|link| Some((&link.text, link.url.as_ref()?))).enumerate()
        {
            let text = text.to_mut();
            text.extend([if place == 0 { "\n\n" } else { "\n" }, words]);
            match addresses::link(url) {
                Some(mark) => spans.push(Span { range: text.len() - words.len()..text.len(), mark }),
                None => text.extend([" (", url, ")"]),
            }
        }
        (text, spans, marked)
    }
}

fn rendered(mut pieces: Vec<String>) -> Rendered {
    if pieces.len() == 1 { Rendered::Whole(pieces.remove(0).into()) } else { Rendered::Pieces(pieces) }
}

/// Passes if the provider itself answers a request that changes nothing, whatever it says.
pub(super) async fn probe(client: &Client, request: Request) -> Result<(), String> {
    let status = client.fetch(request).await.map_err(Outcome::into_reason)?.status;
    if status.is_server_error() { Err(format!("HTTP {status}, in answer to a probe")) } else { Ok(()) }
}

/// Whether a text has at most `limit` UTF-16 units: the safe reading of a limit in unspecified "characters".
pub fn within(text: &str, limit: usize) -> bool {
    text.len() <= limit || text.encode_utf16().count() <= limit
}

/// Appends text with `&`, `<` and `>` escaped, as HTML and Slack want it.
pub(super) fn escape(out: &mut String, text: &str) {
    let mut done = 0;
    for (at, byte) in text.bytes().enumerate() {
        let entity = match byte {
            b'&' => "&amp;",
            b'<' => "&lt;",
            b'>' => "&gt;",
            _ => continue,
        };
        out.extend([&text[done..at], entity]);
        done = at + 1;
    }
    out.push_str(&text[done..]);
}
