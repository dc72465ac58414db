//! Registering the configuration's destinations, so that `enqueue` and the relay know them.
//!
//! Only `migrate` and a relay that takes the lead do it. A standby with another file changes nothing.

use std::time::Duration;

use anyhow::{Result, ensure};
use sqlx::{Connection, FromRow, PgConnection};

use super::{Database, DbError, manage};
use crate::config::Registration;

pub const OUTRANKED_FIX: &str =
    "if the tenant may replace it, set `overridable = true` there; otherwise remove the tenant's";

/// A shared destination as the database has it.
#[derive(FromRow)]
struct Registered {
    id: i32,
    paused: bool,
    #[sqlx(flatten)]
    settings: Settings,
}

#[derive(FromRow)]
struct Settings {
    kind: String,
    family: String,
    tenants: Option<Vec<String>>,
    concurrency: i32,
    rate: Option<f64>,
    rate_per_recipient: Option<f64>,
    draft_rate: Option<f64>,
    give_up_after_ms: i64,
    overridable: bool,
    recovers: bool,
    edits: bool,
}

/// Registers a shared destination, and logs what that changes.
///
/// One that has left the file stays, so that its backlog is not orphaned. One that was removed comes back under its
/// old id, so that the effects which failed with it can be retried.
pub async fn register(db: &mut PgConnection, destination: &Registration<'_>) -> Result<()> {
    let changes = differences(db, destination).await?;
    if changes.is_empty() {
        return Ok(());
    }
    let (mut db, name) = (db.begin().await.map_err(DbError)?, destination.name);
    let replaced = replaced(&mut db, destination).await?;
    if replaced.is_some() {
        let remove = sqlx::query("select sendonce.remove_destination_for(null, $1)");
        remove.bind(name).execute(&mut *db).await.map_err(DbError)?;
    }
    let id = store(&mut db, name, Settings::of(destination)).await.map_err(DbError)?;
    if replaced.is_some_and(|old| old.paused) {
        manage::pause(&mut db, id).await?;
    }
    sqlx::query("select sendonce.rank_own_destinations($1)").bind(name).execute(&mut *db).await.map_err(DbError)?;
    db.commit().await.map_err(DbError)?;
    tracing::info!(destination = name, "registered: {}", changes.join("; "));
    Ok(())
}

