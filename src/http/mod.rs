//! The HTTP server. Every request runs on the restricted connection, with its tenant set for that transaction alone.

mod api;
mod auth;
mod cached;
mod callbacks;
mod connections;
mod console;
mod health;
mod metrics;
mod own;
mod problem;

use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::Router;
use axum::extract::Request;
use axum::http::StatusCode;
use sqlx::PgPool;
use sqlx::postgres::PgConnectOptions;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use crate::client::Waiter;
use crate::config::Config;
use crate::db;
use crate::db::status::Status;
use crate::kinds::{Destination, Own};
use crate::telemetry::health::Standing;
use auth::Gate;
use cached::Cached;
use problem::Problem;

/// What requests share.
pub struct App {
    pub config: Config,
    /// The restricted connection, or the owner's if there is none.
    pub pool: PgPool,
    pub gate: Gate,
    waiter: Waiter,
    /// Cancelled when the server begins to stop.
    stopping: CancellationToken,
    /// The configuration's destinations, for checking messages.
    shared: Vec<Destination>,
    own: Own,
    memory: api::Memory,
    callbacks: callbacks::Callbacks,
    ending_sessions: console::EndingSessions,
    routes: Routes,
    /// What `/readyz` and `/metrics` last had from the database.
    pong: Cached<Standing>,
    figures: Cached<Arc<Status>>,
}

/// What a process serves.
#[derive(Clone, Copy)]
pub enum Routes {
    /// Health and metrics, for a relay or a worker.
    Health,
    /// The API and the console too.
    All,
}

impl App {
    pub fn new(config: Config, database: PgConnectOptions, shared: Vec<Destination>, own: Own, routes: Routes) -> Self {
        let pool = db::pool(database, config.http.database_connections.get());
        let gate = Gate::new(&pool, config.http.requests_per_second);
        Self {
            callbacks: callbacks::Callbacks::new(&pool),
            config,
            waiter: Waiter::new(&pool),
            stopping: CancellationToken::new(),
            pool,
            gate,
            shared,
            own,
            memory: api::Memory::default(),
            ending_sessions: console::EndingSessions::default(),
            routes,
            pong: Cached::default(),
            figures: Cached::default(),
        }
    }

    /// Waits until the database is up, and checks it.
    async fn check_database(&self) -> Result<()> {
        db::when_up(|| async {
            let mut db = db::connect(&self.pool.connect_options()).await?;
            db::schema::ensure_current(&mut db).await?;
            match self.config.app_database_url {
                Some(_) => db::roles::ensure_restricted(&mut db).await,
                None => db::schema::ensure_owner(&mut db).await,
            }
        })
        .await
    }
}

fn router(routes: Routes) -> Router<Arc<App>> {
    let health = health::router().merge(metrics::router());
    let router = match routes {
        Routes::Health => health,
        Routes::All => health.merge(api::router()).merge(callbacks::router()).merge(console::router()),
    };
    let refuse = |status, why| move |request: Request| ready(console::refuse(&request, Problem::new(status, why)));
    router
        .fallback(refuse(StatusCode::NOT_FOUND, "there is nothing at this path"))
        .method_not_allowed_fallback(refuse(StatusCode::METHOD_NOT_ALLOWED, "see the Allow header"))
}

/// The standard library's listener can be cloned, and so outlive one `serve`.
pub async fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    tracing::info!("listening on http://{}", listener.local_addr()?);
    Ok(listener.into_std()?)
}

/// Serves until `stop`, and then finishes the requests in hand. While the database is down, requests get 503.
pub async fn serve(app: App, listener: std::net::TcpListener, stop: CancellationToken) -> Result<()> {
    let listener = TcpListener::from_std(listener)?;
    let app = Arc::new(App { stopping: stop.clone(), ..app });
    tokio::select! {
        () = connections::serve(listener, router(app.routes).with_state(app.clone()), &app.config, stop) => Ok(()),
        Err(error) = app.check_database() => Err(error),
    }
}
