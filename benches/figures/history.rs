//! What a long history costs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tokio::process::Command;

use crate::client::Client;
use crate::drain::{Drain, ROUNDS, SMTP, WEBHOOK, backlog, destination, race};
use crate::enqueue::{Way, apps, round};
use crate::fill::Fill;
use crate::install::Install;
use crate::measure::{Goal, Quiet, Samples, compare, milliseconds_since, report, report_slowest};
use crate::receiver::{Protocol, Receiver};

const ROUND: u64 = 50_000;
const PROMPT: Goal = Goal::AtMost(200.0);
const BYTES_A_KEY: &str =
    "select (pg_total_relation_size('sendonce.ledger') + pg_total_relation_size('sendonce.outcomes')
                                   + pg_total_relation_size('sendonce.events')) / count(*) from sendonce.ledger";

pub async fn ten_million() -> Result<()> {
    let mut old = Drain::webhooks().await?;
    let mut psql = Command::new("psql");
    psql.args(["--quiet", "--output", "/dev/null", "-v", "effects=10000000", "-v", "waiting=1000000"]);
    ensure!(
        psql.args(["-f", "benches/data/history.sql", &old.install.url("owner")]).status().await?.success(),
        "psql failed"
    );
    old.install.sql("do $$ begin while sendonce.fill_indexes() loop commit; end loop; end $$").await?;
    // Its million keep waiting: a relay would fail them if their destinations were not in the file.
    let mail = destination("history-mail", &Receiver::start(Protocol::Smtp)?, SMTP);
    let crm = destination("history-crm", &old.receiver, WEBHOOK);
    old.install.configure(&format!("{}{mail}{crm}", old.config)).await?;
    old.install.sql("update sendonce.destinations set paused_at = now() where name <> 'out'").await?;
    old = old.with(backlog(ROUND)).await?;
    let mut new = Drain::webhooks().await?.with(backlog(ROUND)).await?;

    race(vec![&mut new, &mut old], ROUND).await?;
    compare("drain with 10,000,000 keys against none", &old.rates, &new.rates, Goal::AtLeast(0.8));
    answers(&old).await?;
    enqueueing(&old.install, &new.install).await?;
    new.finish().await?;
    old.finish().await
}

async fn enqueueing(old: &Install, new: &Install) -> Result<()> {
    let mut sides = [(apps(old).await?, Samples::default()), (apps(new).await?, Samples::default())];
    let _quiet = Quiet::begin().await?;
    for _ in 0..ROUNDS {
        for (apps, rates) in &mut sides {
            rates.0.push(round(apps, Way::Sql).await?.1);
        }
    }
    compare("enqueue with 10,000,000 keys against none", &sides[0].1, &sides[1].1, Goal::AtLeast(0.8));
    Ok(())
}

/// Times what an operator asks of a running install. Tenant t0 has half of everything.
async fn answers(Drain { install, .. }: &Drain) -> Result<()> {
    let token = install.run("token create --operator --scope read,resolve,approve").await?;
    let key = "select key::text from sendonce.ledger where tenant = 't0' order by id limit 1";
    let key: String = sqlx::query_scalar(key).fetch_one(&mut install.connect("owner").await?).await?;
    install.sql("update sendonce.destinations set paused_at = now() where name = 'out'").await?;
    let process = install.spawn("run").await?;
    let _quiet = Quiet::begin().await?;
    let mut client = Client::connect(&process.address, &token).await?;

    let pages = [
        ("overview of all tenants", "/".into()),
        ("overview", "/?tenant=t0".into()),
        ("newest effects", "/effects?tenant=t0".into()),
        ("search by turn", "/effects?tenant=t0&turn=turn-2000000".into()),
        ("search for sent", "/effects?tenant=t0&state=sent".into()),
        ("search for pending", "/effects?tenant=t0&state=pending".into()),
        ("search for sending, of which there is none", "/effects?tenant=t0&state=sending".into()),
        ("search by a destination it never used", "/effects?tenant=t0&destination=out".into()),
        ("search by a rare destination", "/effects?tenant=t0&destination=history-rare".into()),
        ("the same among all tenants", "/effects?destination=history-rare".into()),
        ("search by a common destination among all tenants", "/effects?destination=history-crm".into()),
        ("search by recipient", "/effects?tenant=t0&to=user8@example.com".into()),
        ("in doubt", "/inbox/in_doubt?tenant=t0".into()),
        ("failed", "/inbox/failed?tenant=t0".into()),
        ("awaiting approval", "/inbox/awaiting_approval?tenant=t0".into()),
        ("one effect", format!("/effects/{key}?tenant=t0")),
    ];
    for (what, path) in pages {
        time(&format!("console: {what}"), Duration::ZERO, async || client.get(&path).await).await?;
    }
    time("sendonce status", Duration::ZERO, async || install.run("status").await).await?;
    // A scrape's figures are kept for a second, or for ten times as long as they took.
    time("a scrape", Duration::from_secs(2), async || client.get("/metrics").await).await?;
    process.stop().await
}

async fn time(what: &str, pause: Duration, mut ask: impl AsyncFnMut() -> Result<String>) -> Result<()> {
    let mut times = Samples::default();
    for _ in 0..3 {
        tokio::time::sleep(pause).await;
        let began = Instant::now();
        ask().await?;
        times.0.push(milliseconds_since(began));
    }
    report_slowest(what, &times, PROMPT);
    Ok(())
}

pub async fn erased() -> Result<()> {
    const COUNT: u64 = 100_000;
    let mut drain = Drain::webhooks().await?.with(Fill::of(COUNT)).await?;
    drain.round(COUNT).await?;
    let install = &drain.install;
    report("kept a key, with its message", install.number(BYTES_A_KEY).await?, "bytes", Goal::None, "");
    while install.number("select sendonce.erase_old('0')").await? > 0.0 {}
    ensure!(install.number("select count(message) from sendonce.ledger").await? == 0.0, "messages are left");
    for (what, vacuum) in [("after erasure and vacuum", "vacuum"), ("after erasure and vacuum full", "vacuum full")] {
        install.sql(&format!("{vacuum} sendonce.ledger, sendonce.outcomes, sendonce.events")).await?;
        report(what, install.number(BYTES_A_KEY).await?, "bytes", Goal::None, "");
    }
    drain.finish().await
}
