//! `POST /v1/effects/{key}/...`: what a person may do to an effect.

use axum::Json;
use axum::http::StatusCode;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::body::SMALL;
use super::call::{Call, Unchecked};
use super::effects::Keyed;
use crate::db::effects::{self, Action, Visibility};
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
    /// The effect's `finished_at`, as you read it. A later doubt is left alone, so the request is safe to repeat.
    /// Without it, `resend` works only on an effect that has never been resent.
    as_of: Option<DateTime<Utc>>,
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

/// Refuse an effect that awaits approval
///
/// Scope `approve`.
#[utoipa::path(
    post, path = "/v1/effects/{key}/reject", tag = "effects", params(Keyed), request_body = Option<By>,
    responses((status = OK, description = "Cancelled, so nobody gets it", body = Done))
)]
pub async fn reject(call: Unchecked) -> Result<Json<Done>, Problem> {
    simply(call, Action::Reject).await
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

/// Settle an effect that is in doubt, or dismiss one that has failed
///
/// Scope `resolve`. Only `resend` risks a duplicate.
#[utoipa::path(
    post, path = "/v1/effects/{key}/resolve", tag = "effects", params(Keyed), request_body = Resolve,
    responses((status = OK, description = "Settled", body = Done))
)]
pub async fn resolve(call: Unchecked) -> Result<Json<Done>, Problem> {
    // The body says which resolution it is, and all take the same scope.
    let mut call = call.permit(Action::Resend)?;
    let (Keyed { key }, Resolve { r#as, as_of, by }) = (call.path().await?, call.json(SMALL).await?);
    let action = match r#as {
        Resolution::Sent => Action::Sent,
        Resolution::Resend => Action::Resend,
        Resolution::Dismiss => Action::Dismiss,
    };
    act(call, key, action, by, as_of).await
}

async fn simply(call: Unchecked, action: Action) -> Result<Json<Done>, Problem> {
    let mut call = call.permit(action)?;
    let (Keyed { key }, By { by }) = (call.path().await?, call.json(SMALL).await?);
    act(call, key, action, by, None).await
}

async fn act(
    call: Call,
    key: Uuid,
    action: Action,
    by: Option<String>,
    as_of: Option<DateTime<Utc>>,
) -> Result<Json<Done>, Problem> {
    // A client's word never takes the token's place in the history.
    let actor = call.caller.actor() + &by.map(|by| format!(" for {by}")).unwrap_or_default();
    let mut transaction = call.begin().await?;
    // A repeat of a resend that names no doubt cannot be told from a new decision, so it counts as a repeat.
    let is_blind = action == Action::Resend && as_of.is_none();
    let as_of = if is_blind { Some(effects::decision_time(&mut transaction, Some(key)).await?) } else { as_of };
    let acted =
        effects::act(&mut transaction, Visibility::Tenant, &[key], action, Some(&actor), as_of).await?.remove(0);
    transaction.commit().await?;
    let state = acted.state.ok_or_else(|| Problem::missing("effect"))?;
    let hint = if is_blind && state == State::InDoubt { " (a second resend needs `as_of`)" } else { "" };
    let is_repeat = matches!(action, Action::Cancel | Action::Reject) && state == State::Cancelled;
    match acted.obstacle.filter(|_| !is_repeat) {
        Some(why) => Err(Problem::new(StatusCode::CONFLICT, format!("nothing was done: {why}{hint}"))),
        None => Ok(Json(Done { key, state })),
    }
}
