//! Destinations as the database knows them.

use std::time::Duration;

use anyhow::Result;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sqlx::{PgConnection, PgExecutor, PgPool};

use super::tokens::Hash;
use super::{DbError, Session, request};
use crate::config::Registration;

/// On whose authority a destination changes.
#[derive(Clone, Copy)]
pub enum Manager<'a> {
    /// The owner's, for this tenant, or with none for a shared destination.
    Owner(Option<&'a str>),
    /// A token's, for its tenant.
    Token(&'a Hash),
}

/// Creates or replaces a tenant's own destination, and gives whether it is new.
pub async fn set(
    db: &mut PgConnection,
    by: Manager<'_>,
    destination: &Registration<'_>,
    sealed: &[u8],
) -> Result<bool> {
    let Registration { name, kind, family, policy, recovers, edits } = destination;
    let statement = match by {
        Manager::Owner(tenant) => {
            sqlx::query_scalar("select sendonce.set_destination_for($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)")
                .bind(tenant)
        }
        Manager::Token(hash) => {
            sqlx::query_scalar("select sendonce.set_destination($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)")
                .bind(hash)
        }
    };
    let statement = statement
        .bind(name)
        .bind(kind)
        .bind(family)
        .bind(policy.concurrency as i32)
        .bind(policy.rate)
        .bind(policy.rate_per_recipient)
        .bind(Duration::from_millis(policy.give_up_after.as_millis() as u64))
        .bind(recovers)
        .bind(sealed)
        .bind(edits)
        .bind(policy.draft_rate);
    Ok(statement.fetch_one(db).await.map_err(DbError)?)
}

/// The names and sealed settings of the own destinations of a token's tenant.
pub async fn own_settings(db: &mut PgConnection, token: &Hash) -> Result<Vec<(String, Vec<u8>)>> {
    let statement = sqlx::query_as("select * from sendonce.own_settings($1, false)");
    Ok(statement.bind(token).fetch_all(db).await.map_err(DbError)?)
}

/// The sealed settings of one, which nobody else can set until the transaction ends.
pub async fn lock_settings(db: &mut PgConnection, by: Manager<'_>, name: &str) -> Result<Option<Vec<u8>>> {
    let statement = match by {
        Manager::Owner(tenant) => {
            sqlx::query_scalar("select sealed from sendonce.own_settings_for($1, true) where name = $2").bind(tenant)
        }
        Manager::Token(hash) => {
            sqlx::query_scalar("select sealed from sendonce.own_settings($1, true) where name = $2").bind(hash)
        }
    };
    Ok(statement.bind(name).fetch_optional(db).await.map_err(DbError)?)
}

/// Gives how many effects ended with the destination, or `None` if there is no such destination.
///
/// Each batch commits by itself, so that no lock is held for long and an interrupted removal can be repeated.
pub async fn remove(pool: &PgPool, by: Manager<'_>, name: &str) -> Result<Option<i32>> {
    let mut total = None;
    loop {
        let statement = match by {
            Manager::Owner(tenant) => {
                sqlx::query_scalar("select sendonce.remove_destination_for($1, $2, $3)").bind(tenant)
            }
            Manager::Token(hash) => sqlx::query_scalar("select sendonce.remove_destination($1, $2, $3)").bind(hash),
        };
        let mut transaction = request::begin(pool, None).await.map_err(DbError)?;
        let ended: Option<i32> =
            statement.bind(name).bind(total.is_some()).fetch_one(&mut *transaction).await.map_err(DbError)?;
        transaction.commit().await.map_err(DbError)?;
        let Some(ended) = ended else { return Ok(total) };
        *total.get_or_insert(0) += ended;
    }
}

/// A destination as a tenant sees it.
#[derive(Serialize, sqlx::FromRow, utoipa::ToSchema)]
#[schema(as = Destination)]
pub struct Usable {
    pub name: String,
    pub kind: String,
    /// False if it is shared.
    pub own: bool,
    pub paused: bool,
    pub down_since: Option<DateTime<Utc>>,
    /// The last failure since it last worked. A shared destination shows none.
    pub error: Option<String>,
    /// The host and path of one of the tenant's own, for a token with the scope `manage`.
    #[sqlx(skip)]
    pub url: Option<String>,
}

/// The destinations that the current tenant may use.
pub async fn usable(db: impl PgExecutor<'_>) -> sqlx::Result<Vec<Usable>> {
    sqlx::query_as("select * from sendonce.list_destinations()").fetch_all(db).await
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Listed {
    pub tenant: Option<String>,
    pub name: String,
    pub kind: String,
    /// The host and path of a tenant's own, once `sealed` has been opened.
    #[sqlx(skip)]
    pub url: Option<String>,
    #[serde(skip)]
    pub sealed: Option<Vec<u8>>,
}

/// All destinations, or one tenant's own.
pub async fn list(db: &mut PgConnection, tenant: Option<&str>) -> Result<Vec<Listed>> {
    let statement = "select tenant, name, kind, sealed
                     from sendonce.destinations left join sendonce.sealed_settings on destination = id
                     where not removed and ($1::text is null or tenant = $1) order by tenant nulls first, name";
    Ok(sqlx::query_as(statement).bind(tenant).fetch_all(db).await.map_err(DbError)?)
}

/// The id, tenant, name and sealed settings of every tenant's destination.
pub async fn sealed(db: &mut PgConnection) -> Result<Vec<(i32, String, String, Vec<u8>)>> {
    let statement = "select d.id, d.tenant, d.name, s.sealed
                     from sendonce.destinations d join sendonce.sealed_settings s on s.destination = d.id order by d.id";
    Ok(sqlx::query_as(statement).fetch_all(db).await.map_err(DbError)?)
}

/// Replaces sealed settings, unless the tenant has done so in the meantime.
pub async fn reseal(db: &mut PgConnection, id: i32, old: &[u8], new: &[u8]) -> Result<()> {
    let statement =
        sqlx::query("update sendonce.sealed_settings set sealed = $3 where destination = $1 and sealed = $2");
    statement.bind(id).bind(old).bind(new).execute(db).await.map_err(DbError)?;
    Ok(())
}

/// What a worker needs in order to open a destination.
#[derive(sqlx::FromRow)]
pub struct Stored {
    pub id: i32,
    pub name: String,
    pub kind: String,
    pub family: String,
    /// `None` if it is shared.
    pub tenant: Option<String>,
    pub revision: i32,
    pub removed: bool,
    pub sealed: Option<Vec<u8>>,
    pub token_key: uuid::Uuid,
    /// Whether more than one tenant may use it.
    pub has_many_tenants: bool,
    /// Whether it is down, and sends have gone unanswered since its last success.
    pub is_unanswered: bool,
}

pub async fn by_ids(session: &mut Session, ids: &[i32]) -> Result<Vec<Stored>> {
    let statement = "select id, name, kind, family, tenant, revision, removed, token_key,
                            (select sealed from sendonce.sealed_settings where destination = id),
                            tenant is null and coalesce(cardinality(tenants) > 1, true) as has_many_tenants,
                            down_since is not null and unanswered_tenants <> '{}' as is_unanswered
                     from sendonce.destinations where id = any ($1)";
    session.rows(sqlx::query(statement).bind(ids)).await
}

/// The ids and revisions of a few destinations that are down for everybody, and have no backlog to probe with.
/// After a day they are left alone, until somebody sends again.
pub async fn unprobed(session: &mut Session) -> Result<Vec<(i32, i32)>> {
    let statement = "select id, revision from sendonce.destinations
                     where wait_until between now() - interval '1 day' and now() - interval '2 seconds'
                       and probe_delay is not null and paused_at is null order by random() limit 16";
    session.rows(sqlx::query(statement)).await
}

pub async fn mark_reachable(session: &mut Session, id: i32) -> Result<()> {
    session.rows::<()>(sqlx::query("select sendonce.mark_reachable($1)").bind(id)).await.map(drop)
}
