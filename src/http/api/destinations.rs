//! `/v1/destinations`: what a tenant may use, and its own.

use axum::Json;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::body::SMALL;
use super::call::{Call, Unchecked};
use crate::db::destinations::{self, Manager, Usable};
use crate::db::tokens::Permission;
use crate::http::{Problem, own};

#[derive(Serialize, ToSchema)]
pub struct Destinations {
    destinations: Vec<Usable>,
}

/// The fields of a destination in the configuration file, such as `url`, `token` and `rate`.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"kind": "telegram", "token": "123456:abcdef"})))]
struct Settings {
    kind: String,
    #[serde(flatten)]
    #[schema(value_type = std::collections::HashMap<String, Value>)]
    others: Map<String, Value>,
}

/// Some of those fields.
#[derive(Deserialize, ToSchema)]
#[schema(value_type = std::collections::HashMap<String, Value>, examples(json!({"rate": "5/s"})))]
struct Changes(Map<String, Value>);

#[derive(Serialize, ToSchema)]
pub struct Removed {
    /// How many of its effects ended just now. Those being sent or not yet committed end later.
    ended: i32,
}

/// List the destinations that the tenant may use
///
/// Scope `read`.
#[utoipa::path(
    get, path = "/v1/destinations", tag = "destinations",
    responses((status = OK, description = "By name", body = Destinations))
)]
pub async fn list_destinations(call: Unchecked) -> Result<Json<Destinations>, Problem> {
    let call = call.require(Permission::Read)?;
    Ok(Json(Destinations { destinations: own::usable(&call.app, &call.caller).await? }))
}

/// Look at one destination
///
/// Scope `read`. Of its settings, only the host and path of its `url` can be read back, and only with `manage`.
#[utoipa::path(
    get, path = "/v1/destinations/{name}", tag = "destinations",
    params(("name" = String, Path, min_length = 1, max_length = 255)),
    responses((status = OK, description = "The tenant's own, else the shared one", body = Usable))
)]
pub async fn get_destination(call: Unchecked) -> Result<Json<Usable>, Problem> {
    let mut call = call.require(Permission::Read)?;
    let name: String = call.path().await?;
    find(&call, &name).await
}

/// Create or replace one of the tenant's own destinations
///
/// Scope `manage`. Workers use it without a restart. It may take a shared destination's name only if that one is
/// `overridable`.
#[utoipa::path(
    put, path = "/v1/destinations/{name}", tag = "destinations", request_body = Settings,
    params(("name" = String, Path, min_length = 1, max_length = 255)),
    responses((status = OK, description = "Stored", body = Usable))
)]
pub async fn set_destination(call: Unchecked) -> Result<Json<Usable>, Problem> {
    let mut call = call.require(Permission::Manage)?;
    let name: String = call.path().await?;
    let Settings { kind, mut others } = call.json(SMALL).await?;
    others.insert("kind".into(), kind.into());
    own::set(&call.app, &call.caller, &name, others).await?;
    find(&call, &name).await
}

/// Change some settings of one of the tenant's own destinations
///
/// Scope `manage`. The others stay, and a null takes one away. If an address moves to another server, the secrets
/// that a server is sent must be given again.
#[utoipa::path(
    patch, path = "/v1/destinations/{name}", tag = "destinations", request_body = Changes,
    params(("name" = String, Path, min_length = 1, max_length = 255)),
    responses((status = OK, description = "Stored", body = Usable))
)]
pub async fn change_destination(call: Unchecked) -> Result<Json<Usable>, Problem> {
    let mut call = call.require(Permission::Manage)?;
    let name: String = call.path().await?;
    let Changes(changes) = call.json(SMALL).await?;
    own::change(&call.app, &call.caller, &name, changes).await?;
    find(&call, &name).await
}

/// Remove one of the tenant's own destinations
///
/// Scope `manage`. Its unfinished effects fail, and never go to another destination.
#[utoipa::path(
    delete, path = "/v1/destinations/{name}", tag = "destinations",
    params(("name" = String, Path, min_length = 1, max_length = 255)),
    responses((status = OK, description = "Removed", body = Removed))
)]
pub async fn remove_destination(call: Unchecked) -> Result<Json<Removed>, Problem> {
    let mut call = call.require(Permission::Manage)?;
    let name: String = call.path().await?;
    let ended = destinations::remove(&call.app.pool, Manager::Token(&call.caller.hash), &name).await?;
    Ok(Json(Removed { ended: ended.ok_or_else(|| Problem::missing("destination of its own"))? }))
}

async fn find(call: &Call, name: &str) -> Result<Json<Usable>, Problem> {
    let all = own::usable(&call.app, &call.caller).await?;
    all.into_iter().find(|one| one.name == name).map(Json).ok_or_else(|| Problem::missing("destination"))
}
