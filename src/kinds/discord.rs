//! Discord, as a bot. It dedupes by nonce for a short while.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::markup::discord::markdown;
use super::chat::{Chat, addressed, bad, body_of, id_in, path_and_body, receipt, within};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};

pub const KIND: Kind = Kind {
    name: "discord",
    family: Family::Chat,
    // The timeout leaves room for a crash to be noticed and for a second try to end within `NONCE_WINDOW`.
    defaults: &[("url", "https://discord.com"), ("rate", "50/s"), ("rate_per_recipient", "1/s"), ("timeout", "15s")],
    open,
};

/// Discord promises only "a few minutes".
const NONCE_WINDOW: Duration = Duration::from_secs(60);
const TEXT_LIMIT: usize = 2000;
const SUPPRESS_EMBEDS: u8 = 4;
const UNKNOWN_MESSAGE: u64 = 10008;
const AGENT: &str = concat!("DiscordBot (sendonce, ", env!("CARGO_PKG_VERSION"), ")");

struct Discord {
    client: Client,
    token: Token,
    /// When each route whose allowance is used up gets a new one. Discord bans an address that earns many 429s.
    used_up: Mutex<HashMap<String, Instant>>,
}

#[derive(Deserialize)]
struct Answer {
    id: Option<String>,
    code: Option<u64>,
    message: Option<String>,
    retry_after: Option<f64>,
    #[serde(default)]
    global: bool,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token) = (Client::open(settings, net)?.below("/api/v10"), Token::take(settings)?);
    let client = client.authorized("Bot", &token)?.with("user-agent", AGENT)?;
    Ok(Box::new(Discord { client, token, used_up: Mutex::default() }))
}

#[async_trait]
impl Sender for Discord {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?.without_threads_under_messages();
        for (name, id) in
            [("`to`", Some(&chat.to)), ("`thread`", chat.thread.as_ref()), ("`reply_to`", chat.reply_to.as_ref())]
        {
            id.map(|id| snowflake(name, id)).transpose()?;
        }
        // A thread is a channel of its own.
        let path = messages_in(chat.thread.as_ref().unwrap_or(&chat.to))?;
        chat.render(|piece| {
            let content = Some(markdown(piece)).filter(|content| within(content, TEXT_LIMIT))?;
            let mut body = json!({
                "content": content,
                // A nonce has at most 25 characters.
                "nonce": BASE64_URL_SAFE_NO_PAD.encode(chat.key(piece)),
                "enforce_nonce": true,
                "allowed_mentions": {"parse": []},
                "flags": SUPPRESS_EMBEDS,
            });
            if let Some(id) = chat.reply_to.as_ref().filter(|_| piece.number == 0) {
                body["message_reference"] = json!({"message_id": id, "fail_if_not_exists": false});
            }
            // For the receipt. It is not sent.
            if let Some(thread) = &chat.thread {
                body["thread"] = thread.as_str().into();
            }
            Some(addressed(&path, &serde_json::to_string(&body).ok()?))
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let Call { method, route, path, body } = match Call::of(parcel) {
            Ok(call) => call,
            Err(reason) => return Prepared::Stopped(Outcome::Refused(reason)),
        };
        let renewal = self.used_up.lock().unwrap().get(&route).copied();
        if let Some(wait) = renewal.and_then(|renewal| renewal.checked_duration_since(Instant::now())) {
            let reason = "the channel's rate limit is used up".into();
            return Prepared::Stopped(Outcome::Wait { reason, wait, scope: Scope::Effect });
        }
        let read = move |reply| {
            self.note_allowance(&route, &reply);
            self.read(parcel, &reply)
        };
        let body = body.map(|body| body.to_string()).unwrap_or_default();
        self.client.prepare(self.client.request(method, &path), body.into(), read).await
    }

    fn edits(&self) -> bool {
        true
    }

    fn recovery(&self) -> Recovery {
        Recovery::Dedupe(NONCE_WINDOW)
    }

    /// A nonce belongs to the bot, whose id is the part of its token that a reset keeps.
    async fn identity(&self) -> Result<&str, Outcome> {
        Ok(self.token.expose().split('.').next().unwrap_or_default())
    }

    async fn check(&self) -> Result<(), String> {
        let reply =
            self.client.fetch(self.client.request(Method::GET, "/users/@me")).await.map_err(Outcome::into_reason)?;
        if reply.status.is_success() { Ok(()) } else { Err(self.refusal(&reply).into_reason()) }
    }
}

impl Discord {
    fn read(&self, parcel: &Parcel, reply: &Reply) -> Outcome {
        let (id, code) = reply.json::<Answer>().map_or((None, None), |answer| (answer.id, answer.code));
        let id = id.filter(|_| reply.status.is_success());
        let is_gone = reply.status.is_client_error() && code == Some(UNKNOWN_MESSAGE);
        match &parcel.action {
            Action::Post if id.is_some() => {
                Outcome::Sent(receipt(json!({"id": id}), &body_of(&parcel.payload, &[])["thread"]))
            }
            // The nonce is known, and somebody has deleted the message that it made.
            Action::Post if is_gone && parcel.is_repeat => Outcome::Sent(json!({"id": null, "deleted": true})),
            Action::Edit(receipt) if id.is_some() => Outcome::Sent(receipt.clone()),
            Action::Delete { receipt, .. } if reply.status == 204 || is_gone => Outcome::Sent(receipt.clone()),
            _ => self.refusal(reply),
        }
    }

