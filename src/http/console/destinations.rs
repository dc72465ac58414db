//! The list of destinations, and each one's page.

use askama::Template;
use axum::extract::{Path, Query};
use axum::response::{Redirect, Response};
use serde::Deserialize;

use super::frame::Frame;
use super::health::{self, health};
use super::response::{Refusal, destination_path, missing, render};
use super::session::{Signed, Visit};
use super::{chart, setup, words};
use crate::db::console::destinations::{self, RecentError};
use crate::db::status::Destination;
use crate::db::tokens::Permission;
use crate::effect::State;
use crate::http::{auth, own};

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
    /// Its URL's host and path, for a tenant that could change them.
    address: Option<String>,
    /// The result of a check that was asked for.
    checked: Option<Result<(), String>>,
}

impl DestinationPage {
    /// The database has the last word. This only spares the visitor a button that would be refused.
    fn may_switch(&self) -> bool {
        let (visit, it) = (&self.frame.visit, &self.destination);
        let is_tenants = it.tenant.is_some() && (it.paused_at.is_none() || it.paused_by_tenant || it.gone);
        visit.may(Permission::Manage) && !it.removed && (visit.is_operator() || is_tenants)
    }

    fn path(&self) -> String {
        self.frame.link(destination_path(&self.destination.name))
    }

    fn list(&self, state: &str) -> String {
        self.frame.visit.link("/effects", &[("state", state), ("destination", &self.destination.name)])
    }
}

#[derive(Deserialize)]
pub struct Asked {
    #[serde(default)]
    check: bool,
}

pub async fn show(visit: Visit, Path(name): Path<String>, Query(asked): Query<Asked>) -> Result<Response, Refusal> {
    let checked = if asked.check { Some(setup::check(&visit, &name).await?) } else { None };
    let usable = if visit.may_set_up() { own::usable(&visit.app, &visit.caller).await? } else { Vec::new() };
    let address = usable.into_iter().find(|it| it.name == name).and_then(|it| it.url);
    let frame = Frame::new(visit, "destinations").await?;
    let destination = named(&frame, &name).ok_or_else(|| missing("there is no such destination"))?.clone();
    let errors =
        destinations::recent_errors(&mut *frame.visit.begin_for_any().await?, &frame.visit.caller, &name).await?;
    Ok(render(&DestinationPage { frame, destination, errors, address, checked }))
}

#[derive(Deserialize)]
pub struct Switch {
    action: Choice,
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Pause,
    Resume,
}

pub async fn switch(Path(name): Path<String>, Signed(visit, form): Signed<Switch>) -> Result<Redirect, Refusal> {
    auth::require(&visit.caller, Permission::Manage)?;
    let mut db = visit.begin_for_any().await?;
    destinations::switch(&mut db, &visit.caller, &name, form.action == Choice::Pause).await?;
    db.commit().await?;
    Ok(Redirect::to(&visit.link(destination_path(&name), &[])))
}

/// The open tenant's own destination, else the shared one. One that was removed shows while it has effects.
fn named<'a>(frame: &'a Frame, name: &str) -> Option<&'a Destination> {
    let is_meant = |it: &&Destination| it.name == name && (it.tenant.is_none() || it.tenant == frame.visit.tenant);
    frame.status.destinations.iter().filter(is_meant).min_by_key(|it| (it.removed, it.tenant.is_none()))
}
