//! The overview.

use std::cmp::Reverse;

use askama::Template;
use axum::response::Response;

use super::chart::{self, Throughput};
use super::frame::Frame;
use super::response::{Refusal, render};
use super::session::Visit;
use super::tenants::open;
use super::words;
use crate::db::status::{Destination, Status, Why};
use crate::effect::State;

const MOST_DESTINATIONS: usize = 25;
const MOST_TENANTS: usize = 10;
const MOST_AGES: usize = 6;
const MOST_PROBLEMS: usize = 5;

#[derive(Template)]
#[template(path = "overview.html", config = "src/http/console/askama.toml")]
struct OverviewPage {
    frame: Frame,
    throughput: Throughput,
}

/// How long a destination's oldest effect has been due.
struct Age {
    name: String,
    seconds: f64,
    tone: &'static str,
}

impl OverviewPage {
    fn status(&self) -> &Status {
        &self.frame.status
    }

    fn name(&self, destination: &Destination) -> String {
        if self.frame.visit.tenant.is_some() { destination.name.clone() } else { destination.label() }
    }

    fn findable(&self) -> &'static str {
        if self.frame.visit.tenant.is_some() { "A key or a turn" } else { "A key or a tenant" }
    }

    fn troubled(&self) -> Vec<&Destination> {
        self.status().destinations.iter().filter(|destination| health(destination).1 == "bad").collect()
    }

    fn processes(&self) -> [(usize, &'static str); 2] {
        [(self.status().relays, "relay"), (self.status().workers, "worker")]
    }

    fn waiting(&self) -> i64 {
        self.status().counts.of(State::Pending) + self.status().counts.of(State::Sending)
    }

    fn due(&self) -> i64 {
        self.status().destinations.iter().map(|destination| destination.due).sum()
    }

    fn ages(&self) -> Vec<Age> {
        let age = |destination: &Destination| {
            let seconds = self.status().age(destination.due_since?).as_secs_f64();
            let tone = Some(health(destination).1).filter(|tone| *tone != "good").unwrap_or("busy");
            Some(Age { name: self.name(destination), seconds, tone })
        };
        let mut ages: Vec<_> = self.status().destinations.iter().filter_map(age).collect();
        ages.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        ages.truncate(MOST_AGES);
        ages
    }
}

/// A word for a destination, and its colour.
fn health(destination: &Destination) -> (&'static str, &'static str) {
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

pub async fn show(visit: Visit) -> Result<Response, Refusal> {
    let mut frame = Frame::new(visit, "overview").await?;
    frame.status.destinations.sort_by_key(|destination| {
        let tone = health(destination).1;
        Reverse((tone == "bad", tone == "warn", destination.tenant.is_none()))
    });
    Ok(render(&OverviewPage { throughput: Throughput::new(&frame.status.throughput), frame }))
}
