//! The barrier's last step: recording how an attempt ended.

use std::sync::Arc;
use std::time::Duration;

use super::store::Store;
use crate::db::attempts::{AttemptRecord, Names};

/// Stores the record, however long that takes, and logs it. Gives whether the destination has closed.
///
/// `plain` is [`Loaded::plain`](crate::db::attempts::Loaded::plain), and `queued_for` is the wait for a slot.
pub async fn record(
    store: &Store,
    destination: &str,
    record: AttemptRecord,
    plain: bool,
    queued_for: Duration,
) -> bool {
    let (key, record) = (record.hint.key, Arc::new(record));
    if plain && record.sent_every_part() && store.record_sent(record.clone(), queued_for).await {
        tracing::debug!(%key, destination, state = "sent", "sent");
        return false;
    }

    let (state, closed, Names { tenant, turn, slot }) = Box::pin(store.record(record.clone())).await;
    for result in &record.results {
        let (part, outcome) = (result.part + 1, result.outcome);
        match &result.reason {
            Some(reason) => tracing::warn!(%key, tenant, turn, slot, destination, part, %outcome, state, "{reason}"),
            None => tracing::debug!(%key, tenant, turn, slot, destination, part, state, "{outcome}"),
        }
    }
    closed
}
