//! Providers' callbacks, which arrive at `/callbacks/DESTINATION`.

use async_trait::async_trait;
use hyper::{HeaderMap, Method, Uri};
use serde::Deserialize;

use super::Delivery;

/// Reads one provider's callbacks. A kind offers one through `Sender::callbacks`.
#[async_trait]
pub trait Source: Send + Sync {
    /// Verifies a callback, and then reads it. Events about messages that carry no id of ours are left out.
    async fn read(&self, callback: &Callback<'_>) -> Result<Heard, Rejection>;
}

/// A `POST` or a `GET` from anybody.
pub struct Callback<'a> {
    pub method: &'a Method,
    /// The path and the query, as they reached this process.
    pub uri: &'a Uri,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
}

impl<'a> Callback<'a> {
    /// A header without which the callback cannot be verified.
    pub fn header(&self, name: &str) -> Result<&'a str, Rejection> {
        self.headers.get(name).and_then(|value| value.to_str().ok()).ok_or(Rejection::Unverified)
    }

    pub fn json<T: Deserialize<'a>>(&self) -> Result<T, Rejection> {
        serde_json::from_slice(self.body).map_err(|error| Rejection::Malformed(error.to_string()))
    }
}

/// What a verified callback says.
#[derive(Debug, Default, PartialEq)]
pub struct Heard {
    pub deliveries: Vec<Delivery>,
    /// Where the signature does not cover the events: what it does cover. Each counts only once.
    pub nonce: Option<String>,
    /// The reply's text, for a provider that tests the address with a challenge.
    pub answer: String,
}

impl FromIterator<Delivery> for Heard {
    fn from_iter<T: IntoIterator<Item = Delivery>>(deliveries: T) -> Self {
        Self { deliveries: Vec::from_iter(deliveries), ..Self::default() }
    }
}

/// Why a callback changes nothing.
#[derive(Debug, PartialEq)]
pub enum Rejection {
    /// Its signature is missing, wrong or too old.
    Unverified,
    /// It is not what the provider sends.
    Malformed(String),
    /// It could not be verified just now, and the provider should send it again.
    Unavailable(String),
}
