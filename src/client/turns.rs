//! The SQL functions of turn recovery, one for one. They act for the transaction's tenant.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde_json::value::RawValue;
use sqlx::PgExecutor;
use sqlx::types::Json;
use uuid::Uuid;

use super::Result;

/// The answer to [`begin`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::FromRow)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Begun {
    /// Whether the caller got the turn.
    pub status: Status,
    /// The proof of holding the turn, if it was [`Status::Started`].
    pub token: Option<Uuid>,
}

/// What [`begin`] found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Status {
    /// The turn is the caller's: it was new, or its lease had run out.
    Started,
    /// Somebody else holds it.
    Running,
    /// It is done.
    Finished,
    /// It kept dying, and waits for [`retry`] or [`dismiss`].
    SetAside,
}

/// A turn whose lease ran out, and which is now the caller's.
#[derive(Clone, Debug, Serialize, sqlx::FromRow)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Recovered {
    /// Whose turn it is.
    pub tenant: String,
    /// Its name.
    pub turn: String,
    /// What the first [`begin`] was given.
    #[sqlx(json)]
    #[cfg_attr(feature = "server", schema(value_type = Value))]
    pub input: Box<RawValue>,
    /// The proof of holding it.
    pub token: Uuid,
    /// Which run this is. The first was 1.
    pub attempt: i32,
}

/// How long a turn may go unrenewed, and how often it may be run. A `Duration` alone sets just the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// How long a crash goes unnoticed. A minute by default.
    pub lease: Duration,
    /// The turn is set aside when the lease of this many runs has run out. 5 by default.
    pub max_attempts: i32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { lease: Duration::from_secs(60), max_attempts: 5 }
    }
}

impl From<Duration> for Limits {
    fn from(lease: Duration) -> Self {
        Self { lease, ..Self::default() }
    }
}

/// Records a turn with what is needed to run it again. Commit this before the work starts.
pub async fn begin(
    db: impl PgExecutor<'_>,
    turn: &str,
    input: impl Serialize,
    limits: impl Into<Limits>,
) -> Result<Begun> {
    let Limits { lease, max_attempts } = limits.into();
    let statement =
        sqlx::query_as("select status, token from sendonce.begin_turn($1, $2::jsonb, make_interval(secs => $3), $4)");
    let statement = statement.bind(turn).bind(serde_json::to_string(&input)?).bind(lease.as_secs_f64());
    Ok(statement.bind(max_attempts).fetch_one(db).await?)
}

/// Starts the lease afresh, and gives its end on the database's clock.
pub async fn renew(db: impl PgExecutor<'_>, turn: &str, token: Uuid) -> Result<DateTime<Utc>> {
    Ok(sqlx::query_scalar("select sendonce.renew_turn($1, $2)").bind(turn).bind(token).fetch_one(db).await?)
}

/// Ends the turn. Call it in the transaction that holds the turn's writes, so that a stale run keeps none of them.
pub async fn finish(db: impl PgExecutor<'_>, turn: &str, token: Uuid) -> Result<()> {
    sqlx::query("select sendonce.finish_turn($1, $2)").bind(turn).bind(token).execute(db).await?;
    Ok(())
}

/// Takes over up to `max` turns whose leases ran out. With no tenant set, a role granted `--recover` gets any tenant's.
pub async fn recover(db: impl PgExecutor<'_>, max: i32) -> Result<Vec<Recovered>> {
    let statement = sqlx::query_as("select tenant, turn, input, token, attempt from sendonce.recover_turns($1)");
    Ok(statement.bind(max).fetch_all(db).await?)
}

/// Lets [`recover`] hand out a turn that was set aside. False if there is no such turn.
pub async fn retry(db: impl PgExecutor<'_>, turn: &str) -> Result<bool> {
    Ok(sqlx::query_scalar("select sendonce.retry_turn($1)").bind(turn).fetch_one(db).await?)
}

/// Finishes a turn that was set aside, without running it. False if there is no such turn.
pub async fn dismiss(db: impl PgExecutor<'_>, turn: &str) -> Result<bool> {
    Ok(sqlx::query_scalar("select sendonce.dismiss_turn($1)").bind(turn).fetch_one(db).await?)
}

/// Offers a value under `name`, and gives the first that was committed there. Go on with that one.
pub async fn remember(db: impl PgExecutor<'_>, turn: &str, name: &str, value: impl Serialize) -> Result<Box<RawValue>> {
    let statement = sqlx::query_scalar("select sendonce.remember($1, $2, $3::jsonb)").bind(turn).bind(name);
    let Json(first) = statement.bind(serde_json::to_string(&value)?).fetch_one(db).await?;
    Ok(first)
}

/// Reads what [`remember`] kept.
pub async fn recall(db: impl PgExecutor<'_>, turn: &str, name: &str) -> Result<Option<Box<RawValue>>> {
    let statement = sqlx::query_scalar("select sendonce.recall($1, $2)").bind(turn).bind(name);
    let value: Option<Json<_>> = statement.fetch_one(db).await?;
    Ok(value.map(|Json(value)| value))
}
