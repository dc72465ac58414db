//! Messages for the built-in kinds. They are checked when sent: a bad address fails its effect, not the transaction.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

use super::Chat;

/// What an effect can carry: a [`Mail`], a [`Chat`], or any JSON, such as `json!(order)` for a webhook.
pub trait IntoMessage {
    /// The message as JSON.
    fn into_message(self) -> Box<RawValue>;
}

impl IntoMessage for Box<RawValue> {
    fn into_message(self) -> Box<RawValue> {
        self
    }
}

impl IntoMessage for Value {
    fn into_message(self) -> Box<RawValue> {
        to_json(&self)
    }
}

impl IntoMessage for Mail {
    fn into_message(self) -> Box<RawValue> {
        to_json(&self)
    }
}

impl IntoMessage for Chat {
    fn into_message(self) -> Box<RawValue> {
        to_json(&self)
    }
}

fn to_json(message: &impl Serialize) -> Box<RawValue> {
    to_raw_value(message).expect("only text is used as a key")
}

/// A message for an `smtp` or `resend` destination. An address may have a name: `Ana <ana@example.com>`.
#[derive(Clone, Debug, Default, Serialize)]
#[must_use]
pub struct Mail {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    to: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bcc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reply_to: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    from: Option<String>,
    subject: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    html: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    headers: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<Attachment>,
}

impl Mail {
    /// A mail with this subject, and no recipient yet.
    pub fn new(subject: impl Into<String>) -> Self {
        Self { subject: subject.into(), ..Self::default() }
    }

    /// Adds a recipient.
    pub fn to(mut self, address: impl Into<String>) -> Self {
        self.to.push(address.into());
        self
    }

    /// Adds a recipient of a copy.
    pub fn cc(mut self, address: impl Into<String>) -> Self {
        self.cc.push(address.into());
        self
    }

    /// Adds a recipient whom the others do not see.
    pub fn bcc(mut self, address: impl Into<String>) -> Self {
        self.bcc.push(address.into());
        self
    }

    /// Adds an address for replies.
    pub fn reply_to(mut self, address: impl Into<String>) -> Self {
        self.reply_to.push(address.into());
        self
    }

    /// Replaces the destination's sender with one that its `allow_from` permits.
    pub fn from(self, address: impl Into<String>) -> Self {
        Self { from: Some(address.into()), ..self }
    }

    /// Sets the plain body.
    pub fn text(self, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..self }
    }

    /// Sets the HTML body.
    pub fn html(self, html: impl Into<String>) -> Self {
        Self { html: Some(html.into()), ..self }
    }

    /// Sets a header such as `In-Reply-To`. Address, `Message-ID` and MIME headers are not allowed.
    pub fn header(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.headers.insert(name.into(), value.into());
        self
    }

    /// Adds a file.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.attachments.push(attachment);
        self
    }
}

/// A file in a [`Mail`] or a [`Chat`].
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Attachment {
    filename: String,
    content_type: String,
    content: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_id: Option<String>,
}

impl Attachment {
    /// A file with a type such as `application/pdf`, from its plain bytes.
    pub fn new(filename: impl Into<String>, content_type: impl Into<String>, content: impl AsRef<[u8]>) -> Self {
        let content = BASE64_STANDARD.encode(content);
        Self { filename: filename.into(), content_type: content_type.into(), content, content_id: None }
    }

    /// Shows it within the HTML, which refers to it as `cid:ID`.
    pub fn content_id(self, id: impl Into<String>) -> Self {
        Self { content_id: Some(id.into()), ..self }
    }
}
