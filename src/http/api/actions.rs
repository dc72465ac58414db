//! `POST /v1/effects/{key}/...`: what a person may do to an effect.

use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::body::SMALL;
use super::call::{Call, Unchecked};
use super::effects::Keyed;
use crate::db::effects::{self, Action};
use crate::effect::State;
use crate::http::Problem;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct By {
    /// The person for whom the token acts. The effect's history shows both.
    by: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Resolve {
    r#as: Resolution,
    /// The person for whom the token acts. The effect's history shows both.
    by: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Resolution {
    Sent,
    Resend,
    Dismiss,
}

#[derive(Serialize, ToSchema)]
pub struct Done {
    key: Uuid,
    state: State,
}

/// Cancel an effect of which nothing has been claimed or sent
///
/// Scope `send`.
#[utoipa::path(
    post, path = "/v1/effects/{key}/cancel", tag = "effects", params(Keyed), request_body = Option<By>,
    responses((status = OK, description = "Nobody gets it", body = Done))
)]
pub async fn cancel(call: Unchecked) -> Result<Json<Done>, Problem> {
    simply(call, Action::Cancel).await
}

/// Let an effect that awaits approval go
///
/// Scope `approve`.
#[utoipa::path(
    post, path = "/v1/effects/{key}/approve", tag = "effects", params(Keyed), request_body = Option<By>,
    responses((status = OK, description = "Approved", body = Done))
)]
pub async fn approve(call: Unchecked) -> Result<Json<Done>, Problem> {
    simply(call, Action::Approve).await
}

/// Send the parts of a failed effect that nobody got
///
/// Scope `resolve`.
#[utoipa::path(
    post, path = "/v1/effects/{key}/retry", tag = "effects", params(Keyed), request_body = Option<By>,
    responses((status = OK, description = "Back in the queue", body = Done))
)]
pub async fn retry(call: Unchecked) -> Result<Json<Done>, Problem> {
    simply(call, Action::Retry).await
}

/// Settle an effect that is in doubt
///
/// Scope `resolve`. Only `resend` risks a duplicate.
#[utoipa::path(
    post, path = "/v1/effects/{key}/resolve", tag = "effects", params(Keyed), request_body = Resolve,
    responses((status = OK, description = "Settled", body = Done))
)]
pub async fn resolve(call: Unchecked) -> Result<Json<Done>, Problem> {
    // The body says which resolution it is, and all take the same scope.
    let mut call = call.permit(Action::Resend)?;
    let (Keyed { key }, Resolve { r#as, by }) = (call.path().await?, call.json(SMALL).await?);
    let action = match r#as {
        Resolution::Sent => Action::Sent,
        Resolution::Resend => Action::Resend,
        Resolution::Dismiss => Action::Dismiss,
    };
    act(call, key, action, by).await
}

async fn simply(call: Unchecked, action: Action) -> Result<Json<Done>, Problem> {
    let mut call = call.permit(action)?;
    let (Keyed { key }, By { by }) = (call.path().await?, call.json(SMALL).await?);
    act(call, key, action, by).await
}

async fn act(call: Call, key: Uuid, action: Action, by: Option<String>) -> Result<Json<Done>, Problem> {
    // A client's word never takes the token's place in the history.
    let actor = call.caller.actor() + &by.map(|by| format!(" for {by}")).unwrap_or_default();
    let mut transaction = call.begin().await?;
    let acted =
        effects::act(&mut transaction, effects::Visibility::Tenant, &[key], action, Some(&actor)).await?.remove(0);
    transaction.commit().await?;
    let state = acted.state.ok_or_else(|| Problem::missing("effect"))?;
    match acted.obstacle.filter(|_| (action, state) != (Action::Cancel, State::Cancelled)) {
        Some(why) => Err(Problem::new(StatusCode::CONFLICT, format!("nothing was done: {why}"))),
        None => Ok(Json(Done { key, state })),
    }
}
