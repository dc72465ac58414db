//! The seeded fault test. A seed replays the plan of faults and turns, though not their timing.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::convert::Infallible;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures_util::future::join_all;
use tokio::time::sleep;

use super::checker::{DUPLICATE, Verdict};
use super::evidence::{Evidence, now};
use super::fleet::Fleet;
use super::nemesis::Fault::{self, *};
use super::nemesis::Length::*;
use super::nemesis::Network::*;
use super::nemesis::Victim;
use super::providers::Mishap::*;
use super::providers::Providers;
use super::workload::{self, App, SLOTS, TENANTS};
use super::{BACKLOG, forgeries, hostile};
use crate::rig::*;

/// With no faults. It allows for a busy machine, and is far below what a shared breaker or full slots would cost.
const CALM_WAIT: Duration = Duration::from_secs(15);

/// Each fault, and how often it comes in a thousand. Those that take long are rare.
type Deck = &'static [(Fault, usize)];
const WORKERS: Deck = &[
    (Sigkill, 90),
    (Sigterm, 45),
    (Reload, 24),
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
    (Reload, 8),
    (Sigstop(Brief), 20),
    (Sigstop(PastTheLease), 4),
    (Postgres(Cut), 10),
    (Postgres(RepliesLost), 10),
    (Rabbitmq(Cut), 16),
    (Rabbitmq(Stalled(PastTheLease)), 2),
];
const SERVE: Deck = &[(Sigkill, 8), (Reload, 2), (Postgres(Cut), 4), (Postgres(RepliesLost), 6)];
const FLEET: Deck = &[(Upgrade, 4)];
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
    (Provider(HangsUpBeforeTaking), 84),
    (Provider(HangsUpAfterTaking), 120),
    (Provider(AnswersTooLate), 60),
    (Provider(AsksForARetry), 80),
];

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_promises_hold_under_every_fault() {
    let (postgres, rabbitmq) = tokio::join!(Server::new("postgres"), Server::new("rabbitmq"));
    let providers = Providers::start();
    let servers = Servers { postgres: postgres.servers.postgres.clone(), ..rabbitmq.servers.clone() };
    let rig = Rig::on(servers, &providers.config).await;
    // The worst default that a database can have.
    rig.sql(&format!("alter database {} set synchronous_commit = off", rig.name)).await;

    let (effects, faults) = (setting("FAULTS_EFFECTS").unwrap_or(8000), setting("FAULTS_COUNT").unwrap_or(1));
    let mut plan = Plan::new(&rig, &providers, effects, faults);
    plan.add_nodes("worker", 3, WORKERS).await;
    plan.add_nodes("relay", 2, RELAYS).await;
    plan.add_nodes("serve", 1, SERVE).await;
    plan.add(vec![Victim::Fleet], FLEET);
    plan.add(vec![Victim::Postgres(&postgres)], POSTGRES);
    plan.add(vec![Victim::Broker(&rabbitmq)], BROKER);
    plan.add(vec![Victim::Providers(&providers)], PROVIDERS);
    report(&plan.play().await).assert_clean();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn the_promises_hold_with_no_broker() {
    let (postgres, providers) = (Server::new("postgres").await, Providers::start());
    let servers = Servers { postgres: postgres.servers.postgres.clone(), ..Servers::shared() };
    let rig = Rig::on(servers, &providers.config).await;
    rig.sql(&format!("alter database {} set synchronous_commit = off", rig.name)).await;

    let (effects, faults) = (setting("FAULTS_EFFECTS").unwrap_or(3000), setting("FAULTS_COUNT").unwrap_or(1));
    let mut plan = Plan::new(&rig, &providers, effects, faults);
    let deck: Vec<_> = WORKERS.iter().copied().filter(|(fault, _)| !matches!(fault, Rabbitmq(_))).collect();
    // One leads and sends, and the other takes over.
    plan.add_nodes("run", 2, &deck).await;
    plan.add_nodes("serve", 1, SERVE).await;
    plan.add(vec![Victim::Fleet], FLEET);
    plan.add(vec![Victim::Postgres(&postgres)], POSTGRES);
    plan.add(vec![Victim::Providers(&providers)], PROVIDERS);
    report(&plan.play().await).assert_clean();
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

    let mut plan = Plan::new(&rig, &providers, 1000, 1000);
    plan.add_nodes("worker", 3, &[(Sigkill, 3)]).await;
    plan.add_nodes("relay", 1, &[]).await;
    plan.add(vec![Victim::Providers(&providers)], &[(Provider(HangsUpAfterTaking), 12)]);
    // The backlog would never drain.
    let has_duplicate = async || {
        let arrivals = &providers.inbox.lock().unwrap().arrivals;
        arrivals.iter().map(|it| (it.label.id, it.part)).collect::<HashSet<_>>().len() < arrivals.len()
    };
    let evidence = tokio::select! {
        evidence = plan.play() => evidence,
        () = until("a duplicate", has_duplicate) => Evidence::gather(&rig, &providers, Vec::new()).await,
    };
    let verdict = Verdict::of(&evidence);
    assert!(verdict.violations.contains_key(DUPLICATE), "{:?}", verdict.violations);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_hostile_tenant_holds_up_no_other_and_each_rule_catches_a_forgery() {
    let providers = Providers::start();
    let rig = Rig::new(&providers.config).await;
    let mut plan = Plan::new(&rig, &providers, 2000, 0);
    for role in ["worker", "relay", "serve"] {
        plan.add_nodes(role, 1, &[]).await;
    }
    let evidence = plan.play().await;
    report(&evidence).assert_clean();
    forgeries::assert_each_is_caught(&evidence);
}

/// An effect must not wait behind its own tenant's backlog through many faults: that would look like being held up.
/// So apps keep the backlog to what is sent between ten faults, within these bounds.
const MOST_BACKLOG: RangeInclusive<usize> = 1000..=10_000;
/// With no faults, it is what even a busy machine sends well within [`CALM_WAIT`].
const CALM_BACKLOG: usize = 300;
/// An app plays this many turns for each of an agent's, which cost more.
const TURNS_PER_AGENT_TURN: usize = 20;

fn setting<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

struct Plan<'a> {
    effects: usize,
    faults: usize,
    dice: Rng,
    fleet: Fleet<'a>,
    hands: Vec<(Victim<'a>, Vec<Fault>)>,
}

impl<'a> Plan<'a> {
    /// At least this many effects and faults, and each fault at least once.
    fn new(rig: &'a Rig, providers: &'a Providers, effects: usize, faults: usize) -> Self {
        let seed = setting("FAULTS_SEED").unwrap_or(1);
        println!("FAULTS_SEED={seed}");
        Self { effects, faults, dice: Rng::with_seed(seed), fleet: Fleet::new(rig, providers), hands: Vec::new() }
    }

    async fn add_nodes(&mut self, role: &'static str, count: usize, deck: &[(Fault, usize)]) {
        let mut victims = Vec::new();
        for _ in 0..count {
            victims.push(Victim::Node(self.fleet.add(role).await));
        }
        self.add(victims, deck);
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
    async fn play(self) -> Evidence {
        let Self { effects, faults, mut dice, fleet, hands } = self;
        let most_backlog = match faults {
            0 => CALM_BACKLOG,
            _ => (10 * effects / faults).clamp(*MOST_BACKLOG.start(), *MOST_BACKLOG.end()),
        };
        let (rig, providers) = (fleet.rig, fleet.providers);
        workload::install(rig).await;
        let (began, dealt, outages) =
            (Instant::now(), RefCell::new(BTreeMap::<_, usize>::new()), RefCell::new(Vec::new()));
        let (shares, backlog) = (hands.iter().map(|_| Cell::new(0.0)).collect::<Vec<_>>(), Cell::new(0));
        let delivered = || providers.arrivals() as f64 / effects as f64;

        let faults = join_all(hands.iter().zip(&shares).map(|((victim, hand), share)| {
            let (mut dice, dealt, outages, fleet) = (dice.fork(), &dealt, &outages, &fleet);
            async move {
                for (nth, fault) in hand.iter().enumerate() {
                    share.set((nth as f64 + dice.f64()) / hand.len() as f64);
                    keep_step(|| delivered() > share.get() * 0.95, providers).await;
                    let since = now();
                    victim.suffer(*fault, fleet, &mut dice).await;
                    outages.borrow_mut().extend(fault.is_outage().then(|| since..now()));
                    *dealt.borrow_mut().entry(format!("{fault:?}")).or_default() += 1;
                }
                share.set(f64::INFINITY);
            }
        }));
        let turns = effects.div_ceil(TENANTS * SLOTS);
        let mut apps = Vec::new();
        for tenant in 0..TENANTS {
            // A few more, for the turns that a crash takes with it.
            apps.push((App::new(rig, tenant, dice.fork()), turns + turns.div_ceil(50)));
            apps.push((App::new(rig, tenant, dice.fork()).into_agent(), (turns / TURNS_PER_AGENT_TURN).max(3)));
        }
        let apps = join_all(apps.into_iter().map(async |(mut app, turns)| {
            for turn in 0..turns {
                let slowest = || shares.iter().map(Cell::get).fold(f64::INFINITY, f64::min);
                let at = turn as f64 / turns as f64;
                keep_step(|| at <= slowest().min(delivered()) + 0.15 && backlog.get() < most_backlog, providers).await;
                backlog.update(|count| count + SLOTS);
                app.commit_a_turn().await;
            }
            app
        }));
        let others_end = async {
            let ended = tokio::join!(apps, async { (faults.await, providers.arrivals()).1 });
            println!(
                "{} faults in {:.0?}: {:#?}",
                dealt.borrow().values().sum::<usize>(),
                began.elapsed(),
                dealt.borrow()
            );
            // A report can let an effect go, and that effect can bring a report.
            let is_quiet = || providers.inbox.lock().unwrap().reports.are_all_taken();
            let (mut owner, deadline) = (rig.session("owner").await, Instant::now() + PATIENCE);
            while !(is_quiet() && owner.sql(BACKLOG).await == "0" && is_quiet()) && Instant::now() < deadline {
                sleep(Duration::from_millis(200)).await;
            }
            ended
        };
        let (apps, under_fire) = tokio::select! {
            ended = others_end => ended,
            never = hostile::run(rig) => match never {},
            never = watch(rig, &backlog) => match never {},
        };
        super::drain(rig).await;
        fleet.assert_well().await;

        let sum = |count: fn(&App) -> usize| apps.iter().map(count).sum::<usize>();
        println!("{} turns replayed, {} rolled back", sum(|app| app.replays), sum(|app| app.rollbacks));
        println!("{} parts arrived, {under_fire} of them before the last fault ended", providers.arrivals());
        println!("{}", providers.inbox.lock().unwrap());
        Evidence {
            editions: fleet.editions.take(),
            outages: outages.take(),
            // Faults make everybody wait, for a takeover or a restart.
            allowed_wait: if dealt.borrow().is_empty() { CALM_WAIT } else { PATIENCE },
            ..Evidence::gather(rig, providers, apps.into_iter().flat_map(|app| app.leaks).collect()).await
        }
    }
}

fn report(evidence: &Evidence) -> Verdict {
    let verdict = Verdict::of(evidence);
    println!("{} effects: {:?}", evidence.effects.len(), verdict.states);
    println!("parts in doubt: {} had not arrived, {} had", verdict.unknown[0], verdict.unknown[1]);
    println!("{} deliveries were kept", evidence.deliveries.len());
    println!("the longest wait beside the hostile tenant, less outages, was {:.1} s", verdict.longest_wait);
    println!("{} duplicates", verdict.violations.get(DUPLICATE).map_or(0, Vec::len));
    println!("{} violations in all", verdict.violations.values().map(Vec::len).sum::<usize>());
    verdict
}

/// Keeps `backlog` up to date while Postgres is up.
async fn watch(rig: &Rig, backlog: &Cell<usize>) -> Infallible {
    loop {
        if let Ok(mut owner) = Session::try_open(&rig.url("owner")).await {
            while let Ok(count) = owner.try_sql(BACKLOG).await {
                backlog.set(count.parse().unwrap());
                sleep(Duration::from_millis(500)).await;
            }
        }
        sleep(Duration::from_millis(200)).await;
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
