//! WhatsApp's Cloud API. It does not dedupe, but its callbacks name each message, which settles an unanswered send.

mod callbacks;
mod markup;
mod request;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};

use super::chat::{self, File, body_of, receipt, unseen};
use super::http::{Client, Method, Multipart, Reply, Token, wait};
use super::net::Net;
use super::{Family, Kind, Message, Parcel, Prepared, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};
use crate::evidence::callbacks::Source;
use callbacks::Statuses;

pub const KIND: Kind = Kind {
    name: "whatsapp",
    family: Family::Chat,
    defaults: &[
        ("url", "https://graph.facebook.com"),
        ("version", "v23.0"),
        ("rate", "80/s"),
        ("rate_per_recipient", "1/6s"),
    ],
    open,
};

struct WhatsApp {
    client: Client,
    token: Token,
    /// The path of the business's phone number.
    number: String,
    statuses: Option<Statuses>,
}

#[derive(Deserialize)]
struct Failure {
    error: Error,
}

/// The same in a reply and in a callback.
#[derive(Deserialize)]
struct Error {
    code: u32,
    #[serde(default)]
    message: String,
    #[serde(default)]
    error_data: Value,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (version, number): (String, String) = (settings.required("version")?, settings.required("phone_number_id")?);
    if version.strip_prefix('v').is_none_or(|number| number.parse::<f32>().is_err()) {
        return Err(settings.invalid("version", "expected a version of the Graph API, such as v23.0"));
    }
    if number.is_empty() || !number.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(settings.invalid("phone_number_id", "expected Meta's id of the number, which is all digits"));
    }
    let (client, token) = (Client::open(settings, net)?.below(&format!("/{version}")), Token::take(settings)?);
    let (client, statuses) = (client.authorized("Bearer", &token)?, Statuses::take(settings)?);
    Ok(Box::new(WhatsApp { client, token, number: format!("/{number}"), statuses }))
}

#[async_trait]
impl Sender for WhatsApp {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        request::render(message)
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        self.line_up(parcel).await.unwrap_or_else(Prepared::Stopped)
    }

    fn callbacks(&self) -> Option<&dyn Source> {
        self.statuses.as_ref().map(|statuses| statuses as _)
    }

    async fn probe(&self) -> Result<(), String> {
        chat::probe(&self.client, self.client.request(Method::GET, &self.number)).await
    }

    async fn check(&self) -> Result<(), String> {
        let reply = self.client.fetch(self.client.request(Method::GET, &self.number)).await;
        reply.and_then(|reply| self.id_in(&reply, "/id")).map(drop).map_err(Outcome::into_reason)
    }
}

impl WhatsApp {
    async fn line_up<'a>(&'a self, parcel: &'a Parcel) -> Result<Prepared<'a>, Outcome> {
        let mut body = body_of(&parcel.payload, &[]);
        let mut name = None;
        if let Some(file) = File::of(parcel).await.map_err(Outcome::Undeliverable)? {
            request::attach(&mut body, &file, &self.upload(&file).await.map_err(unseen)?);
            name = Some(file.name);
        }
        let read = move |reply| match self.id_in(&reply, "/messages/0/id") {
            Ok(id) => Outcome::Sent(receipt(json!({"id": id}), &Value::Null, name.as_deref())),
            Err(outcome) => outcome,
        };
        let request = self.client.request(Method::POST, &format!("{}/messages", self.number));
        Ok(self.client.prepare(request, body.to_string().into(), read).await)
    }

    /// Gives the file's id. Nobody sees the file until a message names that.
    async fn upload(&self, file: &File) -> Result<String, Outcome> {
        let form = Multipart::new().text("messaging_product", "whatsapp").text("type", &file.content_type);
        let (content_type, body) = form.file("file", &file.name, &file.content_type, &file.content).finish();
        let request = self.client.request(Method::POST, &format!("{}/media", self.number));
        self.id_in(&self.client.fetch_with(request.header("content-type", &content_type), body).await?, "/id")
    }

    /// The id at a JSON pointer in a successful reply.
    fn id_in(&self, reply: &Reply, pointer: &str) -> Result<String, Outcome> {
        let answer = reply.json::<Value>().filter(|_| reply.status.is_success());
        answer.and_then(|answer| Some(answer.pointer(pointer)?.as_str()?.into())).ok_or_else(|| self.refusal(reply))
    }

    /// The code decides, since the status of one and the same error varies.
    fn refusal(&self, reply: &Reply) -> Outcome {
        let Some(Failure { error }) = reply.json().filter(|_| reply.gateway().is_none()) else {
            return reply.unreadable();
        };
        let reason = self.token.quote(&format!("HTTP {}, {error}", reply.status.as_u16()));
        let wait =
            |reason, seconds, scope| wait(reason, reply.retry_after().or(Some(Duration::from_secs(seconds))), scope);
        match error.code {
            130429 => wait(reason, 1, Scope::Destination),
            131056 => wait(reason, 6, Scope::Effect),
            // The limits of the app, of the account, and on a number that people report.
            4 | 80007 | 131048 => wait(reason, 60, Scope::Destination),
            // The token, its permissions, the number or the account.
            0 | 3 | 10 | 33 | 190 | 200..=299 | 368 | 131005 | 131031 | 131042 | 133010 => Outcome::Broken(reason),
            // Meta's own failures.
            1 | 2 | 131000 | 131016 => Outcome::Unknown(reason),
            _ if !reply.status.is_client_error() => Outcome::Unknown(reason),
            // The recipient cannot be reached, or not now, or not with this.
            130472 | 131021 | 131026 | 131030 | 131047 | 131049 | 131050 => Outcome::Undeliverable(reason),
            // The message, its file or its template's parameters.
            131008 | 131009 | 131051 | 131053 | 132000 | 132005 | 132012 => Outcome::Undeliverable(reason),
            _ if reply.status == 429 => wait(reason, 1, Scope::Destination),
            _ => Outcome::Refused(reason),
        }
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "code {}: {}", self.code, self.message)?;
        self.error_data["details"].as_str().map_or(Ok(()), |details| write!(formatter, ": {details}"))
    }
}
