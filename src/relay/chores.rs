//! Periodic jobs. Every relay does these, with or without the lead or a broker.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::db::chores::{self, Flood, Process};
use crate::db::{LEASE, Session};
use crate::reconnect::Reconnect;

/// How soon a time that somebody else has set is noticed.
const TIMER_POLL: Duration = Duration::from_millis(500);
/// How often a standby looks for reviews. The leader need not wait for this: it hears of each as it is asked for.
const REVIEW_POLL: Duration = Duration::from_secs(5);
const DRAFTS_EVERY: Duration = Duration::from_millis(100);
const REAP_EVERY: Duration = Duration::from_secs(1);
const ERASE_EVERY: Duration = Duration::from_secs(3);

/// Promotes what is due and ends what has expired, for ever. `deferred` says that the relay has set a time of its own.
pub async fn keep_time(mut session: Session, deferred: &Notify) {
    let mut reconnect = Reconnect::default();
    let mut flood = Flood::default();
    loop {
        match keep_time_once(&mut session, &mut flood).await {
            Ok(next) => drop(timeout(next.min(TIMER_POLL), deferred.notified()).await),
            Err(error) => reconnect.after(&error).await,
        }
    }
}

async fn keep_time_once(session: &mut Session, flood: &mut Flood) -> Result<Duration> {
    let next = if flood.more { Duration::ZERO } else { chores::advance(session).await? };
    *flood = if next.is_zero() { chores::overtake(session, flood).await? } else { Flood::default() };
    Ok(next)
}

/// Lets go the effects that waited for others, and the streams that have a new draft, for ever.
/// `asked` says that a review is due.
pub async fn unblock(mut session: Session, asked: &Notify) {
    let mut reconnect = Reconnect::default();
    let mut drafts_at = Instant::now();
    loop {
        match unblock_once(&mut session, &mut drafts_at).await {
            Ok(next) => drop(timeout_at(next, asked.notified()).await),
            Err(error) => reconnect.after(&error).await,
        }
    }
}

async fn unblock_once(session: &mut Session, drafts_at: &mut Instant) -> Result<Instant> {
    let next_review = chores::review(session).await?.min(REVIEW_POLL);
    let began = Instant::now();
    if began >= *drafts_at {
        let has_streams = chores::release_drafts(session).await?;
        // That reads every open stream. However many there are, it takes a twentieth of the time at most.
        *drafts_at = began + DRAFTS_EVERY.max(20 * began.elapsed());
        if !has_streams {
            return Ok(began + next_review);
        }
    }
    Ok((began + next_review).min(*drafts_at))
}

/// Erases old messages, updates the counts for `status` and fills the indexes for searches, for ever.
/// Counting a long queue is slow, so no timer waits behind this.
pub async fn tidy(mut session: Session, keep_for: Duration) {
    let mut reconnect = Reconnect::default();
    let mut events_page = 0;
    loop {
        match tidy_once(&mut session, keep_for, &mut events_page).await {
            Ok(pause) => sleep(pause).await,
            Err(error) => reconnect.after(&error).await,
        }
    }
}

/// Gives how long to pause. While much is left to do, this takes a small share of the time, and leaves the rest for
/// sending.
async fn tidy_once(session: &mut Session, keep_for: Duration, events_page: &mut i64) -> Result<Duration> {
    let began = Instant::now();
    let erased =
        chores::erase_old(session, keep_for).await? + chores::erase_old_events(session, keep_for, events_page).await?;
    let more_to_index = chores::fill_indexes(session).await?;
    Ok(match (erased >= 500, more_to_index) {
        (true, _) => 4 * began.elapsed(),
        (false, true) if chores::is_sending(session).await? => 9 * began.elapsed(),
        (false, true) => Duration::ZERO,
        (false, false) => ERASE_EVERY,
    })
}

/// Takes over from dead workers, for ever.
pub async fn reap(session: &mut Session, relay: &Process) {
    let mut reconnect = Reconnect::default();
    let mut contact = None;
    loop {
        match reap_once(session, relay, &mut contact).await {
            Ok(()) => sleep(REAP_EVERY).await,
            Err(error) => {
                contact = None;
                reconnect.after(&error).await;
            }
        }
    }
}

/// An unbroken time, on the database's clock, in which this process has reached it.
struct Contact {
    since: DateTime<Utc>,
    until: DateTime<Utc>,
}

/// A worker's silence counts only while the database could be reached: an outage kills nobody.
async fn reap_once(session: &mut Session, relay: &Process, contact: &mut Option<Contact>) -> Result<()> {
    let (now, is_any_silent) = relay.check_in(session).await?;
    let unbroken = contact.take().filter(|contact| now <= contact.until + 3 * REAP_EVERY);
    let since = unbroken.map_or(now, |contact| contact.since);
    if is_any_silent && since <= now - LEASE {
        let reaped = chores::reap(session, now - LEASE).await?;
        for chores::Reaped { key, state, tenant, turn, slot, destination } in reaped {
            tracing::warn!(
                %key, tenant, turn, slot, destination, %state,
                "took over from a worker that died or froze while sending"
            );
        }
    }
    *contact = Some(Contact { since, until: now });
    Ok(())
}
