//! An operator's choice of tenant.

use std::cmp::Reverse;

use askama::Template;
use axum::response::Response;

use super::frame::Frame;
use super::response::{link, render};
use super::search::WAITING;
use super::words;
use crate::db::status::Tenant;

const MOST: usize = 100;

#[derive(Template)]
#[template(path = "tenants.html", config = "src/http/console/askama.toml")]
struct TenantsPage<'a> {
    frame: Frame,
    /// The search that was asked for, which the chosen tenant's list keeps.
    query: &'a [(&'a str, &'a str)],
    tenants: Vec<Tenant>,
}

/// Stands in for a list until an operator has opened a tenant. Those with the most in `state` come first.
pub fn choose(frame: Frame, state: &str, query: &[(&str, &str)]) -> Response {
    let count = |tenant: &Tenant| match state {
        "in_doubt" => tenant.in_doubt,
        "failed" => tenant.failed,
        "awaiting_approval" => tenant.awaiting_approval,
        WAITING | "pending" | "sending" => tenant.waiting,
        "sent" => tenant.sent,
        "set_aside" => tenant.turns_set_aside,
        _ => 1,
    };
    let mut tenants: Vec<_> = frame.status.tenants.iter().filter(|tenant| count(tenant) > 0).cloned().collect();
    tenants.sort_by_key(|tenant| Reverse(count(tenant)));
    tenants.truncate(MOST);
    render(&TenantsPage { frame, query, tenants })
}

pub fn open(path: impl AsRef<str>, tenant: &Tenant) -> String {
    link(path.as_ref(), &[("tenant", &tenant.tenant)])
}
