//! Finding effects and acting on them, for the command, the API and the console alike.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use sqlx::postgres::PgRow;
use sqlx::types::Json;
use sqlx::{AssertSqlSafe, FromRow, PgConnection};
use utoipa::ToSchema;
use uuid::Uuid;

use super::DbError;
use crate::effect::{Part, State};

const COLUMNS: &str = "id, key, tenant, turn, slot, destination, lane, priority, state, parts, attempts, receipt, error, \
                       created_at, send_at, expires_at, next_attempt_at, finished_at, in_order, \
                       after, instead_of, waits_for, draft";

/// Whose effects a connection is asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Visibility {
    /// Every tenant's. It takes the owner's connection.
    All,
    /// Those of the tenant that the transaction has set. The database does the filtering.
    Tenant,
}

impl Visibility {
    pub(super) fn view(self, name: &str) -> String {
        match self {
            Self::All => format!("sendonce.all_{name}"),
            Self::Tenant => format!("sendonce.{name}"),
        }
    }
}

/// A row of `sendonce.effects` without its message, which may be 25 MiB.
#[derive(Clone, Debug, Serialize, FromRow, ToSchema)]
#[schema(as = EffectRow)]
pub struct Row {
    /// Orders and pages. It counts all tenants' effects, so it is not shown.
    #[serde(skip)]
    pub id: i64,
    pub key: Uuid,
    pub tenant: String,
    pub turn: String,
    pub slot: String,
    pub destination: String,
    pub lane: Option<String>,
    pub priority: String,
    pub state: State,
    /// `None` while there is one part and nothing has happened to it, and once erased.
    #[schema(value_type = Option<Vec<Part>>)]
    pub parts: Option<Json<Vec<Part>>>,
    /// Whether the parts are pieces, which go one after another.
    #[serde(skip)]
    pub in_order: bool,
    pub attempts: i32,
    pub receipt: Option<Value>,
    pub error: Option<String>,
    pub created_at: DateTime<Utc>,
    pub send_at: Option<DateTime<Utc>>,
    pub expires_at: Option<DateTime<Utc>>,
    pub next_attempt_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    /// The slot of its turn that must be sent first.
    pub after: Option<String>,
    /// The slot of its turn whose place it takes if that fails.
    pub instead_of: Option<String>,
    /// The key of the effect that it waits for just now.
    pub waits_for: Option<Uuid>,
    /// Whether it is a stream whose final text has yet to be enqueued.
    pub draft: bool,
}

/// The view's whole row.
#[derive(Debug, Serialize, FromRow, ToSchema)]
#[schema(as = WholeEffect)]
pub struct Effect {
    #[serde(flatten)]
    #[sqlx(flatten)]
    pub row: Row,
    /// `None` once erased.
    #[schema(value_type = Value)]
    pub message: Option<Json<Box<RawValue>>>,
}

/// A try, or an operator's action.
#[derive(Debug, Serialize, FromRow, ToSchema)]
pub struct Attempt {
    pub at: DateTime<Utc>,
    pub event: String,
    pub part: Option<String>,
    pub detail: Option<String>,
    pub receipt: Option<Value>,
    pub actor: Option<String>,
}

/// What every effect found has in common.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Filter {
    pub state: Option<State>,
    pub tenant: Option<String>,
    pub destination: Option<String>,
    pub turn: Option<String>,
    /// An address in `to`, `cc` or `bcc`, or a chat's `to`.
    pub to: Option<String>,
    pub key: Option<Uuid>,
    /// Created at or after.
    pub since: Option<DateTime<Utc>>,
    /// Created before.
    pub until: Option<DateTime<Utc>>,
}

#[derive(Debug)]
pub struct Page {
    pub effects: Vec<Row>,
    /// The `before` of the next page, if there is one.
    pub next: Option<i64>,
}

/// Up to `limit` effects, newest first.
pub async fn list(
    db: &mut PgConnection,
    visibility: Visibility,
    filter: &Filter,
    before: Option<i64>,
    limit: u32,
) -> Result<Page, DbError> {
    let mut effects: Vec<Row> = find(db, visibility, COLUMNS, filter, before, Some(i64::from(limit) + 1)).await?;
    let more = effects.len() > limit as usize;
    effects.truncate(limit as usize);
    Ok(Page { next: effects.last().filter(|_| more).map(|last| last.id), effects })
}

/// The keys of all that match, oldest first, which is the order in which they should rejoin their lanes.
pub async fn keys(db: &mut PgConnection, visibility: Visibility, filter: &Filter) -> Result<Vec<Uuid>, DbError> {
    let keys: Vec<(Uuid,)> = find(db, visibility, "key", filter, None, None).await?;
    Ok(keys.into_iter().rev().map(|(key,)| key).collect())
}

