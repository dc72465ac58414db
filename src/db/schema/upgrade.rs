//! Installing or upgrading the schema in one transaction, while apps go on enqueueing.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sqlx::{AssertSqlSafe, Connection, PgConnection, PgTransaction};
use tokio::time::{Instant, sleep};

use super::{Installed, ensure_owner, installed, last_migration, newer};
use crate::db::{DbError, LEASE};
use crate::sql;

/// How long apps may queue behind one try at the locks. It is under Postgres's `deadlock_timeout`, so when this
/// transaction and an app's wait for each other, it is this one that gives way.
const LOCK_WAIT: Duration = Duration::from_millis(500);
const BETWEEN_TRIES: Duration = Duration::from_millis(500);
const GIVE_UP: Duration = Duration::from_secs(60);
/// Longer than any default `timeout`, and than a tenant may choose.
const LONGEST_SEND: Duration = Duration::from_secs(11 * 60);
const POLL: Duration = Duration::from_millis(200);

/// Begins a transaction in which the schema is current. The rest of `migrate` joins it, and commits.
///
/// It leaves locks on the session, so close that afterwards.
pub async fn begin_migration(db: &mut PgConnection) -> Result<PgTransaction<'_>> {
    ensure_supported(db).await?;
    ensure_owner(db).await?;
    // Only one `migrate` runs at a time. src/sql/locks.sql names the other locks.
    const ALONE: &str = "
        set client_min_messages = warning; set default_transaction_isolation = 'read committed';
        set statement_timeout = 0; set lock_timeout = 0; set idle_in_transaction_session_timeout = '60s';
        select pg_advisory_lock(x'73656e646f6e6300'::bigint)";
    sqlx::raw_sql(ALONE).execute(&mut *db).await.map_err(DbError)?;

    let installed = installed(db).await?;
    let applied = match &installed {
        Installed::Current => return Ok(db.begin().await.map_err(DbError)?),
        Installed::Newer(version) => bail!(newer(version)),
        Installed::Nothing => 0,
        Installed::FirstRelease | Installed::Older => last_migration(db, &installed).await?,
    };
    match installed {
        Installed::FirstRelease => ensure_no_first_release(db).await?,
        Installed::Older => finish_sends(db).await?,
        _ => {}
    }

    let mut transaction = db.begin().await.map_err(DbError)?;
    lock_everything(&mut transaction).await?;
    if installed == Installed::FirstRelease {
        // One may have started meanwhile.
        ensure_no_first_release(&mut transaction).await?;
    }
    // Until `retire.sql` has run, a function may stand in two forms, and a body that calls it would not pass the check.
    let checks = format!("set local check_function_bodies = {};", installed == Installed::Nothing);
    let script = checks + &sql::script(applied) + include_str!("retire.sql");
    sqlx::raw_sql(AssertSqlSafe(script)).execute(&mut *transaction).await.map_err(DbError).context("cannot migrate")?;
    Ok(transaction)
}

async fn ensure_supported(db: &mut PgConnection) -> Result<()> {
    let asked = sqlx::query_as("select current_setting('server_version_num')::int, current_setting('server_encoding')");
    let (version, encoding): (i32, String) = asked.fetch_one(db).await.map_err(DbError)?;
    ensure!(version >= 150_000, "sendonce needs Postgres 15 or later, and this is {}", version / 10_000);
    // Any other would refuse some of what providers answer, and of what a message is rendered into.
    ensure!(encoding == "UTF8", "sendonce needs a database whose encoding is UTF8, and this one's is {encoding}");
    Ok(())
}

/// The first release's relays and workers cannot be told to stop sending.
async fn ensure_no_first_release(db: &mut PgConnection) -> Result<()> {
    // A transaction otherwise keeps its first view of `pg_stat_activity`.
    sqlx::query("select pg_stat_clear_snapshot()").execute(&mut *db).await.map_err(DbError)?;
    ensure!(
        !crate::db::restore::is_in_use(db).await?,
        "a relay or a worker of sendonce 0.1 is connected to this database: stop them all with SIGTERM, and try again"
    );
    Ok(())
}

/// Stops new claims for as long as this session lasts, and waits until live workers have recorded theirs.
async fn finish_sends(db: &mut PgConnection) -> Result<()> {
    let stop_claims = sqlx::query("select pg_advisory_lock(sendonce.lock_key('upgrade'))");
    stop_claims.execute(&mut *db).await.map_err(DbError)?;
    let (mut last_told, began) = (0, Instant::now());
    loop {
        ensure!(
            began.elapsed() < LONGEST_SEND,
            "nothing was changed, because a worker does not finish its sends: see its log"
        );
        let in_flight = sqlx::query_scalar(
            "select count(*) from sendonce.queue
             where worker = any (array(select id from sendonce.processes where not dead and seen_at > now() - $1))",
        );
        match in_flight.bind(LEASE).fetch_one(&mut *db).await.map_err(DbError)? {
            0_i64 => return Ok(()),
            sends if sends != last_told => {
                tracing::info!(sends, "waiting for workers to finish and record their sends");
                last_told = sends;
            }
            _ => {}
        }
        sleep(POLL).await;
    }
}

/// Locks every table and view, without making an app wait long or fail.
async fn lock_everything(db: &mut PgConnection) -> Result<()> {
    // `enqueue` reads these two first.
    let listed = sqlx::query_as(
        "select format('sendonce.%I', relname), relkind = 'r' from pg_class
         where relnamespace = to_regnamespace('sendonce') and relkind in ('r', 'v')
         order by relname <> 'roles', relname <> 'destinations', relkind desc",
    );
    let mut relations: Vec<(String, bool)> = listed.fetch_all(&mut *db).await.map_err(DbError)?;
    // This mode holds up no app, so it can wait until Postgres has cancelled an autovacuum, which takes a second.
    for (table, _) in relations.iter().filter(|(_, is_table)| *is_table) {
        ensure!(try_lock(db, table, "share update exclusive", GIVE_UP).await?, busy(table));
    }

    let began = Instant::now();
    loop {
        let mut attempt = db.begin().await.map_err(DbError)?;
        let (deadline, mut refused) = (Instant::now() + LOCK_WAIT, None);
        for (place, (relation, _)) in relations.iter().enumerate() {
            if !try_lock(&mut attempt, relation, "access exclusive", deadline - Instant::now()).await? {
                refused = Some(place);
                break;
            }
        }
        let Some(place) = refused else { return Ok(attempt.commit().await.map_err(DbError)?) };
        attempt.rollback().await.map_err(DbError)?;
        ensure!(began.elapsed() < GIVE_UP, busy(&relations[place].0));
        // Its holders may be waiting for a lock that we took before it, so next time take it first, as they do.
        relations[..=place].rotate_right(1);
        sleep(BETWEEN_TRIES).await;
    }
}

async fn try_lock(db: &mut PgConnection, relation: &str, mode: &str, wait: Duration) -> Result<bool> {
    let statement = format!("set local lock_timeout = {}; lock {relation} in {mode} mode", wait.as_millis().max(1));
    match sqlx::raw_sql(AssertSqlSafe(statement)).execute(db).await.map_err(DbError) {
        // `lock_not_available` and `deadlock_detected`
        Err(error) if matches!(error.code().as_deref(), Some("55P03" | "40P01")) => Ok(false),
        done => Ok(done.map(|_| true)?),
    }
}

fn busy(relation: &str) -> String {
    format!(
        "nothing was changed, because a transaction or a backup has been using {relation} for a minute; to find it, run: \
         select * from pg_stat_activity where pid in (select pid from pg_locks where relation = '{relation}'::regclass)"
    )
}
