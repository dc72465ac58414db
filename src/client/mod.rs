//! The app's side: calls of the SQL functions, on the caller's own connection.

mod arguments;
mod chat;
mod enqueue;
mod error;
mod message;
mod stream;
mod turn;
pub mod turns;
mod wait;

use sqlx::{Acquire, PgExecutor, PgTransaction, Postgres};
use uuid::Uuid;

pub use arguments::{Effect, Priority};
#[cfg(feature = "server")]
pub(crate) use arguments::{duration, parse_time};
pub use chat::{Chat, Slot, Target};
#[cfg(feature = "server")]
pub(crate) use enqueue::enqueue_all_with;
pub use enqueue::{Enqueued, Outcome, enqueue, enqueue_all};
pub use error::{Error, Result};
pub use message::{Attachment, IntoMessage, Mail};
#[cfg(feature = "server")]
pub(crate) use stream::stream_with;
pub use stream::{DraftOutcome, Streamed, stream};
pub use turn::Turn;
pub use wait::{Progress, Waiter};

use crate::effect::State;

/// Begins a transaction that acts for one tenant, and sees only that tenant's rows.
pub async fn begin<'c>(db: impl Acquire<'c, Database = Postgres>, tenant: &str) -> Result<PgTransaction<'c>> {
    let mut transaction = db.begin().await?;
    set_tenant(&mut transaction, tenant).await?;
    Ok(transaction)
}

/// Sets the tenant of a transaction that has already begun, until it ends.
pub async fn set_tenant(transaction: &mut PgTransaction<'_>, tenant: &str) -> Result<()> {
    sqlx::query("select sendonce.set_tenant($1)").bind(tenant).execute(&mut **transaction).await?;
    Ok(())
}

/// Where an effect stands. `None` if the current tenant has no such key.
pub async fn state(db: impl PgExecutor<'_>, key: Uuid) -> Result<Option<State>> {
    Ok(sqlx::query_scalar("select state from sendonce.effects where key = $1").bind(key).fetch_optional(db).await?)
}

/// Cancels an effect unless it is too late, and gives the resulting state. `None` if the tenant has no such key.
pub async fn cancel(db: impl PgExecutor<'_>, key: Uuid) -> Result<Option<State>> {
    Ok(sqlx::query_scalar("select sendonce.cancel($1)").bind(key).fetch_one(db).await?)
}

/// Like [`cancel`], and the effect's history says who did it.
pub async fn cancel_by(db: impl PgExecutor<'_>, key: Uuid, by: &str) -> Result<Option<State>> {
    Ok(sqlx::query_scalar("select sendonce.cancel($1, $2)").bind(key).bind(by).fetch_one(db).await?)
}

/// Lets an effect that awaits approval go, and gives the resulting state. `None` if the tenant has no such key.
pub async fn approve(db: impl PgExecutor<'_>, key: Uuid, by: &str) -> Result<Option<State>> {
    Ok(sqlx::query_scalar("select sendonce.approve($1, $2)").bind(key).bind(by).fetch_one(db).await?)
}