/// For a relay that has taken the lead. A destination that cannot be registered must not keep it from leading.
pub async fn register_as_leader(database: &Database, destinations: &[Registration<'_>]) -> Result<()> {
    if destinations.is_empty() {
        return Ok(());
    }
    let mut db = super::connect(database.options()).await?;
    // An app's open transaction may hold a row, and nothing is published meanwhile.
    sqlx::query("set lock_timeout = '2s'").execute(&mut db).await.map_err(DbError)?;
    for destination in destinations {
        match register(&mut db, destination).await {
            Err(error) if DbError::passes(&error) => return Err(error),
            Err(error) => tracing::error!(destination = destination.name, "cannot register: {error:#}"),
            Ok(()) => {}
        }
    }
    Ok(())
}

/// Fails if [`register`] would, and changes nothing.
pub async fn check(db: &mut PgConnection, destination: &Registration<'_>) -> Result<()> {
    replaced(db, destination).await.map(drop)
}

/// What [`register`] would change, in words.
pub async fn differences(db: &mut PgConnection, destination: &Registration<'_>) -> Result<Vec<String>> {
    let Some(old) = read(db, destination.name).await? else { return Ok(vec!["it is new".into()]) };
    let pairs = old.settings.describe().into_iter().zip(Settings::of(destination).describe());
    let changed = pairs.filter(|(old, new)| old != new);
    Ok(changed.map(|((key, old), (_, new))| format!("{key} from {old} to {new}")).collect())
}

/// Decides anew which own destinations may not have their names, and logs each.
pub async fn rank(db: &mut PgConnection) -> Result<()> {
    sqlx::query("select sendonce.rank_own_destinations(null)").execute(&mut *db).await.map_err(DbError)?;
    outranked(db).await?.iter().for_each(|problem| tracing::warn!("{problem}; {OUTRANKED_FIX}"));
    Ok(())
}

/// Describes each own destination that gets no effects, because a shared one keeps the name.
pub async fn outranked(db: &mut PgConnection) -> Result<Vec<String>> {
    let statement = "select tenant, name from sendonce.destinations where outranked and not removed order by 2, 1";
    let own: Vec<(String, String)> = sqlx::query_as(statement).fetch_all(db).await.map_err(DbError)?;
    let describe = |(tenant, name)| {
        format!(
            "the destination {name:?} of tenant {tenant:?} gets no new effects: they go to the shared one of that name"
        )
    };
    Ok(own.into_iter().map(describe).collect())
}

/// The destination of this name that has to be removed first, because its messages are for another kind.
async fn replaced(db: &mut PgConnection, new: &Registration<'_>) -> Result<Option<Registered>> {
    let old = read(db, new.name).await?.filter(|old| !new.can_send_for(&old.settings.kind, &old.settings.family));
    let Some(old) = old else { return Ok(None) };
    let backlog = sqlx::query("select from sendonce.queue where destination = $1 limit 1").bind(old.id);
    ensure!(
        backlog.fetch_optional(db).await.map_err(DbError)?.is_none(),
        "destination `{}` has a backlog for another kind: send or cancel that first, or use another name",
        new.name
    );
    Ok(Some(old))
}

async fn read(db: &mut PgConnection, name: &str) -> Result<Option<Registered>, DbError> {
    let statement = "select id, paused_at is not null as paused, kind, family, tenants, concurrency, rate,
                            rate_per_recipient, (1000 * extract(epoch from give_up_after))::int8 as give_up_after_ms,
                            overridable, recovers, edits, draft_rate
                     from sendonce.destinations where name = $1 and tenant is null and not removed";
    sqlx::query_as(statement).bind(name).fetch_optional(db).await.map_err(DbError)
}

async fn store(db: &mut PgConnection, name: &str, settings: Settings) -> sqlx::Result<i32> {
    let revive = sqlx::query(
        "update sendonce.destinations set removed = false, revision = revision + 1 where removed and id = (
             select id from sendonce.destinations where name = $1 and tenant is null and (not removed or kind = $2)
             order by removed, id desc limit 1)",
    );
    revive.bind(name).bind(&settings.kind).execute(&mut *db).await?;
    // Workers keep slots for other tenants only where there are any, so they must hear of a change in `tenants`.
    sqlx::query_scalar(
        "insert into sendonce.destinations as d (name, kind, family, tenants, concurrency, rate, rate_per_recipient,
                                                 give_up_after, overridable, recovers, edits, draft_rate)
         values ($1, $2, $3, $4, $5, $6, $7, $8 * interval '1 millisecond', $9, $10, $11, $12)
         on conflict (name, tenant) where not removed do update
         set (kind, family, tenants, concurrency, rate, rate_per_recipient, give_up_after, overridable, recovers, edits,
              draft_rate) = ($2, $3, $4, $5, $6, $7, excluded.give_up_after, $9, $10, $11, $12),
             revision = d.revision + (d.tenants is distinct from $4)::int
         returning id",
    )
    .bind(name)
    .bind(settings.kind)
    .bind(settings.family)
    .bind(settings.tenants)
    .bind(settings.concurrency)
    .bind(settings.rate)
    .bind(settings.rate_per_recipient)
    .bind(settings.give_up_after_ms)
    .bind(settings.overridable)
    .bind(settings.recovers)
    .bind(settings.edits)
    .bind(settings.draft_rate)
    .fetch_one(db)
    .await
}

impl Settings {
    fn of(&Registration { kind, family, policy, recovers, edits, .. }: &Registration) -> Self {
        Self {
            kind: kind.into(),
            family: family.into(),
            tenants: policy.tenants.clone(),
            concurrency: policy.concurrency as i32,
            rate: policy.rate,
            rate_per_recipient: policy.rate_per_recipient,
            draft_rate: policy.draft_rate,
            give_up_after_ms: policy.give_up_after.as_millis() as i64,
            overridable: policy.overridable,
            recovers,
            edits,
        }
    }

    fn describe(&self) -> [(&'static str, String); 11] {
        let rate = |rate: Option<f64>| rate.map_or("none".into(), |rate| format!("{rate}/s"));
        let give_up_after = Duration::from_millis(self.give_up_after_ms.unsigned_abs());
        [
            ("kind", self.kind.clone()),
            ("family", self.family.clone()),
            ("tenants", self.tenants.as_ref().map_or("all".into(), |tenants| format!("{tenants:?}"))),
            ("concurrency", self.concurrency.to_string()),
            ("rate", rate(self.rate)),
            ("rate_per_recipient", rate(self.rate_per_recipient)),
            ("draft_rate", rate(self.draft_rate)),
            ("give_up_after", humantime::format_duration(give_up_after).to_string()),
            ("overridable", self.overridable.to_string()),
            ("recovery of unknown outcomes", self.recovers.to_string()),
            ("editing", self.edits.to_string()),
        ]
    }
}
