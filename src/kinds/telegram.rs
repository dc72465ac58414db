//! Telegram's Bot API. It neither dedupes nor lets a bot search, so an unanswered send stays in doubt.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::markup::telegram::html;
use super::chat::{Chat, bad, body_of, id_in, receipt};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};

pub const KIND: Kind = Kind {
    name: "telegram",
    family: Family::Chat,
    // Telegram sits out short flood waits before it answers, so a slow success is normal.
    defaults: &[
        ("url", "https://api.telegram.org"),
        ("rate", "30/s"),
        ("rate_per_recipient", "1/s"),
        ("timeout", "60s"),
    ],
    open,
};

/// In code points, without the markup.
const TEXT_LIMIT: usize = 4096;
/// Telegram ignores any further marks, and so loses their links.
const MARKS_LIMIT: usize = 100;
/// Telegram refuses about 9,500 bytes of marks and their addresses.
const MARKUP_LIMIT: usize = 8000;
/// An answer that takes this long comes from a send that was under way. Checking a token is much quicker.
const LATE: Duration = Duration::from_secs(7);
/// A forum's first topic, which Telegram will not have named.
const GENERAL_TOPIC: i64 = 1;
const MOVED_LIMIT: usize = 10_000;

struct Telegram {
    client: Client,
    token: Token,
    /// Groups that became supergroups, and their new ids.
    moved: Mutex<HashMap<i64, i64>>,
    /// Whether the token has sent something since it was last turned away.
    logged_in: AtomicBool,
}

#[derive(Deserialize)]
struct Answer {
    ok: bool,
    #[serde(default)]
    result: Value,
    error_code: Option<u16>,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Value,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token) = (Client::open(settings, net)?, Token::take(settings)?);
    if !token.expose().bytes().all(|byte| byte.is_ascii_alphanumeric() || b":_-".contains(&byte)) {
        return Err(settings.invalid("token", "expected what BotFather gave, such as 123456:ABC-def"));
    }
    Ok(Box::new(Telegram { client, token, moved: Mutex::default(), logged_in: AtomicBool::new(false) }))
}

