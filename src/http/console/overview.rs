//! The overview.

use askama::Template;
use axum::response::Response;

use super::chart::{self, Throughput};
use super::frame::Frame;
use super::health::{self, health};
use super::response::{Refusal, render};
use super::session::Visit;
use super::tenants::open;
use super::words;
use crate::db::status::{Destination, Status};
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

    fn troubled(&self) -> Vec<&Destination> {
        self.status().troubled().collect()
    }

    fn processes(&self) -> [(usize, &'static str); 2] {
        [(self.status().relays, "relay"), (self.status().workers, "worker")]
    }

    fn due(&self) -> i64 {
        self.status().destinations.iter().map(|destination| destination.due).sum()
    }

    fn ages(&self) -> Vec<Age> {
        let age = |destination: &Destination| {
            let seconds = self.status().age(destination.due_since?).as_secs_f64();
            let tone = Some(health(destination, self.status()).1).filter(|tone| *tone != "good").unwrap_or("busy");
            Some(Age { name: self.frame.name_of(destination), seconds, tone })
        };
        let mut ages: Vec<_> = self.status().destinations.iter().filter_map(age).collect();
        ages.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        ages.truncate(MOST_AGES);
        ages
    }
}

pub async fn show(visit: Visit) -> Result<Response, Refusal> {
    let mut frame = Frame::new(visit, "overview").await?;
    health::sort(&mut frame.status.destinations);
    Ok(render(&OverviewPage { throughput: Throughput::new(&frame.status.throughput), frame }))
}
