//! Checking that a database's schema is this program's, and making it so.

mod upgrade;

use anyhow::{Context, Result, bail, ensure};
use semver::Version;
use sqlx::{FromRow, PgConnection, PgPool, Row};

use super::DbError;
use crate::sql;
pub use upgrade::begin_migration;

/// The last migration of the first release, which had no `schema_version`.
const FIRST_RELEASE: i64 = 10;

/// What a database has.
#[derive(Debug, PartialEq)]
enum Installed {
    Nothing,
    FirstRelease,
    /// An earlier release, or another build of this one.
    Older,
    Current,
    Newer(String),
}

/// Fails, naming the cure, unless the schema is this program's. Any granted role may ask.
pub async fn ensure_current(db: &mut PgConnection) -> Result<()> {
    match installed(db).await? {
        Installed::Current => Ok(()),
        Installed::Newer(version) => bail!(newer(&version)),
        _ => bail!("the database's schema is missing or out of date: run `sendonce migrate`"),
    }
}

/// One cheap question for a health check.
pub async fn is_current_and_writable(db: &PgPool) -> sqlx::Result<(bool, bool)> {
    let question = sqlx::raw_sql("select sendonce.schema_version(), current_setting('transaction_read_only') = 'off'");
    let (version, is_writable): (String, bool) = FromRow::from_row(&question.fetch_one(db).await?)?;
    Ok((version == *sql::VERSION, is_writable))
}

/// Fails unless this connection has the rights of the schema's owner, if there is a schema.
pub async fn ensure_owner(db: &mut PgConnection) -> Result<()> {
    let stranger = sqlx::query_scalar::<_, String>(
        "select relowner::regrole::text from pg_class
         where relnamespace = to_regnamespace('sendonce') and relname = 'ledger' and not pg_has_role(relowner, 'usage')",
    );
    match stranger.fetch_optional(db).await.map_err(DbError)? {
        Some(owner) => bail!("SENDONCE_DATABASE_URL must be the role that owns the schema `sendonce`, {owner}"),
        None => Ok(()),
    }
}

/// No statement here is prepared, since the restricted URL may lead to a pooler.
async fn installed(db: &mut PgConnection) -> Result<Installed> {
    let found = sqlx::raw_sql(
        "select exists (select from pg_class where relnamespace = to_regnamespace('sendonce') and relname = 'ledger'),
                exists (select from pg_proc where pronamespace = to_regnamespace('sendonce') and proname = 'schema_version')",
    );
    let row = found.fetch_one(&mut *db).await.map_err(DbError)?;
    let version: String = match FromRow::from_row(&row)? {
        (false, _) => return Ok(Installed::Nothing),
        (true, false) => return Ok(Installed::FirstRelease),
        (true, true) => {
            let row = sqlx::raw_sql("select sendonce.schema_version()").fetch_one(db).await.map_err(DbError);
            row.context("this role cannot use sendonce: run `sendonce migrate`, or `sendonce grant` for it")?
                .try_get(0)?
        }
    };
    Ok(if version == *sql::VERSION {
        Installed::Current
    } else if Version::parse(&version)?.cmp_precedence(&Version::parse(&sql::VERSION)?).is_gt() {
        Installed::Newer(version)
    } else {
        Installed::Older
    })
}

/// The last migration that an installed schema has had.
async fn last_migration(db: &mut PgConnection, installed: &Installed) -> Result<i64> {
    let listed = sqlx::query_as("select version, checksum from sendonce._migrations order by version");
    let applied: Vec<(i64, Vec<u8>)> = listed.fetch_all(db).await.map_err(DbError)?;
    if *installed == Installed::FirstRelease {
        // A dump of the schema alone lists none.
        let last = applied.last().map_or(FIRST_RELEASE, |(version, _)| *version);
        ensure!(
            last == FIRST_RELEASE,
            "an earlier `migrate` stopped half way: drop the schema `sendonce`, and try again"
        );
        return Ok(last);
    }
    let known: Vec<_> = sql::migrations().iter().map(|known| (known.version, known.checksum.to_vec())).collect();
    ensure!(known.starts_with(&applied), "the database's tables come from another build of sendonce: use that build");
    Ok(applied.last().context("the schema lists no migration")?.0)
}

fn newer(version: &str) -> String {
    format!("the database's schema comes from a later sendonce, {version}: use that version, or a later one")
}
