//! Sending backlogs side by side.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::client::Client;
use crate::fill::Fill;
use crate::install::Install;
use crate::measure::{Quiet, Samples, milliseconds_since};
use crate::receiver::{Protocol, Receiver};

pub const CONCURRENCY: u32 = 64;
pub const ROUNDS: u64 = 5;
pub const WEBHOOK: &str =
    "kind = 'webhook'\nsecret = 'whsec_c2VuZG9uY2UtYmVuY2htYXJrLXNpZ25pbmcta2V5'\ndedupe_window = '0s'";
pub const SMTP: &str = "kind = 'smtp'\nfrom = 'no-reply@acme.example'";

pub const fn replying(body: &'static str) -> Protocol {
    Protocol::Http { body, delay: Duration::ZERO }
}

/// A destination's section of the configuration file.
pub fn destination(name: &str, receiver: &Receiver, settings: &str) -> String {
    format!("[destinations.{name}]\nurl = '{}'\n{settings}\n", receiver.url)
}

/// A backlog that lasts for all rounds of `count`. A process sends a little more while it stops.
pub const fn backlog(count: u64) -> Fill {
    Fill::of(ROUNDS * (count + 4000))
}

/// An install whose destination `out` leads to a receiver, and what its rounds have measured.
pub struct Drain {
    pub install: Install,
    pub receiver: Receiver,
    pub config: String,
    pub scrape_every: Option<Duration>,
    pub rates: Samples,
    pub peak_memory_mb: Samples,
    /// From the process's start to the first arrival.
    pub first_ms: Samples,
}

impl Drain {
    pub async fn webhooks() -> Result<Self> {
        Self::new(replying(""), WEBHOOK, CONCURRENCY).await
    }

    pub async fn new(protocol: Protocol, settings: &str, concurrency: u32) -> Result<Self> {
        let receiver = Receiver::start(protocol)?;
        let config = destination("out", &receiver, &format!("{settings}\nconcurrency = {concurrency}"));
        let install = Install::new(&config).await?;
        let (rates, peak_memory_mb, first_ms) = Default::default();
        Ok(Self { install, receiver, config, scrape_every: None, rates, peak_memory_mb, first_ms })
    }

    pub async fn with(self, fill: Fill) -> Result<Self> {
        fill.add_to(&self.install).await?;
        Ok(self)
    }

    /// Runs a new process until `count` messages have arrived. The first tenth warms it up, and is not timed.
    pub async fn round(&mut self, count: u64) -> Result<()> {
        let (arrived, started) = (&self.receiver.messages, Instant::now());
        let before = arrived.get();
        let process = self.install.spawn("run").await?;
        let timing = async {
            arrived.reach(before + 1).await?;
            self.first_ms.0.push(milliseconds_since(started));
            arrived.reach(before + count / 10).await?;
            let (warm, since) = (arrived.get(), Instant::now());
            arrived.reach(before + count).await?;
            anyhow::Ok((arrived.get() - warm) as f64 / since.elapsed().as_secs_f64())
        };
        let rate = tokio::select! {
            rate = timing => rate?,
            error = scrape(&process.address, self.scrape_every) => error?,
        };
        self.rates.0.push(rate);
        self.peak_memory_mb.0.push(process.peak_memory_mb()?);
        process.stop().await
    }

    /// Requires that what arrived is what the ledger calls sent, and removes the install.
    pub async fn finish(self) -> Result<()> {
        let sent = "select count(*) from sendonce.outcomes o join sendonce.destinations d on d.id = o.destination
                    where d.name = 'out' and o.state = 'sent'";
        let (sent, arrived) =
            (self.install.number(sent).await?, self.receiver.messages.get() + self.receiver.probes.get());
        ensure!(sent == arrived as f64, "{arrived} messages arrived, but {sent} effects are sent");
        self.install.remove().await
    }
}

/// Gives each drain its rounds, in turn.
pub async fn race(mut drains: Vec<&mut Drain>, count: u64) -> Result<()> {
    let mut quiet = Quiet::begin().await?;
    for _ in 0..ROUNDS {
        quiet.share().await?;
        for drain in &mut drains {
            drain.round(count).await?;
        }
        drains.reverse();
    }
    Ok(())
}

/// Ends only with an error.
async fn scrape<T>(address: &str, every: Option<Duration>) -> Result<T> {
    let Some(every) = every else { return std::future::pending().await };
    let mut client = Client::connect(address, "").await?;
    loop {
        client.get("/metrics").await?;
        tokio::time::sleep(every).await;
    }
}
