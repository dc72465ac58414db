//! The seeded fault test. A seed replays the plan of faults and turns, though not their timing.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::checker::{DUPLICATE, Verdict};
use super::hostile;
use super::nemesis::Fault::{self, *};
use super::nemesis::Length::*;
use super::nemesis::Network::*;
use super::nemesis::{Node, Victim};
use super::providers::Mishap::*;
use super::providers::Providers;
use super::workload::{self, App, SLOTS, TENANTS};
use crate::rig::*;

/// With no faults. It allows for a busy machine, and is far below what a shared breaker or full slots would cost.
const CALM_WAIT: Duration = Duration::from_secs(15);

/// Each fault, and how often it comes in a thousand. Those that take long are rare.
type Deck = &'static [(Fault, usize)];
const WORKERS: Deck = &[
    (Sigkill, 90),
    (Sigterm, 45),
    (Sigstop(Brief), 75),
    (Sigstop(PastTheLease), 12),
    (Postgres(Cut), 45),
    (Postgres(RepliesLost), 45),
    (Postgres(Stalled(Brief)), 30),
    (Postgres(Stalled(PastTheLease)), 6),
    (Rabbitmq(Cut), 30),
    (Rabbitmq(Stalled(Brief)), 24),
];
const RELAYS: Deck = &[
    (Sigkill, 24),
    (Sigterm, 12),
    (Sigstop(Brief), 20),
    (Sigstop(PastTheLease), 4),
    (Postgres(Cut), 10),
    (Postgres(RepliesLost), 10),
    (Rabbitmq(Cut), 16),
    (Rabbitmq(Stalled(PastTheLease)), 2),
];
const POSTGRES: Deck = &[(PostgresCrash, 8)];
const BROKER: Deck = &[
    (BrokerRestart, 3),
    (BrokerWipe, 3),
    (MemoryAlarm, 4),
    (QueuePurged, 30),
    (QueueDeleted, 12),
    (HintsRepeated, 40),
];
const PROVIDERS: Deck = &[
    (Provider(HangsUpBeforeTaking), 100),
    (Provider(HangsUpAfterTaking), 140),
    (Provider(AnswersTooLate), 60),
    (Provider(AsksForARetry), 100),
];

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_promises_hold_under_every_fault() {
    let (postgres, rabbitmq) = tokio::join!(Server::new("postgres"), Server::new("rabbitmq"));
    let providers = Providers::start();
    let servers = Servers { postgres: postgres.servers.postgres.clone(), ..rabbitmq.servers.clone() };
    let rig = Rig::on(servers, &providers.config).await;
    // The worst default that a database can have.
    rig.sql(&format!("alter database {} set synchronous_commit = off", rig.name)).await;

    let mut plan = Plan::new(setting("FAULTS_EFFECTS").unwrap_or(8000), setting("FAULTS_COUNT").unwrap_or(1));
    plan.add(nodes(&rig, "worker", 3).await, WORKERS);
    plan.add(nodes(&rig, "relay", 2).await, RELAYS);
    plan.add(vec![Victim::Postgres(&postgres)], POSTGRES);
    plan.add(vec![Victim::Broker(&rabbitmq)], BROKER);
    plan.add(vec![Victim::Providers(&providers)], PROVIDERS);
    plan.play(&rig, &providers).await.assert_clean();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_promises_hold_with_no_broker() {
    let (postgres, providers) = (Server::new("postgres").await, Providers::start());
    let servers = Servers { postgres: postgres.servers.postgres.clone(), ..Servers::shared() };
    let rig = Rig::on(servers, &providers.config).await;
    rig.sql(&format!("alter database {} set synchronous_commit = off", rig.name)).await;

    let mut plan = Plan::new(setting("FAULTS_EFFECTS").unwrap_or(3000), setting("FAULTS_COUNT").unwrap_or(1));
    let deck: Vec<_> = WORKERS.iter().copied().filter(|(fault, _)| !matches!(fault, Rabbitmq(_))).collect();
    // One leads and sends, and the other takes over.
    plan.add(nodes(&rig, "run", 2).await, &deck);
    plan.add(vec![Victim::Postgres(&postgres)], POSTGRES);
    plan.add(vec![Victim::Providers(&providers)], PROVIDERS);
    plan.play(&rig, &providers).await.assert_clean();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn with_the_claim_taken_out_the_checker_reports_duplicates() {
    let providers = Providers::start();
    let rig = Rig::new(&providers.config).await;
    // It grants everything and writes nothing, which leaves "check the ledger, send, record".
    let arguments = rig.sql("select pg_get_function_arguments('sendonce.claim'::regproc)").await;
    rig.sql(&format!(
        "create or replace function sendonce.claim({arguments}) language plpgsql as $$
         begin alive := true; end $$"
    ))
    .await;

    let mut plan = Plan::new(1000, 1000);
    plan.add(nodes(&rig, "worker", 3).await, &[(Sigkill, 3)]);
    plan.add(nodes(&rig, "relay", 1).await, &[]);
    plan.add(vec![Victim::Providers(&providers)], &[(Provider(HangsUpAfterTaking), 12)]);
    let verdict = plan.play(&rig, &providers).await;
    assert!(verdict.violations.contains_key(DUPLICATE), "{:?}", verdict.violations);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_hostile_tenant_holds_up_no_other() {
    let providers = Providers::start();
    let rig = Rig::new(&providers.config).await;
    let mut plan = Plan::new(2000, 0);
    plan.add(nodes(&rig, "worker", 1).await, &[]);
    plan.add(nodes(&rig, "relay", 1).await, &[]);
    plan.play(&rig, &providers).await.assert_clean();
}

/// In a long run, an effect must not wait minutes behind its own tenant's backlog: that would look like being held up.
const MOST_BACKLOG: f64 = 10_000.0;
/// Somewhat under the true figure, so that refused and cancelled effects never stop the apps.
const PARTS_PER_EFFECT: f64 = 1.17;

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

async fn nodes(rig: &Rig, role: &'static str, count: usize) -> Vec<Victim<'static>> {
    join_all((0..count).map(async |_| Victim::Node(Node::start(rig, role).await.into()))).await
}

struct Plan<'a> {
    effects: usize,
    faults: usize,
    dice: Rng,
    hands: Vec<(Victim<'a>, Vec<Fault>)>,
}

impl<'a> Plan<'a> {
    /// At least this many effects and faults, and each fault at least once.
    fn new(effects: usize, faults: usize) -> Self {
        let seed = setting("FAULTS_SEED").unwrap_or(1);
        println!("FAULTS_SEED={seed}");
        Self { effects, faults, dice: Rng::with_seed(seed), hands: Vec::new() }
    }

    /// Shuffles a deck, and deals it to the victims.
    fn add(&mut self, victims: Vec<Victim<'a>>, deck: &[(Fault, usize)]) {
        let mut cards: Vec<_> =
            deck.iter().flat_map(|&(fault, share)| vec![fault; (share * self.faults).div_ceil(1000)]).collect();
        self.dice.shuffle(&mut cards);
        let count = victims.len();
        for (nth, victim) in victims.into_iter().enumerate() {
            self.hands.push((victim, cards.iter().copied().skip(nth).step_by(count).collect()));
        }
    }

    /// Apps and victims keep step with the deliveries, so that every fault meets traffic on a machine of any speed.
    async fn play(mut self, rig: &Rig, providers: &Providers) -> Verdict {
        workload::install(rig).await;
        let (began, dealt) = (Instant::now(), RefCell::new(BTreeMap::<_, usize>::new()));
        let shares: Vec<_> = self.hands.iter().map(|_| Cell::new(0.0)).collect();
        let delivered = || providers.arrivals() as f64 / self.effects as f64;

        let dice = self.dice.clone();
        let faults = join_all(self.hands.iter_mut().zip(&shares).map(|((victim, hand), share)| {
            let (mut dice, dealt) = (self.dice.fork(), &dealt);
            async move {
                for (nth, fault) in hand.iter().enumerate() {
                    share.set((nth as f64 + dice.f64()) / hand.len() as f64);
                    keep_step(|| delivered() > share.get() * 0.95, providers).await;
                    victim.suffer(*fault, rig, &mut dice).await;
                    *dealt.borrow_mut().entry(format!("{fault:?}")).or_default() += 1;
                }
                share.set(f64::INFINITY);
            }
        }));
        let apps = join_all((0..TENANTS).map(async |tenant| {
            let mut app = App::new(rig, tenant, Rng::with_seed(dice.get_seed() ^ tenant as u64));
            // A few more, for the turns that a crash takes with it.
            let turns = self.effects.div_ceil(TENANTS * SLOTS);
            for turn in 0..turns + turns.div_ceil(50) {
                let slowest = || shares.iter().map(Cell::get).fold(f64::INFINITY, f64::min);
                let at = turn as f64 / turns as f64;
                let is_queue_short = || at <= delivered() / PARTS_PER_EFFECT + MOST_BACKLOG / self.effects as f64;
                keep_step(|| at <= slowest() + 0.15 && at <= delivered() + 0.15 && is_queue_short(), providers).await;
                app.commit_a_turn().await;
            }
            app
        }));
        let storm = async { tokio::join!(apps, async { (faults.await, providers.arrivals()).1 }) };
        let others_end = async {
            let ended = storm.await;
            let left = "select count(*) from sendonce.queue where tenant <> 'hostile'";
            let deadline = Instant::now() + PATIENCE;
            while rig.sql(left).await != "0" && Instant::now() < deadline {
                sleep(Duration::from_millis(200)).await;
            }
            ended
        };
        let (apps, under_fire) = tokio::select! {
            ended = others_end => ended,
            never = hostile::run(rig) => match never {},
        };
        hostile::leave(rig).await;
        let stormed = began.elapsed();

        super::drain(rig).await;
        for (victim, _) in &mut self.hands {
            if let Victim::Node(node) = victim {
                node.assert_well();
            }
        }
        let inbox = std::mem::take(&mut *providers.inbox.lock().unwrap());
        let mut verdict = Verdict::of(rig, &inbox.arrivals, apps.iter().flat_map(|app| app.leaks.clone())).await;
        // Faults make everybody wait, for a takeover or a restart.
        verdict.bound_waits(rig, if dealt.borrow().is_empty() { CALM_WAIT } else { PATIENCE }).await;

        let (dealt, sum) = (dealt.into_inner(), |count: fn(&App) -> usize| apps.iter().map(count).sum::<usize>());
        println!("{} faults in {stormed:.0?}: {dealt:#?}", dealt.values().sum::<usize>());
        println!("{} effects: {:?}", verdict.states.values().sum::<usize>(), verdict.states);
        println!("{} turns replayed, {} rolled back", sum(|app| app.replays), sum(|app| app.rollbacks));
        println!("{} parts arrived, {under_fire} of them before the last fault ended", inbox.arrivals.len());
        println!("{} repeats went to the receiver that dedupes", inbox.deduped);
        println!("parts in doubt: {} had not arrived, {} had", verdict.unknown[0], verdict.unknown[1]);
        println!("the longest wait beside the hostile tenant was {:.1?}", verdict.longest_wait);
        println!("{} duplicates", verdict.violations.get(DUPLICATE).map_or(0, Vec::len));
        println!("{} violations in all", verdict.violations.values().map(Vec::len).sum::<usize>());
        verdict
    }
}

/// Waits for `ready`. If nothing arrives for long it goes on regardless, and the checker says what is wrong.
async fn keep_step(ready: impl Fn() -> bool, providers: &Providers) {
    let mut last = (providers.arrivals(), Instant::now());
    while !ready() && last.1.elapsed() < PATIENCE {
        sleep(Duration::from_millis(20)).await;
        if providers.arrivals() != last.0 {
            last = (providers.arrivals(), Instant::now());
        }
    }
}
