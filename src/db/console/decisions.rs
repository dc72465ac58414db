//! An action on some of the current tenant's effects, which is proposed, and then carried out once.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use sqlx::types::Json;
use sqlx::{FromRow, PgConnection};
use uuid::Uuid;

use crate::db::effects::{Acted, Action};

#[derive(FromRow)]
pub struct Proposal {
    pub action: Action,
    /// When the person saw the effects. One that has ended again since then is skipped.
    pub as_of: DateTime<Utc>,
    pub keys: Vec<Uuid>,
    /// How many of those chosen the action does not apply to, by reason.
    #[sqlx(json)]
    pub left_out: BTreeMap<String, usize>,
    /// How many more were chosen than one decision takes.
    pub left_over: i32,
}

#[derive(FromRow)]
pub struct Decision {
    #[sqlx(flatten)]
    pub proposal: Proposal,
    /// `None` until it has been carried out.
    pub results: Option<Json<Vec<Acted>>>,
}

/// Each key, and why `action` could not be done to it just now.
pub async fn obstacles(
    db: &mut PgConnection,
    keys: &[Uuid],
    action: Action,
    as_of: DateTime<Utc>,
) -> sqlx::Result<Vec<(Uuid, Option<String>)>> {
    let query = sqlx::query_as("select * from sendonce.obstacles($1, $2, $3)");
    query.bind(keys).bind(action).bind(as_of).fetch_all(db).await
}

pub async fn propose(db: &mut PgConnection, proposal: &Proposal) -> sqlx::Result<Uuid> {
    let Proposal { action, as_of, keys, left_out, left_over } = proposal;
    let statement = sqlx::query_scalar("select sendonce.propose($1, $2, $3, $4, $5)");
    statement.bind(action).bind(keys).bind(as_of).bind(Json(left_out)).bind(left_over).fetch_one(db).await
}

pub async fn get(db: &mut PgConnection, id: Uuid) -> sqlx::Result<Option<Decision>> {
    let query = "select action, as_of, keys, left_out, left_over, results from sendonce.decisions where id = $1";
    sqlx::query_as(query).bind(id).fetch_optional(db).await
}

pub async fn carry_out(db: &mut PgConnection, id: Uuid, by: &str) -> sqlx::Result<()> {
    sqlx::query("select sendonce.carry_out($1, $2)").bind(id).bind(by).execute(db).await.map(drop)
}
