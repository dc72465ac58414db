//! The worker takes hints from the broker, and each effect through the barrier.

mod barrier;
mod budget;
mod change;
mod claimed;
mod fair;
mod halving;
mod lease;
pub mod mailboxes;
mod outlets;
mod plan;
mod probe;
mod record;
mod render;
mod store;
mod suppression;

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use crate::broker::{Broker, Trip};
use crate::db::attempts::{AttemptRecord, Loaded, PartResult, Signal};
use crate::db::{Database, Session};
use crate::effect::Hint;
use crate::kinds::{Destination, Own};
use crate::reconnect::Reconnect;
use crate::telemetry::health::{self, Standing};
use crate::telemetry::traces::Span;
use budget::Budget;
use outlets::{Outlet, Outlets};
use plan::Plan;
use render::Renderer;
use store::Store;

/// Hints beyond this are dropped, which never blocks the queue. The relay publishes them again.
const MOST_HINTS: usize = 1 << 16;

pub struct Worker {
    pub name: String,
    pub database: Database,
    pub broker: Broker,
    pub destinations: Vec<Destination>,
    pub own: Own,
    pub shutdown_timeout: Duration,
    /// If set, `shutdown_timeout` counts from when this is cancelled.
    pub exiting: Option<CancellationToken>,
    /// In bytes.
    pub memory: usize,
}

/// What the effects' tasks share.
struct Shared {
    store: Store,
    outlets: Outlets,
    budget: Budget,
    /// The hints in hand, by id and version.
    in_hand: Mutex<FxHashMap<(i64, i32), Uuid>>,
    stopping: CancellationToken,
}

impl Worker {
    /// Runs until `stop`, and then finishes and records the sends in flight.
    pub async fn run(self, stop: impl Future<Output = ()>) -> Result<()> {
        let (mut loops, session) = (JoinSet::new(), || Session::new(&self.database, Duration::from_secs(5)));
        let shared = Arc::new(Shared {
            budget: Budget::new(self.memory)?,
            store: Store::open(&self.database, &self.name, &mut loops),
            outlets: Outlets::new(self.destinations, self.own, session()),
            in_hand: Mutex::default(),
            stopping: CancellationToken::new(),
        });
        let tasks = TaskTracker::new();
        let result = tokio::select! {
            () = stop => Ok(()),
            () = shared.outlets.tend(session()) => Ok(()),
            () = shared.outlets.watch_slots() => Ok(()),
            error = consume(&self.broker, &self.name, &shared, &tasks) => Err(error),
        };

        shared.stopping.cancel();
        shared.outlets.shut();
        shared.budget.close();
        tasks.close();
        if let Some(exiting) = &self.exiting {
            exiting.run_until_cancelled(tasks.wait()).await;
        }
        if timeout(self.shutdown_timeout, tasks.wait()).await.is_err() {
            for key in shared.in_hand.lock().unwrap().values() {
                tracing::error!(%key, "still unfinished at shutdown_timeout; its outcome may be unknown");
            }
            bail!(
                "sends were still in flight after shutdown_timeout ({})",
                humantime::format_duration(self.shutdown_timeout)
            );
        }
        // Dropping the store ends its loops, and the lease with them. If that fails, the lease runs out.
        drop(shared);
        timeout(Duration::from_secs(1), loops.join_all()).await.ok();
        result
    }
}

/// Starts a task for each hint. It fails only if the broker refuses the very first connection.
async fn consume(broker: &Broker, name: &str, shared: &Arc<Shared>, tasks: &TaskTracker) -> anyhow::Error {
    let mut reconnect = Reconnect::default();
    let mut has_connected = false;
    health::WORKER_BROKER.set(Standing::NoBroker);
    loop {
        let on_ready = || {
            has_connected = true;
            health::WORKER_BROKER.set(Standing::Ok);
            tracing::info!("worker is ready");
        };
        let Err(error) = (broker.consume(name, on_ready, |hints, trip| async move {
            // Without the database these would be dropped. Holding on makes the broker give the next to other workers.
            shared.store.until_reachable().await;
            let trip = Arc::new(trip);
            for in_hand in hints.into_iter().filter_map(|hint| InHand::take(shared, hint)) {
                tasks.spawn(in_hand.handle(trip.clone()));
            }
        }))
        .await;
        health::WORKER_BROKER.set(Standing::NoBroker);
        if !has_connected && Broker::refused(&error) {
            return error;
        }
        reconnect.after(&error).await;
    }
}

