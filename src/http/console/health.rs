//! How a destination's health is shown.

use std::cmp::Reverse;

use crate::db::status::{Destination, Why};

/// A word for a destination, and its colour.
pub fn health(destination: &Destination) -> (&'static str, &'static str) {
    match destination.why {
        _ if destination.removed => ("Removed", ""),
        Why::Down => ("Down", "bad"),
        Why::NoRelay | Why::NoWorker | Why::Stalled => ("Stuck", "bad"),
        Why::Paused => ("Paused", "warn"),
        Why::ProviderWait => ("Throttled", "warn"),
        Why::Retrying => ("Retrying", "warn"),
        Why::Rate | Why::Sending | Why::Scheduled | Why::AwaitingApproval | Why::Idle => ("Up", "good"),
    }
}

/// Puts those that are worst off first.
pub fn sort(destinations: &mut [Destination]) {
    destinations.sort_by_key(|destination| {
        let tone = health(destination).1;
        Reverse((tone == "bad", tone == "warn", destination.tenant.is_none()))
    });
}