    fn refusal(&self, reply: &Reply) -> Outcome {
        let answer = reply.json::<Answer>().filter(|_| reply.status.is_client_error());
        let Some(answer @ Answer { message: Some(words), .. }) = &answer else { return reply.unreadable() };
        let (status, code) = (reply.status.as_u16(), answer.code.unwrap_or(0));
        let reason = self.token.quote(&format!("HTTP {status}, code {code}: {words}"));
        match (status, code) {
            (429, _) => {
                let scope = if answer.global { Scope::Destination } else { Scope::Effect };
                let retry_after = answer.retry_after.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                wait(reason, retry_after.or(reply.retry_after()), scope)
            }
            // Without a code, the address is wrong. 40333 is the firewall in front of Discord.
            (401, _) | (403..=405, 0) | (_, 40333) => Outcome::Broken(reason),
            _ => Outcome::Refused(reason),
        }
    }

    fn note_allowance(&self, route: &str, reply: &Reply) {
        if reply.header("x-ratelimit-remaining") == Some("0")
            && let Some(Ok(seconds @ 0.0..=3600.0)) = reply.header("x-ratelimit-reset-after").map(str::parse)
        {
            let (mut used_up, now) = (self.used_up.lock().unwrap(), Instant::now());
            used_up.retain(|_, renewal| *renewal > now);
            used_up.insert(route.into(), now + Duration::from_secs_f64(seconds));
        }
    }
}

/// The request that a parcel makes.
struct Call {
    method: Method,
    /// What Discord's rate limits count by: the method and the channel.
    route: String,
    path: String,
    body: Option<Value>,
}

impl Call {
    fn of(parcel: &Parcel) -> Result<Self, String> {
        let messages = path_and_body(&parcel.payload).0.into_owned();
        let (method, messages, body, receipt) = match &parcel.action {
            Action::Post => {
                let (route, body) = (format!("POST {messages}"), body_of(&parcel.payload, &["thread"]));
                return Ok(Self { method: Method::POST, route, path: messages, body: Some(body) });
            }
            Action::Edit(receipt) => {
                let body = body_of(&parcel.payload, &["thread", "nonce", "enforce_nonce", "message_reference"]);
                (Method::PATCH, messages, Some(body), receipt)
            }
            Action::Delete { to, receipt } => (Method::DELETE, messages_in(to)?, None, receipt),
        };
        let messages = id_in(receipt, "thread").map_or(Ok(messages), |thread| messages_in(&thread))?;
        let id = id_in(receipt, "id").unwrap_or_default();
        let path = format!("{messages}/{}", snowflake("the id of the message to change", &id)?);
        Ok(Self { route: format!("{method} {messages}"), method, path, body })
    }
}

fn messages_in(channel: &str) -> Result<String, String> {
    Ok(format!("/channels/{}/messages", snowflake("the channel", channel)?))
}

fn snowflake<'a>(name: &str, id: &'a str) -> Result<&'a str, String> {
    let is_snowflake = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit());
    is_snowflake.then_some(id).ok_or_else(|| bad(format!("{name} must be a Discord id, which is all digits")))
}
