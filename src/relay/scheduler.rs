//! What goes next: lanes, fairness and rates as one decision.
//!
//! It is pure: it asks for what it needs to read, and is told the time. All that it holds is a cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::destination::{Destination, InMemory};
use super::window::Removed;
use crate::db::feed::{Changes, Entry, Growth, Head, PageRequest, Seen};
use crate::effect::Hint;

/// How many long lanes a flow passes over in the database.
const MOST_SKIPPED: usize = 1024;
/// How often the entries that wait in flows are checked against the queue. One may have been cancelled, and would
/// then hold up its lane or waste a token.
const AUDIT_EVERY: Duration = Duration::from_millis(400);
/// Where many wait they are checked less often, which keeps the cost under one percent.
const AUDIT_PAUSE_PER_ROW: Duration = Duration::from_micros(200);
/// A check of so few effects also reads their lanes' next heads, which saves a round trip at each step of a lane.
/// With more, other lanes have work to do meanwhile.
const FEW: usize = 64;
/// From this many effects a second, deferrals are throttled, so that their writes do not slow the sends.
const BUSY: f64 = 1000.0;

#[derive(Default)]
pub struct Scheduler {
    destinations: FxHashMap<i32, Destination>,
    /// The destinations with a backlog or with outstanding effects. Thousands of others cost nothing.
    active: FxHashSet<i32>,
    in_memory: InMemory,
    audit_at: Option<Instant>,
}

/// The effects whose rows are to be checked, and the destinations that they belong to.
pub struct Check {
    asked_at: Instant,
    destinations: Vec<i32>,
    /// The destinations where it also covers the entries that wait in flows.
    audited: Vec<i32>,
    pub ids: Vec<i64>,
    /// Those of `ids` that an app may have locked.
    pub suspects: Vec<i64>,
    /// The lanes whose heads are to be read with them.
    pub lanes: Vec<i64>,
}

/// Hints by the kind whose queue they go to.
pub type ByKind = FxHashMap<String, Hints>;

#[derive(Default)]
pub struct Hints {
    pub hints: Vec<Hint>,
    /// How many effects their destinations have published or claimed.
    out: usize,
}

impl Hints {
    /// One key a message when traffic is light. Under a backlog a message costs the broker more than dozens of sends
    /// cost a worker, so each takes an eighth of the outstanding effects: large, yet enough to reach several workers.
    pub fn messages(&self) -> impl Iterator<Item = &[Hint]> {
        self.hints.chunks(self.out.div_ceil(8).clamp(1, 256))
    }

    /// Alternates between destinations. One whose hints came in a row would open a connection for each.
    fn interleave(&mut self) {
        let mut counts = FxHashMap::<i32, u32>::default();
        let mut rank = |hint: &Hint| *counts.entry(hint.destination).and_modify(|count| *count += 1).or_default();
        let mut ranked: Vec<_> = self.hints.drain(..).map(|hint| (rank(&hint), hint)).collect();
        ranked.sort_by_key(|(rank, _)| *rank);
        self.hints.extend(ranked.into_iter().map(|(_, hint)| hint));
    }
}

#[derive(Default)]
pub struct Release {
    pub publish: ByKind,
    /// What a recipient's rate holds back, and for how long.
    pub defer: Vec<(Hint, Duration)>,
}

impl Scheduler {
    pub fn apply_changes(&mut self, changes: Changes, now: Instant) {
        for limits in changes.destinations {
            let (destination, in_memory) = self.destination(limits.id, now);
            for effect in destination.window.limit(limits, now).into_iter().rev() {
                destination.give_back(effect, in_memory);
            }
        }
        for breaker in changes.breakers {
            let (destination, in_memory) = self.destination(breaker.destination, now);
            destination.apply_breaker(breaker, in_memory, now);
        }
        for Growth { flow, txid, only } in changes.flows {
            let (destination, _) = self.destination(flow.destination, now);
            match only.filter(|_| destination.has_nothing_of(&flow)) {
                Some(entry) => self.add_page(&PageRequest { flow, after: (txid, 0), limit: usize::MAX }, vec![entry]),
                None => destination.grow(&flow, txid),
            }
        }
    }

