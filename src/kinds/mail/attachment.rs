//! Files in a mail. They come in base64 and leave in base64, so they are checked but never decoded.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use lettre::message::header::ContentType;
use serde::{Deserialize, Serialize};

use super::{excerpt, one_line};

const ATTACHMENTS_MAX: usize = 1000;
const NAME_BYTES_MAX: usize = 255;

/// A file, which is shown within the HTML if it has a `content_id`.
#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields, expecting = "an object with `filename` and `content`")]
pub struct Attachment<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_type: Option<String>,
    /// Padded base64, on one line.
    #[serde(borrow)]
    pub content: Cow<'a, str>,
    /// Without angle brackets.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub content_id: Option<String>,
}

pub fn check(mut attachments: Vec<Attachment>) -> Result<Vec<Attachment>, String> {
    if attachments.len() > ATTACHMENTS_MAX {
        return Err(format!("more than {ATTACHMENTS_MAX} files"));
    }
    for (index, attachment) in attachments.iter_mut().enumerate() {
        attachment.check().map_err(|why| format!("file {}: {why}", index + 1))?;
    }
    Ok(attachments)
}

impl Attachment<'_> {
    fn check(&mut self) -> Result<(), String> {
        self.filename = self.filename.as_deref().map(one_line).filter(|name| !name.is_empty());
        if self.filename.as_ref().map_or(self.content_id.is_none(), |name| name.len() > NAME_BYTES_MAX) {
            return Err(format!("needs a `filename` of 1 to {NAME_BYTES_MAX} bytes"));
        }
        if let Some(kind) = &self.content_type
            && !(is_printable(kind) && ContentType::parse(kind).is_ok())
        {
            return Err(format!("`content_type` {:?} is not a type such as image/png", excerpt(kind)));
        }
        if let Some(id) = &mut self.content_id {
            *id = id.trim_start_matches('<').trim_end_matches('>').into();
            if !is_printable(id) || id.contains([' ', '<', '>']) {
                return Err(format!("`content_id` {:?} is not an id such as logo", excerpt(id)));
            }
        }
        // Postgres's `encode` and most tools break base64 into lines. Line breaks are escapes in JSON, so own their text.
        if let Cow::Owned(content) = &mut self.content {
            content.retain(|c| !matches!(c, '\r' | '\n'));
        }
        is_base64(self.content.as_bytes()).then_some(()).ok_or_else(|| "`content` is not padded base64".into())
    }
}

fn is_printable(text: &str) -> bool {
    (1..=NAME_BYTES_MAX).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

fn is_base64(text: &[u8]) -> bool {
    let mut scratch = [0; 3 << 10];
    let mut blocks = text.chunks(4 << 10);
    // Padding may end only the last block.
    blocks.next_back().is_none_or(|last| BASE64_STANDARD.decode_slice(last, &mut scratch).is_ok())
        && blocks.all(|block| BASE64_STANDARD.decode_slice(block, &mut scratch) == Ok(scratch.len()))
}
