//! Statements that time calls for, and the list of live processes.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use uuid::Uuid;

use super::{LEASE, Session};
use crate::effect::State;

/// A relay or a worker, as `sendonce.processes` lists it.
pub struct Process {
    pub id: i64,
    role: &'static str,
    name: String,
}

impl Process {
    pub fn new(role: &'static str, name: &str) -> Self {
        Self { id: random_id(), role, name: name.into() }
    }

    /// Lists the process, or shows that it is still there. Gives the database's time, and whether any other process
    /// has let its lease run out.
    pub async fn check_in(&self, session: &mut Session) -> Result<(DateTime<Utc>, bool)> {
        let statement = sqlx::query(
            "insert into sendonce.processes (id, role, name) select $1, $2, $3 from sendonce.ensure_schema()
             on conflict (id) do update set seen_at = now()
             returning now(), exists (select from sendonce.processes where seen_at < now() - $4 and not reaped)",
        );
        session.row(statement.bind(self.id).bind(self.role).bind(&self.name).bind(LEASE)).await
    }

    /// For a process that holds no claim.
    pub async fn check_out(&self, session: &mut Session) -> Result<()> {
        session
            .rows::<()>(sqlx::query("delete from sendonce.processes where id = $1 and not dead").bind(self.id))
            .await
            .map(drop)
    }
}

pub fn random_id() -> i64 {
    let (high, low) = Uuid::new_v4().as_u64_pair();
    (high ^ low) as i64
}

/// Promotes what is due and ends what has expired. Gives how long until there is more.
pub async fn advance(session: &mut Session) -> Result<Duration> {
    time_until_more(session, "select extract(epoch from sendonce.advance())::float8").await
}

/// How far `sendonce.overtake` has read through a flood.
#[derive(Default, sqlx::FromRow)]
pub struct Flood {
    after_due: Option<DateTime<Utc>>,
    after_id: Option<i64>,
    flooding: Vec<String>,
    is_flood: bool,
    /// Whether there is more to read at once.
    pub more: bool,
}

/// If a flood has come due, makes ready what other tenants have due behind it.
pub async fn overtake(session: &mut Session, flood: &Flood) -> Result<Flood> {
    let statement = sqlx::query("select * from sendonce.overtake($1, $2, $3)");
    let flood: Flood = session.row(statement.bind(flood.after_due).bind(flood.after_id).bind(&flood.flooding)).await?;
    Ok(if flood.is_flood { flood } else { Flood::default() })
}

/// Removes old events from some pages, and moves `page` on. Gives how many.
pub async fn erase_old_events(session: &mut Session, keep_for: Duration, page: &mut i64) -> Result<i32> {
    let statement = sqlx::query("select * from sendonce.erase_old_events(make_interval(secs => $1), $2)");
    let erased;
    (*page, erased) = session.row(statement.bind(keep_for.as_secs_f64()).bind(*page)).await?;
    Ok(erased)
}

/// Reviews some of the effects that wait for others. Gives how long until there are more.
pub async fn review(session: &mut Session) -> Result<Duration> {
    time_until_more(session, "select extract(epoch from sendonce.review())::float8").await
}

/// Lets streams show their new drafts. Gives whether any stream is open.
pub async fn release_drafts(session: &mut Session) -> Result<bool> {
    Ok(session.row::<(_,)>(sqlx::query("select sendonce.release_drafts()")).await?.0)
}

async fn time_until_more(session: &mut Session, sql: &'static str) -> Result<Duration> {
    let (seconds,) = session.row(sqlx::query(sql)).await?;
    Ok(Duration::try_from_secs_f64(seconds)?)
}

/// Ends the attempts of workers that were last seen before `cutoff`.
pub async fn reap(session: &mut Session, cutoff: DateTime<Utc>) -> Result<Vec<Reaped>> {
    let statement = sqlx::query(
        "select r.key, r.state, l.* from sendonce.reap($1) r,
         lateral (select tenant, turn, slot, destination from sendonce.ledger where key = r.key offset 0) l",
    );
    session.rows(statement.bind(cutoff)).await
}

#[derive(sqlx::FromRow)]
pub struct Reaped {
    pub key: Uuid,
    pub state: State,
    pub tenant: String,
    pub turn: String,
    pub slot: String,
    pub destination: String,
}

/// Erases one batch, and gives its size. The books for `status` are kept in the same round trip.
pub async fn erase_old(session: &mut Session, keep_for: Duration) -> Result<i32> {
    let statement = sqlx::query(
        "select sendonce.erase_old(make_interval(secs => $1))
         from sendonce.tally(), sendonce.erase_old_breakers(), sendonce.tidy_streams()",
    )
    .bind(keep_for.as_secs_f64());
    Ok(session.row::<(_,)>(statement).await?.0)
}

/// Takes the indexes of recipients and destinations one step further. Gives whether there is more to do at once.
pub async fn fill_indexes(session: &mut Session) -> Result<bool> {
    Ok(session.row::<(_,)>(sqlx::query("select sendonce.fill_indexes()")).await?.0)
}

/// Whether any effect has ended in the last second.
pub async fn is_sending(session: &mut Session) -> Result<bool> {
    let statement = "select exists (select from sendonce.tally_log where at > now() - interval '1 second')";
    Ok(session.row::<(_,)>(sqlx::query(statement)).await?.0)
}
