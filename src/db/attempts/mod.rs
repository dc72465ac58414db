//! The worker's statements: load, claim, record. Each takes whatever has piled up since the last.

mod change;
mod record;
mod suppressed;

use std::sync::Arc;

use anyhow::Result;
use chrono::{DateTime, Utc};
use sqlx::FromRow;
use sqlx::postgres::PgRow;
use sqlx::types::Json;

use super::session::{Columns, Session, column};
use crate::effect::{Hint, Part};
pub use change::{Change, Piece, Sort, Step};
pub use record::{Attempt, AttemptRecord, PartResult, Signal, Verdict};
pub use suppressed::Suppressed;

/// An effect that was still waiting, at the hint's version, when it was read.
pub struct Loaded {
    place: i32,
    /// Only its recipients, if it is large and `piece` is all that the attempt needs.
    pub message: String,
    /// The next of its stored pieces.
    pub piece: Option<String>,
    pub parts: Option<Json<Vec<Part>>>,
    pub created_at: DateTime<Utc>,
    /// If it was put off, until when.
    pub send_at: Option<DateTime<Utc>>,
    pub traceparent: Option<String>,
    /// The database's clock, which dedupe windows are measured on.
    pub now: DateTime<Utc>,
    /// Whether [`record_sent`] can end it: it has not been tried, is no draft, and nobody wants a report.
    pub plain: bool,
    /// If it changes a message that is already there.
    pub change: Option<Json<Change>>,
    /// Whether it goes to people, and its tenant has suppressed anybody.
    may_be_suppressed: bool,
    pub suppressed: Vec<Suppressed>,
}

impl FromRow<'_, PgRow> for Loaded {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let mut row = Columns::of(row);
        Ok(Self {
            place: row.next()?,
            message: row.next()?,
            piece: row.next()?,
            parts: row.next()?,
            created_at: row.next()?,
            send_at: row.next()?,
            traceparent: row.next()?,
            now: row.next()?,
            plain: row.next()?,
            change: row.next()?,
            may_be_suppressed: row.next()?,
            suppressed: Vec::new(),
        })
    }
}

pub struct ClaimRequest {
    pub hint: Hint,
    pub attempt: Option<Arc<Attempt>>,
}

#[derive(FromRow)]
pub struct Recorded {
    /// `None` if somebody had the row locked, so that the record must be made again.
    pub state: Option<String>,
    /// Whether the destination now takes no sends, from this tenant or from all.
    pub closed: bool,
    #[sqlx(flatten)]
    pub names: Names,
}

/// What the app calls an effect, for the log. All are `None` if a failover has lost it.
#[derive(FromRow)]
pub struct Names {
    pub tenant: Option<String>,
    pub turn: Option<String>,
    pub slot: Option<String>,
}

/// One try at a claim. See `sendonce.claim`.
pub struct Try {
    pub worker: i64,
    pub fence: i64,
    pub token: i64,
    /// Where in the queue all of the worker's claims are, these included.
    pub blocks: Vec<i64>,
    /// The last fence of this lease that is known to have committed.
    pub committed: i64,
}

/// Gives each effect with its place among the hints.
pub async fn load(session: &mut Session, hints: &[Hint]) -> Result<Vec<(usize, Loaded)>> {
    let batch = Batch::new(hints, |hint| *hint);
    // The ids are sorted, so `width_bucket` finds each row's place in the other arrays by binary search, with no join.
    // `offset 0` and `limit 1` keep the planner from merging the subqueries into a join of its own choosing. That
    // leaves one pass over the queue's index, and one lookup in the ledger for each row.
    let statement = sqlx::query(
        "select q.at, case when q.blocked is not null then sendonce.resolve_message(q.id, l.message)
                           when l.piece not like 'file %' and octet_length(l.message) > 65536
                           then sendonce.head(l.message)::text else l.message end,
                l.piece, q.parts, l.created_at, l.send_at, l.traceparent, now(),
                q.attempts = 0 and q.parts is null and q.draft is null and l.report_to is null,
                case when q.blocked is not null then sendonce.describe_change(q.id) end,
                exists (select from sendonce.suppressed) and (
                    select (select family <> 'webhook' from sendonce.destinations where id = q.destination)
                    from sendonce.suppressed where tenant = q.tenant limit 1) is true
         from (select id, version, key, destination, tenant, parts, attempts, blocked, draft,
                      width_bucket(id, $1::int8[]) as at
               from sendonce.queue where id = any ($1) and claim is null and blocked is not true offset 0) q,
         lateral (select message, created_at, send_at, traceparent, report_to,
                         case when pieces is not null then sendonce.next_piece(pieces, q.parts) end as piece
                  from sendonce.ledger where tenant = q.tenant and id = q.id and message is not null limit 1) l
         where q.version = ($2::int4[])[q.at] and q.key = ($3::uuid[])[q.at] and q.destination = ($4::int4[])[q.at]",
    )
    .bind(batch.column(|hint| hint.id))
    .bind(batch.column(|hint| hint.version))
    .bind(batch.column(|hint| hint.key))
    .bind(batch.column(|hint| hint.destination));
    let rows = session.rows::<Loaded>(statement).await?;
    let mut loaded: Vec<_> = rows.into_iter().map(|row| (batch.row_at(row.place), row)).collect();
    suppressed::look_up(session, hints, &mut loaded).await?;
    Ok(loaded)
}

