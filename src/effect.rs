//! The words that every stage shares: keys, states, parts and outcomes.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// Where an effect stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, sqlx::Type)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum State {
    /// Waits for `approve`.
    AwaitingApproval,
    /// Waits for its time, its lane or a worker.
    Pending,
    /// A worker holds a claim on it.
    Sending,
    /// The provider accepted every part.
    Sent,
    /// A part may or may not have been sent, and waits for `resolve`.
    InDoubt,
    /// A part was refused or given up.
    Failed,
    /// Cancelled before anybody got anything.
    Cancelled,
    /// Expired before anybody got anything.
    Expired,
    /// Was in doubt, and an operator chose to leave it.
    Dismissed,
}

impl State {
    /// Every state, the unfinished ones first.
    pub const ALL: [Self; 9] = [
        Self::AwaitingApproval,
        Self::Pending,
        Self::Sending,
        Self::Sent,
        Self::InDoubt,
        Self::Failed,
        Self::Cancelled,
        Self::Expired,
        Self::Dismissed,
    ];
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl FromStr for State {
    type Err = serde::de::value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

/// The shape of a kind's messages, which is all that `enqueue` knows of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    /// Recipients, a subject and a body.
    Mail,
    /// Messages to one recipient share a lane.
    Chat,
    /// Any JSON.
    Webhook,
}

impl Family {
    /// As the database spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Mail => "mail",
            Self::Chat => "chat",
            Self::Webhook => "webhook",
        }
    }
}

/// What a provider accepts or refuses on its own: one recipient of a mail, one piece of a long text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Part {
    /// The recipient's address, `piece 2`, or `message` when there is only one part.
    pub name: String,
    pub state: PartState,
    /// When the first attempt that nobody answered was claimed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unknown_since: Option<DateTime<Utc>>,
    /// A digest of the account which made that attempt: a provider's keys are void under another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub identity: Option<i64>,
    /// Whether `on_doubt = "resend"` has had its one try.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resent: bool,
    /// After a restore: only some of the message may have gone under the effect's key, so a log cannot settle it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub maybe_partly: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "server", schema(value_type = Value, required = false))]
    pub receipt: Option<Receipt>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Where a part stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum PartState {
    #[default]
    Pending,
    /// An attempt went unanswered, and the destination may still settle it.
    Checking,
    /// An attempt went unanswered, and only a late receipt or `resolve` can settle it.
    Unknown,
    Sent,
    Failed,
}

impl fmt::Display for PartState {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// What the provider said on accepting a part, such as `{"id": "..."}`.
pub type Receipt = serde_json::Value;

/// How one attempt on one part ended. Only `Sent`, `Unknown` and `InDoubt` leave room for a delivery.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The provider accepted it.
    Sent(Receipt),
    /// The provider refused it for good, and does not say whose fault that is. The part fails. After a run of these
    /// with no success between, the fault is taken to be the destination's, and the rest of the backlog waits.
    Refused(String),
    /// The provider refused it for good, and blames the recipient or this very message. The part always fails.
    Undeliverable(String),
    /// Like `Refused`, with an answer that is kept as the receipt.
    /// `settles` if that is the provider's answer to every attempt under the key, so that none of them is in doubt.
    Answered { reason: String, receipt: Receipt, settles: bool },
    /// The provider did not take it now: try again, with backoff.
    Retry(String),
    /// Like `Retry`, but no sooner than `wait`.
    RetryAfter { reason: String, wait: Duration },
    /// The provider asked for a pause, which is no failure.
    Wait { reason: String, wait: Duration, scope: Scope },
    /// The destination is down or badly set up, which holds up every tenant. Only for what no message can cause,
    /// such as a failed connection or login.
    Broken(String),
    /// The receiver wants nothing more. The destination is paused, and the effect waits until it is resumed.
    Gone(String),
    /// The request may have left, and no answer says what became of it.
    Unknown(String),
    /// Like `Unknown`, but asking the provider again can settle nothing.
    InDoubt(String),
    /// Nothing was written, through nobody's fault: try again at once.
    Unsent,
}

impl Outcome {
    /// The outcome in words.
    pub fn into_reason(self) -> String {
        match self {
            Self::Refused(reason) | Self::Retry(reason) | Self::Broken(reason) | Self::Unknown(reason) => reason,
            Self::InDoubt(reason) | Self::RetryAfter { reason, .. } | Self::Wait { reason, .. } => reason,
            Self::Undeliverable(reason) | Self::Gone(reason) | Self::Answered { reason, .. } => reason,
            Self::Sent(_) => "sent".into(),
            Self::Unsent => "nothing was written".into(),
        }
    }
}

/// Whom a provider's wait concerns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// This effect, and so its lane.
    Effect,
    /// Everything at the destination.
    Destination,
}

/// The key under which a provider knows a piece of an effect. The first piece goes under the effect's own.
pub fn piece_key(key: Uuid, piece: usize) -> Uuid {
    if piece == 0 {
        return key;
    }
    let digest = Sha256::new().chain_update(key).chain_update((piece as u64).to_be_bytes()).finalize();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|byte| digest[byte])).into_uuid()
}

/// A stable 64-bit digest, for telling things apart without keeping them.
pub fn fingerprint(text: &str) -> i64 {
    let digest = Sha256::digest(text);
    i64::from_be_bytes(std::array::from_fn(|byte| digest[byte]))
}

/// The relay's word to a worker that an effect may go. It proves nothing: only a claim does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[doc(hidden)]
pub struct Hint {
    pub key: Uuid,
    pub id: i64,
    /// The row's version, which grows whenever it re-enters the queue.
    pub version: i32,
    pub destination: i32,
    /// The destination's revision, by which workers notice new settings.
    pub revision: i32,
    /// The message's size in bytes.
    pub size: i32,
    /// A number that is the same for one tenant's effects, by which a worker shares out its slots and memory.
    #[serde(default)]
    pub share: u32,
}
