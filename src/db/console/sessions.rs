//! Who is signed in. Sessions and tokens are both known by their hashes.

use std::time::Duration;

use sqlx::PgPool;

use crate::db::tokens::Hash;

pub async fn open(db: &PgPool, session: &Hash, token: &Hash, length: Duration) -> sqlx::Result<()> {
    let statement = sqlx::query("select sendonce.open_session($1, $2, $3)");
    statement.bind(session).bind(token).bind(length).execute(db).await.map(drop)
}

/// `None` once the session has ended.
pub async fn token_of(db: &PgPool, session: &Hash) -> sqlx::Result<Option<Hash>> {
    sqlx::query_scalar("select sendonce.token_of_session($1)").bind(session).fetch_one(db).await
}

pub async fn close(db: &PgPool, session: &Hash) -> sqlx::Result<()> {
    sqlx::query("select sendonce.close_session($1)").bind(session).execute(db).await.map(drop)
}
