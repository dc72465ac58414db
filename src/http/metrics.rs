//! `/metrics`, for Prometheus: this process's own counts, and the database's figures.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::hash::Hash;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::Router;
use axum::extract;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use axum::routing::get;
use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use sqlx::PgPool;

use super::{App, health};
use crate::db::status::{self, Audience, Destination, Status, Why};
use crate::effect::State;
use crate::telemetry::health::Standing;
use crate::telemetry::metrics::{self, Place};

/// Leaves time for the rest within Prometheus's usual ten seconds.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn router() -> Router<Arc<App>> {
    Router::new().route("/metrics", get(scrape))
}

async fn scrape(extract::State(app): extract::State<Arc<App>>) -> impl IntoResponse {
    let (checks, status) = tokio::join!(health::checks(&app), app.figures.get(PATIENCE, read(app.pool.clone())));
    let mut registry = Registry::with_prefix("sendonce");
    metrics::register(&mut registry);

    let ready = checks.iter().map(|(check, standing)| ([("check", *check)], f64::from(standing.is_ready())));
    gauges(&mut registry, "ready", "Whether a check of /readyz passes", ready);
    if let Some(&relay) = checks.get("relay") {
        let is = |standing| ConstGauge::new(i64::from(relay == standing));
        registry.register("relay_active", "Whether this relay leads, and can publish", is(Standing::Active));
        registry.register("broker_blocked", "Whether RabbitMQ has blocked this relay", is(Standing::BrokerBlocked));
    }
    if let Some(status) = status {
        figures(&mut registry, &status);
    }

    let mut text = String::new();
    encode(&mut text, &registry).expect("a String takes any text");
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

async fn read(pool: PgPool) -> Option<Arc<Status>> {
    let status = async { anyhow::Ok(status::read(&mut *pool.acquire().await?, Audience::Public).await?) };
    status
        .await
        .inspect_err(|error| tracing::warn!("/metrics lacks the database's figures: {error}"))
        .ok()
        .map(Arc::new)
}

fn figures(registry: &mut Registry, status: &Status) {
    let age = |time: Option<_>| time.map_or(0.0, |time| status.age(time).as_secs_f64());
    let effects = [State::InDoubt, State::Failed, State::AwaitingApproval]
        .map(|state| ([("state", state.to_string())], status.counts.of(state) as f64));
    gauges(registry, "effects", "Effects that wait for a person", effects);
    let processes = [("relay", status.relays), ("worker", status.workers)];
    gauges(registry, "processes", "Live processes", processes.map(|(role, count)| ([("role", role)], count as f64)));
    let faulty = status.processes.iter().filter(|process| process.fault.is_some()).count();
    registry.register("faulty_processes", "Live processes that cannot work", ConstGauge::new(faulty as i64));
    let held = ConstGauge::new(status.held.as_ref().map_or(0, |held| held.effects + held.turns));
    registry.register("held", "Effects and turns that wait for `sendonce restored`", held);
    let snapshot = ConstGauge::new(age(status.oldest_snapshot_at));
    registry.register("oldest_snapshot_age_seconds", "Age of the oldest snapshot, which holds vacuum back", snapshot);

    let mut places = BTreeMap::<_, Vec<_>>::new();
    for destination in &status.destinations {
        places.entry(Place::new(Some(&destination.name), &destination.kind)).or_default().push(destination);
    }
    let mut each = |name, help, value: &dyn Fn(&[&Destination]) -> f64| {
        gauges(registry, name, help, places.iter().map(|(place, all)| (place.clone(), value(all))));
    };
    let share = |all: &[&Destination], is: fn(&Destination) -> bool| {
        all.iter().filter(|one| is(one)).count() as f64 / all.len() as f64
    };
    each("backlog", "Effects that are pending or being sent", &|all| {
        all.iter().map(|one| one.counts.of(State::Pending) + one.counts.of(State::Sending)).sum::<i64>() as f64
    });
    each("oldest_due_age_seconds", "How long the oldest effect has waited to be sent", &|all| {
        age(all.iter().filter_map(|one| one.due_since).min())
    });
    each("destination_up", "The share that is neither down, hung nor failing every effect", &|all| {
        share(all, |one| {
            one.removed || one.down_since.is_none() && !matches!(one.why, Why::Gone | Why::Hung | Why::Refusing)
        })
    });
    each("destination_paused", "The share that is paused", &|all| share(all, |one| one.paused_at.is_some()));
    each("tenants_down", "Tenants that wait because their own effects keep failing", &|all| {
        all.iter().map(|one| one.tenants_down).sum::<i64>() as f64
    });

    let mut reasons = BTreeMap::<_, f64>::new();
    for (place, all) in &places {
        for one in all {
            *reasons.entry(Reason { why: one.why.to_string(), place: place.clone() }).or_default() += 1.0;
        }
    }
    gauges(registry, "destinations", "Destinations, by why their effects wait", reasons);
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EncodeLabelSet)]
struct Reason {
    why: String,
    #[prometheus(flatten)]
    place: Place,
}

fn gauges<L>(registry: &mut Registry, name: &str, help: &str, samples: impl IntoIterator<Item = (L, f64)>)
where
    L: EncodeLabelSet + Clone + Debug + Hash + Eq + Send + Sync + 'static,
{
    let family = Family::<L, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).set(value);
    }
    registry.register(name, help, family);
}