    /// An effect has ended in these lanes.
    pub fn mark_lanes_dirty(&mut self, lanes: impl IntoIterator<Item = i64>) {
        self.in_memory.dirty_lanes.extend(lanes);
    }

    pub fn plan_check(&mut self, now: Instant) -> Check {
        let (destinations, audited, ids, suspects, lanes) = Default::default();
        let mut check = Check { asked_at: now, destinations, audited, ids, suspects, lanes };
        if self.audit_at.is_none_or(|at| at <= now) {
            check.audited.extend(&self.active);
            for id in &check.audited {
                let ready = self.destinations.get_mut(id).into_iter().flat_map(|destination| destination.flows.ready());
                check.ids.extend(ready.flat_map(|(_, ready)| ready).map(|entry| entry.hint.id));
            }
            self.audit_at = Some(now + AUDIT_EVERY + AUDIT_PAUSE_PER_ROW * check.ids.len() as u32);
        }
        for (id, destination) in self.active() {
            if destination.check_at().is_some_and(|at| at <= now) {
                check.destinations.push(id);
                destination.window.watched(now, &mut check.ids, &mut check.suspects);
            }
        }
        if check.ids.len() <= FEW {
            check.lanes.extend(check.destinations.iter().flat_map(|id| self.destinations[id].window.lanes()));
        }
        check
    }

    /// Takes the rows' states, and gives the hints that may have been lost.
    pub fn apply_check(&mut self, check: &Check, Seen { states, heads }: Seen, now: Instant) -> ByKind {
        let seen: FxHashMap<_, _> = states.iter().map(|seen| (seen.id, *seen)).collect();
        for id in &check.audited {
            let Some(Destination { flows, probes, .. }) = self.destinations.get_mut(id) else { continue };
            for (flow, ready) in flows.ready() {
                ready.retain(|entry| {
                    let is_there = seen.get(&entry.hint.id).is_some_and(|seen| seen.version == entry.hint.version);
                    if !is_there {
                        self.in_memory.forget(entry);
                        probes.wake(&flow.tenant);
                    }
                    is_there
                });
            }
        }

        let mut overdue = ByKind::default();
        for id in &check.destinations {
            let Some(destination) = self.destinations.get_mut(id) else { continue };
            let overdue = overdue.entry(destination.window.limits.kind.clone()).or_default();
            let state_of = |id| seen.get(&id).copied();
            for removed in destination.window.observe(state_of, check.asked_at, now, &mut overdue.hints) {
                match removed {
                    Removed::Unsent(effect) => destination.give_back(effect, &mut self.in_memory),
                    Removed::Finished(effect) => {
                        self.in_memory.forget(&effect.entry);
                        destination.probes.wake(&effect.flow.tenant);
                    }
                }
            }
            overdue.out += destination.window.out();
        }
        self.add_heads(heads, now);
        overdue
    }

    /// The pages to read, and the lanes that they may leave out.
    pub fn pages(&mut self, now: Instant) -> (Vec<PageRequest>, Vec<i64>) {
        let (mut pages, mut skip) = (Vec::new(), Vec::new());
        for (_, destination) in self.active() {
            destination.flows.pages(&destination.window, now, &mut pages, &mut skip);
        }
        self.mark_lanes_dirty(skip.iter().copied());
        (pages, skip)
    }

    pub fn add_page(&mut self, page: &PageRequest, entries: Vec<Entry>) {
        let Some(destination) = self.destinations.get_mut(&page.flow.destination) else { return };
        let flow = destination.flows.join(&page.flow);
        flow.cursor = entries.last().filter(|_| entries.len() == page.limit).map(|last| (last.txid, last.hint.id));
        flow.pages_since_send += 1;

        let mut lanes = FxHashMap::<i64, usize>::default();
        for entry in entries {
            match entry.lane {
                Some(lane) => {
                    let seen = lanes.entry(lane).or_default();
                    *seen += 1;
                    match *seen {
                        1 => self.in_memory.dirty_lanes.push(lane),
                        4 if flow.skip.len() < MOST_SKIPPED && !flow.skip.contains(&lane) => flow.skip.push(lane),
                        _ => {}
                    }
                }
                None if self.in_memory.remember(&entry) => flow.ready.push_back(entry),
                None => {}
            }
        }
        flow.picks_until_read = flow.ready.len() + lanes.len();
        if flow.cursor.is_none() {
            flow.skip.clear();
        }
    }

