//! `status`: what is where, and why it waits.

use std::process::ExitCode;

use anstream::println;
use anyhow::Result;
use clap::Args;
use serde::Serialize;

use super::output::{BAD, WARN, clip, count, plain, print_json, table};
use crate::brief::brief;
use crate::db::status::{self, Audience, Why};
use crate::{Engine, State};

#[derive(Args)]
#[command(after_help = "Examples:
  sendonce status
  sendonce status --tenant acme --json | jq .counts
  sendonce status --check > /dev/null || echo 'sendonce needs you'")]
pub struct Status {
    /// Only this tenant's effects
    #[arg(long)]
    tenant: Option<String>,
    /// Exit 1 if anything is in doubt, a destination is broken, or nothing can be sent
    #[arg(long)]
    check: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Overview {
    #[serde(flatten)]
    status: status::Status,
    problems: Vec<String>,
    dry_run: Option<String>,
}

impl Status {
    pub async fn run(self, engine: &Engine) -> Result<ExitCode> {
        let status = status::read(&mut engine.owner("status").await?, Audience::Owner(self.tenant.as_deref())).await?;
        let report = Overview { problems: status.problems(), status, dry_run: engine.config().dry_run_notice() };
        match self.json {
            true => print_json(&report)?,
            false => print(&report),
        }
        Ok(if self.check && !report.problems.is_empty() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
    }
}

fn print(Overview { status, problems, dry_run }: &Overview) {
    let counts = State::ALL.map(|state| [state.to_string(), status.counts.of(state).to_string()]);
    println!("{}\n", table(["STATE", "EFFECTS"], counts));

    // Tenants' own destinations may be thousands.
    let (shown, idle): (Vec<_>, Vec<_>) = status.destinations.iter().partition(|destination| {
        destination.tenant.is_none() || destination.why != Why::Idle || destination.counts.of(State::InDoubt) > 0
    });
    let rows = shown.into_iter().map(|it| {
        let error = it.error.as_ref().map(|error| format!(" ({})", clip(error, 200))).unwrap_or_default();
        let oldest = it.due_since.map_or("-".into(), |since| brief(status.age(since)));
        let [due, later, doubt] = [it.due, it.later(), it.counts.of(State::InDoubt)].map(|n| n.to_string());
        [it.label(), it.kind.clone(), due, oldest, later, doubt, format!("{}{error}", it.explanation)]
    });
    println!("{}\n", table(["DESTINATION", "KIND", "DUE", "OLDEST", "LATER", "IN DOUBT", "WHY"], rows));
    if !idle.is_empty() {
        println!("Not shown: {} of tenants' own.", count(idle.len(), "idle destination"));
    }

    let sent: i64 = status.throughput.iter().map(|minute| minute.sent).sum();
    println!(
        "{} and {} running; {sent} sent in the last hour.",
        count(status.relays, "relay"),
        count(status.workers, "worker")
    );
    if let Some(at) = status.counted_at {
        println!("The queue is long, so unfinished effects are as counted {} ago.", brief(status.age(at)));
    }
    if let Some(age) = status.oldest_snapshot_at.map(|at| status.age(at)).filter(|age| age.as_secs() >= 60) {
        println!("A database snapshot has been open for {}, which holds back vacuum.", brief(age));
    }
    if let Some(notice) = dry_run {
        println!("{WARN}note:{WARN:#} {}", plain(notice));
    }
    for problem in problems {
        println!("{BAD}problem:{BAD:#} {}", plain(problem));
    }
}
