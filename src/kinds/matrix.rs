//! Matrix's client-server API. A homeserver dedupes by transaction id, for each device.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::chat::markup::matrix::html;
use super::chat::{Chat, Piece, addressed, bad, body_of, id_in, path_and_body, receipt};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};

/// The rate and the window are Synapse's.
pub const KIND: Kind =
    Kind { name: "matrix", family: Family::Chat, defaults: &[("rate", "1/5s"), ("dedupe_window", "24h")], open };

/// Bytes of JSON. An event has 65,536, and the homeserver adds ids, hashes and signatures.
const CONTENT_LIMIT: usize = 60_000;
/// An edit also carries its text for clients that know no edits. This much of it fits beside the longest content.
const FALLBACK_LIMIT: usize = 150;

struct Matrix {
    client: Client,
    token: Token,
    dedupe_window: Duration,
    /// The token's user and device, which never change.
    identity: OnceCell<String>,
}

#[derive(Deserialize)]
struct Answer {
    event_id: Option<String>,
    user_id: Option<String>,
    device_id: Option<String>,
    errcode: Option<String>,
    error: Option<String>,
    retry_after_ms: Option<u64>,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token) = (Client::open(settings, net)?.below("/_matrix/client/v3"), Token::take(settings)?);
    let (client, dedupe_window) = (client.authorized("Bearer", &token)?, settings.duration("dedupe_window")?);
    Ok(Box::new(Matrix { client, token, dedupe_window, identity: OnceCell::new() }))
}

#[async_trait]
impl Sender for Matrix {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?;
        let path = format!("{}/send/m.room.message/", room(&chat.to)?);
        chat.render(|piece| {
            // With `m.mentions` present and empty, `@room` and names in the text notify nobody.
            let mut content = json!({"msgtype": "m.text", "body": piece.plain(), "m.mentions": {}});
            if !piece.spans.is_empty() {
                content["format"] = "org.matrix.custom.html".into();
                content["formatted_body"] = html(piece).into();
            }
            if let Some(relation) = relation(&chat, piece) {
                content["m.relates_to"] = relation;
            }
            let body = serde_json::to_string(&content).ok()?;
            (body.len() <= CONTENT_LIMIT).then(|| addressed(&path, &body))
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let (path, body) = match call(parcel) {
            Ok(call) => call,
            Err(reason) => return Prepared::Stopped(Outcome::Refused(reason)),
        };
        let (request, bytes) = (self.client.request(Method::PUT, &format!("{path}{}", parcel.key)), body.to_string());
        let read = move |reply| match (self.read(&reply), &parcel.action) {
            (Ok(Answer { event_id: Some(id), .. }), Action::Post) => {
                Outcome::Sent(receipt(json!({"id": id}), &body["m.relates_to"]["event_id"]))
            }
            // Later edits must name the original event, not this one.
            (Ok(Answer { event_id: Some(_), .. }), Action::Edit(receipt) | Action::Delete { receipt, .. }) => {
                Outcome::Sent(receipt.clone())
            }
            (Ok(_), _) => reply.unreadable(),
            (Err(outcome), _) => outcome,
        };
        self.client.prepare(request, bytes.into(), read).await
    }

    fn edits(&self) -> bool {
        true
    }

    fn recovery(&self) -> Recovery {
        if self.dedupe_window.is_zero() { Recovery::None } else { Recovery::Dedupe(self.dedupe_window) }
    }

    async fn identity(&self) -> Result<&str, Outcome> {
        self.identity.get_or_try_init(|| Box::pin(self.who_am_i())).await.map(String::as_str)
    }

    async fn check(&self) -> Result<(), String> {
        self.who_am_i().await.map(drop).map_err(Outcome::into_reason)
    }
}

impl Matrix {
    async fn who_am_i(&self) -> Result<String, Outcome> {
        let reply = self.client.fetch(self.client.request(Method::GET, "/account/whoami")).await?;
        match self.read(&reply) {
            Ok(Answer { user_id: Some(user), device_id: Some(device), .. }) => Ok(format!("{user} {device}")),
            Ok(Answer { user_id: Some(user), .. }) if self.dedupe_window.is_zero() => Ok(user),
            // Synapse keeps such a token's transaction ids only in memory, so a restart would forget them.
            Ok(Answer { user_id: Some(_), .. }) => Err(Outcome::Broken(
                "the token has no device, so the homeserver may forget what it sent: \
                 use a token from a login, or set dedupe_window = \"0s\""
                    .into(),
            )),
            Err(wait @ Outcome::Wait { .. }) => Err(wait),
            // No message has been offered yet, so none is refused or unknown.
            Err(other) => Err(Outcome::Broken(other.into_reason())),
            Ok(_) => Err(Outcome::Broken(reply.unreadable().into_reason())),
        }
    }

