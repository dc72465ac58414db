//! Postmark's webhooks. They are not signed, but carry the login that stands in the webhook's URL.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::{DateTime, Utc};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::Value;

use super::{Callback, Heard, Provider, Rejection, SECRET, Source, tagged};
use crate::evidence::{Delivery, Status, is_same};

pub const PROVIDER: Provider = Provider {
    header: "X-PM-Metadata-sendonce",
    tag: |key, _| Ok(key.to_string()),
    open: |settings, _| Ok(Box::new(Postmark(settings.secret(SECRET)?))),
};

/// The password, alone or after its `user:`.
struct Postmark(SecretString);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Event {
    record_type: String,
    r#type: Option<String>,
    #[serde(default)]
    metadata: Value,
    recipient: Option<String>,
    email: Option<String>,
    details: Option<String>,
    #[serde(alias = "DeliveredAt", alias = "BouncedAt")]
    received_at: Option<DateTime<Utc>>,
}

#[async_trait]
impl Source for Postmark {
    async fn read(&self, callback: &Callback<'_>) -> Result<Heard, Rejection> {
        let login = callback.header("authorization")?.strip_prefix("Basic ");
        let login = login.and_then(|login| String::from_utf8(BASE64_STANDARD.decode(login).ok()?).ok());
        let (login, secret) = (login.ok_or(Rejection::Unverified)?, self.0.expose_secret());
        if !is_same(&login, secret) && !login.split_once(':').is_some_and(|(_, password)| is_same(password, secret)) {
            return Err(Rejection::Unverified);
        }
        Ok(callback.json::<Event>()?.delivery().into_iter().collect())
    }
}

impl Event {
    fn delivery(self) -> Option<Delivery> {
        let kind = self.r#type.as_deref().unwrap_or_default();
        let status = match (self.record_type.as_str(), kind) {
            ("Delivery", _) => Status::Delivered,
            ("Open", _) => Status::Read,
            ("SpamComplaint", _) | ("Bounce", "SpamComplaint") => Status::Complained,
            ("Bounce", "Transient" | "DnsError") => Status::Deferred,
            // Postmark files every answer from a machine as a bounce.
            ("Bounce", "AutoResponder" | "AddressChange" | "ChallengeVerification" | "OpenRelayTest") => return None,
            ("Bounce", "Subscribe" | "Unsubscribe" | "Unknown") => return None,
            ("Bounce", _) => Status::Bounced,
            _ => return None,
        };
        Some(Delivery {
            recipient: self.recipient.or(self.email),
            hard: matches!(kind, "HardBounce" | "BadEmailAddress"),
            at: self.received_at,
            detail: self.details,
            ..Delivery::new(tagged(&self.metadata)?, status)
        })
    }
}
