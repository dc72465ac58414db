//! Telegram's Bot API. It neither dedupes nor lets a bot search, so an unanswered send stays in doubt.

mod markup;
mod request;

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::{self, File, receipt};
use super::http::{Client, Method, Multipart, Reply, Request, Token, wait};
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

/// An answer that takes this long comes from a send that was under way. Checking a token is much quicker.
const LATE: Duration = Duration::from_secs(7);
const MOVED_LIMIT: usize = 10_000;
/// How the errors of status 400 begin that blame the chat or this message. Others, such as a frozen bot's, may not.
const UNDELIVERABLE: &[&str] = &[
    "can't parse",
    "CHAT_",
    "chat not found",
    "ENTITIES_TOO_LONG",
    "file ",
    "group chat ",
    "have no rights",
    "inline keyboard button",
    "BUTTON_",
    "message ",
    "need administrator rights",
    "not enough rights",
    "PEER_ID_INVALID",
    "TOPIC_",
    "user not found",
    "USER_IS_BLOCKED",
];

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
        request::render(message)
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        self.line_up(parcel).await.unwrap_or_else(|reason| Prepared::Stopped(Outcome::Undeliverable(reason)))
    }

    fn edits(&self) -> bool {
        true
    }

    async fn probe(&self) -> Result<(), String> {
        chat::probe(&self.client, self.request(Method::GET, "getMe")).await
    }

    async fn check(&self) -> Result<(), String> {
        let reply = self.client.fetch(self.request(Method::GET, "getMe")).await.map_err(Outcome::into_reason)?;
        match reply.json::<Answer>() {
            Some(answer) if answer.ok => Ok(()),
            Some(answer) => Err(self.token.quote(&format!("HTTP {}: {}", reply.status.as_u16(), answer.description))),
            None => Err(reply.unreadable().into_reason()),
        }
    }
}

impl Telegram {
    fn request(&self, method: Method, name: &str) -> Request {
        self.client.request(method, &format!("/bot{}/{name}", self.token.expose()))
    }

    async fn line_up<'a>(&'a self, parcel: &'a Parcel) -> Result<Prepared<'a>, String> {
        let (method, mut body) = request::call(parcel)?;
        let chat = body["chat_id"].as_i64();
        // A message that was posted before the move keeps its place in the old group.
        if let (Action::Post, Some(new)) = (&parcel.action, chat.and_then(|chat| self.moved_to(chat))) {
            body["chat_id"] = new.into();
        }
        let request = self.request(Method::POST, method);
        let (request, bytes, file) = match File::of(parcel).await? {
            None => (request, body.to_string().into(), None),
            Some(file) => {
                let form = body.as_object().into_iter().flatten().fold(Multipart::new(), |form, (name, value)| {
                    form.text(name, &value.as_str().map_or_else(|| value.to_string(), String::from))
                });
                let (content_type, bytes) =
                    form.file("document", &file.name, &file.content_type, &file.content).finish();
                (request.header("content-type", &content_type), bytes, Some(file.name))
            }
        };
        let was_logged_in = self.logged_in.load(Ordering::Relaxed);
        let read = move |reply: Reply| {
            let answer = reply.json::<Answer>().filter(|_| reply.gateway().is_none());
            let Some(answer) = answer else { return reply.unreadable() };
            self.logged_in.fetch_or(answer.ok, Ordering::Relaxed);
            match (&parcel.action, answer.result["message_id"].as_i64()) {
                (Action::Post, Some(id)) => {
                    let sent = json!({"id": id, "chat": answer.result["chat"]["id"].as_i64()});
                    Outcome::Sent(receipt(sent, &body["message_thread_id"], file.as_deref()))
                }
                (Action::Post, None) if answer.ok => reply.unreadable(),
                (Action::Post, None) => self.refusal(&reply, &answer, chat, was_logged_in),
                (Action::Edit(receipt) | Action::Delete { receipt, .. }, _) => match answer.ok || answer.is_done() {
                    true => Outcome::Sent(receipt.clone()),
                    false => self.refusal(&reply, &answer, None, was_logged_in),
                },
            }
        };
        Ok(self.client.prepare(request, bytes, read).await)
    }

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
            (403 | 413, _) if !answer.description.contains("FROZEN") => Outcome::Undeliverable(reason),
            (400, _) if UNDELIVERABLE.iter().any(|start| answer.words().starts_with(start)) => {
                Outcome::Undeliverable(reason)
            }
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

impl Answer {
    /// The description of a bad request. Only its start is read, because the rest may quote the message.
    fn words(&self) -> &str {
        self.description.strip_prefix("Bad Request: ").unwrap_or_default()
    }

    /// Whether an error says that an edit or a deletion has nothing left to do.
    fn is_done(&self) -> bool {
        self.words().starts_with("message is not modified") || self.words() == "message to delete not found"
    }
}
