//! The one search box.

use axum::extract::Query;
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;
use uuid::Uuid;

use super::response::{Refusal, link};
use super::session::Visit;
use crate::db::{effects, tokens};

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
