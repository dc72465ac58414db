//! The barrier's last step: recording how an attempt ended.

use std::sync::Arc;

use super::store::Store;
use crate::db::delivery::Report;

/// Records and logs the report, however long that takes. Gives whether the destination has closed.
///
/// `plain` is [`Loaded::plain`](crate::db::delivery::Loaded::plain).
pub async fn record(store: &Store, destination: &str, report: Report, plain: bool) -> bool {
    let (key, report) = (report.hint.key, Arc::new(report));
    if plain && report.sent_every_part() && store.record_sent(report.clone()).await {
        tracing::debug!(%key, destination, state = "sent", "sent");
        return false;
    }

    let (state, closed) = Box::pin(store.record(report.clone())).await;
    for result in &report.results {
        let (part, outcome) = (result.part + 1, result.outcome);
        match &result.reason {
            Some(reason) => tracing::warn!(%key, destination, part, outcome, state, "{reason}"),
            None => tracing::debug!(%key, destination, part, state, "{outcome}"),
        }
    }
    closed
}
