//! How much is where, and why it waits: one answer for the command, the console and the metrics.

mod why;

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use sqlx::types::Json;

use super::{DbError, LEASE, Session};
use crate::effect::State;
pub use why::{Level, Why};

/// Who asks. All but the owner can ask on the restricted connection.
#[derive(Clone, Copy)]
pub enum Audience<'a> {
    /// About one tenant, or all.
    Owner(Option<&'a str>),
    /// About the transaction's tenant, without shared destinations' errors or processes' names.
    Tenant,
    /// About one tenant or all, for the hash of an operator's token.
    Operator(&'a [u8], Option<&'a str>),
    /// About all, naming no tenant and no error. Each tenant's own destination is called `(own)`.
    Public,
}

/// Effects by state. A state that none was ever in may be left out: use [`Counts::of`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counts(BTreeMap<State, i64>);

impl Counts {
    pub fn of(&self, state: State) -> i64 {
        self.0.get(&state).copied().unwrap_or(0)
    }

    /// Those that are pending or being sent.
    pub fn waiting(&self) -> i64 {
        self.of(State::Pending) + self.of(State::Sending)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// The database's time.
    pub at: DateTime<Utc>,
    /// Set if the queue is too long to count at each question: figures about unfinished effects are then as of this time.
    pub counted_at: Option<DateTime<Utc>>,
    /// Set while anything waits for `sendonce restored`.
    pub held: Option<Held>,
    /// Every state is there.
    pub counts: Counts,
    pub destinations: Vec<Destination>,
    /// Those that most need attention first. For each count, the hundred with the highest are among them.
    pub tenants: Vec<Tenant>,
    pub turns_set_aside: i64,
    /// The last sixty minutes, oldest first. The last is still under way.
    pub throughput: Vec<Minute>,
    /// The live ones.
    pub processes: Vec<Process>,
    pub relays: usize,
    pub workers: usize,
    /// Why nothing at all can be sent, if that is so.
    pub outage: Option<Why>,
    /// No later than this, the oldest open snapshot was taken. Vacuum can clean nothing that is newer.
    pub oldest_snapshot_at: Option<DateTime<Utc>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Destination {
    pub name: String,
    /// `None` if it is shared.
    pub tenant: Option<String>,
    pub kind: String,
    pub removed: bool,
    pub counts: Counts,
    /// These four make up `pending`.
    pub due: i64,
    pub scheduled: i64,
    pub retrying: i64,
    /// Those that wait for another effect, for a stream's text or for `sendonce restored`.
    pub blocked: i64,
    /// Since when work has waited: the oldest effect that is due or in flight, or failing with no success since.
    pub due_since: Option<DateTime<Utc>>,
    /// Since when an effect could have gone, that does not stand in a lane behind one that is retrying.
    #[serde(skip_serializing)]
    free_since: Option<DateTime<Utc>>,
    /// When the next scheduled or retrying effect comes due.
    pub next_at: Option<DateTime<Utc>>,
    /// When an effect last ended.
    pub moved_at: Option<DateTime<Utc>>,
    pub sent_at: Option<DateTime<Utc>>,
    /// When an effect of any tenant last ended, where they share a rate.
    #[serde(skip_serializing)]
    rate_used_at: Option<DateTime<Utc>>,
    /// When the oldest send in flight began.
    pub sending_since: Option<DateTime<Utc>>,
    /// The first failure of any effect that is still being tried.
    #[serde(skip_serializing)]
    failing_since: Option<DateTime<Utc>>,
    /// How many effects have failed or ended in doubt since the last success, up to ten. It is 0 after an hour.
    #[serde(skip_serializing)]
    failures: i64,
    /// How many tenants wait because their own effects keep failing here.
    pub tenants_down: i64,
    pub paused_at: Option<DateTime<Utc>>,
    /// Whether the pause is the receiver's own wish, as with HTTP 410.
    pub gone: bool,
    pub paused_by_tenant: bool,
    pub down_since: Option<DateTime<Utc>>,
    /// The end of the provider's wait, or the next probe while it is down.
    pub wait_until: Option<DateTime<Utc>>,
    pub rate: Option<f64>,
    pub rate_per_recipient: Option<f64>,
    /// The destination's last error, else that of an effect which is failing there.
    pub error: Option<String>,
    #[serde(skip_serializing)]
    effect_error: Option<String>,
    pub why: Why,
    /// `why` in a sentence, without `error`.
    pub explanation: String,
}

/// What may have gone out in a time that the database has forgotten.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Held {
    pub reason: String,
    pub effects: i64,
    pub turns: i64,
}

impl std::fmt::Display for Held {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { reason, effects, turns } = self;
        write!(formatter, "{reason}; held until `sendonce restored` has run: effects {effects}, turns {turns}")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tenant {
    pub tenant: String,
    pub in_doubt: i64,
    pub failed: i64,
    pub awaiting_approval: i64,
    pub waiting: i64,
    pub sent: i64,
    pub turns_set_aside: i64,
}

/// Effects that ended in one minute.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Minute {
    pub minute: DateTime<Utc>,
    pub sent: i64,
    pub unsent: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Process {
    pub role: String,
    pub name: Option<String>,
    pub started_at: DateTime<Utc>,
    pub seen_at: DateTime<Utc>,
    /// `no_broker`, `broker_blocked` or `failing`, if it runs but cannot work.
    pub fault: Option<Why>,
}

/// Commit afterwards: where no relay runs, the first to ask counts a long queue for the others.
pub async fn read(db: &mut PgConnection, audience: Audience<'_>) -> Result<Status, DbError> {
    let restricted = |audience: &'static str, token: Option<&[u8]>, tenant: Option<&str>| {
        let query = sqlx::query_scalar("select jsonb_strip_nulls(sendonce.status($1, $2, $3))");
        query.bind(audience).bind(token.map(Vec::from)).bind(tenant.map(String::from))
    };
    let query = match audience {
        Audience::Owner(tenant) => sqlx::query_scalar("select jsonb_strip_nulls(sendonce.status_of($1))").bind(tenant),
        Audience::Tenant => restricted("tenant", None, None),
        Audience::Operator(hash, tenant) => restricted("operator", Some(hash), tenant),
        Audience::Public => restricted("public", None, None),
    };
    let Json(facts) = query.persistent(false).fetch_one(db).await.map_err(DbError)?;
    Ok(interpret(facts))
}

/// About all tenants, on a relay's session.
pub async fn read_all(session: &mut Session) -> anyhow::Result<Status> {
    let (Json(facts),) = session.row(sqlx::query("select jsonb_strip_nulls(sendonce.status_for_relay())")).await?;
    Ok(interpret(facts))
}

fn interpret(mut status: Status) -> Status {
    for state in State::ALL {
        status.counts.0.entry(state).or_default();
    }
    status.processes.retain(|process| process.seen_at > status.at - LEASE);
    status.relays = status.processes.iter().filter(|process| process.role == "relay").count();
    status.workers = status.processes.len() - status.relays;
    status.outage = status.find_outage();
    let mut destinations = std::mem::take(&mut status.destinations);
    for destination in &mut destinations {
        // A try does not make the backlog any younger: only a success does.
        let unsent_since = destination.failing_since.map(|since| since.max(destination.sent_at.unwrap_or(since)));
        destination.due_since =
            [destination.due_since, destination.sending_since, unsent_since].into_iter().flatten().min();
        (destination.why, destination.explanation) = destination.explain(&status);
        if destination.why.level() != Level::Good {
            destination.error = destination.error.take().or(destination.effect_error.take());
        }
    }
    Status { destinations, ..status }
}
