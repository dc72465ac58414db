//! What must hold for every seed. Times are the model's, so they are exact.

use std::iter::repeat_n;
use std::time::Duration;

use fastrand::Rng;

use super::{Row, World, ms};

const AT_ONCE: Duration = Duration::ZERO;
const SECOND: Duration = Duration::from_secs(1);
const LONG: Duration = Duration::from_secs(600);

fn for_seeds(count: u64, property: impl Fn(&mut World)) {
    for seed in 0..count {
        // Shown only on a failure, where the last is the one that failed.
        println!("seed {seed}");
        property(&mut World { rng: Rng::with_seed(seed), ..World::default() });
    }
}

impl World {
    fn add_any_destination(&mut self) {
        let mut rate = || self.rng.choice([None, None, Some(0.9), Some(1.999), Some(7.0), Some(40.0)]).unwrap();
        let (rate, per_recipient) = (rate(), rate());
        let (concurrency, reply_ms) = (self.rng.i32(1..8), self.rng.u64(1..100));
        self.add_destination(concurrency, reply_ms, rate, per_recipient);
    }

    fn drain(&mut self) {
        let drained = self.run_until(LONG, |world| world.queue.rows.is_empty() && world.agenda.is_empty());
        assert!(drained, "stuck: {:?}", self.queue.rows.values().next());
    }

    /// How long after its commit this effect is claimed.
    fn delay_of(&mut self, row: Row) -> Duration {
        let (id, began) = (self.enqueue([row], AT_ONCE), self.now);
        self.pass(AT_ONCE);
        self.run_until(30 * SECOND, |world| world.queue.rows.get(&id).is_none_or(|row| row.claimed));
        self.now - began
    }

    /// A lane whose head waits for a retry that is far off.
    fn enqueue_blocked(&mut self, row: Row, length: usize) {
        let head = self.enqueue([row.clone()], AT_ONCE);
        self.pass(AT_ONCE);
        self.defer(head, LONG);
        self.enqueue(repeat_n(row, length), AT_ONCE);
    }

    /// In any stretch of time, there is at most a burst more than the rate allows.
    fn check_rate(&self, rate: Option<f64>, counts: impl Fn(&Row) -> bool) {
        let Some(rate) = rate else { return };
        let (mut level, mut last) = (0.0, Duration::ZERO);
        for (at, row) in self.sends.iter().filter(|(_, row)| counts(row)) {
            (level, last) = (f64::max(level - (*at - last).as_secs_f64() * rate, 0.0) + 1.0, *at);
            assert!(level <= rate.max(1.0) + 1e-6, "a burst of {level} at {rate}/s, at {at:?}, with {row:?}");
        }
    }
}

/// Every claim checks its lane's order.
#[test]
fn through_any_faults_lanes_keep_order_everything_ends_and_nothing_is_remembered() {
    for_seeds(60, |world| {
        (0..2).for_each(|_| world.add_any_destination());
        world.storm(true);
        world.drain();
        world.run(3 * SECOND);
        let relay = world.relay.as_ref().unwrap();
        assert_eq!((relay.scheduler.remembered(), relay.scheduler.wake_at(relay.epoch + world.now)), (0, None));
    });
}

/// Every claim checks that what it waited for has ended as it should.
#[test]
fn dependencies_across_lanes_and_approvals_never_deadlock() {
    for_seeds(60, |world| {
        (0..2).for_each(|_| world.add_any_destination());
        for _ in 0..80 {
            let at = ms(world.rng.u64(..6000));
            world.after(at, |world| {
                let (lane, time) = (world.rng.choice([None, Some(0), Some(1), Some(2)]).unwrap(), world.rng.u64(..900));
                let (row, instead) = (Row::new(world.rng.i32(0..2), 0).lane(lane), world.rng.u8(..4) == 0);
                let recent: Vec<_> = world.queue.rows.keys().rev().take(4).copied().collect();
                match world.rng.choice(recent).filter(|_| world.rng.u8(..4) > 0) {
                    Some(awaited) => world.enqueue_dependent(row, awaited, instead, ms(time / 4)),
                    None => world.enqueue_unapproved(row, ms(time)),
                };
            });
        }
        world.storm(true);
        world.drain();
    });
}

#[test]
fn a_dependent_holds_its_lane_only_while_the_other_is_on_its_way() {
    for_seeds(10, |world| {
        (0..2).for_each(|_| world.add_destination(16, 20, None, None));
        world.pause(1, true);
        let (paused, unapproved) =
            (world.enqueue([Row::new(1, 0)], AT_ONCE), world.enqueue_unapproved(Row::new(0, 0), LONG));
        world.pass(AT_ONCE);
        world.enqueue_dependent(Row::new(0, 0).lane(1), paused, false, AT_ONCE);
        let between = world.enqueue_dependent(Row::new(0, 0), unapproved, false, AT_ONCE);
        world.enqueue_dependent(Row::new(0, 0).lane(2), between, false, AT_ONCE);
        assert!(world.delay_of(Row::new(0, 0).lane(2)) < 2 * SECOND);
        assert!(world.delay_of(Row::new(0, 0).lane(1)) >= 30 * SECOND);
    });
}

