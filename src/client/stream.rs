//! Showing a chat message while it is being written.

use std::fmt;

use serde::Serialize;
use sqlx::{AssertSqlSafe, PgExecutor};
use uuid::Uuid;

use super::enqueue::ensure_bindable;
use super::{Effect, Result};

/// The answer to one draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::FromRow)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Streamed {
    /// The key that the final text will have.
    pub key: Uuid,
    /// Whether the draft was kept.
    pub outcome: DraftOutcome,
}

/// What became of a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum DraftOutcome {
    /// It will be shown, unless a newer one comes first.
    Drafted,
    /// The slot has been enqueued, so no draft changes it any more.
    Final,
    /// It will not be shown, as when its text is blank or its destination cannot edit a message.
    Skipped,
}

impl fmt::Display for DraftOutcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Shows the whole text so far, in one message however often it is called.
/// [`enqueue`](crate::enqueue) of the same turn and slot gives the final text.
///
/// Call it outside the turn's transaction, since a draft shows only once it is committed. Of the effect's options
/// only `tenant` and `lane` apply to drafts. One that needs approval or waits for anything shows none.
pub async fn stream(db: impl PgExecutor<'_>, draft: &Effect) -> Result<Streamed> {
    stream_with(db, draft, "").await
}

/// `clause` is SQL of our own, which ends the statement.
pub(crate) async fn stream_with(db: impl PgExecutor<'_>, draft: &Effect, clause: &str) -> Result<Streamed> {
    ensure_bindable(draft)?;
    // An app may well pass the effect that it is going to enqueue. A blank text is skipped.
    let waits = draft.needs_approval || draft.send_at.is_some() || draft.after.is_some() || draft.instead_of.is_some();
    let statement = format!("select key, outcome from sendonce.stream($1, $2, $3, $4::jsonb, $5, $6){clause}");
    let statement = sqlx::query_as(AssertSqlSafe(statement))
        .bind(&draft.turn)
        .bind(&draft.slot)
        .bind(&draft.destination)
        .bind(if waits { r#"{"text": ""}"# } else { draft.message.get() })
        .bind(&draft.tenant)
        .bind(&draft.lane);
    Ok(statement.fetch_one(db).await?)
}
