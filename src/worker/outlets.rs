//! Destinations as a worker holds them: each with its own slots, so that none can hold up another.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use futures_util::future::join_all;
use rustc_hash::FxHashMap;
use tokio::sync::OnceCell;

use super::fair::{FairSemaphore, Permit};
use super::probe::{self, ProbeGate};
use crate::batch::{self, Batcher, Batches};
use crate::db::destinations::Stored;
use crate::db::{self, Session};
use crate::effect::{Hint, Outcome};
use crate::kinds::{Destination, Own};
use crate::telemetry::metrics::{Meter, Place};

/// Slots that all stay taken for this long are held by sends that hang.
const STUCK: Duration = Duration::from_millis(250);
const TEND_EVERY: Duration = Duration::from_secs(5);
/// An outlet that nothing has used for this long is dropped, with its connections and its tenant's settings.
const IDLE: Duration = Duration::from_secs(300);
/// Where more than this many are open, idle means unused since they were last tended.
const MANY: usize = 2048;

pub struct Outlet {
    /// Or the outcome of every attempt, if this worker cannot send there.
    pub destination: Result<Arc<Destination>, Outcome>,
    pub meter: Option<Meter>,
    pub gate: ProbeGate,
    /// Whether it is a tenant's own destination.
    pub is_own: bool,
    /// As the database had it. A hint's may be from before a restore.
    revision: i32,
    slots: FairSemaphore,
    /// When it last closed to a tenant's share, or under `None` to all.
    closed_at: Mutex<FxHashMap<Option<u32>, Instant>>,
}

impl Outlet {
    fn new(destination: Result<Arc<Destination>, Outcome>, meter: Option<Meter>, stored: &Stored) -> Self {
        let (slots, spare) = destination.as_ref().map_or((1, 0), |it| (it.policy.concurrency, it.policy.spare_slots));
        let slots = match stored.has_many_tenants {
            // One slot in eight is kept for other tenants, so that one tenant's hung sends cannot take them all.
            true => FairSemaphore::with_spare(slots, (slots / 8).min(4), spare),
            false => FairSemaphore::new(slots, 0),
        };
        Self {
            destination,
            meter,
            gate: ProbeGate::new(stored.is_unanswered),
            is_own: stored.tenant.is_some(),
            revision: stored.revision,
            slots,
            closed_at: Mutex::default(),
        }
    }

    pub async fn slot(&self, hint: &Hint) -> Option<Permit> {
        self.slots.acquire(hint.share, 1).await
    }

    /// Notes that a breaker has opened or a wait has begun, for one tenant's share or for all.
    pub fn close(&self, share: Option<u32>) {
        self.closed_at.lock().unwrap().insert(share, Instant::now());
    }

    /// Whether it has closed to a hint since that arrived. The relay then publishes it again when it may go.
    pub fn has_closed(&self, hint: &Hint, arrived_at: Instant) -> bool {
        let closed_at = self.closed_at.lock().unwrap();
        [None, Some(hint.share)].iter().any(|share| closed_at.get(share).is_some_and(|at| *at >= arrived_at))
    }
}

/// An outlet, once the database has said what it is.
pub type Opening = Arc<OnceCell<Outlet>>;

struct Open {
    opening: Opening,
    /// The revision of the hint that asked for it.
    revision: i32,
    used_at: Instant,
}

pub struct Outlets {
    shared: HashMap<String, Arc<Destination>>,
    open: Mutex<FxHashMap<i32, Open>>,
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

    pub fn find(&self, id: i32, revision: i32, now: Instant) -> Opening {
        let new = || Open { opening: Opening::default(), revision, used_at: now };
        let mut open = self.open.lock().unwrap();
        let open = open.entry(id).or_insert_with(new);
        if open.opening.get().map_or(revision != open.revision, |outlet| revision > outlet.revision) {
            *open = new();
        }
        open.used_at = now;
        open.opening.clone()
    }

    /// Sends away the tasks that wait for a slot.
    pub fn shut(&self) {
        self.for_each(|outlet| outlet.slots.close());
    }