#[test]
fn rates_hold_through_faults_and_when_workers_return() {
    for_seeds(60, |world| {
        world.add_any_destination();
        world.storm(false);
        world.drain();
        let limits = &world.destinations[0].limits;
        world.check_rate(limits.rate, |_| true);
        for recipient in 0..7 {
            world.check_rate(limits.rate_per_recipient, |row| row.recipients.as_ref().unwrap().contains(&recipient));
        }
    });
}

#[test]
fn a_paused_destination_holds_only_the_lanes_that_it_still_heads() {
    for_seeds(30, |world| {
        (0..2).for_each(|_| world.add_any_destination());
        world.storm(true);
        world.run(3 * SECOND);
        world.pause(0, true);
        let paused = world.queue.rows.values().filter(|row| row.flow.destination == 0).map(|row| row.id);
        for id in paused.collect::<Vec<_>>() {
            world.cancel(id);
            world.run(ms(20));
        }
        let only_paused_are_left =
            |world: &World| {
                world.queue.rows.values().all(|row| {
                    row.lane.and_then(|lane| world.queue.lane(lane).next()).unwrap_or(row).flow.destination == 0
                })
            };
        assert!(world.run_until(LONG, only_paused_are_left));
    });
}

#[test]
fn a_rate_is_used_in_full() {
    for_seeds(24, |world| {
        let (rate, per_recipient) = (world.rng.choice([0.2, 1.0, 2.5, 30.0]).unwrap(), world.rng.bool());
        world.add_destination(16, 20, (!per_recipient).then_some(rate), per_recipient.then_some(rate));
        let (tenants, in_lanes) = (world.rng.i64(1..4), world.rng.bool());
        let rows = (0..60).map(|n| Row::new(0, n % tenants).lane(in_lanes.then_some(n % tenants)).to(&[1]));
        world.enqueue(rows, AT_ONCE);
        world.drain();
        assert!(world.now.as_secs_f64() < 1.15 * 60.0 / rate + 1.0, "60 at {rate}/s took {:?}", world.now);
    });
}

#[test]
fn what_was_cancelled_spends_no_tokens() {
    for_seeds(1, |world| {
        world.add_destination(16, 20, Some(0.2), None);
        let last = world.enqueue(repeat_n(Row::new(0, "acme"), 20), AT_ONCE);
        world.run(SECOND);
        (0..=last).for_each(|id| world.cancel(id));
        assert!(world.delay_of(Row::new(0, "acme")) < 5 * SECOND);
    });
}

#[test]
fn tenants_get_equal_shares_and_bulk_gets_a_small_one() {
    for_seeds(20, |world| {
        let (tenants, concurrency) = (world.rng.i64(2..30), world.rng.i32(1..64));
        world.add_destination(concurrency, 20, None, None);
        world.enqueue(repeat_n(Row::new(0, "changes").bulk(true), 500), AT_ONCE);
        for tenant in 0..tenants {
            let lanes = world.rng.bool();
            let rows = (0..2000 / tenants).map(|n| Row::new(0, tenant).lane(lanes.then_some(10_000 * tenant + n / 2)));
            world.enqueue(rows, AT_ONCE);
        }
        assert!(world.run_until(LONG, |world| world.sends.len() >= 800));
        let sends = |tenant: &str| world.sends.iter().filter(|(_, row)| *row.flow.tenant == *tenant).count();
        let normal: Vec<_> = (0..tenants).map(|tenant| sends(&tenant.to_string())).collect();
        let spread = normal.iter().max().unwrap() - normal.iter().min().unwrap();
        assert!(spread <= 4 + 80 / tenants as usize, "{normal:?}");
        assert!((40..70).contains(&sends("changes")), "bulk had {} sends in 800", sends("changes"));
    });
}

#[test]
fn no_backlog_delays_another_tenant_or_fills_memory() {
    for_seeds(24, |world| {
        let (rate, concurrency) = (world.rng.choice([None, Some(2.0)]).unwrap(), world.rng.i32(1..32));
        world.add_destination(concurrency, 50, rate, Some(1.0));
        let flood = Row::new(0, "flood");
        world.enqueue(repeat_n(Row::new(0, "changes").bulk(true), 2000), AT_ONCE);
        match world.rng.u8(..5) {
            0 => drop(world.enqueue(repeat_n(flood, 20_000), AT_ONCE)),
            1 => drop(world.enqueue((0..20_000).map(|n| flood.clone().lane(n / 4)), AT_ONCE)),
            2 => drop(world.enqueue(repeat_n(flood.to(&[1]), 20_000), AT_ONCE)),
            3 => world.enqueue_blocked(flood.lane(1), 20_000),
            _ => (0..100).for_each(|tenant| world.enqueue_blocked(Row::new(0, tenant).lane(tenant), 20)),
        }
        for _ in 0..3 {
            let lull = ms(world.rng.u64(..1000));
            world.run(lull);
            // One effect of the flood, and one that is bulk, may go first.
            let tokens = Duration::from_secs_f64(rate.map_or(0.0, |rate| 3.0 / rate));
            let delay = world.delay_of(Row::new(0, "acme"));
            assert!(delay < SECOND + tokens, "waited {delay:?}");
        }
        assert!(world.peak < 15_000, "remembered {}", world.peak);
    });
}

