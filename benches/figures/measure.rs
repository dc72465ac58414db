//! Taking turns with other work on the machine, and printing figures beside their goals.

use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::process::{Child, Command};

pub const MB: f64 = 1e6;

/// Held during timed parts. If `BENCH_LOCK` is set, `$BENCH_LOCK cat` runs for as long as this lives.
pub struct Quiet {
    holder: Option<Child>,
    since: Instant,
}

impl Quiet {
    pub async fn begin() -> Result<Self> {
        let mut holder = None;
        if let Ok(lock) = std::env::var("BENCH_LOCK") {
            let mut shell = Command::new("sh");
            shell.args(["-c", &format!("{lock} cat")]).stdin(Stdio::piped()).stdout(Stdio::piped());
            let cat = holder.insert(shell.spawn()?);
            cat.stdin.as_mut().context("no pipe")?.write_u8(0).await?;
            cat.stdout.as_mut().context("no pipe")?.read_u8().await.context("BENCH_LOCK ran no command")?;
        }
        Ok(Self { holder, since: Instant::now() })
    }

    /// Lets others have a turn, if this one has been long.
    pub async fn share(&mut self) -> Result<()> {
        if self.since.elapsed() > Duration::from_secs(40) {
            self.holder = None;
            *self = Self::begin().await?;
        }
        Ok(())
    }
}

/// One measurement, repeated.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

impl Samples {
    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[sorted.len() * percent / 100]
    }

    pub fn least(&self) -> f64 {
        self.0.iter().copied().fold(f64::INFINITY, f64::min)
    }

    pub fn most(&self) -> f64 {
        self.0.iter().copied().fold(0.0, f64::max)
    }
}

pub fn milliseconds_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1e3
}

#[derive(Clone, Copy)]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
    None,
}

pub fn report(what: &str, value: f64, unit: &str, goal: Goal, detail: &str) {
    let verdict = |met| if met { "met" } else { "MISSED" };
    let goal = match goal {
        Goal::AtLeast(least) => format!(">= {least} {}", verdict(value >= least)),
        Goal::AtMost(most) => format!("<= {most} {}", verdict(value <= most)),
        Goal::None => String::new(),
    };
    let decimals = if value < 10.0 { 2 } else { 0 };
    println!("  {what:<52}{value:>8.decimals$} {unit:<6}{goal:<16}{detail}");
}

/// Reports the median of the rounds' ratios, since a machine's speed drifts less within a round than between two.
pub fn compare(what: &str, rates: &Samples, base: &Samples, goal: Goal) {
    compare_in("/s", what, rates, base, goal);
}

pub fn compare_in(unit: &str, what: &str, rates: &Samples, base: &Samples, goal: Goal) {
    let ratios: Samples = rates.0.iter().zip(&base.0).map(|(rate, base)| rate / base).collect();
    let (least, most) = (ratios.least(), ratios.most());
    let (ours, theirs) = (rates.median(), base.median());
    let decimals = if ours < 100.0 { 2 } else { 0 };
    let detail = format!("{least:.2} to {most:.2}; {ours:.decimals$}{unit} against {theirs:.decimals$}{unit}");
    report(what, ratios.median(), "x", goal, &detail);
}

/// Reports the slowest of several times.
pub fn report_slowest(what: &str, times: &Samples, goal: Goal) {
    report(what, times.most(), "ms", goal, &format!("slowest of {}; median {:.1}", times.0.len(), times.median()));
}
