//! The connections of relay and worker: one for each loop, held for as long as it works.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use sqlx::postgres::{PgArguments, PgConnectOptions, PgRow};
use sqlx::query::Query;
use sqlx::{Decode, Executor, FromRow, PgConnection, Postgres, Row};

use super::DbError;

pub(super) type Statement<'q> = Query<'q, Postgres, PgArguments>;

/// A connection that is made on first use, and again after any error.
pub struct Session {
    options: PgConnectOptions,
    timeout: Duration,
    connection: Option<PgConnection>,
}

impl Session {
    pub fn new(options: &PgConnectOptions, timeout: Duration) -> Self {
        Self { options: options.clone(), timeout, connection: None }
    }

    /// After an error the statement may have committed, or may yet.
    pub(super) async fn rows<T: for<'r> FromRow<'r, PgRow>>(&mut self, statement: Statement<'_>) -> Result<Vec<T>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let mut connection = Box::pin(super::connect(&self.options)).await?;
                tune(&mut connection, self.timeout).await?;
                connection
            }
        };
        let rows = rows(&mut connection, self.timeout, statement).await?;
        self.connection = Some(connection);
        Ok(rows)
    }

    pub(super) async fn row<T: for<'r> FromRow<'r, PgRow>>(&mut self, statement: Statement<'_>) -> Result<T> {
        self.rows(statement).await?.pop().context("Postgres gave no row")
    }
}

/// One field of each row, to be bound as an array.
pub(super) fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

/// Reads a row's columns in order. For rows that come once for each effect: by name, reading costs as much as the query.
pub(super) struct Columns<'r>(&'r PgRow, std::ops::RangeFrom<usize>);

impl<'r> Columns<'r> {
    pub fn of(row: &'r PgRow) -> Self {
        Self(row, 0..)
    }

    pub fn next<T: Decode<'r, Postgres>>(&mut self) -> sqlx::Result<T> {
        self.0.try_get_unchecked(self.1.next().unwrap_or(usize::MAX))
    }
}

/// Runs a statement against the clock: sqlx would wait for ever on a server that has vanished.
pub(super) async fn rows<'c, T: for<'r> FromRow<'r, PgRow>>(
    connection: impl Executor<'c, Database = Postgres>,
    timeout: Duration,
    statement: Statement<'_>,
) -> Result<Vec<T>> {
    let answer = tokio::time::timeout(timeout, statement.fetch_all(connection)).await;
    let rows =
        answer.map_err(|_| anyhow!("Postgres did not answer in {timeout:?}"))?.map_err(DbError).context("Postgres")?;
    Ok(rows.iter().map(T::from_row).collect::<Result<_, _>>()?)
}

/// Sets up a session for the hot loops.
///
/// - Commits are durable whatever the default: a forgotten claim is a duplicate, a forgotten receipt a doubt.
/// - The queue is empty one second and huge the next, so plans are made once and may not depend on its size.
///   Bitmap scans are out as well, because they never mark dead index entries.
/// - Nothing waits long for a lock that an app holds.
pub(super) async fn tune<'c>(connection: impl Executor<'c, Database = Postgres>, timeout: Duration) -> Result<()> {
    const SETTINGS: &str = "
        select set_config(name, value, false) from (values
            ('synchronous_commit', case when current_setting('synchronous_commit') = 'remote_apply' then 'remote_apply' else 'on' end),
            ('default_transaction_isolation', 'read committed'), ('timezone', 'UTC'),
            ('plan_cache_mode', 'force_generic_plan'), ('jit', 'off'), ('max_parallel_workers_per_gather', '0'),
            ('enable_seqscan', 'off'), ('enable_bitmapscan', 'off'), ('enable_hashjoin', 'off'), ('enable_mergejoin', 'off'),
            ('enable_sort', 'off'), ('enable_incremental_sort', 'off'), ('enable_memoize', 'off'),
            ('lock_timeout', '500'), ('statement_timeout', $1), ('idle_session_timeout', '0'), ('tcp_user_timeout', '8000')
        ) s (name, value)";
    let statement = sqlx::query(SETTINGS).bind(timeout.as_millis().to_string());
    rows::<(String,)>(connection, timeout, statement).await.map(drop)
}

/// Refuses a pooler, which would hand the session's settings and locks to other clients.
///
/// A pooler refuses or drops start-up options that it does not know, where Postgres keeps them.
pub async fn ensure_direct(options: &PgConnectOptions) -> Result<()> {
    const REFUSAL: &str =
        "SENDONCE_DATABASE_URL must be a direct connection to Postgres, not to a pooler such as PgBouncer";
    let mut marked = match super::connect(&options.clone().options([("sendonce.direct", "yes")])).await {
        Err(error) if !DbError::passes(&error) => return Err(error.context(REFUSAL)),
        other => other?,
    };
    // Not prepared: a pooler may give each step of a prepared statement to another server.
    let question = sqlx::raw_sql("select where current_setting('sendonce.direct', true) = 'yes'");
    let answer = tokio::time::timeout(super::CONNECT_TIMEOUT, question.fetch_optional(&mut marked)).await;
    let answer = answer.unwrap_or_else(|_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())));
    answer.map_err(DbError).context("Postgres")?.map(drop).context(REFUSAL)
}
