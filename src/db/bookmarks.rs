//! How far logs and mailboxes have been read.

use sqlx::{PgExecutor, PgPool};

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
