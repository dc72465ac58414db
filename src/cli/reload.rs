//! Reading the configuration again, for SIGHUP.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::logs::Logs;
use crate::config::Config;
use crate::{Engine, db};

/// Signals wait while the new configuration is tried, so this is well under any grace period.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Reload {
    pub file: Option<PathBuf>,
    pub env_file: Option<PathBuf>,
    pub logs: Logs,
}

impl Reload {
    /// Reads the files, and tries all that would make a process with these roles refuse to start.
    pub async fn check(&self, has_relay: bool, has_worker: bool) -> Result<Engine> {
        let engine = Engine::new(Config::load(self.file.as_deref(), self.env_file.as_deref())?);
        let tried = tokio::time::timeout(PATIENCE, try_servers(&engine, has_relay, has_worker)).await;
        tried.context("Postgres or RabbitMQ did not answer")?.map(|()| engine)
    }

    pub fn apply_to_logs(&self, engine: &Engine) {
        self.logs.change(&engine.config().log);
    }
}

async fn try_servers(engine: &Engine, has_relay: bool, has_worker: bool) -> Result<()> {
    let destinations = engine.destinations()?;
    let restricted = engine.restricted_options("reload")?;
    if let Some(options) = &restricted {
        let mut db = db::connect(options).await?;
        db::schema::ensure_current(&mut db).await?;
        db::roles::ensure_restricted(&mut db).await?;
    }
    if !has_relay && !has_worker && restricted.is_some() {
        return Ok(());
    }
    let mut db = engine.owner("reload").await?;
    if has_relay || has_worker {
        db::ensure_own_session(&engine.owner_options("reload")?).await?;
        if engine.config().has_broker() || has_relay != has_worker {
            engine.rabbitmq()?.check("sendonce reload").await?;
        }
        for destination in &destinations {
            db::registry::check(&mut db, &destination.registration()).await?;
        }
    }
    Ok(())
}
