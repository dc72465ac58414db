//! The frame around each page: who is signed in, and the inboxes with their counts.

use super::response::destination_path;
use super::session::Visit;
use crate::db::status::{self, Audience, Destination, Status};
use crate::effect::State;
use crate::http::Problem;

/// Each inbox, and what it is for.
pub const INBOXES: [(State, &str); 3] = [
    (
        State::InDoubt,
        "These may or may not have been sent, and will not be sent again unasked. Look for each key in the provider's log, \
         and then settle it.",
    ),
    (State::Failed, "These were refused or given up. A retry sends only the parts that nobody got."),
    (State::AwaitingApproval, "These go only if somebody approves them."),
];

pub struct Frame {
    pub visit: Visit,
    /// The entry of the menu that is marked: `overview`, `effects` and the like, or an inbox's state.
    pub section: String,
    pub status: Status,
}

impl Frame {
    pub async fn new(visit: Visit, section: &str) -> Result<Self, Problem> {
        Ok(Self { status: read_status(&visit).await?, section: section.into(), visit })
    }

    /// For a page that reports a change, which must show even if the counts cannot be had.
    pub async fn after_change(visit: Visit, section: &str) -> Self {
        Self { status: read_status(&visit).await.unwrap_or_default(), section: section.into(), visit }
    }

    pub fn inboxes(&self) -> [(String, i64); 3] {
        INBOXES.map(|(state, _)| (state.to_string(), self.status.counts.of(state)))
    }

    /// Where the section's list is.
    pub fn path(&self) -> String {
        match self.section.as_str() {
            "overview" => "/".into(),
            "effects" | "turns" | "destinations" | "suppressions" => format!("/{}", self.section),
            state => format!("/inbox/{state}"),
        }
    }

    /// What a decision that begins on this page was based on. The status is read before anything else.
    pub fn as_of(&self) -> String {
        self.status.at.to_rfc3339()
    }

    /// With no tenant open, a tenant's own destination is named with its tenant.
    pub fn name_of(&self, destination: &Destination) -> String {
        if self.visit.tenant.is_some() { destination.name.clone() } else { destination.label() }
    }

    pub fn link_to(&self, destination: &Destination) -> String {
        let owner = destination.tenant.as_deref().filter(|_| self.visit.tenant.is_none());
        self.link_with(&destination_path(&destination.name), "tenant", owner.unwrap_or_default())
    }

    /// A tenant is told only of a dry run for all, since the notice names destinations that it may not know.
    pub fn dry_run_notice(&self) -> Option<String> {
        let config = &self.visit.app.config;
        config.dry_run_notice().filter(|_| config.dry_run || self.visit.is_operator())
    }

    pub fn findable(&self) -> &'static str {
        if self.visit.tenant.is_some() { "An address, a key or a turn" } else { "An address, key, turn or tenant" }
    }

    pub fn link(&self, path: impl AsRef<str>) -> String {
        self.visit.link(path, &[])
    }

    pub fn link_with(&self, path: &str, name: &str, value: &str) -> String {
        self.visit.link(path, &[(name, value)])
    }
}

async fn read_status(visit: &Visit) -> Result<Status, Problem> {
    let tenant = visit.tenant.as_deref();
    let audience = if visit.is_operator() { Audience::Operator(&visit.caller.hash, tenant) } else { Audience::Tenant };
    let mut db = visit.begin_for_any().await?;
    let status = status::read(&mut db, audience).await?;
    db.commit().await?;
    Ok(status)
}
