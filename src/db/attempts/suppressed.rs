//! Which of the loaded effects' addresses are suppressed. Only tenants that have a suppression pay for this.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sqlx::types::Json;

use super::Loaded;
use crate::db::session::Session;
use crate::effect::Hint;

/// Larger lists of addresses fail their message anyway.
const LARGEST: usize = 64 << 10;

/// An address that must not get the message.
pub struct Suppressed {
    /// As `sendonce.address` writes it.
    pub address: String,
    pub reason: Option<String>,
}

/// All of a message that the database needs to see. Having it read the rest would cost more than the send.
#[derive(Deserialize, Serialize)]
struct Head<'a> {
    #[serde(borrow)]
    to: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cc: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    bcc: Option<&'a RawValue>,
    /// Taking a message back troubles nobody.
    #[serde(skip_serializing)]
    delete: Option<&'a RawValue>,
}

impl<'a> Head<'a> {
    fn of(effect: &'a Loaded) -> Option<Self> {
        let head: Self = serde_json::from_str(effect.may_be_suppressed.then_some(&effect.message)?).ok()?;
        let fits = [head.to, head.cc, head.bcc].into_iter().flatten().all(|list| list.get().len() <= LARGEST);
        (fits && head.delete.is_none()).then_some(head)
    }
}

/// Fills in [`Loaded::suppressed`], in one statement for all.
pub async fn look_up(session: &mut Session, hints: &[Hint], loaded: &mut [(usize, Loaded)]) -> Result<()> {
    let asked = loaded
        .iter()
        .enumerate()
        .filter_map(|(nth, (place, effect))| Some((nth as i32, hints[*place].id, Json(Head::of(effect)?))));
    let (places, ids, heads): (Vec<_>, Vec<_>, Vec<_>) = asked.collect();
    if places.is_empty() {
        return Ok(());
    }
    let statement = sqlx::query(
        "select a.place, s.address, s.reason
         from unnest($1::int4[], $2::int8[], $3::jsonb[]) a (place, id, head),
              lateral (select tenant, bulk from sendonce.queue where id = a.id offset 0) q,
              sendonce.suppressed_among(q.tenant, q.bulk, a.head) s",
    );
    let found: Vec<(i32, _, _)> = session.rows(statement.bind(places).bind(ids).bind(heads)).await?;
    for (place, address, reason) in found {
        loaded[place as usize].1.suppressed.push(Suppressed { address, reason });
    }
    Ok(())
}
