//! What the pages show of the current tenant's effects and turns, beyond their rows.

use std::collections::HashMap;

use sqlx::types::Json;
use sqlx::{FromRow, PgConnection};
use uuid::Uuid;

use crate::db::effects::Attempt;
use crate::effect::Family;

#[derive(Default, FromRow)]
pub struct Summary {
    id: i64,
    pub recipients: Option<String>,
    /// A mail's subject, the start of a chat message, or a webhook's `type`.
    pub subject: Option<String>,
}

/// By the effects' ids.
pub async fn summaries(db: &mut PgConnection, ids: &[i64]) -> sqlx::Result<HashMap<i64, Summary>> {
    let all: Vec<Summary> = sqlx::query_as("select * from sendonce.summaries($1)").bind(ids).fetch_all(db).await?;
    Ok(all.into_iter().map(|summary| (summary.id, summary)).collect())
}

pub async fn family(db: &mut PgConnection, key: Uuid) -> sqlx::Result<Family> {
    let Json(family) = sqlx::query_scalar("select to_jsonb(sendonce.family_of($1))").bind(key).fetch_one(db).await?;
    Ok(family)
}

/// The latest `most` tries and the latest `most` of people's actions, oldest first, and whether there are more.
pub async fn timeline(db: &mut PgConnection, key: Uuid, most: usize) -> sqlx::Result<(Vec<Attempt>, bool)> {
    #[derive(FromRow)]
    struct Counted {
        #[sqlx(flatten)]
        attempt: Attempt,
        total: i64,
    }
    let query = "select * from (
                     select *, row_number() over (partition by actor is null order by at desc) as age,
                            count(*) over () as total
                     from sendonce.attempts where key = $1) a
                 where age <= $2 order by at";
    let events: Vec<Counted> =
        sqlx::query_as(query).bind(key).bind(most as i64).persistent(false).fetch_all(db).await?;
    let has_more = events.first().is_some_and(|event| event.total > events.len() as i64);
    Ok((events.into_iter().map(|event| event.attempt).collect(), has_more))
}

/// The payloads of the first few pieces that are in doubt or have failed, each with its place among the parts.
pub async fn troubled_pieces(db: &mut PgConnection, key: Uuid) -> sqlx::Result<Vec<(usize, String)>> {
    let query = "select p.n - 1, l.pieces[p.n] from sendonce.ledger l join sendonce.effects e using (key),
                        jsonb_array_elements(e.parts) with ordinality p (part, n)
                 where l.key = $1 and l.pieces[p.n] is not null and p.part ->> 'state' not in ('pending', 'sent')
                 order by p.n limit 10";
    let pieces: Vec<(i64, String)> = sqlx::query_as(query).bind(key).persistent(false).fetch_all(db).await?;
    Ok(pieces.into_iter().map(|(place, payload)| (place as usize, payload)).collect())
}

/// The `body` of a receipt: a provider's answer, or what a dry run would have sent.
#[derive(FromRow)]
pub struct Body {
    pub text: String,
    pub is_json: bool,
    pub is_dry_run: bool,
    pub is_truncated: bool,
}

/// One for each of the first few pieces. A mail's recipients share theirs.
pub async fn bodies(db: &mut PgConnection, key: Uuid) -> sqlx::Result<Vec<Body>> {
    let query = "select r ->> 'body' as text, jsonb_typeof(r -> 'body') <> 'string' as is_json,
                        r ? 'dry_run' as is_dry_run, r ? 'truncated' as is_truncated
                 from sendonce.effects e, jsonb_array_elements(case
                     when e.in_order then jsonb_path_query_array(e.parts, '$[*].receipt')
                     else jsonb_build_array(e.receipt) end) r
                 where e.key = $1 and r ->> 'body' <> '' limit 10";
    sqlx::query_as(query).bind(key).persistent(false).fetch_all(db).await
}

/// As JSON. `None` once erased.
pub async fn input_of_turn(db: &mut PgConnection, turn: &str) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar("select input::text from sendonce.turns where turn = $1").bind(turn).fetch_one(db).await
}
