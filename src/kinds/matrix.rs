//! Matrix's client-server API. A homeserver dedupes by transaction id, for each device.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use super::chat::markup::matrix::html;
use super::chat::{Chat, Piece, addressed, path_and_body};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};

/// The rate and the window are Synapse's.
pub const KIND: Kind =
    Kind { name: "matrix", family: Family::Chat, defaults: &[("rate", "1/5s"), ("dedupe_window", "24h")], open };

/// Bytes of JSON. An event has 65,536, and the homeserver adds ids, hashes and signatures.
const CONTENT_LIMIT: usize = 60_000;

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
        if !chat.to.starts_with('!') {
            return Err("bad chat message: `to` must be a room's id, which begins with `!`, and not an alias".into());
        }
        let path = format!("/rooms/{}/send/m.room.message/", utf8_percent_encode(&chat.to, NON_ALPHANUMERIC));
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
        let (path, body) = path_and_body(&parcel.payload);
        let read = |reply| match self.read(&reply) {
            Ok(Answer { event_id: Some(id), .. }) => Outcome::Sent(json!({"id": id})),
            Ok(_) => reply.unreadable(),
            Err(outcome) => outcome,
        };
        self.client.prepare(self.client.request(Method::PUT, &format!("{path}{}", parcel.key)), body, read).await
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
