//! `/v1/turns`: turn recovery, one operation for each SQL function.

use std::time::Duration;

use axum::Json;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};
use uuid::Uuid;

use super::body::SMALL;
use super::call::Unchecked;
use crate::client::turns::{self, Begun, Limits, Recovered};
use crate::db::tokens::Permission;
use crate::db::turn_list::{self, Turn, TurnState};
use crate::http::Problem;

/// Room for a value of 1 MiB, however it is spaced.
const WITH_VALUE: usize = 2 << 20;
const PAGE: i64 = 100;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    #[param(min_length = 1, max_length = 255)]
    turn: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Memory {
    #[param(min_length = 1, max_length = 255)]
    turn: String,
    #[param(min_length = 1, max_length = 255)]
    name: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Begin {
    /// What is needed to run the turn again.
    #[schema(value_type = Value, required = false)]
    input: Option<Box<RawValue>>,
    /// How long the turn may go without being renewed. A minute unless given.
    #[serde(default, deserialize_with = "crate::client::duration")]
    #[schema(value_type = Option<String>, example = "90s")]
    lease: Option<Duration>,
    /// How often it may be run before it is set aside. 5 unless given.
    #[schema(minimum = 1, maximum = 1000)]
    max_attempts: Option<i32>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Held {
    /// From `begin` or `recover`. A stale one gets 409.
    token: Uuid,
}

#[derive(Serialize, ToSchema)]
pub struct Renewed {
    lease_ends_at: DateTime<Utc>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Recover {
    /// 10 unless given.
    #[schema(minimum = 1, maximum = 100)]
    max: Option<i32>,
}

#[derive(Serialize, ToSchema)]
pub struct TakenOver {
    turns: Vec<Recovered>,
}

#[derive(Deserialize, Serialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Remembered {
    #[schema(value_type = Value)]
    value: Box<RawValue>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Filter {
    turn: Option<String>,
    #[param(inline)]
    state: Option<TurnState>,
    /// The last page's `next`.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Turns {
    turns: Vec<Turn>,
    /// The cursor of the next page, if there may be one.
    next: Option<String>,
}

/// Begin a turn, unless it is running or finished
///
/// Scope `send`.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/begin", tag = "turns", params(Named), request_body = Option<Begin>,
    responses((status = OK, description = "Only `started` comes with a token", body = Begun))
)]
pub async fn begin_turn(call: Unchecked) -> Result<Json<Begun>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let (Named { turn }, Begin { input, lease, max_attempts }) = (call.path().await?, call.json(WITH_VALUE).await?);
    let usual = Limits::default();
    let limits =
        Limits { lease: lease.unwrap_or(usual.lease), max_attempts: max_attempts.unwrap_or(usual.max_attempts) };
    let mut transaction = call.begin().await?;
    let begun = turns::begin(&mut *transaction, &turn, input, limits).await?;
    transaction.commit().await?;
    Ok(Json(begun))
}

/// Start a turn's lease afresh
///
/// Scope `send`.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/renew", tag = "turns", params(Named), request_body = Held,
    responses((status = OK, description = "Renewed", body = Renewed))
)]
pub async fn renew_turn(call: Unchecked) -> Result<Json<Renewed>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let (Named { turn }, Held { token }) = (call.path().await?, call.json(SMALL).await?);
    let mut transaction = call.begin().await?;
    let lease_ends_at = turns::renew(&mut *transaction, &turn, token).await?;
    transaction.commit().await?;
    Ok(Json(Renewed { lease_ends_at }))
}

