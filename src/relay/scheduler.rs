//! What goes next: lanes, fairness and rates as one decision.
//!
//! It is pure: it asks for what it needs to read, and is told the time. All that it holds is a cache.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::flows::Flows;
use super::window::{Flight, Left, Window};
use crate::db::feed::{Entry, Head, News, PageRequest, Sighting};
use crate::effect::Hint;

/// How many long lanes a flow passes over in the database.
const MOST_SKIPPED: usize = 1024;
/// How often what waits for a turn is looked at. It may have been cancelled, and then holds up a lane or wastes a token.
const AUDIT_EVERY: Duration = Duration::from_millis(400);
/// Where much waits it is looked at less often, which keeps the cost under one percent.
const AUDIT_PAUSE_PER_ROW: Duration = Duration::from_micros(200);
/// Effects a second, at which the database has better things to do than put off a flood.
const BUSY: f64 = 1000.0;

#[derive(Default)]
pub struct Scheduler {
    outlets: FxHashMap<i32, Outlet>,
    /// The destinations with a backlog or with something out. Thousands of others cost nothing.
    active: FxHashSet<i32>,
    held: Held,
    audit_at: Option<Instant>,
}

struct Outlet {
    flows: Flows,
    window: Window,
}

/// What is in the flows and windows. An effect in a lane is only ever taken as that lane's head, as the database has it.
#[derive(Default)]
struct Held {
    /// The ids and versions of those outside lanes. A cursor that steps back reads them again.
    loose: FxHashSet<(i64, i32)>,
    /// The lanes whose heads are here. Each is looked at again when its head moves.
    busy: FxHashSet<i64>,
    /// The lanes that may have a ready head. In the order met, so that first come is first served.
    stirred: Vec<i64>,
}

/// The effects to look at, and the destinations that they belong to.
#[derive(Default)]
pub struct Look {
    destinations: Vec<i32>,
    /// The destinations where it also covers what waits for a turn.
    audited: Vec<i32>,
    pub ids: Vec<i64>,
    pub suspects: Vec<i64>,
}

/// Hints by the kind whose queue they go to.
pub type ByKind = FxHashMap<String, Hints>;

#[derive(Default)]
pub struct Hints {
    pub hints: Vec<Hint>,
    /// How many their destinations have out.
    out: usize,
}

impl Hints {
    /// One key a message when traffic is light. Under a backlog a message costs the broker more than dozens of sends
    /// cost a worker, so they are as large as lets what is out spread over the workers.
    pub fn messages(&self) -> impl Iterator<Item = &[Hint]> {
        self.hints.chunks(self.out.div_ceil(8).clamp(1, 256))
    }

    /// Has the destinations take turns. One whose hints came in a row would open a connection for each.
    fn interleave(&mut self) {
        let mut counts = FxHashMap::<i32, u32>::default();
        let mut turn = |hint: &Hint| *counts.entry(hint.destination).and_modify(|count| *count += 1).or_default();
        let mut turns: Vec<_> = self.hints.drain(..).map(|hint| (turn(&hint), hint)).collect();
        turns.sort_by_key(|(turn, _)| *turn);
        self.hints.extend(turns.into_iter().map(|(_, hint)| hint));
    }
}

#[derive(Default)]
pub struct Release {
    pub publish: ByKind,
    /// What a recipient's rate holds back, and for how long.
    pub defer: Vec<(Hint, Duration)>,
}

impl Scheduler {
    pub fn hear(&mut self, news: News, now: Instant) {
        for limits in news.destinations {
            let outlet = self.outlet(limits.id, now);
            for flight in outlet.window.limit(limits, now).into_iter().rev() {
                outlet.give_back(flight);
            }
        }
        for (flow, txid) in news.flows {
            // A transaction that commits late lands behind the cursor.
            let cursor = &mut self.outlet(flow.destination, now).flows.join(&flow).cursor;
            *cursor = Some(cursor.map_or((txid, 0), |cursor| cursor.min((txid, 0))));
        }
    }

