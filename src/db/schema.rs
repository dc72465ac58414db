//! Installing the schema, and checking that it is the one this program was built for.

use anyhow::{Context, Result, bail};
use sqlx::PgConnection;
use sqlx::migrate::Migrator;

use super::DbError;

fn migrator() -> Migrator {
    let mut migrator = sqlx::migrate!();
    // The app may use sqlx too, and neither side could read a table that the two shared.
    migrator.dangerous_set_table_name("sendonce._migrations");
    migrator.set_locking(false);
    migrator
}

/// Brings the schema up to date. It leaves a lock on the session, so that the rest of `migrate` is done alone too.
pub async fn migrate(db: &mut PgConnection) -> Result<()> {
    // `create schema if not exists` would ask for a right that the owner of a ready-made schema need not have.
    const PREPARE: &str = "
        set lock_timeout = '60s';
        set client_min_messages = warning;
        select pg_advisory_lock(x'73656e646f6e6300'::bigint);
        do $$ begin if to_regnamespace('sendonce') is null then create schema sendonce; end if; end $$";
    let version: i32 =
        sqlx::query_scalar("select current_setting('server_version_num')::int").fetch_one(&mut *db).await?;
    if version < 150_000 {
        bail!("sendonce needs Postgres 15 or later, and this is {}", version / 10_000);
    }
    sqlx::raw_sql(PREPARE).execute(&mut *db).await.map_err(DbError).context("cannot create the schema `sendonce`")?;
    migrator().run_direct(None, db, false).await.context("cannot migrate")
}

/// Fails, naming the cure, unless the schema is this program's. Needs the owner's connection.
pub async fn ensure_current(db: &mut PgConnection) -> Result<()> {
    let applied: Vec<(i64, Vec<u8>)> =
        match sqlx::query_as("select version, checksum from sendonce._migrations order by version").fetch_all(db).await
        {
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("42P01") => Vec::new(),
            Err(sqlx::Error::Database(error)) if error.code().as_deref() == Some("42501") => {
                bail!("SENDONCE_DATABASE_URL must be the role that owns the schema `sendonce`: {}", error.message())
            }
            other => other.map_err(DbError)?,
        };
    let known: Vec<_> = migrator().iter().map(|migration| (migration.version, migration.checksum.to_vec())).collect();
    if applied == known {
        Ok(())
    } else if known.starts_with(&applied) {
        bail!("the database's schema is missing or out of date: run `sendonce migrate`")
    } else {
        bail!("the database's schema comes from another version of sendonce: use that version, or a later one")
    }
}
