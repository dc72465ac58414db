//! What a thousand streamed replies cost the queue, and other messages.

use std::cell::Cell;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::future::try_join_all;
use sendonce::{Chat, Effect};
use sqlx::PgConnection;
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::drain::{Drain, ROUNDS};
use crate::install::Install;
use crate::measure::{Goal, MB, Quiet, Samples, milliseconds_since, report};
use crate::receiver::{PROBE, Protocol};

const STREAMS: usize = 1000;
const DRAFT_EVERY: Duration = Duration::from_millis(100);
const CONNECTIONS: usize = 4;
const PROBES: usize = 40;
/// A hosted provider takes at least this long to answer.
const REPLY: Duration = Duration::from_millis(50);

pub async fn thousand() -> Result<()> {
    let provider = Protocol::Http { body: r#"{"ok":true,"result":{"message_id":1,"chat":{"id":1}}}"#, delay: REPLY };
    let drain = Drain::new(provider, "kind = 'telegram'\ntoken = '1:bench'\nrate = '300/s'", 16).await?;
    let install = &drain.install;
    let _quiet = Quiet::begin().await?;
    let process = install.spawn("run").await?;
    let mut app = install.connect("app").await?;
    for stream in 0..STREAMS {
        sendonce::stream(&mut app, &draft(stream, 0)).await?;
    }
    drain.receiver.messages.reach(STREAMS as u64).await?;

    let [mut alone, mut beside, mut drafts, mut edits, mut rows, mut bytes]: [Samples; 6] = Default::default();
    let written = Cell::new(0);
    for _ in 0..ROUNDS {
        // Resting streams have nothing to show.
        install
            .sql("update sendonce.streams s set shown = d.written_at from sendonce.drafts d where d.key = s.key")
            .await?;
        alone.0.push(probes(&mut app, &drain).await?);
        let (began, drafts_before, edits_before) = (Instant::now(), written.get(), drain.receiver.messages.get());
        tokio::select! {
            time = probes(&mut app, &drain) => beside.0.push(time?),
            failure = try_join_all((0..CONNECTIONS).map(|nth| write_drafts(install, nth, &written))) => drop(failure?),
        }
        drafts.0.push((written.get() - drafts_before) as f64 / began.elapsed().as_secs_f64());
        edits.0.push((drain.receiver.messages.get() - edits_before) as f64 / began.elapsed().as_secs_f64());
        rows.0.push(install.number("select count(*) from sendonce.queue where draft").await?);
        bytes.0.push(install.number("select pg_total_relation_size('sendonce.queue')").await? / MB);
    }
    report("drafts written", drafts.median(), "/s", Goal::AtLeast(9500.0), "");
    report("edits sent", edits.median(), "/s", Goal::None, "");
    report("rows in the queue, at most", rows.most(), "", Goal::AtMost(STREAMS as f64), &format!("{:.2?} MB", bytes.0));
    let (alone, beside) = (alone.median(), beside.median());
    let detail = format!("{beside:.1} ms against {alone:.1} ms, until it arrives");
    report("another message, beside the streams against alone", beside / alone, "x", Goal::AtMost(1.1), &detail);
    let answered = |time: f64| time + REPLY.as_secs_f64() * 1e3;
    report("the same, until it is answered", answered(beside) / answered(alone), "x", Goal::AtMost(1.1), "");

    for stream in 0..STREAMS {
        sendonce::enqueue(&mut app, &draft(stream, usize::MAX)).await?;
    }
    let began = Instant::now();
    while install.number("select count(*) from sendonce.queue").await? > 0.0 {
        ensure!(began.elapsed() < Duration::from_secs(60), "the final texts did not go");
        sleep(DRAFT_EVERY).await;
    }
    report(
        "events left",
        install.number("select count(*) from sendonce.events").await?,
        "",
        Goal::None,
        "one for each final text",
    );
    process.stop().await?;
    drain.install.remove().await
}

/// A text of 40 to 800 bytes.
fn draft(stream: usize, number: usize) -> Effect {
    let text = format!("{number} {}", "The answer grows by a few words at once. ".repeat(1 + number / STREAMS % 20));
    Effect::new(format!("turn-{stream}"), "reply", "out", Chat::markdown(stream + 1, text)).tenant("writer")
}

/// Gives one connection's share of the streams a new draft each, ten times a second, until it is dropped.
async fn write_drafts(install: &Install, nth: usize, written: &Cell<usize>) -> Result<()> {
    let mut app = install.connect("app").await?;
    let mut ticks = interval(DRAFT_EVERY);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        for stream in (nth..STREAMS).step_by(CONNECTIONS) {
            written.set(written.get() + 1);
            sendonce::stream(&mut app, &draft(stream, written.get())).await?;
        }
    }
}

/// The median of the milliseconds from enqueueing another tenant's message at the same destination until it arrives.
async fn probes(app: &mut PgConnection, drain: &Drain) -> Result<f64> {
    let mut times = Samples::default();
    for _ in 0..PROBES {
        // Out of step with the drafts.
        sleep(DRAFT_EVERY.mul_f64(1.37)).await;
        let number = drain.receiver.probes.get() + 1;
        let message = Chat::plain(format!("-{number}"), PROBE.trim_matches('"'));
        let began = Instant::now();
        sendonce::enqueue(&mut *app, &Effect::new(format!("turn-{number}"), "reply", "out", message).tenant("other"))
            .await?;
        drain.receiver.probes.reach(number).await?;
        times.0.push(milliseconds_since(began));
    }
    Ok(times.median())
}