async fn find<T: for<'r> FromRow<'r, PgRow> + Send + Unpin>(
    db: &mut PgConnection,
    visibility: Visibility,
    columns: &str,
    filter: &Filter,
    before: Option<i64>,
    most: Option<i64>,
) -> Result<Vec<T>, DbError> {
    let query = format!(
        "select e.* from sendonce.{}($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) f,
         lateral (select {columns} from {} e where e.tenant = f.tenant and e.id = f.id offset 0) e order by f.id desc",
        if visibility == Visibility::All { "find_for" } else { "find" },
        visibility.view("effects"),
    );
    let Filter { state, tenant, destination, turn, to, key, since, until } = filter;
    let query = sqlx::query_as(AssertSqlSafe(query)).bind(tenant).bind(state).bind(destination).bind(turn).bind(key);
    query
        .bind(since)
        .bind(until)
        .bind(before)
        .bind(most)
        .bind(to)
        .persistent(false)
        .fetch_all(db)
        .await
        .map_err(DbError)
}

/// The current tenant's effect of that key, without its message.
pub async fn row(db: &mut PgConnection, key: Uuid) -> Result<Option<Row>, DbError> {
    let filter = Filter { key: Some(key), ..Filter::default() };
    Ok(list(db, Visibility::Tenant, &filter, None, 1).await?.effects.pop())
}

pub async fn get(db: &mut PgConnection, visibility: Visibility, key: Uuid) -> Result<Option<Effect>, DbError> {
    let query = format!("select {COLUMNS}, message from {} where key = $1", visibility.view("effects"));
    sqlx::query_as(AssertSqlSafe(query)).bind(key).persistent(false).fetch_optional(db).await.map_err(DbError)
}

/// An effect's latest thousand tries and actions, oldest first.
pub async fn attempts(db: &mut PgConnection, visibility: Visibility, key: Uuid) -> Result<Vec<Attempt>, DbError> {
    let query = format!(
        "select * from (select * from {} where key = $1 order by at desc limit 1000) latest order by at",
        visibility.view("attempts")
    );
    sqlx::query_as(AssertSqlSafe(query)).bind(key).persistent(false).fetch_all(db).await.map_err(DbError)
}

/// What a person may do to an effect. The last three resolve a doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type, strum::Display, strum::VariantArray)]
#[sqlx(type_name = "text", rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Action {
    Cancel,
    Approve,
    /// An approver's `Cancel`, which touches nothing that has been approved.
    Reject,
    Retry,
    Sent,
    Resend,
    Dismiss,
}

impl Action {
    /// The states in which it may apply. The database has them from here, as `sendonce.allows`.
    pub fn states(self) -> &'static [State] {
        match self {
            Self::Cancel => &[State::AwaitingApproval, State::Pending],
            Self::Approve | Self::Reject => &[State::AwaitingApproval],
            Self::Retry => &[State::Failed],
            Self::Sent | Self::Resend => &[State::InDoubt],
            Self::Dismiss => &[State::InDoubt, State::Failed],
        }
    }
}

/// What became of one key.
#[derive(Clone, Debug, Deserialize, FromRow)]
pub struct Acted {
    pub key: Uuid,
    pub done: bool,
    /// Its state afterwards. `None` for an unknown key, as another tenant's is.
    pub state: Option<State>,
    /// Why it was not done, if it was not.
    pub obstacle: Option<String>,
}

/// Does `action` to each key whose state allows it, in one statement and in their order. Keep to about a thousand.
///
/// It skips an effect that ended after `as_of`, so that one decision settles one doubt.
pub async fn act(
    db: &mut PgConnection,
    visibility: Visibility,
    keys: &[Uuid],
    action: Action,
    by: Option<&str>,
    as_of: Option<DateTime<Utc>>,
) -> Result<Vec<Acted>, DbError> {
    let query = match visibility {
        Visibility::All => {
            "select k.key, a.* from unnest($1) with ordinality k (key, n),
             sendonce.act_for((select l.tenant from sendonce.ledger l where l.key = k.key), k.key, $2, $3, $4) a
             order by k.n"
        }
        Visibility::Tenant => {
            "select k.key, a.* from unnest($1) with ordinality k (key, n), sendonce.act(k.key, $2, $3, $4) a
             order by k.n"
        }
    };
    sqlx::query_as(query)
        .bind(keys)
        .bind(action)
        .bind(by)
        .bind(as_of)
        .persistent(false)
        .fetch_all(db)
        .await
        .map_err(DbError)
}

/// The `as_of` for a decision that is made now. With `key`, one that is too early for any doubt after a resend of it.
pub async fn decision_time(db: &mut PgConnection, key: Option<Uuid>) -> Result<DateTime<Utc>, DbError> {
    let query =
        "select least(now(), (select min(at) from sendonce.events where key = $1 and event = 'resolve_resend'))";
    sqlx::query_scalar(query).bind(key).fetch_one(db).await.map_err(DbError)
}
