//! `GET /v1/effects`: looking at effects.

use std::time::Duration;

use axum::Json;
use axum::extract::Query;
use axum::http::Uri;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::call::Unchecked;
use crate::db::effects::Visibility::Tenant;
use crate::db::effects::{self, Attempt, Effect, Filter, Row};
use crate::db::tokens::Permission;
use crate::effect::State;
use crate::http::Problem;

const LONGEST_WAIT: Duration = Duration::from_secs(300);

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub struct Keyed {
    pub key: Uuid,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Search {
    state: Option<State>,
    destination: Option<String>,
    turn: Option<String>,
    /// An address in `to`, `cc` or `bcc`, or a chat's `to`.
    to: Option<String>,
    /// Created at or after.
    since: Option<DateTime<Utc>>,
    /// Created before.
    until: Option<DateTime<Utc>>,
    #[param(minimum = 1, maximum = 1000, default = 100)]
    limit: Option<u32>,
    /// The last page's `next`.
    cursor: Option<Uuid>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Patience {
    /// Answer only when the effect has ended, or after this long: at most `5min`.
    #[serde(default, deserialize_with = "crate::client::duration")]
    #[param(value_type = Option<String>, example = "30s")]
    wait: Option<Duration>,
}

#[derive(Serialize, ToSchema)]
pub struct Effects {
    effects: Vec<Row>,
    /// The cursor of the next page, if there is one.
    next: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
pub struct Attempts {
    attempts: Vec<Attempt>,
}

/// List effects, without their messages
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/effects", tag = "effects", params(Search),
    responses((status = OK, description = "Newest first", body = Effects))
)]
pub async fn list_effects(call: Unchecked) -> Result<Json<Effects>, Problem> {
    let call = call.require(Permission::Read)?;
    let Search { state, destination, turn, to, since, until, limit, cursor } = call.query()?;
    let limit = limit.unwrap_or(100);
    if !(1..=1000).contains(&limit) {
        return Err(Problem::invalid("expected 1 to 1000").at("limit"));
    }
    let db = &mut *call.begin().await?;
    // The cursor is a key, because an id would tell how much other tenants send.
    let before = match cursor {
        Some(key) => {
            Some(effects::row(db, key).await?.ok_or_else(|| Problem::invalid("no page ended there").at("cursor"))?.id)
        }
        None => None,
    };
    let filter = Filter { state, destination, turn, to, since, until, ..Filter::default() };
    let page = effects::list(db, Tenant, &filter, before, limit).await?;
    Ok(Json(Effects { next: page.next.and(page.effects.last()).map(|last| last.key), effects: page.effects }))
}

/// Look at one effect, or wait for it to end
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/effects/{key}", tag = "effects", params(Keyed, Patience),
    responses((status = OK, description = "Its row in `sendonce.effects`", body = Effect))
)]
pub async fn get_effect(call: Unchecked) -> Result<Json<Effect>, Problem> {
    let mut call = call.require(Permission::Read)?;
    let Keyed { key } = call.path().await?;
    let get = async || {
        effects::get(&mut *call.begin().await?, Tenant, key).await?.map(Json).ok_or_else(|| Problem::missing("effect"))
    };
    let Patience { wait: Some(wait) } = call.query()? else { return get().await };
    if wait > LONGEST_WAIT {
        return Err(Problem::invalid("expected at most 5min").at("wait"));
    }
    let waiter = &call.app.waiter;
    // A server that stops answers at once, and the client asks the next.
    call.app.stopping.run_until_cancelled(waiter.wait(&call.tenant, key, wait)).await.transpose()?;
    waiter.throttle(get()).await
}

/// The time that a request asks to wait, which is not counted against it.
pub fn wait(uri: &Uri) -> Duration {
    Query::try_from_uri(uri).ok().and_then(|Query(Patience { wait })| wait).unwrap_or_default().min(LONGEST_WAIT)
}

/// List an effect's tries, and what people did to it
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/effects/{key}/attempts", tag = "effects", params(Keyed),
    responses((status = OK, description = "The latest thousand, oldest first", body = Attempts))
)]
pub async fn list_attempts(call: Unchecked) -> Result<Json<Attempts>, Problem> {
    let mut call = call.require(Permission::Read)?;
    let Keyed { key } = call.path().await?;
    let db = &mut *call.begin().await?;
    effects::row(db, key).await?.ok_or_else(|| Problem::missing("effect"))?;
    Ok(Json(Attempts { attempts: effects::attempts(db, Tenant, key).await? }))
}