    /// An effect has ended in these lanes.
    pub fn stir(&mut self, lanes: impl IntoIterator<Item = i64>) {
        self.held.stirred.extend(lanes);
    }

    pub fn look(&mut self, now: Instant) -> Look {
        let mut look = Look::default();
        if self.audit_at.is_none_or(|at| at <= now) {
            look.audited.extend(&self.active);
            for id in &look.audited {
                let ready = self.outlets.get_mut(id).into_iter().flat_map(|outlet| outlet.flows.ready());
                look.ids.extend(ready.flatten().map(|entry| entry.hint.id));
            }
            self.audit_at = Some(now + AUDIT_EVERY + AUDIT_PAUSE_PER_ROW * look.ids.len() as u32);
        }
        for (id, outlet) in self.active() {
            if outlet.look_at().is_some_and(|at| at <= now) {
                look.destinations.push(id);
                outlet.window.watched(now, &mut look.ids, &mut look.suspects);
            }
        }
        look
    }

    /// Takes what a look saw, and gives the hints that may have been lost.
    pub fn looked(&mut self, look: &Look, seen: &[Sighting], now: Instant) -> ByKind {
        let seen: FxHashMap<_, _> = seen.iter().map(|seen| (seen.id, *seen)).collect();
        for id in &look.audited {
            for ready in self.outlets.get_mut(id).into_iter().flat_map(|outlet| outlet.flows.ready()) {
                ready.retain(|Entry { hint, lane, .. }| {
                    let is_there = seen.get(&hint.id).is_some_and(|seen| seen.version == hint.version);
                    if !is_there {
                        self.held.forget(*hint, *lane);
                    }
                    is_there
                });
            }
        }

        let mut overdue = ByKind::default();
        for id in &look.destinations {
            let Some(outlet) = self.outlets.get_mut(id) else { continue };
            let overdue = overdue.entry(outlet.window.limits.kind.clone()).or_default();
            for left in outlet.window.observe(|id| seen.get(&id).copied(), now, &mut overdue.hints) {
                match left {
                    Left::Back(flight) => outlet.give_back(flight),
                    Left::Moved(Flight { entry, .. }) => self.held.forget(entry.hint, entry.lane),
                }
            }
            overdue.out += outlet.window.out();
        }
        overdue
    }

    /// The pages to read, and the lanes that they may leave out.
    pub fn pages(&mut self, now: Instant) -> (Vec<PageRequest>, Vec<i64>) {
        let (mut pages, mut skip) = (Vec::new(), Vec::new());
        for (_, outlet) in self.active() {
            outlet.flows.pages(outlet.window.room(now), &mut pages, &mut skip);
        }
        self.stir(skip.iter().copied());
        (pages, skip)
    }

    pub fn paged(&mut self, page: &PageRequest, entries: Vec<Entry>) {
        let Some(outlet) = self.outlets.get_mut(&page.flow.destination) else { return };
        let flow = outlet.flows.join(&page.flow);
        flow.cursor = entries.last().filter(|_| entries.len() == page.limit).map(|last| (last.txid, last.hint.id));
        flow.barren += 1;

        let mut lanes = FxHashMap::<i64, usize>::default();
        for entry in entries {
            match entry.lane {
                Some(lane) => {
                    let met = lanes.entry(lane).or_default();
                    *met += 1;
                    match *met {
                        1 => self.held.stirred.push(lane),
                        4 if flow.skip.len() < MOST_SKIPPED && !flow.skip.contains(&lane) => flow.skip.push(lane),
                        _ => {}
                    }
                }
                None if self.held.loose.insert((entry.hint.id, entry.hint.version)) => flow.ready.push_back(entry),
                None => {}
            }
        }
        flow.owed = flow.ready.len() + lanes.len();
        if flow.cursor.is_none() {
            flow.skip.clear();
        }
    }

