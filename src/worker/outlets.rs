//! Destinations as a worker holds them: each with its own slots and memory, so that none can hold up another.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use tokio::sync::{OnceCell, Semaphore, SemaphorePermit};

use crate::batch::{self, Batcher, Batches};
use crate::db::destinations::Stored;
use crate::db::{self, Session};
use crate::effect::{Family, Hint, Outcome};
use crate::kinds::{Destination, Own};
use crate::telemetry::metrics::{Meter, Place};

/// How much of one destination's messages may be in memory.
const BYTES: u32 = 32 << 20;

pub struct Outlet {
    /// Or the outcome of every attempt, if this worker cannot send there.
    pub destination: Result<Arc<Destination>, Outcome>,
    pub meter: Option<Meter>,
    /// As the database had it. A hint's may be from before a restore.
    revision: i32,
    slots: Semaphore,
    bytes: Semaphore,
    closings: AtomicU64,
}

impl Outlet {
    fn new(destination: Result<Arc<Destination>, Outcome>, meter: Option<Meter>, revision: i32) -> Self {
        let slots = Semaphore::new(destination.as_ref().map_or(1, |destination| destination.policy.concurrency));
        Self { destination, meter, revision, slots, bytes: Semaphore::new(BYTES as usize), closings: AtomicU64::new(0) }
    }

    pub async fn memory(&self, hint: &Hint) -> Option<SemaphorePermit<'_>> {
        self.bytes.acquire_many(hint.size.unsigned_abs().min(BYTES)).await.ok()
    }

    pub async fn slot(&self) -> Option<SemaphorePermit<'_>> {
        self.slots.acquire().await.ok()
    }

    /// Counts the times that the destination was found down or was told to wait. Hints from before are dropped.
    pub fn closings(&self) -> u64 {
        self.closings.load(Ordering::Relaxed)
    }

    pub fn close(&self) {
        self.closings.fetch_add(1, Ordering::Relaxed);
    }
}

/// An outlet, once the database has said what it is.
pub type Opening = Arc<OnceCell<Outlet>>;

pub struct Outlets {
    shared: HashMap<String, Arc<Destination>>,
    /// By id, with the revision of the hint that asked for it.
    open: Mutex<FxHashMap<i32, (i32, Opening)>>,
    own: Own,
    stored: Batcher<i32, Arc<Stored>>,
}

impl Outlets {
    pub fn new(shared: Vec<Destination>, own: Own, session: Session) -> Self {
        let shared = shared.into_iter().map(|destination| (destination.name.clone(), Arc::new(destination))).collect();
        let (stored, wanted) = batch::channel();
        tokio::spawn(read_stored(session, wanted));
        Self { shared, open: Mutex::default(), own, stored }
    }

    pub fn find(&self, hint: &Hint) -> Opening {
        let mut open = self.open.lock().unwrap();
        let (asked, opening) = open.entry(hint.destination).or_insert_with(|| (hint.revision, Opening::default()));
        if opening.get().map_or(hint.revision != *asked, |outlet| hint.revision > outlet.revision) {
            (*asked, *opening) = (hint.revision, Opening::default());
        }
        opening.clone()
    }

    /// Sends away the tasks that wait for memory or a slot.
    pub fn shut(&self) {
        for outlet in self.open.lock().unwrap().values().filter_map(|(_, opening)| opening.get()) {
            outlet.bytes.close();
            outlet.slots.close();
        }
    }

    /// `None` if the database is away or has no such destination.
    pub async fn open<'a>(&self, opening: &'a Opening, id: i32) -> Option<&'a Outlet> {
        match opening.get() {
            Some(outlet) => Some(outlet),
            None => {
                Box::pin(opening.get_or_try_init(|| async {
                    self.stored.ask(id).await.map(|stored| self.outlet(&stored)).ok_or(())
                }))
                .await
                .ok()
            }
        }
    }

    fn outlet(&self, stored: &Stored) -> Outlet {
        let destination = self.destination(stored);
        let meter = destination.as_ref().ok().map(|destination| {
            let shared = self.shared.get(&destination.name).filter(|shared| Arc::ptr_eq(shared, destination));
            Meter::new(&Place::new(shared.map(|shared| shared.name.as_str()), destination.kind.name))
        });
        Outlet::new(destination, meter, stored.revision)
    }

    fn destination(
        &self,
        Stored { name, kind, family, tenant, removed, sealed, .. }: &Stored,
    ) -> Result<Arc<Destination>, Outcome> {
        match tenant {
            // Recording any attempt on a removed destination ends the effect.
            _ if *removed => Err(Outcome::Unsent),
            Some(tenant) => (self.own.open(tenant, name, sealed.as_deref().unwrap_or_default()).map(Arc::new))
                .map_err(|error| Outcome::Broken(format!("{error:#}"))),
            None => {
                // While a change of kind rolls out, the name may still mean the old one here.
                let fits =
                    |it: &&Arc<Destination>| it.kind.name == kind || family == "mail" && it.kind.family == Family::Mail;
                let missing = || format!("a worker's configuration has no destination `{name}` of kind {kind}");
                self.shared.get(name).filter(fits).cloned().ok_or_else(|| Outcome::Broken(missing()))
            }
        }
    }
}

/// Reads destinations many at a time, until the outlets are dropped.
async fn read_stored(mut session: Session, mut wanted: Batches<i32, Arc<Stored>>) {
    while let Some((ids, replies)) = wanted.next(256).await {
        let found = db::destinations::by_ids(&mut session, &ids).await.unwrap_or_default();
        let found: FxHashMap<_, _> = found.into_iter().map(|stored| (stored.id, Arc::new(stored))).collect();
        for (id, reply) in ids.iter().zip(replies) {
            if let Some(stored) = found.get(id) {
                reply.send(stored.clone()).ok();
            }
        }
    }
}
