//! The status message, by which RabbitMQ's management UI can tell how much waits, and why.
//!
//! It holds only counts, the names of shared destinations and our own words. Errors may quote an address.

use std::time::Duration;

use chrono::{DateTime, SubsecRound, Utc};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::broker::StatusQueue;
use crate::db::Session;
use crate::db::status::{self, Destination, Status, Why};
use crate::effect::State;
use crate::reconnect::Reconnect;

const EVERY: Duration = Duration::from_secs(5);
/// A destination moves if it has sent anything within this time.
const LATELY: Duration = Duration::from_secs(15);

#[derive(Serialize)]
struct Message<'a> {
    at: DateTime<Utc>,
    workers: usize,
    destinations: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    name: &'a str,
    kind: &'a str,
    moving: bool,
    why: Why,
    explanation: &'a str,
    due: i64,
    oldest_seconds: Option<u64>,
    sending: i64,
    later: i64,
    sent: i64,
    failed: i64,
    in_doubt: i64,
}

/// Keeps the status message current, for ever.
pub async fn publish(mut session: Session, queue: Option<StatusQueue>) {
    let Some(queue) = queue else { return };
    let mut reconnect = Reconnect::default();
    loop {
        let began = Instant::now();
        match status::read_all(&mut session).await {
            Ok(status) => queue.replace(&Message::of(&status)),
            Err(error) => reconnect.after(&error).await,
        }
        // Counting a long queue must not take much from sending.
        sleep((100 * began.elapsed()).clamp(EVERY, 4 * EVERY)).await;
    }
}

impl<'a> Message<'a> {
    fn of(status: &'a Status) -> Self {
        let entry = |it: &'a Destination| Entry {
            name: &it.name,
            kind: &it.kind,
            moving: it.paused_at.is_none() && it.sent_at.is_some_and(|at| status.age(at) < LATELY),
            why: it.why,
            explanation: &it.explanation,
            due: it.due,
            oldest_seconds: it.due_since.map(|since| status.age(since).as_secs()),
            sending: it.counts.of(State::Sending),
            later: it.later(),
            sent: it.counts.of(State::Sent),
            failed: it.counts.of(State::Failed),
            in_doubt: it.counts.of(State::InDoubt),
        };
        let shared = status.destinations.iter().filter(|it| it.tenant.is_none());
        Self { at: status.at.trunc_subsecs(0), workers: status.workers, destinations: shared.map(entry).collect() }
    }
}
