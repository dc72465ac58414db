//! The faults that the model can suffer.

use std::sync::Arc;
use std::time::Duration;

use super::{Row, World, ms};

impl World {
    pub fn pause(&mut self, at: usize, paused: bool) {
        (self.destinations[at].limits.paused, self.destinations[at].changed) = (paused, true);
    }

    pub fn cancel(&mut self, id: i64) {
        if self.queue.rows.get(&id).is_some_and(|row| !row.claimed && !row.locked) {
            self.endings.extend(self.queue.take(id).lane);
            self.note_ending(id, false);
        }
    }

    /// An app cancels in a transaction that stays open, and then commits or rolls back.
    pub fn lock(&mut self, id: i64, open_for: Duration) {
        let Some(row) = self.queue.rows.get_mut(&id).filter(|row| !row.claimed && !row.locked) else { return };
        row.locked = true;
        self.after(open_for, move |world| {
            world.queue.rows.get_mut(&id).unwrap().locked = false;
            if world.rng.bool() {
                world.cancel(id);
            }
        });
    }

    pub fn send_workers_away(&mut self, time: Duration) {
        self.workers_away = true;
        self.after(time, |world| {
            world.workers_away = false;
            (0..world.destinations.len()).for_each(|at| world.work(at));
        });
    }

    fn take_down(&mut self, at: usize, time: Duration) {
        let destination = &mut self.destinations[at];
        (destination.limits.down, destination.wait_until, destination.changed) = (true, self.now + time / 2, true);
        self.after(time, move |world| {
            (world.destinations[at].limits.down, world.destinations[at].changed) = (false, true)
        });
    }

    /// Opens a tenant's breaker for a time.
    pub fn hold(&mut self, at: usize, tenant: impl ToString, time: Duration) {
        let tenant: Arc<str> = tenant.to_string().into();
        self.destinations[at].breakers.insert(tenant.clone(), (Some(self.now + ms(600)), true));
        self.after(time, move |world| world.destinations[at].breakers.extend([(tenant, (None, true))]));
    }

    /// Some seconds of mixed traffic, in which everything goes wrong.
    ///
    /// With `stray_hints`, also what leaves a hint with a worker after the relay has stopped counting it against
    /// a rate.
    pub fn storm(&mut self, stray_hints: bool) {
        self.flakiness = self.rng.f64() / 5.0;
        for _ in 0..60 {
            let (at, time) = (self.rng.usize(..self.destinations.len()), ms(self.rng.u64(1..2500)));
            let victim = self.rng.choice(self.queue.rows.keys()).copied().unwrap_or_default();
            match self.rng.u8(..24) {
                0..3 => self.cancel(victim),
                3..6 if stray_hints => self.lock(victim, time),
                6 => self.send_workers_away(time),
                7 => self.destinations[at].hints.clear(),
                8 => (self.destinations[at].wait_until, self.destinations[at].changed) = (self.now + time / 4, true),
                9 => {
                    self.pause(at, true);
                    self.after(time, move |world| world.pause(at, false));
                }
                10 if stray_hints => self.relay = None,
                11 if stray_hints => self.take_down(at, time),
                12..15 => self.enqueue_any(time),
                15 | 16 if stray_hints => self.hold(at, victim % 3, time),
                _ => self.enqueue_any(Duration::ZERO),
            }
            let lull = ms(self.rng.u64(..200));
            self.run(lull);
        }
        self.flakiness = 0.0;
    }

    /// Lanes cross destinations and priorities, and tenants share recipients.
    fn enqueue_any(&mut self, open_for: Duration) {
        let (rng, tenant) = (&mut self.rng.fork(), self.rng.i64(0..3));
        let rows: Vec<_> = (0..rng.usize(1..12))
            .map(|_| {
                let (first, count) = (rng.i64(0..6), rng.usize(1..=2));
                Row::new(rng.i32(0..self.destinations.len() as i32), tenant)
                    .bulk(rng.u8(..4) == 0)
                    .lane(rng.bool().then(|| 10 * tenant + rng.i64(0..3)))
                    .to(&[first, first + 1][..count])
            })
            .collect();
        self.enqueue(rows, open_for);
    }
}