    /// Has the outlets notice when hung sends hold all their slots, for ever.
    pub async fn watch_slots(&self) {
        loop {
            tokio::time::sleep(STUCK).await;
            self.for_each(|outlet| outlet.slots.tick());
        }
    }

    fn for_each(&self, visit: impl Fn(&Outlet)) {
        self.open.lock().unwrap().values().filter_map(|open| open.opening.get()).for_each(visit);
    }

    /// Drops idle outlets, and probes the destinations that are down and have no backlog, for ever.
    pub async fn tend(&self, mut session: Session) {
        loop {
            tokio::time::sleep(TEND_EVERY).await;
            drop_idle(&mut self.open.lock().unwrap(), Instant::now());
            self.end_spacing().await;
            if let Err(error) = self.probe_unprobed(&mut session).await {
                tracing::debug!("cannot probe the destinations that are down: {error:#}");
            }
        }
    }

    /// A gate sees only this worker's sends. The database knows if another's has been answered.
    async fn end_spacing(&self) {
        let is_spacing = |open: &Open| open.opening.get().is_some_and(|outlet| outlet.gate.is_spacing());
        let spacing: Vec<_> = (self.open.lock().unwrap().iter())
            .filter(|(_, open)| is_spacing(open))
            .map(|(id, open)| (*id, open.opening.clone()))
            .collect();
        let end = async |(id, opening): (i32, Opening)| {
            let is_answered = !self.stored.ask(id).await?.is_unanswered;
            opening.get().filter(|_| is_answered).map(|outlet| outlet.gate.reset())
        };
        join_all(spacing.into_iter().map(end)).await;
    }

    async fn probe_unprobed(&self, session: &mut Session) -> Result<()> {
        let probe = |(id, revision)| async move {
            let opening = self.find(id, revision, Instant::now());
            let destination = self.open(&opening, id).await?.destination.as_ref().ok()?;
            probe::is_mended(destination).await.then_some(id)
        };
        let unprobed = db::destinations::unprobed(session).await?;
        for id in join_all(unprobed.into_iter().map(probe)).await.into_iter().flatten() {
            db::destinations::mark_reachable(session, id).await?;
        }
        Ok(())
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
        if let Some(mailbox) = destination.as_ref().ok().and_then(|destination| destination.sender.mailbox()) {
            mailbox.set_token_key(stored.token_key);
        }
        let meter = destination.as_ref().ok().map(|destination| {
            let shared = self.shared.get(&destination.name).filter(|shared| Arc::ptr_eq(shared, destination));
            Meter::new(&Place::new(shared.map(|shared| shared.name.as_str()), destination.kind.name))
        });
        Outlet::new(destination, meter, stored)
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
                let fits = |it: &&Arc<Destination>| it.registration().can_send_for(kind, family);
                let missing = || format!("a worker's configuration has no destination `{name}` of kind {kind}");
                self.shared.get(name).filter(fits).cloned().ok_or_else(|| Outcome::Broken(missing()))
            }
        }
    }
}

fn drop_idle(open: &mut FxHashMap<i32, Open>, now: Instant) {
    let idle = if open.len() > MANY { TEND_EVERY } else { IDLE };
    // Each task holds its outlet's opening.
    open.retain(|_, open| Arc::strong_count(&open.opening) > 1 || now - open.used_at < idle);
}

/// Reads destinations many at a time, until the outlets are dropped.
async fn read_stored(mut session: Session, mut wanted: Batches<i32, Arc<Stored>>) {
    // This connects, which the first effect would otherwise wait for.
    db::destinations::by_ids(&mut session, &[]).await.ok();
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_idle_outlet_is_dropped_and_sooner_among_many() {
        let used_at = Instant::now();
        let left = |count, idle_for| {
            let new = |id| (id, Open { opening: Opening::default(), revision: 0, used_at });
            let mut open: FxHashMap<_, _> = (0..count).map(new).collect();
            let _in_use = open[&0].opening.clone();
            drop_idle(&mut open, used_at + idle_for);
            open.len()
        };
        assert_eq!([left(10, TEND_EVERY), left(10, IDLE), left(3000, TEND_EVERY)], [10, 1, 1]);
    }
}
