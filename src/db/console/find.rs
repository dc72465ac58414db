//! What a text from the search box may stand for.

use sqlx::{FromRow, PgConnection};
use uuid::Uuid;

use crate::db::tokens::Caller;

#[derive(Clone, Copy, PartialEq, sqlx::Type, strum::Display)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Sort {
    Key,
    Recipient,
    Tenant,
    Turn,
}

#[derive(FromRow)]
pub struct Match {
    pub sort: Sort,
    pub tenant: String,
    pub name: String,
}

/// `uuids` are those that stand in `text`.
pub async fn matches(db: &mut PgConnection, caller: &Caller, text: &str, uuids: &[Uuid]) -> sqlx::Result<Vec<Match>> {
    let query = sqlx::query_as("select * from sendonce.matches($1, $2, $3)");
    query.bind(text).bind(uuids).bind(caller.hash).fetch_all(db).await
}
