//! The list of destinations, and each one's page.

use askama::Template;
use axum::extract::Path;
use axum::response::Response;

use super::frame::Frame;
use super::health::{self, health};
use super::response::{Refusal, missing, render};
use super::session::Visit;
use super::{chart, words};
use crate::db::console::destinations::{self, RecentError};
use crate::db::request;
use crate::db::status::Destination;
use crate::effect::State;

const MOST: usize = 500;

#[derive(Template)]
#[template(path = "destinations.html", config = "src/http/console/askama.toml")]
struct ListPage {
    frame: Frame,
}

pub async fn list(visit: Visit) -> Result<Response, Refusal> {
    let mut frame = Frame::new(visit, "destinations").await?;
    health::sort(&mut frame.status.destinations);
    Ok(render(&ListPage { frame }))
}

#[derive(Template)]
#[template(path = "destination.html", config = "src/http/console/askama.toml")]
struct DestinationPage {
    frame: Frame,
    destination: Destination,
    errors: Vec<RecentError>,
}

impl DestinationPage {
    fn list(&self, state: &str) -> String {
        self.frame.visit.link("/effects", &[("state", state), ("destination", &self.destination.name)])
    }
}

pub async fn show(visit: Visit, Path(name): Path<String>) -> Result<Response, Refusal> {
    let frame = Frame::new(visit, "destinations").await?;
    let destination = named(&frame, &name).ok_or_else(|| missing("there is no such destination"))?.clone();
    let mut db = request::begin(&frame.visit.app.pool, frame.visit.tenant.as_deref()).await?;
    let errors = destinations::recent_errors(&mut db, &frame.visit.caller, &name).await?;
    Ok(render(&DestinationPage { frame, destination, errors }))
}

/// The open tenant's own destination, else the shared one. One that was removed shows while it has effects.
fn named<'a>(frame: &'a Frame, name: &str) -> Option<&'a Destination> {
    let is_meant = |it: &&Destination| it.name == name && (it.tenant.is_none() || it.tenant == frame.visit.tenant);
    frame.status.destinations.iter().filter(is_meant).min_by_key(|it| (it.removed, it.tenant.is_none()))
}
