//! A chat message, and the ways in which it names another.

use serde::Serialize;
use serde_json::Value;

use super::Attachment;

/// A message for a chat destination, such as `telegram` or `slack`. A long text is sent in pieces.
#[derive(Clone, Debug, Default, Serialize)]
#[must_use]
pub struct Chat {
    #[serde(skip_serializing_if = "Option::is_none")]
    to: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    thread: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reply_to: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    edit: Option<Target>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delete: Option<Target>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attachments: Vec<Attachment>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buttons: Vec<Button>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    mentions: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    template: Option<Value>,
}

/// The message of an effect that has been enqueued already. Whatever names it waits until it is sent.
#[derive(Clone, Debug, Serialize)]
#[must_use]
pub struct Slot {
    slot: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    turn: Option<String>,
}

impl Slot {
    /// A slot of the same turn.
    pub fn new(slot: impl Into<String>) -> Self {
        Self { slot: slot.into(), turn: None }
    }

    /// The slot of that name in another turn.
    pub fn of_turn(self, turn: impl Into<String>) -> Self {
        Self { turn: Some(turn.into()), ..self }
    }
}

/// A message or a thread: a [`Slot`], or the provider's id as a string or a number.
#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub enum Target {
    /// The provider's id.
    Id(String),
    /// Another effect's message.
    Slot(Slot),
}

impl<T: ToString> From<T> for Target {
    fn from(id: T) -> Self {
        Self::Id(id.to_string())
    }
}

impl From<Slot> for Target {
    fn from(slot: Slot) -> Self {
        Self::Slot(slot)
    }
}

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
enum Button {
    Link { text: String, url: String },
    Data { text: String, data: String },
}

impl Chat {
    /// Text that is shown as it is, for the chat, channel or room with the id `to`.
    pub fn plain(to: impl ToString, text: impl Into<String>) -> Self {
        Self { to: Some(to.to_string()), text: Some(text.into()), ..Self::default() }
    }

    /// CommonMark, which is converted for the provider.
    pub fn markdown(to: impl ToString, text: impl Into<String>) -> Self {
        Self { format: Some("markdown"), ..Self::plain(to, text) }
    }

    /// One of WhatsApp's approved templates: an object with `name`, `language` and perhaps `components`.
    pub fn template(to: impl ToString, template: Value) -> Self {
        Self { to: Some(to.to_string()), template: Some(template), ..Self::default() }
    }

    /// Removes a message, with all its pieces, from the chat `to`.
    pub fn delete(to: impl ToString, message: impl Into<Target>) -> Self {
        Self { to: Some(to.to_string()), delete: Some(message.into()), ..Self::default() }
    }

    /// Makes this the new text of a message, in place of a message of its own.
    pub fn edit(self, message: impl Into<Target>) -> Self {
        Self { edit: Some(message.into()), ..self }
    }

    /// Posts it in a thread or topic.
    pub fn thread(self, thread: impl Into<Target>) -> Self {
        Self { thread: Some(thread.into()), ..self }
    }

    /// Makes it an answer to a message.
    pub fn reply_to(self, message: impl Into<Target>) -> Self {
        Self { reply_to: Some(message.into()), ..self }
    }

    /// Adds a file, which follows the text.
    pub fn attach(mut self, attachment: Attachment) -> Self {
        self.attachments.push(attachment);
        self
    }

    /// Adds a button that opens a web address.
    pub fn link_button(mut self, text: impl Into<String>, url: impl Into<String>) -> Self {
        self.buttons.push(Button::Link { text: text.into(), url: url.into() });
        self
    }

    /// Adds a button whose click the provider sends to the app, with `data`.
    pub fn button(mut self, text: impl Into<String>, data: impl Into<String>) -> Self {
        self.buttons.push(Button::Data { text: text.into(), data: data.into() });
        self
    }

    /// Lets `<@ID>` in the text notify this person.
    pub fn mention(mut self, id: impl ToString) -> Self {
        self.mentions.push(id.to_string());
        self
    }
}
