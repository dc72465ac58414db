//! Mail through Resend's API, which remembers an `Idempotency-Key` for a day.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use lettre::message::Mailbox;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};

use super::http::{Client, Method, Reply, Token, wait};
use super::mail::{Attachment, Mail, Senders};
use super::net::Net;
use super::{Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Receipt, Scope};
use crate::evidence::callbacks::resend::Webhook;
use crate::evidence::callbacks::{Source, TAG};

pub const KIND: Kind = Kind {
    name: "resend",
    family: Family::Mail,
    defaults: &[("url", "https://api.resend.com"), ("rate", "2/s"), ("timeout", "2m")],
    open,
};

const DEDUPE_WINDOW: Duration = Duration::from_secs(24 * 3600);
const TO_MAX: usize = 50;

struct Resend {
    client: Client,
    token: Token,
    senders: Senders,
    identity: SecretString,
    webhook: Option<Webhook>,
}

/// The request's body. Resend compares it with the first one under the key, so its fields keep their order.
#[derive(Serialize)]
struct Email<'a> {
    from: String,
    to: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    bcc: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    reply_to: Vec<String>,
    subject: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    html: Option<&'a str>,
    headers: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    attachments: &'a [Attachment<'a>],
    #[serde(skip_serializing_if = "Option::is_none")]
    tags: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct Sent {
    id: String,
}

#[derive(Deserialize)]
struct ErrorBody {
    name: String,
    message: String,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token, senders) = (Client::open(settings, net)?, Token::take(settings)?, Senders::take(settings)?);
    client.dedupes();
    // Keys belong to a team, which a token does not reveal, and another `from` would be another payload.
    let identity = format!("{} {} {}", client.url(), token.expose(), senders.usual()).into();
    let webhook = Webhook::take(settings)?;
    Ok(Box::new(Resend { client: client.authorized("Bearer", &token)?, token, senders, identity, webhook }))
}

#[async_trait]
impl Sender for Resend {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let mut mail = Mail::read(&message.json, &self.senders)?;
        if !(1..=TO_MAX).contains(&mail.to.len()) {
            return Err(format!("Resend takes 1 to {TO_MAX} addresses in `to`, not {}", mail.to.len()));
        }
        mail.headers.insert("Message-ID".into(), mail.message_id(message.key));
        let texts = |mailboxes: &[Mailbox]| mailboxes.iter().map(Mailbox::to_string).collect();
        let email = Email {
            from: mail.from.to_string(),
            to: texts(&mail.to),
            cc: texts(&mail.cc),
            bcc: texts(&mail.bcc),
            reply_to: texts(&mail.reply_to),
            subject: mail.subject.as_deref().ok_or("Resend needs a `subject`")?,
            text: mail.text.as_deref(),
            html: mail.html.as_deref(),
            headers: &mail.headers,
            attachments: &mail.attachments,
            tags: self.webhook.as_ref().map(|_| serde_json::json!([{"name": TAG, "value": message.key}])),
        };
        let mut payload = Vec::with_capacity(message.json.len() + 256);
        serde_json::to_writer(&mut payload, &email).map_err(|error| error.to_string())?;
        Ok(Rendered::Whole(payload.into()))
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let request = self.client.request(Method::POST, "/emails").header("idempotency-key", &parcel.key.to_string());
        self.client.prepare(request, parcel.payload.clone(), |reply| self.read(&reply, parcel)).await
    }

    fn callbacks(&self) -> Option<&dyn Source> {
        Some(self.webhook.as_ref()?)
    }

    fn recovery(&self) -> Recovery {
        Recovery::Dedupe(DEDUPE_WINDOW)
    }

    async fn identity(&self) -> Result<&str, Outcome> {
        Ok(self.identity.expose_secret())
    }

    async fn check(&self) -> Result<(), String> {
        let reply =
            self.client.fetch(self.client.request(Method::GET, "/domains")).await.map_err(Outcome::into_reason)?;
        match reply.json::<ErrorBody>() {
            _ if reply.status.is_success() => Ok(()),
            // A key that may only send is told so, which shows that Resend knows it.
            Some(failure) if failure.name == "restricted_api_key" => Ok(()),
            Some(failure) => Err(self.reason(&reply, &failure)),
            None => Err(reply.unreadable().into_reason()),
        }
    }
}

impl Resend {
    fn read(&self, reply: &Reply, parcel: &Parcel) -> Outcome {
        if let Some(Sent { id }) = reply.json().filter(|_| reply.status.is_success()) {
            return Outcome::Sent(Receipt::from_iter([("id", id)]));
        }
        let Some(failure) = reply.json::<ErrorBody>() else { return reply.unreadable() };
        let reason = self.reason(reply, &failure);
        match (reply.status.as_u16(), failure.name.as_str()) {
            // Resend has had the key with another payload. Repeats would be turned away only until it forgets that.
            (409, "invalid_idempotent_request") => Outcome::InDoubt(reason),
            // With any other 409, the key's first request is still running.
            (200..=299 | 409 | 500.., _) => Outcome::Unknown(reason),
            // A second's wait is the rate limit's, and says nothing of when the quota returns.
            (429, "daily_quota_exceeded" | "monthly_quota_exceeded")
                if reply.retry_after().is_none_or(|wait| wait.as_secs() <= 1) =>
            {
                Outcome::Broken(reason)
            }
            (429, _) => {
                let reset = || reply.header("ratelimit-reset")?.parse().ok().map(Duration::from_secs);
                wait(reason, reply.retry_after().or_else(reset), Scope::Destination)
            }
            (400 | 403, _) if failure.message.starts_with("API key") => Outcome::Broken(reason),
            // A domain that is not verified. One message's choice of sender must not hold up the others.
            (403, "validation_error") if !self.is_from_usual_domain(parcel) => Outcome::Refused(reason),
            (300..=399 | 401..=405, _) => Outcome::Broken(reason),
            (400, "validation_error") | (413 | 422, _) => Outcome::Undeliverable(reason),
            _ => Outcome::Refused(reason),
        }
    }

    fn is_from_usual_domain(&self, parcel: &Parcel) -> bool {
        #[derive(Deserialize)]
        struct Head {
            from: String,
        }
        let from = serde_json::from_slice::<Head>(&parcel.payload).map(|head| head.from).unwrap_or_default();
        let domain = from.trim_end_matches('>').rsplit('@').next().unwrap_or_default();
        domain.eq_ignore_ascii_case(self.senders.usual().email.domain())
    }

    fn reason(&self, reply: &Reply, failure: &ErrorBody) -> String {
        self.token.quote(&format!("HTTP {}, {}: {}", reply.status.as_u16(), failure.name, failure.message))
    }
}
