//! Files in a chat message. Each is a piece of its own, which only points at the attachment.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::Deserialize;

use super::bad;
use crate::effect::Outcome;
use crate::kinds::mail::{Attachment, check_attachments};
use crate::kinds::{Action, Parcel, explain};

/// Kept low, since the whole message is loaded again for each file.
const FILES_LIMIT: usize = 20;
/// What a file's piece begins with. The attachment's place and a space follow, and then the kind's payload.
/// The statement that loads an effect knows it too.
const FILE: &str = "file ";

/// An attachment, ready to upload.
pub struct File {
    pub name: String,
    pub content_type: String,
    pub content: Bytes,
}

/// Whether a piece stands for a file. Such pieces come after the text, and cannot be edited.
pub fn is_file(payload: &[u8]) -> bool {
    payload.starts_with(FILE.as_bytes())
}

pub(super) fn piece(place: usize, payload: &str) -> String {
    format!("{FILE}{place} {payload}")
}

/// The place of the attachment that a piece points at, if any, and the kind's payload.
pub(super) fn take_apart(piece: &[u8]) -> (Option<usize>, &[u8]) {
    let file = || {
        let (place, payload) = str::from_utf8(piece.strip_prefix(FILE.as_bytes())?).ok()?.split_once(' ')?;
        Some((place.parse().ok(), payload.as_bytes()))
    };
    file().unwrap_or((None, piece))
}

pub(super) fn check(attachments: Vec<Attachment>) -> Result<Vec<Attachment>, String> {
    if attachments.len() > FILES_LIMIT {
        return Err(bad(format!("more than {FILES_LIMIT} `attachments`")));
    }
    let attachments = check_attachments(attachments).map_err(|why| bad(format!("attachments: {why}")))?;
    match attachments.iter().position(|file| file.filename.is_none() || file.content.is_empty()) {
        Some(place) => Err(bad(format!("attachments: file {}: needs a `filename` and some `content`", place + 1))),
        None => Ok(attachments),
    }
}

/// The outcome of an upload that failed. It showed nothing, so it leaves no doubt; and texts may still go.
pub fn unseen(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Unknown(reason) | Outcome::Broken(reason) => Outcome::Retry(reason),
        other => other,
    }
}

impl File {
    /// The file that a parcel posts, if it posts one. It is decoded aside, since it may be large.
    pub async fn of(parcel: &Parcel) -> Result<Option<Self>, String> {
        let (Action::Post, (Some(place), _)) = (&parcel.action, take_apart(&parcel.payload)) else { return Ok(None) };
        let message = parcel.message.clone();
        let decoding = tokio::task::spawn_blocking(move || Self::decode(&message, place));
        decoding.await.map_err(|_| "the file could not be decoded")?.map(Some)
    }

    fn decode(message: &[u8], place: usize) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Fields<'a> {
            #[serde(borrow)]
            attachments: Vec<Attachment<'a>>,
        }
        let fields: Fields = serde_json::from_slice(message).map_err(|error| bad(explain(error)))?;
        let file = check(fields.attachments.into_iter().skip(place).take(1).collect())?.pop();
        let file = file.ok_or_else(|| bad("a file is missing from `attachments`"))?;
        Ok(Self {
            content: BASE64_STANDARD.decode(&*file.content).map_err(bad)?.into(),
            name: file.filename.unwrap_or_default(),
            content_type: file.content_type.unwrap_or_else(|| "application/octet-stream".into()),
        })
    }
}
