//! SMS through Twilio. It does not dedupe, but its callbacks name each message, which settles an unanswered send.

mod callbacks;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;
use url::form_urlencoded;

use super::chat::{self, Chat, body_of, within};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Family, Kind, Message, Parcel, Prepared, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Scope};
use crate::evidence::callbacks::Source;
use callbacks::Statuses;

/// Twilio queues for each sender's own rate. A second between one person's messages helps them arrive in order.
pub const KIND: Kind = Kind {
    name: "twilio",
    family: Family::Chat,
    defaults: &[("url", "https://api.twilio.com"), ("rate_per_recipient", "1/s")],
    open,
};

const TEXT_LIMIT: usize = 1600;
/// The codes that blame the recipient or the message: no such number, the sender's own, a short code, a premium one,
/// a closed region, opted out, no route, no mobile, too long.
const UNDELIVERABLE: &[u32] = &[21211, 21266, 21265, 21268, 21408, 21610, 21612, 21614, 21617];

struct Twilio {
    client: Client,
    token: Token,
    /// The path of the account.
    account: String,
    /// The field that names the sender, and its value.
    from: (&'static str, String),
    statuses: Option<Statuses>,
}

#[derive(Deserialize)]
struct Answer {
    sid: Option<String>,
    code: Option<u32>,
    message: Option<String>,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (sid, from): (String, String) = (settings.required("account_sid")?, settings.required("from")?);
    if !sid.starts_with("AC") || !sid.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        return Err(settings.invalid("account_sid", "expected the account's SID, which begins with AC"));
    }
    let (client, token) = (Client::open(settings, net)?.below("/2010-04-01"), Token::take(settings)?);
    let client = client.basic(&sid, token.expose())?.with("content-type", "application/x-www-form-urlencoded")?;
    // A sender's name has at most 11 characters, so none is taken for a service.
    let from = (if from.starts_with("MG") && from.len() > 11 { "MessagingServiceSid" } else { "From" }, from);
    let statuses = Statuses::take(settings, &token)?;
    Ok(Box::new(Twilio { client, token, account: format!("/Accounts/{sid}"), from, statuses }))
}

#[async_trait]
impl Sender for Twilio {
    /// All of one person's SMS are one conversation, so `reply_to` has nothing to add.
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?.without_threads()?;
        chat.render(|piece| {
            let text = Some(piece.plain()).filter(|text| within(text, TEXT_LIMIT))?;
            Some(json!({"To": chat.to, "Body": text, "reference": chat.reference(piece.number)}).to_string())
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let piece = body_of(&parcel.payload, &[]);
        let field = |name| piece[name].as_str().unwrap_or_default();
        let form = form_urlencoded::Serializer::new(String::new())
            .extend_pairs([("To", field("To")), (self.from.0, &self.from.1), ("Body", field("Body"))])
            .extend_pairs(self.statuses.iter().map(|statuses| ("StatusCallback", statuses.url(field("reference")))))
            .finish();
        let read = |reply| self.read(&reply).map_or_else(|outcome| outcome, |sid| Outcome::Sent(json!({"id": sid})));
        let request = self.client.request(Method::POST, &format!("{}/Messages.json", self.account));
        self.client.prepare(request, form.into(), read).await
    }

    fn callbacks(&self) -> Option<&dyn Source> {
        self.statuses.as_ref().map(|statuses| statuses as _)
    }

    async fn probe(&self) -> Result<(), String> {
        chat::probe(&self.client, self.client.request(Method::GET, &format!("{}.json", self.account))).await
    }

    async fn check(&self) -> Result<(), String> {
        let reply = self.client.fetch(self.client.request(Method::GET, &format!("{}.json", self.account))).await;
        reply.and_then(|reply| self.read(&reply)).map(drop).map_err(Outcome::into_reason)
    }
}

impl Twilio {
    /// Gives the `sid` of what a reply describes.
    fn read(&self, reply: &Reply) -> Result<String, Outcome> {
        let (code, words) = match reply.json::<Answer>() {
            Some(Answer { sid: Some(sid), .. }) if reply.status.is_success() => return Ok(sid),
            Some(Answer { code: Some(code), message, .. }) if reply.status.is_client_error() => (code, message),
            _ => return Err(reply.unreadable()),
        };
        let status = reply.status.as_u16();
        let reason = self.token.quote(&format!("HTTP {status}, code {code}: {}", words.unwrap_or_default()));
        Err(match status {
            // Too many requests at once, which passes quickly.
            429 => wait(reason, reply.retry_after().or(Some(Duration::from_secs(1))), Scope::Destination),
            // The path names nothing but the account.
            401 | 404 => Outcome::Broken(reason),
            _ if UNDELIVERABLE.contains(&code) => Outcome::Undeliverable(reason),
            _ => Outcome::Refused(reason),
        })
    }
}
