//! Pausing a destination, and erasing a tenant's data.

use anyhow::{Context, Result};
use sqlx::{FromRow, PgConnection};

use super::DbError;

/// The id of a shared destination, or of `tenant`'s own.
pub async fn destination(db: &mut PgConnection, name: &str, tenant: Option<&str>) -> Result<i32> {
    let query =
        "select id from sendonce.destinations where name = $1 and tenant is not distinct from $2 and not removed";
    let id = sqlx::query_scalar(query).bind(name).bind(tenant).fetch_optional(db).await.map_err(DbError)?;
    id.with_context(|| match tenant {
        Some(tenant) => {
            format!("tenant {tenant:?} has no destination {name:?} of its own; name a shared one without --tenant")
        }
        None => format!("there is no shared destination {name:?}; name a tenant's own with --tenant"),
    })
}

/// Stops claims, and the clock on which effects are given up.
pub async fn pause(db: &mut PgConnection, id: i32) -> Result<(), DbError> {
    let statement = "select sendonce.pause_destination($1)";
    sqlx::query(statement).bind(id).execute(db).await.map(drop).map_err(DbError)
}

/// Ends a pause, and any wait or probing too.
pub async fn resume(db: &mut PgConnection, id: i32) -> Result<(), DbError> {
    let statement = "select sendonce.resume_destination($1)";
    sqlx::query(statement).bind(id).execute(db).await.map(drop).map_err(DbError)
}

/// What became of one batch of a tenant's effects.
#[derive(Default, FromRow)]
pub struct Erased {
    /// The next batch's `after`.
    pub last: i64,
    pub erased: i64,
    pub in_doubt: i64,
    pub unfinished: i64,
}

/// Goes through the next batch of a tenant's effects, or of those to one `address`.
pub async fn erase(
    db: &mut PgConnection,
    tenant: &str,
    address: Option<&str>,
    after: i64,
) -> Result<Option<Erased>, DbError> {
    let statement = match address {
        Some(_) => "select * from sendonce.erase_person($1, sendonce.checked_address($3), $2) where last is not null",
        None => "select * from sendonce.erase_tenant($1, $2) where last is not null",
    };
    sqlx::query_as(statement).bind(tenant).bind(after).bind(address).fetch_optional(db).await.map_err(DbError)
}

/// Erases one address, or all of a tenant's, from suppressions and from destinations' last errors.
pub async fn erase_mentions(db: &mut PgConnection, tenant: &str, address: Option<&str>) -> Result<(), DbError> {
    let statement = sqlx::query("select sendonce.erase_mentions($1, $2)").bind(tenant).bind(address);
    statement.execute(db).await.map(drop).map_err(DbError)
}

/// Brings the index of recipients up to date. On its way that erases what the first release's erasure left.
pub async fn catch_up(db: &mut PgConnection) -> Result<(), DbError> {
    while sqlx::query_scalar("select sendonce.fill_indexes()").fetch_one(&mut *db).await.map_err(DbError)? {}
    Ok(())
}

pub async fn erase_turns(db: &mut PgConnection, tenant: &str) -> Result<i64, DbError> {
    sqlx::query_scalar("select sendonce.erase_turns($1)").bind(tenant).fetch_one(db).await.map_err(DbError)
}
