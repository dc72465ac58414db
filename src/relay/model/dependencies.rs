//! Effects that wait for others, by the rules of `src/sql/reviews.sql`.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::{Row, World, ms};

#[derive(Default)]
pub struct Dependencies {
    /// What each dependent waits for, and whether it goes `instead_of` that rather than `after` it.
    awaited: BTreeMap<i64, (i64, bool)>,
    blocked: BTreeSet<i64>,
    unapproved: BTreeSet<i64>,
    /// Whether each effect that has ended was sent.
    ended: BTreeMap<i64, bool>,
}

impl World {
    /// Enqueues an effect that waits for one which has committed. Gives its id.
    pub fn enqueue_dependent(&mut self, row: Row, awaited: i64, instead: bool, open_for: Duration) -> i64 {
        let (id, joined) = (self.next(), (self.now, self.now + open_for));
        self.after(open_for, move |world| {
            world.queue.put(Row { id, place: Some(id), joined, ..row });
            world.dependencies.awaited.insert(id, (awaited, instead));
            world.dependencies.blocked.insert(id);
            world.ask_review(id);
        });
        id
    }

    /// Enqueues an effect that is approved after `wait`, and then joins its lane. Gives its id.
    pub fn enqueue_unapproved(&mut self, row: Row, wait: Duration) -> i64 {
        let id = self.next();
        self.queue.put(Row { id, ..row });
        self.dependencies.unapproved.insert(id);
        self.after(wait, move |world| {
            if world.dependencies.unapproved.remove(&id) && world.queue.rows.contains_key(&id) {
                world.make_ready(id);
            }
        });
        id
    }

    pub fn note_ending(&mut self, id: i64, sent: bool) {
        self.dependencies.ended.insert(id, sent);
        self.dependencies.blocked.remove(&id);
        self.tell_dependents(id);
    }

    pub fn check_dependency(&self, id: i64) {
        if let Some((awaited, instead)) = self.dependencies.awaited.get(&id) {
            assert_eq!(self.dependencies.ended.get(awaited), Some(&!instead), "{id} went, and waited for {awaited}");
        }
    }

    fn tell_dependents(&mut self, id: i64) {
        let Dependencies { awaited, blocked, .. } = &self.dependencies;
        let dependents: Vec<_> = blocked.iter().copied().filter(|dependent| awaited[dependent].0 == id).collect();
        dependents.into_iter().for_each(|dependent| self.ask_review(dependent));
    }

    /// Reviews come late and in any order.
    fn ask_review(&mut self, id: i64) {
        let delay = ms(self.rng.u64(1..200));
        self.after(delay, move |world| world.review(id));
    }

    fn review(&mut self, id: i64) {
        let Some(row) = self.queue.rows.get(&id).filter(|_| self.dependencies.blocked.contains(&id)) else { return };
        let (awaited, instead) = self.dependencies.awaited[&id];
        let other = self.queue.rows.get(&awaited);
        if row.locked || other.is_some_and(|other| other.locked) {
            return self.ask_review(id);
        }
        let Some(other) = other else {
            if self.dependencies.ended[&awaited] == instead {
                return self.cancel(id);
            }
            self.dependencies.blocked.remove(&id);
            return self.make_ready(id);
        };

        let is_on_its_way = match self.dependencies.blocked.contains(&awaited) {
            true => other.place.is_some(),
            false => !self.dependencies.unapproved.contains(&awaited),
        };
        if is_on_its_way && row.place > other.place || !is_on_its_way && row.place.is_none() {
            return;
        }
        let (row, place) = (self.queue.take(id), is_on_its_way.then(|| self.next()));
        self.endings.extend(row.lane);
        self.queue.put(Row { place, joined: (self.now, self.now), ..row });
        self.tell_dependents(id);
    }

    /// A row without a place joins its lane at the back.
    fn make_ready(&mut self, id: i64) {
        let (row, txid) = (self.queue.take(id), Some(self.next()));
        let (place, joined) = if row.place.is_some() { (row.place, row.joined) } else { (txid, (self.now, self.now)) };
        self.queue.put(Row { version: row.version + 1, txid, place: row.lane.and(place), joined, ..row });
        self.tell_dependents(id);
    }
}