#[async_trait]
impl Sender for Telegram {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?.without_threads_under_messages();
        let thread = chat.thread.as_ref().map(|id| number("`thread`", id)).transpose()?;
        let reply_to = chat.reply_to.as_ref().map(|id| number("`reply_to`", id)).transpose()?;
        let to = chat_id(&chat.to);
        chat.render(|piece| {
            if piece.spans.len() > MARKS_LIMIT || piece.text.chars().count() > TEXT_LIMIT {
                return None;
            }
            let mut body = json!({"chat_id": to, "link_preview_options": {"is_disabled": true}});
            if piece.spans.is_empty() {
                body["text"] = piece.text.into();
            } else {
                body["text"] = Some(html(piece)).filter(|html| html.len() <= piece.text.len() + MARKUP_LIMIT)?.into();
                body["parse_mode"] = "HTML".into();
            }
            if let Some(thread) = thread.filter(|thread| *thread != GENERAL_TOPIC) {
                body["message_thread_id"] = thread.into();
            }
            if let Some(id) = reply_to.filter(|_| piece.number == 0) {
                body["reply_parameters"] = json!({"message_id": id, "allow_sending_without_reply": true});
            }
            serde_json::to_string(&body).ok()
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let (method, mut body) = match call(parcel) {
            Ok(call) => call,
            Err(reason) => return Prepared::Stopped(Outcome::Refused(reason)),
        };
        let chat = body["chat_id"].as_i64();
        // A message that was posted before the move keeps its place in the old group.
        if let (Action::Post, Some(new)) = (&parcel.action, chat.and_then(|chat| self.moved_to(chat))) {
            body["chat_id"] = new.into();
        }
        let request = self.client.request(Method::POST, &format!("/bot{}/{method}", self.token.expose()));
        let (bytes, was_logged_in) = (body.to_string().into(), self.logged_in.load(Ordering::Relaxed));
        let read = move |reply: Reply| {
            let Some(answer) = reply.json::<Answer>() else { return reply.unreadable() };
            self.logged_in.fetch_or(answer.ok, Ordering::Relaxed);
            match (&parcel.action, answer.result["message_id"].as_i64()) {
                (Action::Post, Some(id)) => {
                    let sent = json!({"id": id, "chat": answer.result["chat"]["id"].as_i64()});
                    Outcome::Sent(receipt(sent, &body["message_thread_id"]))
                }
                (Action::Post, None) if answer.ok => reply.unreadable(),
                (Action::Post, None) => self.refusal(&reply, &answer, chat, was_logged_in),
                (Action::Edit(receipt) | Action::Delete { receipt, .. }, _) => match answer.ok || is_done(&answer) {
                    true => Outcome::Sent(receipt.clone()),
                    false => self.refusal(&reply, &answer, None, was_logged_in),
                },
            }
        };
        self.client.prepare(request, bytes, read).await
    }

    fn edits(&self) -> bool {
        true
    }

    async fn check(&self) -> Result<(), String> {
        let request = self.client.request(Method::GET, &format!("/bot{}/getMe", self.token.expose()));
        let reply = self.client.fetch(request).await.map_err(Outcome::into_reason)?;
        match reply.json::<Answer>() {
            Some(answer) if answer.ok => Ok(()),
            Some(answer) => Err(self.token.quote(&format!("HTTP {}: {}", reply.status.as_u16(), answer.description))),
            None => Err(reply.unreadable().into_reason()),
        }
    }
}

impl Telegram {
    /// What an error means. `chat` is the one to follow if the answer says that it has moved.
    fn refusal(&self, reply: &Reply, answer: &Answer, chat: Option<i64>, was_logged_in: bool) -> Outcome {
        let code = answer.error_code.unwrap_or(reply.status.as_u16());
        let reason = self.token.quote(&format!("HTTP {code}: {}", answer.description));
        let retry_after = answer.parameters["retry_after"].as_u64().map(Duration::from_secs);
        let is_shut_out = code == 401 || answer.description == "Logged out";
        let just_shut_out = is_shut_out && (self.logged_in.swap(false, Ordering::Relaxed) || was_logged_in);
        match (code, chat.zip(answer.parameters["migrate_to_chat_id"].as_i64())) {
            // This is how the API server reports a backend that failed or stayed silent through its own retries.
            (429, _) if retry_after == Some(Duration::from_secs(8)) && reply.took >= LATE => Outcome::Unknown(reason),
            // Telegram does not say whose limit it was, and one busy chat must not hold up the others.
            (429, _) => wait(reason, retry_after.or(reply.retry_after()), Scope::Effect),
            (400, Some((old, new))) => {
                self.note_move(old, new);
                Outcome::Retry(reason)
            }
            // A logout gives these to the sends under way too, whatever became of them.
            _ if just_shut_out || is_shut_out && reply.took >= LATE => Outcome::Unknown(reason),
            _ if is_shut_out || code == 404 => Outcome::Broken(reason),
            (400..=499, _) => Outcome::Refused(reason),
            _ => Outcome::Unknown(reason),
        }
    }

    fn note_move(&self, old: i64, new: i64) {
        let mut moved = self.moved.lock().unwrap();
        if moved.len() >= MOVED_LIMIT {
            moved.clear();
        }
        moved.insert(old, new);
    }

    fn moved_to(&self, chat: i64) -> Option<i64> {
        self.moved.lock().unwrap().get(&chat).copied()
    }
}

/// The method that a parcel calls, and its arguments.
fn call(parcel: &Parcel) -> Result<(&'static str, Value), String> {
    let (method, mut body, receipt) = match &parcel.action {
        Action::Post => return Ok(("sendMessage", body_of(&parcel.payload, &[]))),
        Action::Edit(receipt) => {
            ("editMessageText", body_of(&parcel.payload, &["message_thread_id", "reply_parameters"]), receipt)
        }
        Action::Delete { to, receipt } => ("deleteMessage", json!({"chat_id": chat_id(to)}), receipt),
    };
    body["message_id"] = number("the id of the message to change", &id_in(receipt, "id").unwrap_or_default())?.into();
    if let Some(chat) = receipt["chat"].as_i64() {
        body["chat_id"] = chat.into();
    }
    Ok((method, body))
}

/// Whether an error says that an edit or a deletion has nothing left to do.
fn is_done(answer: &Answer) -> bool {
    let words = answer.description.strip_prefix("Bad Request: ").unwrap_or_default();
    words.starts_with("message is not modified") || words == "message to delete not found"
}

fn chat_id(to: &str) -> Value {
    to.parse::<i64>().map_or_else(|_| json!(to), Value::from)
}

fn number(name: &str, id: &str) -> Result<i64, String> {
    id.parse().map_err(|_| bad(format!("{name} must be a whole number")))
}
