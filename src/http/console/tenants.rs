//! An operator's choice of tenant.

use askama::Template;
use axum::response::Response;

use super::frame::Frame;
use super::response::{link, render};
use super::search::Search;
use super::words;
use crate::db::status::Tenant;
use crate::effect::State;

#[derive(Template)]
#[template(path = "tenants.html", config = "src/http/console/askama.toml")]
struct TenantsPage {
    frame: Frame,
    search: Search,
    tenants: Vec<Tenant>,
}

impl TenantsPage {
    /// The list that was asked for, but for its tenant.
    fn list(&self) -> String {
        let state = if self.frame.section == "effects" { self.search.state.as_str() } else { "" };
        link(&self.frame.path(), &[("state", state)])
    }
}

/// Stands in for a list until an operator has opened a tenant.
pub fn choose(frame: Frame, search: Search, state: Option<State>) -> Response {
    let has_some = |tenant: &&Tenant| match state {
        Some(State::InDoubt) => tenant.in_doubt > 0,
        Some(State::Failed) => tenant.failed > 0,
        Some(State::AwaitingApproval) => tenant.awaiting_approval > 0,
        _ => true,
    };
    let tenants = frame.status.tenants.iter().filter(has_some).cloned().collect();
    render(&TenantsPage { frame, search, tenants })
}

pub fn open(path: impl AsRef<str>, tenant: &Tenant) -> String {
    link(path.as_ref(), &[("tenant", &tenant.tenant)])
}
