//! Postgres. The server's statements are here, and the schema is in [`crate::sql`].

pub mod attempts;
pub mod chores;
pub mod console;
pub mod destinations;
pub mod doctor;
pub mod effects;
pub mod feed;
pub mod manage;
pub mod request;
pub mod restore;
pub mod roles;
pub mod schema;
mod session;
pub mod status;
pub mod tokens;
pub mod turn_list;

use std::borrow::Cow;
use std::fs::File;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use secrecy::{ExposeSecret, SecretString};
use sqlx::postgres::{PgConnectOptions, PgPoolOptions, PgSslMode};
use sqlx::{ConnectOptions, Connection, PgConnection, PgPool};
use url::Url;

pub use session::{Session, ensure_direct};

/// How long a relay or a worker may be silent before its work is taken over.
pub const LEASE: Duration = Duration::from_secs(8);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Reads a URL. `purpose` shows in `pg_stat_activity`.
pub fn options(url: &SecretString, purpose: &str) -> Result<PgConnectOptions> {
    let url = url.expose_secret();
    ensure!(
        url.starts_with("postgres://") || url.starts_with("postgresql://"),
        "a database URL begins with postgres://"
    );
    // A `#` would start a fragment, and what stands before it would be taken for the host and shown in errors.
    ensure!(!url.contains('#'), "a `#` in a database URL must be written %23");
    let mut options: PgConnectOptions = url.parse().map_err(|error: sqlx::Error| {
        anyhow!("bad database URL ({error}); in a password, write / as %2F, ? as %3F and % as %25")
    })?;
    if let Some((_, ca)) = Url::parse(url)?.query_pairs().find(|(name, _)| name == "sslrootcert") {
        // sqlx would report a missing file as a failure to connect, without its name.
        File::open(&*ca).with_context(|| format!("cannot read the database URL's sslrootcert, {ca}"))?;
        // Given both, libpq checks the certificate. sqlx would take any.
        if matches!(options.get_ssl_mode(), PgSslMode::Require) {
            options = options.ssl_mode(PgSslMode::VerifyCa);
        }
    }
    // PgBouncer refuses `extra_float_digits`.
    Ok(options.application_name(&format!("sendonce {purpose}")).extra_float_digits(None).disable_statement_logging())
}

pub async fn connect(options: &PgConnectOptions) -> Result<PgConnection> {
    let connecting = tokio::time::timeout(CONNECT_TIMEOUT, options.connect()).await;
    let connected = connecting.unwrap_or_else(|_| Err(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into())));
    connected
        .map_err(DbError)
        .with_context(|| format!("cannot connect to Postgres at {}:{}", options.get_host(), options.get_port()))
}

/// Connections for requests, made as they are needed.
pub fn pool(options: PgConnectOptions, size: u32) -> PgPool {
    PgPoolOptions::new()
        .max_connections(size)
        .acquire_timeout(CONNECT_TIMEOUT)
        // A busy connection is not worth a round trip to test. An idle one may have outlived its server.
        .test_before_acquire(false)
        .before_acquire(|db, age| {
            Box::pin(async move {
                if age.idle_for > Duration::from_millis(100) {
                    db.ping().await?;
                }
                Ok(true)
            })
        })
        .connect_lazy_with(options)
}

/// An error from Postgres, told once: sqlx repeats its cause in its own text.
#[derive(Debug)]
pub struct DbError(pub sqlx::Error);

impl DbError {
    /// The SQLSTATE, if the server answered with an error.
    pub fn code(&self) -> Option<Cow<'_, str>> {
        self.0.as_database_error()?.code()
    }

    /// Whether waiting may help, as it does while the server is down, starting or full.
    pub fn passes(error: &anyhow::Error) -> bool {
        match error.downcast_ref() {
            Some(Self(sqlx::Error::Io(_))) => true,
            Some(Self(sqlx::Error::Database(error))) => {
                error.code().is_some_and(|code| code.starts_with("53") || code.starts_with("57"))
            }
            _ => false,
        }
    }
}

impl std::fmt::Display for DbError {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            sqlx::Error::Database(error) => formatter.write_str(error.message()),
            sqlx::Error::Io(error) => error.fmt(formatter),
            other => other.fmt(formatter),
        }
    }
}

impl std::error::Error for DbError {}
