//! How a destination's health is shown.

use std::cmp::Reverse;

use crate::db::status::{Destination, Level, Status, Why};

/// A word for a destination, and its colour.
pub fn health(destination: &Destination, status: &Status) -> (&'static str, &'static str) {
    let why = status.outage.filter(|_| destination.why.level() == Level::Good).unwrap_or(destination.why);
    let word = match why {
        _ if destination.removed => return ("Removed", ""),
        Why::Paused => "Paused",
        Why::Gone => "Gone",
        Why::Down => "Down",
        Why::TenantsDown => "Partly down",
        Why::ProviderWait => "Throttled",
        Why::NoRelay | Why::NoWorker | Why::NoBroker | Why::BrokerBlocked | Why::Failing => "Stopped",
        Why::Hung => "Hung",
        Why::Stalled => "Stuck",
        Why::Slow => "Slow",
        Why::Refusing => "Failing",
        Why::Retrying => "Retrying",
        Why::Rate | Why::Sending | Why::Blocked | Why::Scheduled | Why::AwaitingApproval | Why::Idle => "Up",
    };
    let tone = match why.level() {
        Level::Good => "good",
        Level::Warn => "warn",
        Level::Bad => "bad",
    };
    (word, tone)
}

/// Puts those that are worst off first.
pub fn sort(destinations: &mut [Destination]) {
    destinations.sort_by_key(|destination| Reverse((destination.why.level(), destination.tenant.is_none())));
}
