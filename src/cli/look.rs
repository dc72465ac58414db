//! `list` and `show`.

use anstream::{eprintln, println};
use anyhow::{Context, Result};
use chrono::Utc;
use clap::Args;
use serde::Serialize;
use uuid::Uuid;

use super::filter::Filters;
use super::output::{BOLD, clip, plain, print_json, table, time};
use crate::brief::brief;
use crate::db::deliveries;
use crate::db::effects::{self, Attempt, Effect, Page, Visibility};
use crate::{Engine, State};

#[derive(Args)]
#[command(after_help = "Examples:
  sendonce list --state in_doubt
  sendonce list --tenant acme --turn order-7
  sendonce list --state failed --since 2h --json | jq -r '.[].error'")]
pub struct List {
    /// The most to list
    #[arg(long, short = 'L', default_value_t = 100, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    limit: u32,
    /// Print a JSON array
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filters: Filters,
}

impl List {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let mut db = engine.owner("list").await?;
        let Page { effects, next } =
            effects::list(&mut db, Visibility::All, &self.filters.into(), None, self.limit).await?;
        if self.json {
            print_json(&effects)?;
        } else if effects.is_empty() {
            eprintln!("No effects match.");
        } else {
            let rows = effects.into_iter().map(|row| {
                let age = brief((Utc::now() - row.created_at).to_std().unwrap_or_default());
                let [tenant, turn, slot, destination] =
                    [row.tenant, row.turn, row.slot, row.destination].map(|id| clip(&id, 36));
                let error = clip(&row.error.unwrap_or_default(), 60);
                [row.key.to_string(), row.state.to_string(), tenant, turn, slot, destination, age, error]
            });
            println!("{}", table(["KEY", "STATE", "TENANT", "TURN", "SLOT", "DESTINATION", "AGE", "ERROR"], rows));
        }
        if next.is_some() {
            eprintln!("These are the newest {}; --limit shows more.", self.limit);
        }
        Ok(())
    }
}

#[derive(Args)]
#[command(after_help = "Examples:
  sendonce show 4908b0be-a592-8478-94be-01268e3291bd
  sendonce show 4908b0be-a592-8478-94be-01268e3291bd --json | jq .message")]
pub struct Show {
    /// The effect's key, as in a mail's Message-ID or a webhook's webhook-id
    key: Uuid,
    /// Print JSON, with the whole message
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Shown {
    #[serde(flatten)]
    effect: Effect,
    timeline: Vec<Attempt>,
    deliveries: Vec<deliveries::Row>,
}

impl Show {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let mut db = engine.owner("show").await?;
        let effect = effects::get(&mut db, Visibility::All, self.key).await?;
        let effect = effect.with_context(|| format!("there is no effect {}", self.key))?;
        let timeline = effects::attempts(&mut db, Visibility::All, self.key).await?;
        let shown =
            Shown { effect, timeline, deliveries: deliveries::of(&mut db, Visibility::All, &[self.key]).await? };
        if self.json { print_json(&shown) } else { print(shown) }
    }
}

fn print(Shown { effect: Effect { row, message }, timeline, deliveries }: Shown) -> Result<()> {
    let fields = [
        ("key", Some(row.key.to_string())),
        ("state", Some(row.state.to_string())),
        ("error", row.error),
        ("tenant", Some(row.tenant)),
        ("turn", Some(row.turn)),
        ("slot", Some(row.slot)),
        ("destination", Some(row.destination)),
        ("lane", row.lane),
        ("priority", Some(row.priority)),
        ("attempts", Some(row.attempts.to_string())),
        ("created", Some(time(row.created_at))),
        ("send at", row.send_at.map(time)),
        ("expires", row.expires_at.map(time)),
        ("next attempt", row.next_attempt_at.map(time)),
        ("finished", row.finished_at.map(time)),
        ("receipt", row.receipt.map(|receipt| receipt.to_string())),
        ("message", Some(message.map_or("(erased)".into(), |message| clip(message.get(), 2000)))),
    ];
    for (name, value) in fields {
        if let Some(value) = value {
            println!("{BOLD}{name:13}{BOLD:#}{}", plain(&value));
        }
    }

    if let Some(parts) = row.parts.filter(|parts| parts.len() > 1) {
        let rows = parts.0.into_iter().map(|part| {
            let detail = part.error.or(part.receipt.map(|receipt| receipt.to_string()));
            [part.name, part.state.to_string(), detail.unwrap_or_default()]
        });
        println!("\n{}", table(["PART", "STATE", "DETAIL"], rows));
    }
    if !timeline.is_empty() {
        let rows = timeline.into_iter().map(|Attempt { at, event, part, detail, receipt, actor }| {
            let detail = detail.or(receipt.map(|receipt| receipt.to_string())).or(actor.map(|by| format!("by {by}")));
            [time(at), event, part.unwrap_or_default(), detail.unwrap_or_default()]
        });
        println!("\n{}", table(["TIME", "EVENT", "PART", "DETAIL"], rows));
    }
    if !deliveries.is_empty() {
        let rows = deliveries.into_iter().map(|deliveries::Row { at, status, recipient, part, detail, .. }| {
            [time(at), status.to_string(), part.or(recipient).unwrap_or_default(), detail.unwrap_or_default()]
        });
        println!("\n{}", table(["TIME", "DELIVERY", "PART", "DETAIL"], rows));
    }
    match row.state {
        State::InDoubt => {
            eprintln!("\nIt may have arrived. Settle it: sendonce resolve {} --sent|--resend|--dismiss", row.key)
        }
        State::Failed => eprintln!("\nTo send the parts that nobody got: sendonce retry {}", row.key),
        State::AwaitingApproval => eprintln!("\nTo let it go: sendonce approve {}", row.key),
        _ => {}
    }
    Ok(())
}
