//! What a request asks of its transaction. It is all local to that, since the connection may be a pooler's.

use sqlx::{AssertSqlSafe, PgConnection, PgPool, PgTransaction};

use super::DbError;
use crate::client::{self, Effect, Enqueued, Streamed};

/// How far a setting reaches.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    Transaction,
    Session,
}

/// Whoever is told that something is done must be able to rely on it, whatever the database's default.
pub async fn commit_durably(db: &mut PgConnection, reach: Reach) -> Result<(), DbError> {
    // Not prepared, for a pooler's sake.
    sqlx::raw_sql(AssertSqlSafe(format!("select {}", durable(reach)))).execute(db).await.map(drop).map_err(DbError)
}

/// Begins a request's transaction, which sees only `tenant`.
pub async fn begin(db: &PgPool, tenant: Option<&str>) -> sqlx::Result<PgTransaction<'static>> {
    let mut transaction = db.begin().await?;
    let statement = format!("select {}, case when $1::text is not null then sendonce.set_tenant($1) end", settings());
    sqlx::query(AssertSqlSafe(statement)).bind(tenant).execute(&mut *transaction).await?;
    Ok(transaction)
}

/// A whole request in one round trip.
pub async fn enqueue_all(pool: &PgPool, effects: &[Effect]) -> client::Result<Vec<Enqueued>> {
    client::enqueue_all_with(pool, effects, &with_settings()).await
}

/// A draft, in one round trip.
pub async fn stream(pool: &PgPool, draft: &Effect) -> client::Result<Streamed> {
    client::stream_with(pool, draft, &with_settings()).await
}

/// Postgres tests a condition that names no column before it makes any row.
fn with_settings() -> String {
    format!(" where (select {} is not null)", settings())
}

/// Requests would use up the pool if they waited for a lock that an app holds, or ran on after their client was answered.
fn settings() -> String {
    let limits = "set_config('lock_timeout', '500ms', true) || set_config('statement_timeout', '30s', true)";
    format!("{limits} || {}", durable(Reach::Transaction))
}

fn durable(reach: Reach) -> String {
    let is_local = reach == Reach::Transaction;
    format!("set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), {is_local})")
}
