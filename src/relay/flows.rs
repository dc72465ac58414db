//! One destination's backlog: whose turn it is, and how far each flow has been read.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::db::feed::{Cursor, Entry, FlowId, PageRequest};

/// `bulk` yields to `normal`, but gets one turn in this many so that it never starves.
const BULK_TURN: u32 = 16;
const PAGE: std::ops::RangeInclusive<usize> = 8..=4096;
/// How many flows at the front of a ring are read at once.
const PAGES_AT_ONCE: std::ops::RangeInclusive<usize> = 16..=1024;
/// Putting an effect off is a write. While much is being sent, a flow that has had this many put off takes a rest.
const FLOOD: u32 = 128;
const REST: Duration = Duration::from_millis(128);
const LONGEST_REST: Duration = Duration::from_millis(500);

/// The flows that have, or may have, something ready. The backlog itself stays in Postgres.
#[derive(Default)]
pub struct Flows {
    flows: FxHashMap<FlowId, Flow>,
    /// The order of turns: `normal`, then `bulk`.
    rings: [VecDeque<FlowId>; 2],
    turn: u32,
    /// Those that have left their ring, and until when.
    resting: VecDeque<(Instant, FlowId)>,
}

#[derive(Default)]
pub struct Flow {
    /// Read, and waiting for a turn.
    pub ready: VecDeque<Entry>,
    /// Where reading goes on; `None` once everything has been read.
    pub cursor: Option<Cursor>,
    /// Turns until the next page. Lanes refill `ready` by themselves, and must not keep the unread waiting for ever.
    pub owed: usize,
    /// Pages read since the last turn. Each is twice the last, to get past what is blocked.
    pub barren: u32,
    /// Lanes so long that reading passes over them in the database.
    pub skip: Vec<i64>,
    /// Effects put off since it last rested.
    put_off: u32,
}

impl Flows {
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// When a flow next wants a turn.
    pub fn turn_at(&self, now: Instant) -> Option<Instant> {
        if self.flows.len() > self.resting.len() { Some(now) } else { self.resting.front().map(|(until, _)| *until) }
    }

    /// The flow, which joins at the back if it is new.
    pub fn join(&mut self, id: &FlowId) -> &mut Flow {
        self.flows.entry(id.clone()).or_insert_with(|| {
            self.rings[usize::from(id.bulk)].push_back(id.clone());
            Flow::default()
        })
    }

    /// Takes a lane's head, unless plenty is ready and reading will come to it anyway. Says whether it did.
    pub fn offer(&mut self, id: &FlowId, head: Entry) -> bool {
        let flow = self.join(id);
        let wanted = flow.ready.len() < *PAGE.end() || flow.cursor.is_none_or(|read| read >= (head.txid, head.hint.id));
        flow.ready.extend(wanted.then_some(head));
        wanted
    }

    /// What has been read, and waits for a turn.
    pub fn ready(&mut self) -> impl Iterator<Item = &mut VecDeque<Entry>> {
        self.flows.values_mut().map(|flow| &mut flow.ready)
    }

    /// The pages that must be read before `room` turns can be given fairly.
    pub fn pages(&self, room: usize, pages: &mut Vec<PageRequest>, skip: &mut Vec<i64>) {
        for ring in self.rings.iter().filter(|_| room > 0) {
            let share = room.div_ceil(ring.len().max(1));
            let hungry = ring.iter().take(room.max(*PAGES_AT_ONCE.start())).filter_map(|id| {
                let flow = &self.flows[id];
                flow.cursor.filter(|_| flow.owed.min(flow.ready.len()) < share).map(|after| (id, flow, after))
            });
            let hungry: Vec<_> = hungry.take(*PAGES_AT_ONCE.end()).collect();
            for &(id, flow, after) in &hungry {
                // Blocked flows share one large page between them.
                let grown = (PAGE.start() << flow.barren.min(9)).min(PAGE.end() / hungry.len());
                let limit = (2 * share).max(grown).clamp(*PAGE.start(), *PAGE.end());
                pages.push(PageRequest { flow: id.clone(), after, limit });
                skip.extend(&flow.skip);
            }
        }
    }

    /// Gives turns until `room` entries have gone or nothing is ready. `go` says whether one went or was put off.
    pub fn serve(&mut self, mut room: usize, is_busy: bool, now: Instant, mut go: impl FnMut(&FlowId, Entry) -> bool) {
        while let Some((_, id)) = self.resting.pop_front_if(|(until, _)| *until <= now || !is_busy) {
            self.rings[usize::from(id.bulk)].push_back(id);
        }
        // These were read for their turn, and gave nothing. They have more to read, and go to the back.
        let mut barren = Vec::new();
        while room > 0 {
            let [normal, bulk] = &mut self.rings;
            let bulks_turn = normal.is_empty() || self.turn % BULK_TURN == BULK_TURN - 1 && !bulk.is_empty();
            let ring = if bulks_turn { bulk } else { normal };
            let Some(id) = ring.pop_front() else { break };
            let Some(flow) = self.flows.get_mut(&id) else { continue };
            if let Some(entry) = flow.ready.pop_front() {
                flow.owed = flow.owed.saturating_sub(1);
                if go(&id, entry) {
                    (flow.barren, room) = (0, room - 1);
                    self.turn = self.turn.wrapping_add(1);
                } else {
                    flow.put_off += u32::from(is_busy);
                }
            } else if flow.cursor.is_some() && flow.barren == 0 {
                // Nobody may take its turn while it is read.
                ring.push_front(id);
                break;
            } else if flow.cursor.is_some() {
                barren.push(id);
                continue;
            }
            if flow.ready.is_empty() && flow.cursor.is_none() {
                self.flows.remove(&id);
            } else if flow.put_off == FLOOD {
                flow.put_off = 0;
                // One after another, so that many floods cost no more than one.
                let until = self.resting.back().map_or(now, |(until, _)| *until) + REST;
                self.resting.push_back((until.min(now + LONGEST_REST), id));
            } else {
                ring.push_back(id);
            }
        }
        for id in barren {
            self.rings[usize::from(id.bulk)].push_back(id);
        }
    }
}
