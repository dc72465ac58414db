//! How far logs and mailboxes have been read, and which worker reads a mailbox.

use std::time::Duration;

use sqlx::{FromRow, PgExecutor, PgPool};
use uuid::Uuid;

use super::DbError;
use crate::evidence::Bookmark;

pub async fn get(db: impl PgExecutor<'_>, destination: i32, source: &str) -> Result<Option<Bookmark>, DbError> {
    let query = sqlx::query_as("select volume, place from sendonce.bookmarks where destination = $1 and source = $2");
    query.bind(destination).bind(source).fetch_optional(db).await.map_err(DbError)
}

pub async fn set(pool: &PgPool, destination: i32, source: &str, bookmark: Bookmark) -> Result<(), DbError> {
    let statement = sqlx::query(
        "insert into sendonce.bookmarks values ($1, $2, $3, $4)
         on conflict (destination, source) do update set volume = $3, place = $4",
    );
    let statement = statement.bind(destination).bind(source).bind(bookmark.volume).bind(bookmark.place);
    statement.execute(pool).await.map(drop).map_err(DbError)
}

/// Takes or renews the lease on a destination's mailbox. Gives whether `reader` has it.
pub async fn lease(pool: &PgPool, destination: i32, reader: i64, length: Duration) -> Result<bool, DbError> {
    let statement = sqlx::query(
        "insert into sendonce.mailbox_leases as l values ($1, $2, now() + $3) on conflict (destination) do update
         set reader = $2, ends_at = excluded.ends_at where l.reader = $2 or l.ends_at < now()",
    );
    let done = statement.bind(destination).bind(reader).bind(length).execute(pool).await.map_err(DbError)?;
    Ok(done.rows_affected() == 1)
}

/// A destination that may have a mailbox.
#[derive(Clone, PartialEq, Eq, Hash, FromRow)]
pub struct Candidate {
    pub id: i32,
    pub revision: i32,
    pub tenant: Option<String>,
    pub name: String,
    pub token_key: Uuid,
}

pub async fn candidates(pool: &PgPool) -> Result<Vec<Candidate>, DbError> {
    let query = "select id, revision, tenant, name, token_key from sendonce.destinations
                 where kind = 'smtp' and not removed";
    sqlx::query_as(query).fetch_all(pool).await.map_err(DbError)
}
