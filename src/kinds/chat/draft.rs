//! A text that a model is still writing.

use serde_json::{Map, Value};

use super::bad;
use crate::kinds::{Message, explain};

/// The message that shows a draft. Files and buttons wait for the final text.
pub fn draft(message: &Message) -> Result<Message, String> {
    let mut fields: Map<String, Value> = serde_json::from_slice(&message.json).map_err(|error| bad(explain(error)))?;
    fields.remove("attachments");
    fields.remove("buttons");
    Ok(Message { json: Value::Object(fields).to_string().into(), ..*message })
}
