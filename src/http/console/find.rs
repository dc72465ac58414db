//! The one search box: it takes a recipient, a key, a turn or a tenant, or any line that has such a UUID in it.

use askama::Template;
use axum::extract::Query;
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;
use uuid::Uuid;

use super::frame::Frame;
use super::response::{Refusal, link, render};
use super::session::Visit;
use super::words;
use crate::db::console::find::{self, Match, Sort};

/// A line of a log has a few. More is a whole file, pasted by mistake.
const MOST_UUIDS: usize = 50;

#[derive(Deserialize)]
pub struct Find {
    #[serde(default)]
    q: String,
}

#[derive(Template)]
#[template(path = "found.html", config = "src/http/console/askama.toml")]
struct FoundPage<'a> {
    frame: Frame,
    text: &'a str,
    matches: Vec<Match>,
}

/// Goes straight to the only match, or else lists them.
pub async fn find(visit: Visit, Query(Find { q }): Query<Find>) -> Result<Response, Refusal> {
    let text = q.trim();
    let uuids = text.as_bytes().windows(36).filter_map(|bytes| Uuid::try_parse_ascii(bytes).ok());
    let uuids: Vec<_> = uuids.take(MOST_UUIDS).collect();
    let mut db = visit.begin_for_any().await?;
    let mut matches = find::matches(&mut db, &visit.caller, text, &uuids).await?;
    drop(db);
    // Turns and tenants are often named by UUIDs too, and a line that has a key means that effect.
    if matches.iter().any(|it| it.sort == Sort::Key) {
        matches.retain(|it| it.sort == Sort::Key);
    }
    if let [only] = &matches[..] {
        return Ok(Redirect::to(&address(&visit, only)).into_response());
    }
    Ok(render(&FoundPage { frame: Frame::new(visit, "effects").await?, text, matches }))
}

fn address(visit: &Visit, Match { sort, tenant, name }: &Match) -> String {
    let tenant = ("tenant", if visit.is_operator() { tenant.as_str() } else { "" });
    match sort {
        Sort::Key => link(&format!("/effects/{name}"), &[tenant]),
        Sort::Recipient => link("/effects", &[tenant, ("to", name)]),
        Sort::Tenant => link("/", &[tenant]),
        Sort::Turn => link("/effects", &[tenant, ("turn", name)]),
    }
}