    /// The lanes whose heads must be read. That has to follow the pages, which may have left them out.
    pub fn lanes(&mut self) -> Vec<i64> {
        let mut met = FxHashSet::default();
        let Held { busy, stirred, .. } = &mut self.held;
        stirred.drain(..).filter(|lane| !busy.contains(lane) && met.insert(*lane)).collect()
    }

    pub fn headed(&mut self, heads: Vec<Head>, now: Instant) {
        for Head { flow, entry } in heads {
            let lane = entry.lane;
            if self.outlet(flow.destination, now).flows.offer(&flow, entry) {
                self.held.busy.extend(lane);
            }
        }
    }

    /// Fills each destination's window.
    pub fn release(&mut self, now: Instant) -> Release {
        let mut release = Release::default();
        let is_busy = self.active().map(|(_, outlet)| outlet.window.pace(now)).sum::<f64>() >= BUSY;
        self.active.retain(|id| {
            let Some(Outlet { flows, window }) = self.outlets.get_mut(id) else { return false };
            let room = window.room(now);
            if room > 0 && !flows.is_empty() {
                let publish = release.publish.entry(window.limits.kind.clone()).or_default();
                flows.serve(room, is_busy, now, |flow, entry| {
                    let hint = entry.hint;
                    let admitted = window.admit(flow, entry, now);
                    admitted
                        .map(|hint| publish.hints.push(hint))
                        .map_err(|wait| release.defer.push((hint, wait)))
                        .is_ok()
                });
                publish.out += window.out();
            }
            !flows.is_empty() || !window.is_empty()
        });
        release.publish.values_mut().for_each(Hints::interleave);
        release
    }

    /// When there is next something to do without any news.
    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let times = self.active().flat_map(|(_, outlet)| {
            let opens_at = if outlet.window.room(now) > 0 { Some(now) } else { outlet.window.opens_at(now) };
            [outlet.look_at(), opens_at.zip(outlet.flows.turn_at(now)).map(|(opens, turn)| opens.max(turn))]
        });
        times.flatten().min()
    }

    /// How many effects, lanes and destinations are held here.
    #[cfg(test)]
    pub fn remembered(&self) -> usize {
        self.held.loose.len() + self.held.busy.len() + self.held.stirred.len() + self.active.len()
    }

    fn active(&self) -> impl Iterator<Item = (i32, &Outlet)> {
        self.active.iter().map(|id| (*id, &self.outlets[id]))
    }

    fn outlet(&mut self, id: i32, now: Instant) -> &mut Outlet {
        self.active.insert(id);
        self.outlets.entry(id).or_insert_with(|| Outlet { flows: Flows::default(), window: Window::new(now) })
    }
}

impl Held {
    /// Lets go of an effect that has ended, or re-entered the queue under a new version.
    fn forget(&mut self, hint: Hint, lane: Option<i64>) {
        match lane {
            Some(lane) => self.busy.remove(&lane),
            None => self.loose.remove(&(hint.id, hint.version)),
        };
        self.stirred.extend(lane);
    }
}

impl Outlet {
    fn look_at(&self) -> Option<Instant> {
        self.window.look_at(!self.flows.is_empty())
    }

    fn give_back(&mut self, flight: Flight) {
        self.flows.join(&flight.flow).ready.push_front(flight.entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn destinations_take_turns_and_each_keeps_its_order() {
        let hint =
            |(destination, id)| Hint { key: uuid::Uuid::nil(), id, version: 0, destination, revision: 0, size: 0 };
        let mut kind = Hints { hints: [(1, 3), (1, 1), (1, 2), (2, 4), (3, 5), (3, 6)].map(hint).into(), out: 0 };
        kind.interleave();
        assert_eq!(kind.hints.iter().map(|hint| hint.id).collect::<Vec<_>>(), [3, 4, 5, 1, 6, 2]);
    }
}