    /// The lanes whose heads must be read. That has to follow the pages, which may have left them out.
    pub fn lanes(&mut self) -> Vec<i64> {
        let mut seen = FxHashSet::default();
        let InMemory { lanes_with_head, dirty_lanes, .. } = &mut self.in_memory;
        dirty_lanes.drain(..).filter(|lane| !lanes_with_head.contains(lane) && seen.insert(*lane)).collect()
    }

    pub fn add_heads(&mut self, heads: Vec<Head>, now: Instant) {
        for Head { flow, entry } in heads {
            let (lane, (destination, in_memory)) = (entry.lane, self.destination(flow.destination, now));
            let is_new = lane.is_none_or(|lane| !in_memory.lanes_with_head.contains(&lane));
            if is_new && !destination.probes.wake(&flow.tenant) && destination.flows.offer(&flow, entry) {
                in_memory.lanes_with_head.extend(lane);
            }
        }
    }

    /// The destinations and tenants for which an effect must be read to probe with.
    pub fn probes(&mut self, now: Instant) -> Vec<(i32, Arc<str>)> {
        let mut probes = Vec::new();
        for id in &self.active {
            let tenants = self.destinations.get_mut(id).map(|destination| destination.due_probes(*id, now));
            probes.extend(tenants.into_iter().flatten().map(|tenant| (*id, tenant)));
        }
        probes
    }

    pub fn add_probes(&mut self, probes: Vec<Head>, now: Instant) {
        for Head { flow, entry } in probes {
            let (destination, in_memory) = self.destination(flow.destination, now);
            if (!flow.again || destination.probes.allow_retry(&flow.tenant, now)) && in_memory.remember(&entry) {
                destination.flows.join(&flow).ready.push_back(entry);
            }
        }
    }

    /// Fills each destination's window.
    pub fn release(&mut self, now: Instant) -> Release {
        let mut release = Release::default();
        let is_busy = self.active().map(|(_, destination)| destination.window.pace(now)).sum::<f64>() >= BUSY;
        self.active.retain(|id| {
            let Some(destination) = self.destinations.get_mut(id) else { return false };
            let Destination { flows, window, .. } = destination;
            if !flows.is_empty() && window.room(now) > 0 {
                let publish = release.publish.entry(window.limits.kind.clone()).or_default();
                flows.serve(window, is_busy, now, &mut publish.hints, &mut release.defer);
                publish.out += window.out();
            }
            !destination.is_idle()
        });
        release.publish.values_mut().for_each(Hints::interleave);
        release
    }

    /// When there is next something to do if nothing changes in the database.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        self.active().filter_map(|(_, destination)| destination.wake_at(now)).min()
    }

    /// How many effects, lanes and destinations are held here.
    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.in_memory.without_lane.len()
            + self.in_memory.lanes_with_head.len()
            + self.in_memory.dirty_lanes.len()
            + self.active.len()
    }

    fn active(&self) -> impl Iterator<Item = (i32, &Destination)> {
        self.active.iter().map(|id| (*id, &self.destinations[id]))
    }

    fn destination(&mut self, id: i32, now: Instant) -> (&mut Destination, &mut InMemory) {
        self.active.insert(id);
        (self.destinations.entry(id).or_insert_with(|| Destination::new(now)), &mut self.in_memory)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_alternate_and_each_keeps_its_order() {
        let hint = |(destination, id)| Hint { id, destination, ..Hint::default() };
        let mut kind = Hints { hints: [(1, 3), (1, 1), (1, 2), (2, 4), (3, 5), (3, 6)].map(hint).into(), out: 0 };
        kind.interleave();
        assert_eq!(kind.hints.iter().map(|hint| hint.id).collect::<Vec<_>>(), [3, 4, 5, 1, 6, 2]);
    }
}