/// Gives whether each request is now held, or `None` if the lease is lost. With no requests, it is the heartbeat.
pub async fn claim(session: &mut Session, this: &Try, requests: &[ClaimRequest]) -> Result<Option<Vec<bool>>> {
    let batch = Batch::new(requests, |request| request.hint);
    let statement = sqlx::query("select * from sendonce.claim($1, $2, $3, $4, $5, $6, $7, $8)")
        .bind(this.worker)
        .bind(this.fence)
        .bind(this.token)
        .bind(batch.column(|request| request.hint.id))
        .bind(batch.column(|request| request.hint.version))
        .bind(batch.sparse(|request| request.attempt.as_deref()))
        .bind(&this.blocks)
        .bind(this.committed);
    let (alive, missed): (bool, _) = session.row(statement).await?;
    Ok(alive.then(|| batch.done(missed)))
}

/// Gives whether it ended each.
pub async fn record_sent(session: &mut Session, sent: &[Arc<AttemptRecord>]) -> Result<Vec<bool>> {
    let batch = Batch::new(sent, |sent| sent.hint);
    let statement = sqlx::query("select sendonce.record_sent($1, $2, $3, $4)")
        .bind(batch.column(|sent| sent.hint.id))
        .bind(batch.column(|sent| sent.token))
        .bind(batch.sparse(|sent| sent.receipt()))
        .bind(batch.sparse(|sent| sent.sent_parts()));
    Ok(batch.done(session.row::<(_,)>(statement).await?.0))
}

/// Gives each answer with its place among the records.
pub async fn record(session: &mut Session, records: &[Arc<AttemptRecord>]) -> Result<Vec<(usize, Recorded)>> {
    // Workers lock destinations in one order, so they do not deadlock. `offset 0` makes the sort happen before the
    // calls to `record`, and the last line puts the answers back in the caller's order.
    let statement = sqlx::query(
        "select r.state, r.closed, l.tenant, l.turn, l.slot
         from (select * from unnest($1::int8[], $2::int4[], $3::int8[], $4::jsonb[], $5::jsonb[], $6::int4[],
                                    $7::uuid[], $8::jsonb[])
                   with ordinality a (id, version, token, attempt, results, destination, key, signal, nth)
               order by destination offset 0) a,
              sendonce.record(a.id, a.key, a.version, a.token, a.attempt, a.results, a.signal #>> '{}') r
         left join lateral (select tenant, turn, slot from sendonce.ledger where key = a.key offset 0) l on true
         order by a.nth",
    )
    .bind(column(records, |record| record.hint.id))
    .bind(column(records, |record| record.hint.version))
    .bind(column(records, |record| record.token))
    .bind(column(records, |record| record.attempt.as_deref().map(Json)))
    .bind(column(records, |record| Json(&record.results)))
    .bind(column(records, |record| record.hint.destination))
    .bind(column(records, |record| record.hint.key))
    .bind(column(records, |record| Json(record.signal())));
    Ok(session.rows(statement).await?.into_iter().enumerate().collect())
}

/// Rows in the order of their ids, as the batch statements need them. Of two with one id, they see only the last.
struct Batch<'a, R>(Vec<(usize, &'a R)>);

impl<'a, R> Batch<'a, R> {
    fn new(rows: &'a [R], hint: impl Fn(&R) -> Hint) -> Self {
        let mut sorted: Vec<_> = rows.iter().enumerate().collect();
        sorted.sort_unstable_by_key(|(_, row)| (hint(row).id, hint(row).version));
        Self(sorted)
    }

    fn column<T>(&self, field: impl Fn(&'a R) -> T) -> Vec<T> {
        column(&self.0, |(_, row)| field(row))
    }

    /// A JSON column. If it is empty throughout it is one null, which costs Postgres nothing for each row.
    fn sparse<T>(&self, field: impl Fn(&'a R) -> Option<T>) -> Option<Json<Vec<Option<T>>>> {
        Some(self.column(field)).filter(|column| column.iter().any(Option::is_some)).map(Json)
    }

    /// Which row stands at a place in the columns. Postgres counts from 1.
    fn row_at(&self, place: i32) -> usize {
        self.0[place as usize - 1].0
    }

    fn done(&self, missed: Option<Vec<i32>>) -> Vec<bool> {
        let mut done = vec![true; self.0.len()];
        missed.into_iter().flatten().for_each(|place| done[self.row_at(place)] = false);
        done
    }
}
