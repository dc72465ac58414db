//! sendonce beside River, graphile-worker and pg-boss. In each round, every contestant does the same work in turn.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::contestant::Contestant::{self, Graphile, PgBoss, River, Sendonce};
use crate::contestant::SENDONCE;
use crate::drain::replying;
use crate::measure::{Goal, Quiet, Samples, compare, compare_in, report};
use crate::receiver::Protocol;

const ROUNDS: usize = 3;
const SECONDS: u32 = 8;

/// One contestant's rounds with a backlog.
#[derive(Default)]
struct Drained {
    loaded: Samples,
    sent: Samples,
    memory_mb: Samples,
}

async fn drain<const N: usize>(
    contestants: [Contestant; N],
    protocol: Protocol,
    concurrency: u32,
    count: u64,
) -> Result<[Drained; N]> {
    let mut all = [(); N].map(|()| Drained::default());
    for _ in 0..ROUNDS {
        let _quiet = Quiet::begin().await?;
        for (contestant, drained) in contestants.iter().zip(&mut all) {
            let entry = contestant.enter(protocol, concurrency).await?;
            drained.loaded.0.push(entry.load(count).await?);
            let (process, arrived) = (entry.work().await?, &entry.receiver.messages);
            // The first and the last tenth are not timed.
            arrived.reach(count / 10).await?;
            let (before, began) = (arrived.get(), Instant::now());
            arrived.reach(count - count / 10).await?;
            drained.sent.0.push((arrived.get() - before) as f64 / began.elapsed().as_secs_f64());
            arrived.reach(count).await?;
            drained.memory_mb.0.push(process.peak_memory_mb()?);
            drop(process);
            ensure!(arrived.get() == count, "{} of {count} messages arrived", arrived.get());
            entry.install.remove().await?;
        }
    }
    Ok(all)
}

/// In each round, the faster of two.
fn faster(one: &Drained, other: &Drained) -> Samples {
    one.sent.0.iter().zip(&other.sent.0).map(|(one, other)| one.max(*other)).collect()
}

pub async fn backlogs() -> Result<()> {
    let spread = Sendonce { tenants: 1000, lanes: Some(10_000) };
    let [ours, spread, river, graphile] =
        drain([SENDONCE, spread, River, Graphile], replying(""), 256, 100_000).await?;
    compare("webhooks against River", &ours.sent, &river.sent, Goal::AtLeast(2.0));
    compare("webhooks against graphile-worker", &ours.sent, &graphile.sent, Goal::AtLeast(2.0));
    let others = format!("River {:.0}, graphile-worker {:.0}", river.memory_mb.median(), graphile.memory_mb.median());
    report("memory meanwhile", ours.memory_mb.median(), "MB", Goal::AtMost(64.0), &others);
    compare(
        "1,000 tenants, 10,000 lanes, against the faster",
        &spread.sent,
        &faster(&river, &graphile),
        Goal::AtLeast(2.0),
    );
    compare("bulk enqueue against graphile-worker", &ours.loaded, &graphile.loaded, Goal::AtLeast(0.8));
    compare("bulk enqueue against River's bare insert", &ours.loaded, &river.loaded, Goal::None);

    let [ours, river, graphile] = drain([SENDONCE, River, Graphile], Protocol::Https, 256, 100_000).await?;
    compare("webhooks over HTTPS against the faster", &ours.sent, &faster(&river, &graphile), Goal::AtLeast(2.0));
    let [ours, river] = drain([SENDONCE, River], Protocol::Smtp, 64, 30_000).await?;
    compare("mail against River", &ours.sent, &river.sent, Goal::AtLeast(2.5));
    Ok(())
}

pub async fn commits() -> Result<()> {
    let mut rates = [(); 3].map(|()| Samples::default());
    for _ in 0..ROUNDS {
        let _quiet = Quiet::begin().await?;
        for (contestant, rates) in [SENDONCE, PgBoss, River].iter().zip(&mut rates) {
            let entry = contestant.enter(replying(""), 256).await?;
            rates.0.push(entry.produce(&format!("-T{SECONDS}")).await? as f64 / f64::from(SECONDS));
            entry.install.remove().await?;
        }
    }
    let [ours, boss, river] = &rates;
    compare("enqueue against pg-boss", ours, boss, Goal::AtLeast(1.0));
    compare("enqueue against River's bare insert", ours, river, Goal::None);
    Ok(())
}

pub async fn latency() -> Result<()> {
    let mut times = [(); 3].map(|()| (Samples::default(), Samples::default()));
    for _ in 0..ROUNDS {
        let _quiet = Quiet::begin().await?;
        for (contestant, (medians, tails)) in [SENDONCE, Graphile, River].iter().zip(&mut times) {
            let entry = contestant.enter(replying(""), 256).await?;
            let process = entry.work().await?;
            tokio::time::sleep(Duration::from_secs(3)).await;
            let committed = entry.produce(&format!("-T{SECONDS} -R200")).await?;
            entry.receiver.messages.reach(committed).await?;
            let ages = entry.receiver.messages.ages_ms();
            medians.0.push(ages.median());
            tails.0.push(ages.percentile(99));
            drop(process);
            entry.install.remove().await?;
        }
    }
    let [ours, graphile, river] = &times;
    compare_in(" ms", "enqueue to arrival, p50, against graphile-worker", &ours.0, &graphile.0, Goal::AtMost(1.25));
    compare_in(" ms", "enqueue to arrival, p99, against River", &ours.1, &river.1, Goal::AtMost(1.0));
    Ok(())
}
