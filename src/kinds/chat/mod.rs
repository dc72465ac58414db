//! What the chat kinds share: the message, CommonMark, and the cutting of a long text into pieces.

mod addresses;
mod draft;
mod id;
mod markdown;
pub(super) mod markup;
mod message;
mod piece;
mod split;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::Rendered;
use crate::effect::{Receipt, piece_key};
pub use draft::draft;
pub(super) use id::id_in;
pub use message::Chat;
use message::Format;
pub(super) use message::{bad, check};
pub use piece::{Mark, Piece, Span, Step};

/// What the piece that stands for a file begins with.
const FILE: &str = "file ";

impl Chat<'_> {
    /// The key under which the barrier will send a piece.
    pub fn key(&self, piece: &Piece) -> Uuid {
        piece_key(self.key, piece.number)
    }

    /// Cuts the text into pieces that the provider takes.
    ///
    /// `write` gives a piece's whole payload, or `None` if that would pass one of the provider's limits. So the
    /// limits are checked on the very bytes that are sent, after escaping, in whatever unit the provider counts.
    pub fn render(&self, write: impl Fn(&Piece) -> Option<String>) -> Result<Rendered, String> {
        // Some texts, such as a lone `#`, are nothing but markup. They go as they were written.
        let parsed = (self.format == Format::Markdown).then(|| markdown::parse(&self.text));
        let mut pieces = match parsed.filter(|(text, _)| !text.trim_start().is_empty()) {
            Some((text, spans)) => split::split(&text, &spans, true, write)?,
            None => split::split(&self.text, &addresses::find(&self.text, 0).collect::<Vec<_>>(), false, write)?,
        };
        Ok(if pieces.len() == 1 { Rendered::Whole(pieces.remove(0).into()) } else { Rendered::Pieces(pieces) })
    }
}

/// A payload for a provider that wants the recipient in the path: one line of path, then the body.
pub fn addressed(path: &str, body: &str) -> String {
    [path, body].join("\n")
}

/// Takes apart what [`addressed`] made.
pub fn path_and_body(payload: &Bytes) -> (Cow<'_, str>, Bytes) {
    let end = payload.iter().position(|byte| *byte == b'\n').unwrap_or(0);
    (String::from_utf8_lossy(&payload[..end]), payload.slice(payload.len().min(end + 1)..))
}

/// The JSON object in a payload's last line, without the named fields.
pub(super) fn body_of(payload: &[u8], without: &[&str]) -> Value {
    let line = payload.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    let mut body: Map<String, Value> = serde_json::from_slice(line).unwrap_or_default();
    body.retain(|name, _| !without.contains(&name.as_str()));
    body.into()
}

/// Notes in a receipt the thread that its message went to, if any, so that references to it lead there too.
pub(super) fn receipt(mut receipt: Receipt, thread: &Value) -> Receipt {
    if !thread.is_null() {
        receipt["thread"] = thread.clone();
    }
    receipt
}

/// Whether a text has at most `limit` UTF-16 units: the safe reading of a limit in unspecified "characters".
pub fn within(text: &str, limit: usize) -> bool {
    text.len() <= limit || text.encode_utf16().count() <= limit
}

/// Whether a piece stands for a file. Such pieces come after the text, and cannot be edited.
pub fn is_file(payload: &[u8]) -> bool {
    payload.starts_with(FILE.as_bytes())
}
