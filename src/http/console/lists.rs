//! The search and the three inboxes.

use std::cmp::Reverse;

use askama::Template;
use axum::extract::{Path, Query};
use axum::response::Response;

use super::frame::{Frame, INBOXES};
use super::offers::{Offer, offers};
use super::response::{Refusal, missing, render};
use super::rows::{self, Line};
use super::search::{PAGE, Search, WAITING};
use super::session::Visit;
use super::{tenants, words};
use crate::db::effects::{self, Visibility};
use crate::effect::State;

#[derive(Template)]
#[template(path = "list.html", config = "src/http/console/askama.toml")]
struct ListPage {
    frame: Frame,
    search: Search,
    /// What the inbox is for. `None` in the search.
    purpose: Option<&'static str>,
    lines: Vec<Line>,
    has_more: bool,
    offers: Vec<Offer>,
}

impl ListPage {
    fn page_after(&self, line: Option<&Line>) -> String {
        let after = line.map(|line| line.row.key.to_string()).unwrap_or_default();
        let mut query = self.search.query();
        query.retain(|(name, _)| *name != "state" || self.purpose.is_none());
        query.push(("after", &after));
        self.frame.visit.link(self.frame.path(), &query)
    }

    fn propose(&self) -> String {
        self.frame.visit.link("/decisions", &self.search.query())
    }
}

pub async fn search(visit: Visit, Query(search): Query<Search>) -> Result<Response, Refusal> {
    list(Frame::new(visit, "effects").await?, search, None, Vec::new()).await
}

pub async fn inbox(visit: Visit, Path(name): Path<String>, Query(search): Query<Search>) -> Result<Response, Refusal> {
    let (state, purpose) = INBOXES
        .into_iter()
        .find(|(state, _)| state.to_string() == name)
        .ok_or_else(|| missing("there is no such inbox"))?;
    let offers = offers(&visit, state);
    list(Frame::new(visit, &name).await?, Search { state: name, ..search }, Some(purpose), offers).await
}

async fn list(
    frame: Frame,
    search: Search,
    purpose: Option<&'static str>,
    offers: Vec<Offer>,
) -> Result<Response, Refusal> {
    let filters = search.filters()?;
    if frame.visit.tenant.is_none() {
        return Ok(tenants::choose(frame, &search.state, &search.query()));
    }
    let mut db = frame.visit.begin().await?;
    let before = match search.after {
        Some(key) => effects::row(&mut db, key).await?.map(|row| row.id),
        None => None,
    };
    let mut found = Vec::new();
    for filter in &filters {
        found.extend(effects::list(&mut db, Visibility::Tenant, filter, before, PAGE + 1).await?.effects);
    }
    found.sort_by_key(|row| Reverse(row.id));
    // One that changed its state between two of those statements is there twice.
    found.dedup_by_key(|row| row.id);
    let has_more = found.len() > PAGE as usize;
    found.truncate(PAGE as usize);
    let lines = rows::describe(&mut db, found).await?;
    Ok(render(&ListPage { frame, search, purpose, has_more, lines, offers }))
}
