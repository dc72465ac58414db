//! The chat message, read and checked once for every chat kind.

use std::borrow::Cow;

use serde::Deserialize;
use uuid::Uuid;

use super::id::{Id, Target};
use crate::kinds::{Message, explain};

/// The parser takes some fifty bytes of memory for each mark, and nobody reads this much in a chat.
pub(super) const TEXT_LIMIT: usize = 4 << 20;

/// A chat message. Ids are text here, whether the app wrote them as strings or as numbers.
pub struct Chat<'a> {
    pub to: String,
    pub thread: Option<String>,
    pub reply_to: Option<String>,
    /// Whether `thread` came from a reference to a message that is in no thread.
    thread_is_message: bool,
    pub(super) text: Cow<'a, str>,
    pub(super) format: Format,
    pub(super) key: Uuid,
}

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
}

/// Checks a message whose references have yet to be resolved.
pub(in crate::kinds) fn check(message: &Message) -> Result<(), String> {
    Fields::read(message).map(drop)
}

/// What is wrong with a message, in the words that every chat kind begins with.
pub(in crate::kinds) fn bad(why: impl std::fmt::Display) -> String {
    format!("bad chat message: {why}")
}

impl<'a> Chat<'a> {
    /// Reads a message, or says which field is wrong.
    pub fn read(message: &'a Message) -> Result<Self, String> {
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
        Ok(Self {
            to: fields.to.map(|id| id.0).unwrap_or_default(),
            thread,
            reply_to,
            thread_is_message,
            text: fields.text.unwrap_or_default(),
            format: fields.format.unwrap_or_default(),
            key: message.key,
        })
    }

    /// For a provider whose threads are places of their own: to post under a message there is to reply to it.
    pub(in crate::kinds) fn without_threads_under_messages(mut self) -> Self {
        if self.thread_is_message {
            self.reply_to = self.reply_to.or(self.thread.take());
        }
        self
    }
}

impl<'a> Fields<'a> {
    fn read(message: &'a Message) -> Result<Self, String> {
        // Serde would also read a list, field by field.
        if !message.json.trim_ascii_start().starts_with(b"{") {
            return Err(bad("expected an object with `to` and `text`"));
        }
        let fields: Self = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&message.json))
            .map_err(|error| bad(explain(error)))?;
        fields.check().map_err(bad)?;
        Ok(fields)
    }

    fn check(&self) -> Result<(), &'static str> {
        let changes_a_slot = [&self.edit, &self.delete].iter().any(|target| matches!(target, Some(Target::Slot)));
        if self.to.is_none() && !changes_a_slot {
            return Err("missing field `to`");
        }
        match (&self.text, &self.delete) {
            (None, Some(_)) if self.edit.is_none() => Ok(()),
            (_, Some(_)) => Err("`delete` goes without `text` and `edit`"),
            (None, _) => Err("missing field `text`"),
            (Some(text), _) if text.trim_start().is_empty() => Err("`text` is empty"),
            (Some(text), _) if text.len() > TEXT_LIMIT => Err("`text` is longer than 4 MiB"),
            _ => Ok(()),
        }
    }
}
