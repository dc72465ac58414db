//! What a destination's page shows and does. A name means what it does to the current tenant, else the shared one.

use chrono::{DateTime, Utc};
use sqlx::{FromRow, PgConnection};
use uuid::Uuid;

use crate::db::tokens::Caller;
use crate::effect::State;

#[derive(FromRow)]
pub struct RecentError {
    pub key: Uuid,
    pub tenant: String,
    pub state: State,
    pub error: String,
    pub at: DateTime<Utc>,
}

/// Newest first.
pub async fn recent_errors(db: &mut PgConnection, caller: &Caller, name: &str) -> sqlx::Result<Vec<RecentError>> {
    sqlx::query_as("select * from sendonce.recent_errors($1, $2)").bind(name).bind(caller.hash).fetch_all(db).await
}

pub async fn switch(db: &mut PgConnection, caller: &Caller, name: &str, paused: bool) -> sqlx::Result<()> {
    let statement = sqlx::query("select sendonce.switch_destination($1, $2, $3)");
    statement.bind(name).bind(paused).bind(caller.hash).execute(db).await.map(drop)
}
