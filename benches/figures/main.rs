//! The project's benchmark. `scripts/bench` starts the servers and runs this; docs/benchmarks.md has the results.

mod client;
mod contestant;
mod crowd;
mod distant;
mod drain;
mod enqueue;
mod fill;
mod history;
mod install;
mod kinds;
mod measure;
mod peers;
mod receiver;
mod steady;
mod streams;

use anyhow::{Context, Result};
use futures_util::future::LocalBoxFuture;

type Scenario = (&'static str, fn() -> LocalBoxFuture<'static, Result<()>>);

const SCENARIOS: &[Scenario] = &[
    ("backlogs", || Box::pin(peers::backlogs())),
    ("commits", || Box::pin(peers::commits())),
    ("latency", || Box::pin(peers::latency())),
    ("distant", || Box::pin(distant::distant())),
    ("fairness", || Box::pin(crowd::fairness())),
    ("million", || Box::pin(crowd::million())),
    ("tenants", || Box::pin(crowd::tenants())),
    ("kinds", || Box::pin(kinds::drains())),
    ("render", || Box::pin(kinds::rendering())),
    ("enqueue", || Box::pin(enqueue::interfaces())),
    ("history", || Box::pin(history::ten_million())),
    ("erased", || Box::pin(history::erased())),
    ("scrape", || Box::pin(steady::scraped())),
    ("slow", || Box::pin(steady::slow_replies())),
    ("idle", || Box::pin(steady::idle())),
    ("streams", || Box::pin(streams::thousand())),
    ("soak", || Box::pin(steady::soak())),
];

// One thread, so that the load and the receivers leave the most for what is measured.
#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let find = |name: String| {
        let names: Vec<_> = SCENARIOS.iter().map(|(name, _)| *name).collect();
        let scenario = SCENARIOS.iter().find(|(known, _)| *known == name);
        scenario.with_context(|| format!("unknown scenario `{name}`: expected {}", names.join(", ")))
    };
    // Cargo adds `--bench`.
    let mut chosen = std::env::args().skip(1).filter(|word| word != "--bench").map(find).collect::<Result<Vec<_>>>()?;
    if chosen.is_empty() {
        chosen.extend(SCENARIOS);
    }
    for (name, run) in chosen {
        println!("\n{name}");
        run().await.with_context(|| format!("in scenario `{name}`"))?;
    }
    Ok(())
}
