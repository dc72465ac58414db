//! `PUT /v1/turns/{turn}/drafts/{slot}`, which takes one statement.

use axum::Json;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::call::Unchecked;
use crate::client::{Effect, Streamed};
use crate::db::request;
use crate::db::tokens::Permission;
use crate::http::Problem;

/// Room for the longest text, with escapes.
const LARGEST: usize = 8 << 20;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct Named {
    #[param(min_length = 1, max_length = 255)]
    turn: String,
    #[param(min_length = 1, max_length = 255)]
    slot: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Draft {
    #[schema(min_length = 1, max_length = 255)]
    destination: String,
    /// A chat message with the whole text so far.
    #[schema(value_type = Value)]
    message: Box<RawValue>,
    /// The lane in which the first draft is posted.
    lane: Option<String>,
}

/// Show a reply while it is being written
///
/// Scope `send`. The first draft posts one message, and later ones replace its text. Enqueue the same turn and slot
/// to give the final text.
#[utoipa::path(
    put, path = "/v1/turns/{turn}/drafts/{slot}", tag = "effects", params(Named), request_body = Draft,
    responses((status = OK, description = "What became of the draft", body = Streamed))
)]
pub async fn stream(call: Unchecked) -> Result<Json<Streamed>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let Named { turn, slot } = call.path().await?;
    let Draft { destination, message, lane } = call.json(LARGEST).await?;
    let mut draft = Effect::new(turn, slot, destination, message).tenant(&call.tenant);
    draft.lane = lane;
    Ok(Json(request::stream(&call.app.pool, &draft).await?))
}
