//! A database that may have forgotten commits: noticing that, and ending the hold that follows.

use sqlx::PgConnection;

use super::{DbError, LEASE};

pub async fn is_in_use(db: &mut PgConnection) -> Result<bool, DbError> {
    let query = "select exists (select from pg_stat_activity
                 where datname = current_database() and application_name in ('sendonce relay', 'sendonce worker'))";
    sqlx::query_scalar(query).fetch_one(db).await.map_err(DbError)
}

/// Takes the first step of a hold, if one is due, so that apps can start. Relays and workers take the rest.
pub async fn notice(db: &mut PgConnection) -> Result<(), DbError> {
    sqlx::query("select sendonce.check_origin($1)").bind(LEASE).execute(db).await.map(drop).map_err(DbError)
}

/// Holds all that may have gone out, and gives how many effects that is. `None` if relays or workers are running on a
/// database that shows no sign of a restore.
pub async fn hold(db: &mut PgConnection) -> Result<Option<i64>, DbError> {
    // Nobody is waited for: a person has said that it is a restore.
    let check = || sqlx::query_scalar::<_, bool>("select sendonce.check_origin('0')");
    sqlx::query("lock sendonce.origin in exclusive mode").execute(&mut *db).await.map_err(DbError)?;
    while !check().fetch_one(&mut *db).await.map_err(DbError)? {}

    let noticed = "select restored is not null, restored is not null and changed_at > pg_postmaster_start_time()
                   from sendonce.origin";
    let (is_held, is_recent): (bool, bool) = sqlx::query_as(noticed).fetch_one(&mut *db).await.map_err(DbError)?;
    match is_in_use(db).await? {
        true if !is_held => return Ok(None),
        false if !is_recent => {
            sqlx::query("select sendonce.declare_restored()").execute(&mut *db).await.map_err(DbError)?;
        }
        _ => {}
    }
    sqlx::query_scalar("select count(*) from sendonce.holds").fetch_one(db).await.map_err(DbError)
}

/// Ends the hold on a batch of effects. Gives how many they were, and how many of them are now in doubt.
pub async fn release(db: &mut PgConnection, nothing_lost: bool) -> Result<(i64, i64), DbError> {
    sqlx::query_as("select * from sendonce.release($1)").bind(nothing_lost).fetch_one(db).await.map_err(DbError)
}

/// Ends the hold, and gives how many turns it set aside.
pub async fn release_turns(db: &mut PgConnection, nothing_lost: bool) -> Result<i64, DbError> {
    sqlx::query_scalar("select sendonce.release_turns($1)").bind(nothing_lost).fetch_one(db).await.map_err(DbError)
}