/// Finish a turn
///
/// Scope `send`. To finish it together with its last effects, give `finish` when enqueueing them.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/finish", tag = "turns", params(Named), request_body = Held,
    responses((status = NO_CONTENT, description = "Finished"))
)]
pub async fn finish_turn(call: Unchecked) -> Result<StatusCode, Problem> {
    let mut call = call.require(Permission::Send)?;
    let (Named { turn }, Held { token }) = (call.path().await?, call.json(SMALL).await?);
    let mut transaction = call.begin().await?;
    turns::finish(&mut *transaction, &turn, token).await?;
    transaction.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Take over turns whose leases ran out
///
/// Scope `send`.
#[utoipa::path(
    post, path = "/v1/turns/recover", tag = "turns", request_body = Option<Recover>,
    responses((status = OK, description = "Each is now the caller's alone", body = TakenOver))
)]
pub async fn recover_turns(call: Unchecked) -> Result<Json<TakenOver>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let max = call.json::<Recover>(SMALL).await?.max.unwrap_or(10);
    if !(1..=100).contains(&max) {
        return Err(Problem::invalid("expected 1 to 100").at("max"));
    }
    let mut transaction = call.begin().await?;
    let turns = turns::recover(&mut *transaction, max).await?;
    transaction.commit().await?;
    Ok(Json(TakenOver { turns }))
}

/// Let a turn that was set aside be recovered again
///
/// Scope `resolve`.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/retry", tag = "turns", params(Named),
    responses((status = NO_CONTENT, description = "The next `recover` hands it out"))
)]
pub async fn retry_turn(call: Unchecked) -> Result<StatusCode, Problem> {
    settle(call, true).await
}

/// Finish a turn that was set aside, without running it
///
/// Scope `resolve`.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/dismiss", tag = "turns", params(Named),
    responses((status = NO_CONTENT, description = "Finished"))
)]
pub async fn dismiss_turn(call: Unchecked) -> Result<StatusCode, Problem> {
    settle(call, false).await
}

async fn settle(call: Unchecked, again: bool) -> Result<StatusCode, Problem> {
    let mut call = call.require(Permission::Resolve)?;
    let (Named { turn }, mut db) = (call.path().await?, call.begin().await?);
    let done = if again { turns::retry(&mut *db, &turn).await? } else { turns::dismiss(&mut *db, &turn).await? };
    db.commit().await?;
    done.then_some(StatusCode::NO_CONTENT).ok_or_else(|| Problem::missing("turn set aside"))
}

/// Offer a value, and get the first that was stored under its name
///
/// Scope `send`.
#[utoipa::path(
    put, path = "/v1/turns/{turn}/memories/{name}", tag = "turns", params(Memory), request_body = Remembered,
    responses((status = OK, description = "Go on with this value", body = Remembered))
)]
pub async fn remember(call: Unchecked) -> Result<Json<Remembered>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let (Memory { turn, name }, Remembered { value }) = (call.path().await?, call.json(WITH_VALUE).await?);
    let mut transaction = call.begin().await?;
    let value = turns::remember(&mut *transaction, &turn, &name, value).await?;
    transaction.commit().await?;
    Ok(Json(Remembered { value }))
}

/// Read a remembered value
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/turns/{turn}/memories/{name}", tag = "turns", params(Memory),
    responses((status = OK, description = "The first value", body = Remembered))
)]
pub async fn recall(call: Unchecked) -> Result<Json<Remembered>, Problem> {
    let mut call = call.require(Permission::Read)?;
    let Memory { turn, name } = call.path().await?;
    let value = turns::recall(&mut *call.begin().await?, &turn, &name).await?;
    value.map(|value| Json(Remembered { value })).ok_or_else(|| Problem::missing("memory"))
}

/// List the turns that were begun
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/turns", tag = "turns", params(Filter),
    responses((status = OK, description = "Up to 100, by name", body = Turns))
)]
pub async fn list_turns(call: Unchecked) -> Result<Json<Turns>, Problem> {
    let call = call.require(Permission::Read)?;
    let Filter { turn, state, cursor } = call.query()?;
    let turns = turn_list::page(&mut *call.begin().await?, turn.as_deref(), state, cursor.as_deref(), PAGE).await?;
    let next = turns.get(PAGE as usize - 1).map(|last| last.turn.clone());
    Ok(Json(Turns { turns, next }))
}
