//! Enqueueing one effect, or many in one statement.

use std::fmt;

use chrono::Datelike;
use serde::Serialize;
use sqlx::{AssertSqlSafe, PgExecutor};
use uuid::Uuid;

use super::{Effect, Error, Result};
use crate::effect::State;

/// The answer to enqueueing one effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::FromRow)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
pub struct Enqueued {
    /// Derived from tenant, turn and slot, so a replay gets the same.
    pub key: Uuid,
    /// Whether the key was new.
    pub outcome: Outcome,
    /// The present state of the first effect under this key.
    pub state: State,
}

/// Whether a key was new. Only `Created` leads to a send.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, sqlx::Type)]
#[cfg_attr(feature = "server", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Outcome {
    /// The key was new.
    Created,
    /// The same message was enqueued before.
    Replayed,
    /// Another message or destination was enqueued before, and that one stands.
    Differs,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// Enqueues one effect, which exists if and only if the transaction commits.
pub async fn enqueue(db: impl PgExecutor<'_>, effect: &Effect) -> Result<Enqueued> {
    enqueue_with(db, effect, "").await
}

async fn enqueue_with(db: impl PgExecutor<'_>, effect: &Effect, clause: &str) -> Result<Enqueued> {
    ensure_bindable(effect)?;
    let statement = sqlx::query_as(AssertSqlSafe(format!(
        "select key, outcome, state
         from sendonce.enqueue($1, $2, $3, $4::jsonb, $5, $6, $7, $8, $9, $10, make_interval(secs => $11),
             $12, $13, $14, $15){clause}",
    )))
    .bind(&effect.turn)
    .bind(&effect.slot)
    .bind(&effect.destination)
    .bind(effect.message.get())
    .bind(&effect.tenant)
    .bind(&effect.lane)
    .bind(effect.priority.unwrap_or_default().name())
    .bind(effect.send_at)
    .bind(effect.expires_at)
    .bind(effect.needs_approval)
    .bind(effect.keep_for.map(|time| time.as_secs_f64()))
    .bind(&effect.report_to)
    .bind(&effect.traceparent)
    .bind(&effect.after)
    .bind(&effect.instead_of);
    Ok(statement.fetch_one(db).await?)
}

/// Enqueues all of `effects` or none, in one statement, and answers in their order.
///
/// Each lane keeps the order given, and two batches that share keys do not deadlock.
/// [`Error::Invalid`] says which effect was refused.
pub async fn enqueue_all(db: impl PgExecutor<'_>, effects: &[Effect]) -> Result<Vec<Enqueued>> {
    enqueue_all_with(db, effects, "").await
}

/// `clause` is SQL of our own, which ends the statement.
pub(crate) async fn enqueue_all_with(
    db: impl PgExecutor<'_>,
    effects: &[Effect],
    clause: &str,
) -> Result<Vec<Enqueued>> {
    if let [effect] = effects {
        return Ok(vec![enqueue_with(db, effect, clause).await.map_err(|error| error.at(Some(0)))?]);
    }
    for (index, effect) in effects.iter().enumerate() {
        ensure_bindable(effect).map_err(|error| error.at(Some(index)))?;
    }
    let statement = format!("select key, outcome, state from sendonce.enqueue_many($1::jsonb){clause}");
    Ok(sqlx::query_as(AssertSqlSafe(statement)).bind(serde_json::to_string(effects)?).fetch_all(db).await?)
}

/// Postgres would refuse these before the statement starts, without saying which field or effect it was.
pub(super) fn ensure_bindable(effect: &Effect) -> Result<()> {
    let texts = [
        ("tenant", effect.tenant.as_ref()),
        ("turn", Some(&effect.turn)),
        ("slot", Some(&effect.slot)),
        ("destination", Some(&effect.destination)),
        ("lane", effect.lane.as_ref()),
        ("report_to", effect.report_to.as_ref()),
        ("traceparent", effect.traceparent.as_ref()),
        ("after", effect.after.as_ref()),
        ("instead_of", effect.instead_of.as_ref()),
    ];
    if let Some((name, _)) = texts.iter().find(|(_, text)| text.is_some_and(|text| text.contains('\0'))) {
        return Err(Error::invalid(format!("{name} cannot hold NUL")));
    }
    if let Some(escape) = unstorable_escape(effect.message.get()) {
        return Err(Error::invalid(format!("message holds {escape}, which Postgres cannot store")));
    }
    let times = [("send_at", effect.send_at), ("expires_at", effect.expires_at)];
    match times.iter().find(|(_, time)| time.is_some_and(|time| !(1..=9999).contains(&time.year()))) {
        Some((name, _)) => Err(Error::invalid(format!("{name} is out of range"))),
        None => Ok(()),
    }
}

/// The first escape in `json` that stands for NUL or for half a surrogate pair.
fn unstorable_escape(json: &str) -> Option<&str> {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut rest = json;
    loop {
        rest = &rest[rest.find('\\')?..];
        rest = match unit(rest) {
            Some(0xd800..=0xdbff) if matches!(unit(&rest[6..]), Some(0xdc00..=0xdfff)) => &rest[12..],
            Some(0 | 0xd800..=0xdfff) => return Some(&rest[..6]),
            _ => &rest[2..],
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nul_and_lone_surrogates_cannot_be_stored() {
        assert_eq!(unstorable_escape(r#""\n\u00e9\\u0000\ud83d\ude00""#), None);
        assert_eq!(unstorable_escape(r#""\\\u0000""#), Some(r"\u0000"));
        assert_eq!(unstorable_escape(r#""\ud83d\n""#), Some(r"\ud83d"));
        assert_eq!(unstorable_escape(r#""\ude00""#), Some(r"\ude00"));
    }
}
