//! sendonce and its peers behind one interface, so that all get the same work.
//!
//! A peer is a program in benches/peers. `setup` prepares an empty database, and defines `bench_enqueue(n, token, body)`
//! and `bench_enqueue_many(bench_effect[])`. `work` sends to `RECEIVER_URL`, `CONCURRENCY` at a time, until it is killed.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use sqlx::AssertSqlSafe;
use tokio::process::Command;

use crate::drain::{SMTP, WEBHOOK};
use crate::install::{Install, Process, variable};
use crate::receiver::{Protocol, Receiver};

/// The arguments of `bench_enqueue`. The token says when the effect was made, and the message has about 500 bytes.
const EFFECT: &str =
    "n, 'born-' || (extract(epoch from clock_timestamp()) * 1e6)::bigint || '-', repeat('lorem ipsum ', 40)";
const PER_TRANSACTION: u64 = 1000;

#[derive(Clone, Copy, PartialEq)]
pub enum Contestant {
    Sendonce { tenants: u32, lanes: Option<u32> },
    River,
    Graphile,
    PgBoss,
}

pub const SENDONCE: Contestant = Contestant::Sendonce { tenants: 1, lanes: None };

/// A contestant with a database and a receiver of its own.
pub struct Entry {
    contestant: Contestant,
    concurrency: u32,
    pub install: Install,
    pub receiver: Receiver,
}

impl Contestant {
    pub async fn enter(self, protocol: Protocol, concurrency: u32) -> Result<Entry> {
        let (install, receiver) = (Install::empty().await?, Receiver::start(protocol)?);
        let shared = "create sequence bench_n; create table bench_turn (n bigint primary key);
                      create type bench_effect as (n bigint, token text, body text)";
        install.sql(shared).await?;
        let entry = Entry { contestant: self, concurrency, install, receiver };
        match self {
            Self::Sendonce { tenants, lanes } => entry.set_up_sendonce(tenants, lanes).await?,
            _ => ensure!(entry.peer("setup")?.status().await?.success(), "a peer's setup failed"),
        }
        Ok(entry)
    }
}

impl Entry {
    /// Commits a backlog on one connection, and gives the effects a second.
    pub async fn load(&self, count: u64) -> Result<f64> {
        let (mut db, began) = (self.install.connect("owner").await?, Instant::now());
        let batch = format!(
            "select bench_enqueue_many(array(select ({EFFECT})::bench_effect from generate_series($1, $2::bigint) n))"
        );
        for first in (1..=count).step_by(PER_TRANSACTION as usize) {
            let last = count.min(first + PER_TRANSACTION - 1);
            sqlx::query(AssertSqlSafe(&*batch)).bind(first as i64).bind(last as i64).execute(&mut db).await?;
        }
        let rate = count as f64 / began.elapsed().as_secs_f64();
        self.install.sql("vacuum analyze").await?;
        self.install.as_superuser("checkpoint").await?;
        Ok(rate)
    }

    /// Has 16 connections each commit a row of the app's and an effect, with these options of `pgbench`.
    /// Gives how many they committed.
    pub async fn produce(&self, options: &str) -> Result<u64> {
        let script = format!(
            "with turn as (insert into bench_turn values (nextval('bench_n')) returning n)
             select bench_enqueue({EFFECT}) from turn;"
        );
        let mut pgbench = Command::new("pgbench");
        pgbench.args(["-n", "-Mprepared", "-c16", "-f"]).arg(self.install.file("produce.sql", &script)?);
        let output = pgbench.args(options.split(' ')).arg(self.install.url("owner")).output().await?;
        ensure!(output.status.success(), "pgbench failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(self.install.number("select count(*) from bench_turn").await? as u64)
    }

    pub async fn work(&self) -> Result<Process> {
        match self.contestant {
            Contestant::Sendonce { .. } => self.install.spawn("run").await,
            _ => Process::of(self.peer("work")?.spawn()?, String::new()),
        }
    }

    async fn set_up_sendonce(&self, tenants: u32, lanes: Option<u32>) -> Result<()> {
        let Self { install, receiver, concurrency, .. } = self;
        let (settings, message) = match receiver.url.starts_with("smtp") {
            true => (SMTP, "jsonb_build_object('to', 'user@example.com', 'subject', token, 'text', body)"),
            false => (WEBHOOK, "jsonb_build_object('token', token, 'text', body)"),
        };
        let settings = format!("{settings}\nconcurrency = {concurrency}");
        install.configure(&crate::drain::destination("out", receiver, &settings)).await?;

        let mut arguments =
            vec![("turn", "n::text".into()), ("slot", "'reply'".into()), ("destination", "'out'".into())];
        arguments.extend([("message", message.into()), ("tenant", format!("'tenant-' || n % {tenants}"))]);
        arguments.extend(lanes.map(|lanes| ("lane", format!("'lane-' || n % {lanes}"))));
        let list = |pair: fn(&(&str, String)) -> String| arguments.iter().map(pair).collect::<Vec<_>>().join(", ");
        let functions = format!(
            "create function bench_enqueue(n bigint, token text, body text) returns void language plpgsql as $$
             begin perform sendonce.enqueue({}); end $$;
             create function bench_enqueue_many(batch bench_effect[]) returns void language sql as $$
             select count(*) from sendonce.enqueue_many((select jsonb_agg(jsonb_build_object({})) from unnest(batch))) $$",
            list(|(name, value)| format!("{name} => {value}")),
            list(|(name, value)| format!("'{name}', {value}")),
        );
        install.sql(&functions).await
    }

    fn peer(&self, verb: &str) -> Result<Command> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/peers/node/peers.js");
        let (program, words) = match self.contestant {
            Contestant::Graphile => ("BENCH_NODE", vec![script, "graphile-worker", verb]),
            Contestant::PgBoss => ("BENCH_NODE", vec![script, "pg-boss", verb]),
            _ => ("BENCH_RIVER", vec![verb]),
        };
        let authority = crate::receiver::authority().context("no certificate")?;
        let mut command = Command::new(variable(program)?);
        (command.args(words).kill_on_drop(true).stdout(Stdio::null()))
            .env("DATABASE_URL", self.install.url("owner"))
            .env("RECEIVER_URL", &self.receiver.url)
            .env("CONCURRENCY", self.concurrency.to_string())
            .env("SSL_CERT_FILE", &authority)
            .env("NODE_EXTRA_CA_CERTS", &authority);
        Ok(command)
    }
}
