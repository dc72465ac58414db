//! The chat message, read and checked once for every chat kind.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::id::{Id, Target};
use super::{Button, button, file};
use crate::kinds::mail::Attachment;
use crate::kinds::{Message, explain};

/// The parser takes some fifty bytes of memory for each mark, and nobody reads this much in a chat.
pub(super) const TEXT_LIMIT: usize = 4 << 20;
/// As many as Discord takes.
const MENTIONS_LIMIT: usize = 100;

/// A chat message. Ids are text here, whether the app wrote them as strings or as numbers.
pub struct Chat<'a> {
    pub to: String,
    pub thread: Option<String>,
    pub reply_to: Option<String>,
    /// Whether `thread` came from a reference to a message that is in no thread.
    thread_is_message: bool,
    pub(super) text: Cow<'a, str>,
    pub(super) format: Format,
    pub(super) attachments: Vec<Attachment<'a>>,
    pub(in crate::kinds) buttons: Vec<Button>,
    pub(in crate::kinds) mentions: Vec<String>,
    pub(super) key: Uuid,
}

/// One of WhatsApp's approved templates, in the Cloud API's own form.
type Template = Map<String, Value>;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Format {
    #[default]
    Plain,
    Markdown,
}

/// The message as the app wrote it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    to: Option<Id>,
    #[serde(borrow)]
    text: Option<Cow<'a, str>>,
    format: Option<Format>,
    thread: Option<Target>,
    reply_to: Option<Target>,
    edit: Option<Target>,
    delete: Option<Target>,
    #[serde(borrow)]
    attachments: Option<Vec<Attachment<'a>>>,
    buttons: Option<Vec<Button>>,
    mentions: Option<Vec<Id>>,
    template: Option<Template>,
}

/// Checks a message whose references have yet to be resolved.
pub(in crate::kinds) fn check(message: &Message) -> Result<(), String> {
    Fields::read(message).map(drop)
}

/// Whether only a worker can render a message, since it refers to a slot or changes a message where the kind `edits`.
pub(in crate::kinds) fn is_for_worker(message: &Message, edits: bool) -> bool {
    Fields::read(message).is_ok_and(|fields| match fields.edit.or(fields.delete) {
        Some(_) => edits,
        None => [fields.thread, fields.reply_to].iter().any(|target| matches!(target, Some(Target::Slot))),
    })
}

/// What is wrong with a message, in the words that every chat kind begins with.
pub(in crate::kinds) fn bad(why: impl std::fmt::Display) -> String {
    format!("bad chat message: {why}")
}

impl<'a> Chat<'a> {
    /// Reads a message, or says which field is wrong.
    pub fn read(message: &'a Message) -> Result<Self, String> {
        match Self::read_with_template(message)? {
            (chat, None) => Ok(chat),
            (_, Some(_)) => Err(bad("`template`: only a `whatsapp` destination has templates")),
        }
    }

    pub(in crate::kinds) fn read_with_template(message: &'a Message) -> Result<(Self, Option<Template>), String> {
        let fields = Fields::read(message)?;
        // The worker takes these two out for a kind that edits.
        for (name, target) in [("edit", &fields.edit), ("delete", &fields.delete)] {
            if target.is_some() {
                return Err(bad(format!("`{name}`: this destination cannot change a message that it has sent")));
            }
        }
        let unresolved = |name| bad(format!("`{name}` refers to a slot whose message is not known"));
        let (reply_to, its_thread) = match fields.reply_to {
            None => (None, None),
            Some(Target::Id(id)) => (Some(id), None),
            Some(Target::Receipt { id, thread }) => (id, thread),
            Some(Target::Slot) => return Err(unresolved("reply_to")),
        };
        let (thread, thread_is_message) = match fields.thread {
            None => (its_thread, false),
            Some(Target::Id(thread) | Target::Receipt { thread: Some(thread), .. }) => (Some(thread), false),
            Some(Target::Receipt { id, .. }) => (id, true),
            Some(Target::Slot) => return Err(unresolved("thread")),
        };
        let chat = Self {
            to: fields.to.map(|id| id.0).unwrap_or_default(),
            thread,
            reply_to,
            thread_is_message,
            text: fields.text.unwrap_or_default(),
            format: fields.format.unwrap_or_default(),
            attachments: fields.attachments.unwrap_or_default(),
            buttons: fields.buttons.unwrap_or_default(),
            mentions: fields.mentions.into_iter().flatten().map(|id| id.0).collect(),
            key: message.key,
        };
        Ok((chat, fields.template))
    }

    /// For a provider whose threads are places of their own: to post under a message there is to reply to it.
    pub(in crate::kinds) fn without_threads_under_messages(mut self) -> Self {
        if self.thread_is_message {
            self.reply_to = self.reply_to.or(self.thread.take());
        }
        self
    }

    /// For a provider that has no threads at all.
    pub(in crate::kinds) fn without_threads(self) -> Result<Self, String> {
        Some(self.without_threads_under_messages())
            .filter(|chat| chat.thread.is_none())
            .ok_or_else(|| bad("`thread`: this destination has no threads"))
    }
}

impl<'a> Fields<'a> {
    fn read(message: &'a Message) -> Result<Self, String> {
        // Serde would also read a list, field by field.
        if !message.json.trim_ascii_start().starts_with(b"{") {
            return Err(bad("expected an object with `to` and `text`"));
        }
        let mut fields: Self =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&message.json))
                .map_err(|error| bad(explain(error)))?;
        fields.check().map_err(bad)?;
        button::check(fields.buttons.as_deref().unwrap_or_default())?;
        fields.attachments = fields.attachments.map(file::check).transpose()?;
        Ok(fields)
    }

    fn check(&self) -> Result<(), &'static str> {
        let changes_a_slot = [&self.edit, &self.delete].iter().any(|target| matches!(target, Some(Target::Slot)));
        let has_text = self.text.as_ref().is_some_and(|text| !text.trim_start().is_empty());
        let has_files = self.attachments.as_ref().is_some_and(|files| !files.is_empty());
        let has_buttons = self.buttons.as_ref().is_some_and(|buttons| !buttons.is_empty());
        let (deletes, has_template) = (self.delete.is_some(), self.template.is_some());
        let has_content = has_text || has_files || has_template;
        let mentions = self.mentions.as_deref().unwrap_or_default();
        let is_markup = |c: char| c.is_whitespace() || c.is_control() || "<>|&\"/\\".contains(c);
        let faults = [
            (self.to.is_none() && !changes_a_slot, "missing field `to`"),
            (deletes && (has_content || self.edit.is_some()), "`delete` goes without content and without `edit`"),
            (has_template && (has_text || has_files || has_buttons), "`template` goes without other content"),
            (!deletes && !has_content && self.text.is_none(), "missing field `text`"),
            (!deletes && !has_content, "`text` is empty"),
            (has_buttons && !has_text, "`buttons` need a `text` to stand under"),
            (self.text.as_ref().is_some_and(|text| text.len() > TEXT_LIMIT), "`text` is longer than 4 MiB"),
            (mentions.len() > MENTIONS_LIMIT, "more than 100 `mentions`"),
            (mentions.iter().any(|id| id.0.contains(is_markup)), "`mentions` takes bare ids, without `<@` and `>`"),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, fault)| Err(fault))
    }
}