impl Shared {
    /// Waits for memory, the message and a slot, and then makes one attempt.
    async fn handle(&self, hint: Hint, trip: &Trip) -> Option<()> {
        let arrived_at = Instant::now();
        let opening = self.outlets.find(hint.destination, hint.revision, arrived_at);
        let outlet = self.outlets.open(&opening, hint.destination).await?;
        let load = || (Instant::now(), self.store.load(hint));

        let large = self.budget.large_message(&hint).await?;
        let read_ahead = self.budget.read_ahead(&hint);
        let loading = read_ahead.is_some().then(load);
        let slot = outlet.slot(&hint).await?;
        let send = self.budget.send(&hint, outlet.is_own).await?;
        drop(read_ahead);
        let queued_for = arrived_at.elapsed();
        if outlet.has_closed(&hint, arrived_at) {
            return None;
        }
        let (read_at, loading) = loading.unwrap_or_else(load);
        let effect = loading.await?;

        let _covered = self.store.blocks.cover(hint.id);
        let plain = effect.plain;
        // Boxed, because thousands of tasks wait above and only a few are here.
        let record = Box::pin(self.attempt(outlet, hint, effect, read_at, trip)).await?;
        drop((send, large));
        let signal = record.signal().inspect(|signal| outlet.gate.note(*signal, hint.share));
        // A failure keeps its slot until it is recorded, since it may close the destination to the next in line.
        let _slot = (!record.went_well()).then_some(slot);
        let name = outlet.destination.as_ref().map_or("", |destination| &destination.name);
        if record::record(&self.store, name, record, plain, queued_for).await {
            let concerns_all = matches!(signal, Some(Signal::Broken | Signal::Wait));
            outlet.close((!concerns_all).then_some(hint.share));
        }
        Some(())
    }

    async fn attempt(
        &self,
        outlet: &Outlet,
        hint: Hint,
        mut effect: Loaded,
        read_at: Instant,
        trip: &Trip,
    ) -> Option<AttemptRecord> {
        match &outlet.destination {
            Ok(destination) => {
                let began = Instant::now();
                let due_at = effect.send_at.map_or(effect.created_at, |at| at.max(effect.created_at));
                let waited = (effect.now - due_at).to_std().unwrap_or_default() + (began - read_at);
                let span = effect
                    .traceparent
                    .take()
                    .and_then(|app| Span::start(app, trip, hint.key, destination).map(Box::new));

                let renderer = Renderer { destination, hint: &hint, budget: &self.budget };
                let mut plan = self.stopping.run_until_cancelled(pin!(Plan::new(&renderer, effect, read_at))).await?;
                let mut _admitted = None;
                if !plan.parts.is_empty() {
                    match self.stopping.run_until_cancelled(outlet.gate.pass(destination, hint.share, began)).await? {
                        Ok(admitted) => _admitted = admitted,
                        Err(held) => plan.hold(held),
                    }
                }
                plan.parcel.traceparent = span.as_ref().and_then(|span| span.traceparent());
                let record = barrier::pass(&self.store, destination, hint, plan, &self.stopping).await?;

                if let Some(meter) = &outlet.meter {
                    meter.count(&record.results, waited, began.elapsed());
                }
                if let Some(span) = span {
                    span.end(&record.results);
                }
                Some(record)
            }
            Err(outcome) => {
                let results = vec![PartResult::new(0, outcome.clone())];
                Some(AttemptRecord { hint, token: None, attempt: None, results })
            }
        }
    }
}

/// A hint that a task is working on, so that its repeats are dropped.
struct InHand {
    shared: Arc<Shared>,
    hint: Hint,
}

impl InHand {
    fn take(shared: &Arc<Shared>, hint: Hint) -> Option<Self> {
        let mut in_hand = shared.in_hand.lock().unwrap();
        let is_new = in_hand.len() < MOST_HINTS && in_hand.insert((hint.id, hint.version), hint.key).is_none();
        is_new.then(|| Self { shared: shared.clone(), hint })
    }

    async fn handle(self, trip: Arc<Trip>) {
        self.shared.handle(self.hint, &trip).await;
    }
}

impl Drop for InHand {
    fn drop(&mut self) {
        self.shared.in_hand.lock().unwrap().remove(&(self.hint.id, self.hint.version));
    }
}
