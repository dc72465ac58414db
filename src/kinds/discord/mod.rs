//! Discord, as a bot. It dedupes by nonce for a short while.

mod limits;
mod markup;
mod request;

use std::time::{Duration, Instant};

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::chat::{self, File, body_of, receipt};
use super::http::{Client, Method, Multipart, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};
use limits::Limits;
use request::Call;

pub const KIND: Kind = Kind {
    name: "discord",
    family: Family::Chat,
    // The timeout leaves room for a crash to be noticed and for a second try to end within `NONCE_WINDOW`.
    defaults: &[("url", "https://discord.com"), ("rate", "50/s"), ("rate_per_recipient", "1/s"), ("timeout", "15s")],
    open,
};

/// Discord promises only "a few minutes".
const NONCE_WINDOW: Duration = Duration::from_secs(60);
const UNKNOWN_MESSAGE: u64 = 10008;
/// The codes that blame the channel, the recipient or the message: unknown, too large, closed to the bot,
/// not for text, malformed, archived, locked, or stopped by moderation.
const UNDELIVERABLE: &[u64] = &[
    10003,
    UNKNOWN_MESSAGE,
    40005,
    50001,
    50005,
    50007,
    50008,
    50013,
    50035,
    50083,
    160002,
    160005,
    200000,
    200001,
    240000,
];
const AGENT: &str = concat!("DiscordBot (sendonce, ", env!("CARGO_PKG_VERSION"), ")");

struct Discord {
    client: Client,
    token: Token,
    limits: Limits,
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
    Ok(Box::new(Discord { limits: Limits::new(client.url()), client, token }))
}

#[async_trait]
impl Sender for Discord {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        request::render(message)
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        self.line_up(parcel).await.unwrap_or_else(Prepared::Stopped)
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

    async fn probe(&self) -> Result<(), String> {
        chat::probe(&self.client, self.client.request(Method::GET, "/users/@me")).await
    }

    async fn check(&self) -> Result<(), String> {
        let reply =
            self.client.fetch(self.client.request(Method::GET, "/users/@me")).await.map_err(Outcome::into_reason)?;
        if reply.status.is_success() { Ok(()) } else { Err(self.refusal(&reply).into_reason()) }
    }
}

impl Discord {
    async fn line_up<'a>(&'a self, parcel: &'a Parcel) -> Result<Prepared<'a>, Outcome> {
        let Call { method, route, path, body } = Call::of(parcel).map_err(Outcome::Undeliverable)?;
        self.limits.admit(&route, Instant::now())?;
        let request = self.client.request(method, &path);
        let (request, bytes, file) = match (body, File::of(parcel).await.map_err(Outcome::Undeliverable)?) {
            (Some(mut body), Some(file)) => {
                body["attachments"] = json!([{"id": 0, "filename": file.name}]);
                let form = Multipart::new().text("payload_json", &body.to_string());
                let (content_type, bytes) =
                    form.file("files[0]", &file.name, &file.content_type, &file.content).finish();
                (request.header("content-type", &content_type), bytes, Some(file.name))
            }
            (body, _) => (request, body.map(|body| body.to_string()).unwrap_or_default().into(), None),
        };
        let read = move |reply| {
            self.limits.note(&route, &reply);
            self.read(parcel, &reply, file.as_deref())
        };
        Ok(self.client.prepare(request, bytes, read).await)
    }

    fn read(&self, parcel: &Parcel, reply: &Reply, file: Option<&str>) -> Outcome {
        let (id, code) = reply.json::<Answer>().map_or((None, None), |answer| (answer.id, answer.code));
        let id = id.filter(|_| reply.status.is_success());
        let is_gone = reply.status.is_client_error() && code == Some(UNKNOWN_MESSAGE);
        match &parcel.action {
            Action::Post if id.is_some() => {
                Outcome::Sent(receipt(json!({"id": id}), &body_of(&parcel.payload, &[])["thread"], file))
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
            _ if UNDELIVERABLE.contains(&code) => Outcome::Undeliverable(reason),
            _ => Outcome::Refused(reason),
        }
    }
}
