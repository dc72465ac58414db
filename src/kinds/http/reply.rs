//! A provider's answer, and what it means where providers agree.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use hyper::{HeaderMap, StatusCode};
use serde::de::DeserializeOwned;

use crate::effect::{Outcome, Scope};

/// A mistake in a reply must not stop a destination for good. If the wait was meant, it is asked for again.
const LONGEST: Duration = Duration::from_secs(24 * 3600);

/// A provider's answer.
pub struct Reply {
    pub status: StatusCode,
    pub(super) headers: HeaderMap,
    /// As much of the body as came in time and was to be kept.
    pub body: Bytes,
    /// Whether that is all of it.
    pub is_whole: bool,
    /// How long the status took to come.
    pub took: Duration,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    /// How long the server says that it leaves an idle connection open.
    pub(super) fn keep_alive(&self) -> Option<Duration> {
        let seconds = self.header("keep-alive")?.split(',').find_map(|word| word.trim().strip_prefix("timeout="))?;
        seconds.parse().ok().map(Duration::from_secs)
    }

    /// The wait that `Retry-After` asks for, in seconds or as a date.
    pub fn retry_after(&self) -> Option<Duration> {
        let text = self.header("retry-after")?;
        match text.parse() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok(),
        }
    }

    /// An unknown outcome, if the status is one that a gateway gives after it has passed the request on.
    ///
    /// Envoy and Heroku answer 503 when the server behind them hangs up. 520 and 524 are Cloudflare's.
    pub fn gateway(&self) -> Option<Outcome> {
        let is_gateways = match self.status.as_u16() {
            503 => self.header("retry-after").is_none(),
            status => matches!(status, 502 | 504 | 520 | 524),
        };
        is_gateways.then(|| Outcome::Unknown(format!("HTTP {}", self.status)))
    }

    /// What the status alone means, when the body is not the provider's: a proxy's page, say, or nothing.
    pub fn unreadable(&self) -> Outcome {
        let reason = format!("HTTP {}, without the provider's answer", self.status);
        match self.status.as_u16() {
            429 => wait(reason, self.retry_after(), Scope::Destination),
            503 if self.gateway().is_none() => wait(reason, self.retry_after(), Scope::Destination),
            400 | 422 => Outcome::Refused(reason),
            413 => Outcome::Undeliverable(reason),
            // A firewall in front of the provider may have taken against this message alone.
            300..=499 => Outcome::Retry(reason),
            _ => Outcome::Unknown(reason),
        }
    }
}

/// A provider's "not now": a pause if it says how long, else a retry with backoff.
pub fn wait(reason: String, wait: Option<Duration>, scope: Scope) -> Outcome {
    match wait.filter(|wait| !wait.is_zero()) {
        Some(wait) => Outcome::Wait { reason, wait: wait.min(LONGEST), scope },
        None => Outcome::Retry(reason),
    }
}

/// A failed attempt, to be tried again no sooner than the provider says.
pub fn retry(reason: String, wait: Option<Duration>) -> Outcome {
    match wait {
        Some(wait) => Outcome::RetryAfter { reason, wait: wait.min(LONGEST) },
        None => Outcome::Retry(reason),
    }
}
