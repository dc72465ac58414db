//! Making a restored database safe to start on.

use sqlx::PgConnection;

use super::DbError;

pub async fn is_in_use(db: &mut PgConnection) -> Result<bool, DbError> {
    let query = "select exists (select from pg_stat_activity
                 where datname = current_database() and application_name in ('sendonce relay', 'sendonce worker'))";
    sqlx::query_scalar(query).fetch_one(db).await.map_err(DbError)
}

/// Locks the effects that may have been sent since the backup, and gives their ids.
pub async fn suspects(db: &mut PgConnection, nothing_lost: bool) -> Result<Vec<i64>, DbError> {
    let query = "select id from sendonce.queue
                 where claim is not null or not $1 and coalesce(due_at <= now(), true) order by id for update";
    sqlx::query_scalar(query).bind(nothing_lost).fetch_all(db).await.map_err(DbError)
}

/// Gives how many are now in doubt. With `nothing_lost`, a destination may yet settle the others.
pub async fn doubt(db: &mut PgConnection, ids: &[i64], nothing_lost: bool) -> Result<i64, DbError> {
    sqlx::query_scalar("select sendonce.doubt($1, $2)")
        .bind(ids)
        .bind(nothing_lost)
        .fetch_one(db)
        .await
        .map_err(DbError)
}

pub async fn set_turns_aside(db: &mut PgConnection) -> Result<i64, DbError> {
    sqlx::query_scalar("select sendonce.set_turns_aside()").fetch_one(db).await.map_err(DbError)
}

pub async fn start_afresh(db: &mut PgConnection) -> Result<(), DbError> {
    sqlx::query("select sendonce.start_afresh()").execute(db).await.map(drop).map_err(DbError)
}
