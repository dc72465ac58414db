//! What the chat kinds share: the message, CommonMark, and the cutting of a long text into pieces.

mod addresses;
mod markdown;
pub(super) mod markup;
mod piece;
mod split;
#[cfg(test)]
mod tests;

use std::borrow::Cow;

use bytes::Bytes;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use uuid::Uuid;

use super::{Message, Rendered};
use crate::effect::piece_key;
pub use piece::{Mark, Piece, Span, Step};

/// The parser takes some fifty bytes of memory for each mark, and nobody reads this much in a chat.
const TEXT_LIMIT: usize = 4 << 20;

/// A chat message. Ids are text here, whether the app wrote them as strings or as numbers.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Chat<'a> {
    #[serde(deserialize_with = "id")]
    pub to: String,
    #[serde(borrow)]
    text: Cow<'a, str>,
    format: Option<Format>,
    #[serde(default, deserialize_with = "optional_id")]
    pub thread: Option<String>,
    #[serde(default, deserialize_with = "optional_id")]
    pub reply_to: Option<String>,
    #[serde(skip)]
    key: Uuid,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    Plain,
    Markdown,
}

impl<'a> Chat<'a> {
    /// Reads a message, or says which field is wrong.
    pub fn read(message: &'a Message) -> Result<Self, String> {
        // Serde would also read a list, field by field.
        if !message.json.trim_ascii_start().starts_with(b"{") {
            return Err("bad chat message: expected an object with `to` and `text`".into());
        }
        let chat: Self = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&message.json))
            .map_err(|error| format!("bad chat message: {}", super::explain(error)))?;
        if chat.text.trim_start().is_empty() {
            return Err("bad chat message: `text` is empty".into());
        }
        if chat.text.len() > TEXT_LIMIT {
            return Err("bad chat message: `text` is longer than 4 MiB".into());
        }
        Ok(Self { key: message.key, ..chat })
    }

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
        let parsed = (self.format == Some(Format::Markdown)).then(|| markdown::parse(&self.text));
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

/// Whether a text has at most `limit` UTF-16 units: the safe reading of a limit in unspecified "characters".
pub fn within(text: &str, limit: usize) -> bool {
    text.len() <= limit || text.encode_utf16().count() <= limit
}

/// A number keeps its digits: as a float, a Slack timestamp or a Discord id would lose some.
fn id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let json = <&RawValue>::deserialize(deserializer)?.get();
    let is_number = json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
    let id = if is_number { Some(json.to_owned()) } else { serde_json::from_str(json).ok() };
    id.filter(|id| (1..=255).contains(&id.len()))
        .ok_or_else(|| serde::de::Error::custom("expected an id: a number, or a string of 1 to 255 bytes"))
}

fn optional_id<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<String>, D::Error> {
    #[derive(Deserialize)]
    struct Id(#[serde(deserialize_with = "id")] String);
    Ok(Option::<Id>::deserialize(deserializer)?.map(|id| id.0))
}
