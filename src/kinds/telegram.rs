//! Telegram's Bot API. It neither dedupes nor lets a bot search, so an unanswered send stays in doubt.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::Chat;
use super::chat::markup::telegram::html;
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Family, Kind, Message, Parcel, Prepared, Rendered, Sender};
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
struct Answer<T> {
    ok: bool,
    result: Option<T>,
    error_code: Option<u16>,
    #[serde(default)]
    description: String,
    #[serde(default)]
    parameters: Value,
}

#[derive(Deserialize)]
struct Sent {
    message_id: i64,
    #[serde(default)]
    chat: Value,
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
        let chat = Chat::read(message)?;
        let number = |field, id: &Option<String>| {
            let number = id.as_deref().map(str::parse::<i64>).transpose();
            number.map_err(|_| format!("bad chat message: `{field}` must be a whole number"))
        };
        let (thread, reply_to) = (number("thread", &chat.thread)?, number("reply_to", &chat.reply_to)?);
        let to = chat.to.parse::<i64>().map_or_else(|_| json!(chat.to), Value::from);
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
            if let Some(thread) = thread {
                body["message_thread_id"] = thread.into();
            }
            if let Some(id) = reply_to.filter(|_| piece.number == 0) {
                body["reply_parameters"] = json!({"message_id": id, "allow_sending_without_reply": true});
            }
            serde_json::to_string(&body).ok()
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let request = self.client.request(Method::POST, &format!("/bot{}/sendMessage", self.token.expose()));
        let body = self.readdress(&parcel.payload).unwrap_or_else(|| parcel.payload.clone());
        let was_logged_in = self.logged_in.load(Ordering::Relaxed);
        self.client.prepare(request, body, move |reply| self.read(&reply, &parcel.payload, was_logged_in)).await
    }

    async fn check(&self) -> Result<(), String> {
        let request = self.client.request(Method::GET, &format!("/bot{}/getMe", self.token.expose()));
        let reply = self.client.fetch(request).await.map_err(Outcome::into_reason)?;
        match reply.json::<Answer<Value>>() {
            Some(answer) if answer.ok => Ok(()),
            Some(answer) => Err(self.token.quote(&format!("HTTP {}: {}", reply.status.as_u16(), answer.description))),
            None => Err(reply.unreadable().into_reason()),
        }
    }
}

impl Telegram {
    fn read(&self, reply: &Reply, payload: &[u8], was_logged_in: bool) -> Outcome {
        let answer = match reply.json::<Answer<Sent>>() {
            Some(Answer { ok: true, result: Some(sent), .. }) => {
                self.logged_in.store(true, Ordering::Relaxed);
                return Outcome::Sent(json!({"id": sent.message_id, "chat": sent.chat["id"].as_i64()}));
            }
            Some(answer) if !answer.ok => answer,
            _ => return reply.unreadable(),
        };
        let code = answer.error_code.unwrap_or(reply.status.as_u16());
        let reason = self.token.quote(&format!("HTTP {code}: {}", answer.description));
        let retry_after = answer.parameters["retry_after"].as_u64().map(Duration::from_secs);
        let is_shut_out = code == 401 || answer.description.contains("Logged out");
        let just_shut_out = is_shut_out && (self.logged_in.swap(false, Ordering::Relaxed) || was_logged_in);
        match (code, answer.parameters["migrate_to_chat_id"].as_i64()) {
            // This is how the API server reports a backend that failed or stayed silent through its own retries.
            (429, _) if retry_after == Some(Duration::from_secs(8)) && reply.took >= LATE => Outcome::Unknown(reason),
            // Telegram does not say whose limit it was, and one busy chat must not hold up the others.
            (429, _) => wait(reason, retry_after.or(reply.retry_after()), Scope::Effect),
            (400, Some(new)) if self.note_move(payload, new).is_some() => Outcome::Retry(reason),
            // A logout gives these to the sends under way too, whatever became of them.
            _ if just_shut_out || is_shut_out && reply.took >= LATE => Outcome::Unknown(reason),
            _ if is_shut_out || code == 404 => Outcome::Broken(reason),
            (400..=499, _) => Outcome::Refused(reason),
            _ => Outcome::Unknown(reason),
        }
    }

    fn note_move(&self, payload: &[u8], new: i64) -> Option<()> {
        let old = serde_json::from_slice::<Value>(payload).ok()?["chat_id"].as_i64()?;
        let mut moved = self.moved.lock().unwrap();
        if moved.len() >= MOVED_LIMIT {
            moved.clear();
        }
        moved.insert(old, new);
        Some(())
    }

    /// The payload with its chat's new id, if it has one.
    fn readdress(&self, payload: &[u8]) -> Option<Bytes> {
        let moved = Some(self.moved.lock().unwrap()).filter(|moved| !moved.is_empty())?;
        let mut body: Value = serde_json::from_slice(payload).ok()?;
        body["chat_id"] = (*moved.get(&body["chat_id"].as_i64()?)?).into();
        Some(body.to_string().into())
    }
}
