//! `POST /v1/turns/{turn}/effects`, which takes one statement unless a message is bad or the turn ends with it.

use std::fmt;

use axum::Json;
use serde::de::{Error as _, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

use super::body::LARGEST;
use super::call::Unchecked;
use crate::client::{self, Effect, Enqueued, Outcome};
use crate::db::request;
use crate::db::tokens::{Caller, Permission};
use crate::http::{App, Problem};
use crate::kinds;

const MOST_EFFECTS: usize = 1000;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Batch {
    #[serde(deserialize_with = "not_too_many")]
    #[schema(max_items = 1000)]
    effects: Vec<Effect>,
    /// The turn's token. The turn is finished in the same transaction; if the token is stale, nothing is enqueued.
    finish: Option<Uuid>,
}

#[derive(Serialize, ToSchema)]
pub struct Answers {
    /// In the order of the request.
    effects: Vec<Enqueued>,
}

/// Enqueue all of a turn's effects, or none
///
/// Scope `send`. A repeated request sends nothing again.
#[utoipa::path(
    post, path = "/v1/turns/{turn}/effects", tag = "effects", request_body = Batch,
    params(
        ("turn" = String, Path, min_length = 1, max_length = 255),
        ("traceparent" = Option<String>, Header, nullable = false, description = "W3C trace context"),
    ),
    responses((status = OK, description = "Committed", body = Answers))
)]
pub async fn enqueue(call: Unchecked) -> Result<Json<Answers>, Problem> {
    let mut call = call.require(Permission::Send)?;
    let turn: String = call.path().await?;
    let Batch { mut effects, finish } = call.json(LARGEST).await?;
    // A tracer's mistake is no reason to refuse a message.
    let traceparent = call.head.headers.get("traceparent").filter(|value| value.len() <= 255);
    let traceparent = traceparent.and_then(|value| value.to_str().ok());
    for (index, effect) in effects.iter_mut().enumerate() {
        if effect.tenant.is_some() || !effect.turn.is_empty() {
            let problem = Problem::invalid("the token fixes `tenant`, and the path fixes `turn`");
            return Err(problem.at(format!("effects[{index}]")));
        }
        (effect.tenant, effect.turn) = (Some(call.tenant.clone()), turn.clone());
        effect.traceparent = effect.traceparent.take().or_else(|| traceparent.map(String::from));
    }

    let (app, caller) = (call.app.clone(), call.caller.clone());
    let (faults, effects) = call.compute(move || (faults(&app, &caller, &effects), effects)).await?;
    if faults.is_empty() && finish.is_none() {
        return Ok(Json(Answers { effects: request::enqueue_all(&call.app.pool, &effects).await? }));
    }

    let mut transaction = call.begin().await?;
    if let Some(token) = finish {
        client::turns::finish(&mut *transaction, &turn, token).await?;
    }
    let effects = client::enqueue_all(&mut *transaction, &effects).await?;
    // A replay is no error whatever it says, and only enqueueing tells a replay.
    if let Some((index, fault)) = faults.iter().find(|(index, _)| effects[*index].outcome == Outcome::Created) {
        return Err(Problem::invalid(fault).at(format!("effects[{index}].message")));
    }
    transaction.commit().await?;
    Ok(Json(Answers { effects }))
}

/// The messages that a worker would fail. An unknown destination is left for `enqueue` to refuse.
fn faults(app: &App, caller: &Caller, effects: &[Effect]) -> Vec<(usize, String)> {
    let fault = |effect: &Effect| {
        let (family, is_own) = caller.destinations.get(&effect.destination)?;
        // A request cannot read a tenant's settings.
        let shared = app.shared.iter().find(|shared| !is_own && shared.name == effect.destination);
        kinds::check(shared, *family, effect.message.get()).err()
    };
    effects.iter().enumerate().filter_map(|(index, effect)| Some((index, fault(effect)?))).collect()
}

/// Stops reading at the first effect too many.
fn not_too_many<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Effect>, D::Error> {
    struct Effects;
    impl<'de> Visitor<'de> for Effects {
        type Value = Vec<Effect>;

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("a list of effects")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut effects = Vec::new();
            while let Some(effect) = list.next_element()? {
                if effects.len() == MOST_EFFECTS {
                    return Err(A::Error::custom(format!("a batch takes at most {MOST_EFFECTS} effects")));
                }
                effects.push(effect);
            }
            Ok(effects)
        }
    }
    deserializer.deserialize_seq(Effects)
}