#[test]
fn a_tenant_whose_sends_hang_leaves_room_for_the_others() {
    for_seeds(20, |world| {
        let concurrency = world.rng.i32(16..64);
        world.add_destination(concurrency, 20, None, None);
        world.enqueue(repeat_n(Row::new(0, "hung"), 5000), AT_ONCE);
        // It may begin to hang at full speed, with a large window.
        let healthy_for = ms(world.rng.choice([0, 500]).unwrap());
        world.run(healthy_for);
        world.hung = Some("hung".into());
        for bulk in [false, true, false] {
            let lull = ms(world.rng.u64(..2000));
            world.run(lull);
            let delay = world.delay_of(Row::new(0, "acme").bulk(bulk));
            assert!(delay < ms(700), "waited {delay:?}");
        }
    });
}

#[test]
fn a_tenant_whose_breaker_is_open_sends_only_probes_and_its_newest_effect_is_the_next() {
    for_seeds(20, |world| {
        world.add_destination(16, 20, None, None);
        world.hold(0, "held", 20 * SECOND);
        let lanes = world.rng.choice([None, Some(1), Some(50)]).unwrap();
        world.enqueue((0..2000).map(|n| Row::new(0, "held").lane(lanes.map(|lanes| n % lanes))), AT_ONCE);
        world.run(10 * SECOND);
        assert!((3..=17).contains(&world.sends.len()), "{} probes", world.sends.len());
        assert!(world.peak < 10 && world.steps < 1000, "remembered {} in {} steps", world.peak, world.steps);
        assert!(world.delay_of(Row::new(0, "acme")) < ms(20));
        assert!(world.delay_of(Row::new(0, "held")) < SECOND);
        world.drain();
    });
}

#[test]
fn a_flood_to_one_recipient_leaves_others_their_share_of_its_rate() {
    for_seeds(10, |world| {
        world.add_destination(16, 20, None, Some(1.0));
        world.enqueue(repeat_n(Row::new(0, "flood").bulk(true).to(&[1]), 200), AT_ONCE);
        let lull = ms(world.rng.u64(..5000));
        world.run(lull);
        let tenant = world.rng.choice(["flood", "acme"]).unwrap();
        let delay = world.delay_of(Row::new(0, tenant).to(&[1, 2]));
        assert!(delay < 3 * SECOND, "waited {delay:?}");
    });
}

#[test]
fn a_flood_to_one_recipient_is_deferred_slowly_while_much_else_is_sent_and_then_at_once() {
    for_seeds(3, |world| {
        world.add_destination(64, 2, None, Some(1.0));
        world.enqueue(repeat_n(Row::new(0, "flood").to(&[1]), 20_000), AT_ONCE);
        world.enqueue(repeat_n(Row::new(0, "acme"), 20_000), AT_ONCE);
        let deferred = |world: &World| world.queue.rows.values().filter(|row| row.flow.again).count();
        assert!(world.run_until(LONG, |world| world.sends.len() > 20_000));
        let allowed = 1000.0 + 1000.0 * world.now.as_secs_f64();
        assert!((deferred(world) as f64) < allowed.min(10_000.0), "{} deferred by {:?}", deferred(world), world.now);
        world.run(3 * SECOND);
        assert!(deferred(world) > 19_900, "{} deferred", deferred(world));
    });
}

#[test]
fn lanes_that_wait_for_a_paused_destination_stay_in_postgres() {
    for_seeds(1, |world| {
        (0..2).for_each(|_| world.add_destination(16, 20, None, None));
        world.pause(0, true);
        world.enqueue((0..40_000).map(|n| Row::new(n % 2, "acme").lane(i64::from(n / 2))), AT_ONCE);
        world.run(5 * SECOND);
        assert!(world.peak < 15_000, "remembered {}", world.peak);
        world.pause(0, false);
        world.drain();
    });
}

#[test]
fn a_relay_that_can_only_wait_is_nearly_idle() {
    for_seeds(60, |world| {
        world.add_any_destination();
        let lane = world.rng.bool().then_some(1);
        let last = world.enqueue(repeat_n(Row::new(0, "acme").lane(lane).to(&[1]), 3), AT_ONCE);
        world.pass(AT_ONCE);
        match world.rng.u8(..3) {
            0 => world.pause(0, true),
            1 => world.send_workers_away(LONG),
            _ => (0..=last).for_each(|id| world.lock(id, LONG)),
        }
        world.run(10 * SECOND);
        assert!(world.steps < 1500, "{} steps in ten seconds", world.steps);
    });
}
