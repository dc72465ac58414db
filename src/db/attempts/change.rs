//! An effect that changes a message which is already there, in the forms of `src/sql/changes.sql`.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::effect::Part;

#[derive(Debug, Deserialize)]
pub struct Change {
    pub sort: Sort,
    /// The message's pieces as they stand.
    pub parts: Vec<Piece>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sort {
    /// An edit, or a stream's final text.
    Text,
    Draft,
    Delete,
    /// A stream whose latest draft is lost.
    Nothing,
}

/// One of the provider's messages. It is there if it has a receipt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    #[serde(flatten)]
    pub part: Part,
    /// A digest of what the reader is known to see.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shows: Option<i64>,
    /// What the key of its post is made from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Uuid>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub file: bool,
    /// Its deletion got no answer, so no text may be written into it again.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maybe_deleted: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub deleted: bool,
}

/// What one attempt does to one piece.
#[derive(Debug, PartialEq, Serialize)]
pub struct Step {
    pub part: usize,
    /// `post`, `edit` or `delete`.
    pub action: &'static str,
    /// What the piece shows if this succeeds, where that is certain.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shows: Option<i64>,
}
