//! Configuration: the defaults, then a TOML file, then an env file, then the environment.

mod ca;
mod env_file;
mod keys;
mod policy;
mod settings;
pub(crate) mod sources;
pub(crate) mod text;

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use ipnet::IpNet;
use secrecy::SecretString;

pub use ca::Ca;
pub(crate) use ca::take_pem;
pub use keys::Keys;
pub use policy::Policy;
pub(crate) use policy::Registration;
pub use settings::Settings;

/// Everything that a sendonce process can be told. `config/sendonce.toml` explains each key.
#[derive(Clone, Debug)]
pub struct Config {
    database_url: Option<SecretString>,
    amqp_url: Option<SecretString>,
    /// The restricted connection.
    pub app_database_url: Option<SecretString>,
    pub keys: Keys,
    /// Private ranges at which tenants' own destinations may point.
    pub allow_private: Vec<IpNet>,
    /// Whether every destination, a tenant's own too, only records what it would have sent.
    pub dry_run: bool,
    pub shutdown_timeout: Duration,
    /// The bytes that a worker's sends may take in all.
    pub memory: usize,
    /// How long messages are kept after they end.
    pub keep_for: Duration,
    /// Where traces go.
    pub otlp_url: Option<SecretString>,
    pub amqp: Amqp,
    pub http: Http,
    pub log: Log,
    /// The shared destinations. Only a destination's kind can read its settings.
    pub destinations: BTreeMap<String, Settings>,
}

#[derive(Clone, Debug)]
pub struct Amqp {
    pub prefix: String,
    pub queue_type: &'static str,
    pub ca: Option<Ca>,
}

#[derive(Clone, Debug)]
pub struct Http {
    pub requests_per_second: NonZeroU32,
    pub connections: NonZeroU32,
    pub client_timeout: Duration,
    pub database_connections: NonZeroU32,
}

#[derive(Clone, Debug)]
pub struct Log {
    pub json: bool,
    pub level: tracing::Level,
}

impl Config {
    /// Reads the files and the environment, as the command does.
    pub fn load(file: Option<&Path>, env_file: Option<&Path>) -> Result<Self> {
        Self::read(sources::load(file, env_file)?)
    }

    /// Reads TOML alone, for an app that embeds sendonce and has its own way to find settings.
    pub fn from_toml(text: &str) -> Result<Self> {
        Self::read(sources::merge(text, &BTreeMap::new())?)
    }

    /// Sets the owner's connection, so that a password need not be written into TOML.
    pub fn with_database_url(self, url: impl Into<String>) -> Self {
        Self { database_url: Some(url.into().into()), ..self }
    }

    /// Sets the restricted connection, whose role `migrate` creates and grants.
    pub fn with_app_database_url(self, url: impl Into<String>) -> Self {
        Self { app_database_url: Some(url.into().into()), ..self }
    }

    /// Sets the broker.
    pub fn with_amqp_url(self, url: impl Into<String>) -> Self {
        Self { amqp_url: Some(url.into().into()), ..self }
    }

    /// The owner's connection.
    pub fn database_url(&self) -> Result<&SecretString> {
        self.database_url.as_ref().context("set SENDONCE_DATABASE_URL, such as postgres://owner@localhost/app")
    }

    /// Whether RabbitMQ is set up. Without it only `run` can send, since it has relay and worker in one process.
    pub fn has_broker(&self) -> bool {
        self.amqp_url.is_some()
    }

    pub fn amqp_url(&self) -> Result<&SecretString> {
        self.amqp_url.as_ref().context(
            "set SENDONCE_AMQP_URL, such as amqp://user:password@localhost:5672/%2f; \
             only `sendonce run` works without RabbitMQ",
        )
    }

    /// Says where this configuration turns `dry_run` on, if anywhere.
    pub(crate) fn dry_run_notice(&self) -> Option<String> {
        let is_dry = |settings: &Settings| matches!(settings.clone().optional("dry_run"), Ok(Some(true)));
        let names: Vec<_> = self.destinations.iter().filter(|(_, it)| is_dry(it)).map(|(name, _)| &**name).collect();
        let scope = if self.dry_run { "every destination".into() } else { names.join(", ") };
        (!scope.is_empty()).then(|| format!("dry_run is on for {scope}: effects end as sent, and reach nobody"))
    }

    fn read(mut root: Settings) -> Result<Self> {
        let mut destinations = root.section("destinations")?;
        let mut config = Self {
            database_url: root.optional_secret("database_url")?,
            app_database_url: root.optional_secret("app_database_url")?,
            amqp_url: root.optional_secret("amqp_url")?,
            keys: Keys::take(&mut root)?,
            allow_private: root.list("allow_private")?.unwrap_or_default(),
            dry_run: root.required("dry_run")?,
            shutdown_timeout: root.duration("shutdown_timeout")?,
            memory: memory(&mut root)?,
            keep_for: root.duration("keep_for")?,
            otlp_url: root.optional_secret("otlp_url")?,
            amqp: Amqp::read(root.section("amqp")?)?,
            http: Http::read(root.section("http")?)?,
            log: Log::read(root.section("log")?)?,
            destinations: (destinations.keys().into_iter())
                .map(|name| destinations.section(&name).map(|settings| (name, settings)))
                .collect::<Result<_>>()?,
        };
        if config.dry_run {
            config.destinations.values_mut().for_each(|settings| settings.set("dry_run", "true"));
        }
        root.finish().map(|()| config)
    }
}

fn memory(root: &mut Settings) -> Result<usize> {
    match root.required::<usize>("memory_mb")? {
        megabytes @ 64..=1_000_000 => Ok(megabytes.saturating_mul(1_000_000)),
        _ => Err(root.invalid("memory_mb", "expected 64 to 1000000")),
    }
}

impl Amqp {
    fn read(mut section: Settings) -> Result<Self> {
        let prefix: String = section.required("prefix")?;
        // A queue's whole name must fit in AMQP's 255 bytes, and `amq.` belongs to the broker.
        if !(1..=128).contains(&prefix.len()) || format!("{prefix}.").starts_with("amq.") {
            return Err(section.invalid("prefix", "expected 1 to 128 bytes, and not `amq`"));
        }
        let queue_type = section.choice("queue_type", &[("classic", "classic"), ("quorum", "quorum")])?;
        let ca = Ca::take(&mut section, true)?;
        section.finish().map(|()| Self { prefix, queue_type, ca })
    }
}

impl Http {
    fn read(mut section: Settings) -> Result<Self> {
        let http = Self {
            requests_per_second: section.required("requests_per_second")?,
            connections: section.required("connections")?,
            client_timeout: section.duration("client_timeout")?,
            database_connections: section.required("database_connections")?,
        };
        if http.client_timeout.is_zero() {
            return Err(section.invalid("client_timeout", "must be longer than zero"));
        }
        section.finish().map(|()| http)
    }
}

impl Log {
    fn read(mut section: Settings) -> Result<Self> {
        let json = section.choice("format", &[("text", false), ("json", true)])?;
        let level = section.required("level")?;
        section.finish().map(|()| Self { json, level })
    }
}