    fn read(&self, reply: &Reply) -> Result<Answer, Outcome> {
        let (code, words, retry_after_ms) = match reply.json::<Answer>() {
            Some(answer) if reply.status.is_success() => return Ok(answer),
            Some(Answer { errcode: Some(code), error, retry_after_ms, .. }) => (code, error, retry_after_ms),
            _ => return Err(reply.unreadable()),
        };
        let status = reply.status.as_u16();
        let reason = self.token.quote(&format!("HTTP {status}, {code}: {}", words.unwrap_or_default()));
        Err(match (status, &*code) {
            // The limit is the user's, whatever the room. The header is rounded up to whole seconds.
            (429, _) => {
                wait(reason, retry_after_ms.map(Duration::from_millis).or(reply.retry_after()), Scope::Destination)
            }
            (500.., _) => Outcome::Unknown(reason),
            (401, _) | (_, "M_UNRECOGNIZED" | "M_CONSENT_NOT_GIVEN" | "M_RESOURCE_LIMIT_EXCEEDED") => {
                Outcome::Broken(reason)
            }
            (_, "M_USER_DEACTIVATED" | "M_USER_SUSPENDED" | "M_USER_LIMIT_EXCEEDED") => Outcome::Broken(reason),
            _ => Outcome::Refused(reason),
        })
    }
}

/// The path of a parcel's request, up to its transaction id, and the body.
fn call(parcel: &Parcel) -> Result<(String, Value), String> {
    let path = path_and_body(&parcel.payload).0.into_owned();
    let event = |receipt| id_in(receipt, "id").ok_or_else(|| bad("the message to change has no known id"));
    Ok(match &parcel.action {
        Action::Post => (path, body_of(&parcel.payload, &[])),
        Action::Edit(receipt) => {
            let content = body_of(&parcel.payload, &["m.relates_to"]);
            let text = content["body"].as_str().unwrap_or_default();
            let (shown, rest) = text.split_at(text.floor_char_boundary(FALLBACK_LIMIT));
            let edit = json!({
                "msgtype": "m.text",
                "body": format!("* {shown}{}", if rest.is_empty() { "" } else { "…" }),
                "m.mentions": {},
                "m.new_content": content,
                "m.relates_to": {"rel_type": "m.replace", "event_id": event(receipt)?},
            });
            (path, edit)
        }
        Action::Delete { to, receipt } => {
            (format!("{}/redact/{}/", room(to)?, utf8_percent_encode(&event(receipt)?, NON_ALPHANUMERIC)), json!({}))
        }
    })
}

fn room(id: &str) -> Result<String, String> {
    match id.starts_with('!') {
        true => Ok(format!("/rooms/{}", utf8_percent_encode(id, NON_ALPHANUMERIC))),
        false => Err(bad("`to` must be a room's id, which begins with `!`, and not an alias")),
    }
}

/// Every piece is in the thread, and only the first is a reply.
fn relation(chat: &Chat, piece: &Piece) -> Option<Value> {
    let reply_to = chat.reply_to.as_ref().filter(|_| piece.number == 0);
    let mut relation = json!({"m.in_reply_to": {"event_id": reply_to.or(chat.thread.as_ref())?}});
    if let Some(root) = &chat.thread {
        relation["rel_type"] = "m.thread".into();
        relation["event_id"] = root.as_str().into();
        relation["is_falling_back"] = reply_to.is_none().into();
    }
    Some(relation)
}
