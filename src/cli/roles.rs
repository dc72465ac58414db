//! The long-running commands: `relay`, `worker`, `serve` and `run`.

use std::net::{SocketAddr, ToSocketAddrs};

use anyhow::{Context, Result};
use clap::Args;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use crate::telemetry::traces::Export;
use crate::{Engine, db, http};

#[derive(Args)]
pub struct Listen {
    /// Where to serve the API, the console, health and metrics
    #[arg(long, value_name = "ADDRESS", value_parser = address, default_value = "127.0.0.1:8470")]
    pub listen: SocketAddr,
}

#[derive(Args)]
pub struct MayListen {
    /// Where to serve health and metrics
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    pub listen: Option<SocketAddr>,
}

/// `HOST:PORT`. A name stands for the first of its addresses.
fn address(text: &str) -> Result<SocketAddr> {
    text.to_socket_addrs()?.next().context("the name has no address")
}

#[derive(PartialEq)]
pub enum Role {
    Relay,
    Worker,
    Serve,
}

/// Runs until a signal comes or a role fails, and then stops the rest cleanly.
pub async fn run(engine: Engine, wanted: &[Role], listen: Option<SocketAddr>) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // A thousand destinations or clients need more than the usual 1,024 open files.
    rlimit::increase_nofile_limit(1 << 20).context("cannot raise the limit on open files")?;
    check_restricted(&engine).await?;
    let _traces = wanted.contains(&Role::Worker).then(|| Export::start(engine.config())).transpose()?;

    let stop = CancellationToken::new();
    let mut roles = JoinSet::new();
    let (sender, stopped) = (engine.clone(), stop.clone().cancelled_owned());
    match (wanted.contains(&Role::Relay), wanted.contains(&Role::Worker)) {
        (true, true) => drop(roles.spawn(async move { sender.run(stopped).await })),
        (true, false) => drop(roles.spawn(async move { sender.relay(stopped).await })),
        (false, true) => drop(roles.spawn(async move { sender.worker(stopped).await })),
        (false, false) => {}
    }
    if let Some(address) = listen {
        let routes = if wanted.contains(&Role::Serve) { http::Routes::All } else { http::Routes::Health };
        roles.spawn(http::serve(engine.http(routes)?, address, stop.clone()));
    }

    let outcome = |ended: Result<Result<()>, JoinError>| ended?;
    let mut result = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        Some(ended) = roles.join_next() => outcome(ended),
    };
    stop.cancel();
    tracing::info!("stopping, once the sends in flight are recorded");
    while let Some(ended) = roles.join_next().await {
        result = result.and(outcome(ended));
    }
    result.inspect(|()| tracing::info!("stopped"))
}

/// A database that is down is left for the roles to wait for.
async fn check_restricted(engine: &Engine) -> Result<()> {
    let Some(options) = engine.restricted_options("check")? else {
        tracing::warn!("{}", super::setup::IDLE_POLICIES);
        return Ok(());
    };
    match db::connect(&options).await {
        Err(error) if db::DbError::passes(&error) => Ok(()),
        connected => db::roles::ensure_restricted(&mut connected?).await,
    }
}
