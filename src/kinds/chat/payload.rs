//! The form in which chat kinds store a piece, and what their receipts share.

use std::borrow::Cow;

use bytes::Bytes;
use serde_json::{Map, Value};

use super::file::take_apart;
use crate::effect::Receipt;

/// A payload for a provider that wants the recipient in the path: one line of path, then the body.
pub fn addressed(path: &str, body: &str) -> String {
    [path, body].join("\n")
}

/// Takes apart what [`addressed`] made.
pub fn path_and_body(payload: &Bytes) -> (Cow<'_, str>, Bytes) {
    let own = take_apart(payload).1;
    let end = own.iter().position(|byte| *byte == b'\n').unwrap_or(0);
    (String::from_utf8_lossy(&own[..end]), payload.slice_ref(&own[own.len().min(end + 1)..]))
}

/// The JSON object in a payload's last line, without the named fields.
pub fn body_of(payload: &[u8], without: &[&str]) -> Value {
    let line = take_apart(payload).1.rsplit(|byte| *byte == b'\n').next().unwrap_or_default();
    let mut body: Map<String, Value> = serde_json::from_slice(line).unwrap_or_default();
    body.retain(|name, _| !without.contains(&name.as_str()));
    body.into()
}

/// Notes in a receipt the thread that its message went to, so that references lead there too, and its file's name.
pub fn receipt(mut receipt: Receipt, thread: &Value, file: Option<&str>) -> Receipt {
    if !thread.is_null() {
        receipt["thread"] = thread.clone();
    }
    if let Some(name) = file {
        receipt["file"] = name.into();
    }
    receipt
}
