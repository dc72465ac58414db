//! The search and the three inboxes.

use askama::Template;
use axum::extract::{Path, Query};
use axum::response::Response;

use super::frame::{Frame, INBOXES};
use super::offers::{Offer, offers};
use super::response::{Refusal, missing, render};
use super::search::{PAGE, Search};
use super::session::Visit;
use super::{tenants, words};
use crate::db::effects::{self, Row, Visibility};
use crate::effect::State;

#[derive(Template)]
#[template(path = "list.html", config = "src/http/console/askama.toml")]
struct ListPage {
    frame: Frame,
    search: Search,
    /// What the inbox is for. `None` in the search.
    purpose: Option<&'static str>,
    rows: Vec<Row>,
    has_more: bool,
    offers: Vec<Offer>,
}

impl ListPage {
    fn page_after(&self, row: Option<&Row>) -> String {
        let Search { state, destination, turn, .. } = &self.search;
        let after = row.map(|row| row.key.to_string()).unwrap_or_default();
        let state = if self.purpose.is_some() { "" } else { state };
        let query = [("state", state), ("destination", destination), ("turn", turn), ("after", &after)];
        self.frame.visit.link(self.frame.path(), &query)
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
    let filter = search.filter()?;
    if frame.visit.tenant.is_none() {
        return Ok(tenants::choose(frame, search, filter.state));
    }
    let mut db = frame.visit.begin().await?;
    let before = match search.after {
        Some(key) => effects::row(&mut db, key).await?.map(|row| row.id),
        None => None,
    };
    let page = effects::list(&mut db, Visibility::Tenant, &filter, before, PAGE).await?;
    Ok(render(&ListPage { frame, search, purpose, has_more: page.next.is_some(), rows: page.effects, offers }))
}
