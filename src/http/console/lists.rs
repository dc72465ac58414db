//! The search and the three inboxes.

use askama::Template;
use axum::extract::{Path, Query};
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;
use uuid::Uuid;

use super::actions::{self, Offer};
use super::effect::missing;
use super::page::{Frame, INBOXES, Refusal, link, render};
use super::session::Visit;
use super::{overview, words};
use crate::db::effects::{self, Filter, Row, Visibility};
use crate::db::tokens;
use crate::effect::State;
use crate::http::Problem;

pub const PAGE: u32 = 50;

/// A form's fields, which are empty rather than absent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    pub state: String,
    pub destination: String,
    pub turn: String,
    pub key: String,
    /// The key of the last row on the page before. Ids count all tenants' effects, so they stay out of addresses.
    pub after: Option<Uuid>,
}

impl Search {
    pub fn filter(&self) -> Result<Filter, Problem> {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let key = given(self.key.trim()).map(|key| key.parse()).transpose();
        Ok(Filter {
            state: given(&self.state).map(|state| state.parse()).transpose().map_err(Problem::invalid)?,
            key: key.map_err(|_| Problem::invalid("a key is a UUID, such as 4908b0be-a592-8478-94be-01268e3291bd"))?,
            destination: given(&self.destination),
            turn: given(&self.turn),
            ..Filter::default()
        })
    }
}

#[derive(Template)]
#[template(path = "list.html")]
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
    let offers = actions::offers(&visit, state);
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
        return Ok(overview::choose_tenant(frame, search, filter.state));
    }
    let mut db = frame.visit.begin().await?;
    let before = match search.after {
        Some(key) => effects::row(&mut db, key).await?.map(|row| row.id),
        None => None,
    };
    let page = effects::list(&mut db, Visibility::Tenant, &filter, before, PAGE).await?;
    Ok(render(&ListPage { frame, search, purpose, has_more: page.next.is_some(), rows: page.effects, offers }))
}

#[derive(Deserialize)]
pub struct Find {
    #[serde(default)]
    q: String,
}

/// The one box: a key, even inside a `Message-ID` or a line of a log; else a turn, or a tenant if none is open.
pub async fn find(visit: Visit, Query(Find { q }): Query<Find>) -> Result<Response, Refusal> {
    let q = q.trim();
    let key = q.as_bytes().windows(36).find_map(|bytes| Uuid::try_parse_ascii(bytes).ok());
    let found = match key {
        Some(key) if visit.is_operator() => (tokens::tenant_of(&visit.app.pool, &visit.caller, key).await?)
            .map(|tenant| link(&format!("/effects/{key}"), &[("tenant", &tenant)])),
        Some(key) => effects::row(&mut *visit.begin().await?, key).await?.map(|_| format!("/effects/{key}")),
        None => None,
    };
    // Turns and tenants are often named by UUIDs too.
    let by_name = || match visit.tenant {
        Some(_) => visit.link("/effects", &[("turn", q)]),
        None => link("/effects", &[("tenant", q)]),
    };
    Ok(Redirect::to(&found.unwrap_or_else(by_name)).into_response())
}
