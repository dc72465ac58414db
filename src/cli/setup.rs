//! `migrate` and `grant`.

use anstream::{eprintln, println};
use anyhow::Result;
use clap::Args;

use crate::Engine;
use crate::db::roles;

pub const IDLE_POLICIES: &str = "SENDONCE_APP_DATABASE_URL is not set, so row-level security policies are idle; \
                                 the views and functions still keep tenants apart";

pub async fn migrate(engine: &Engine) -> Result<()> {
    engine.migrate().await?;
    let names: Vec<_> = engine.config().destinations.keys().map(String::as_str).collect();
    println!(
        "The schema is up to date. Destinations: {}.",
        if names.is_empty() { "none".into() } else { names.join(", ") }
    );
    if engine.config().app_database_url.is_none() {
        eprintln!("note: {IDLE_POLICIES}");
    }
    Ok(())
}

#[derive(Args)]
#[command(
    after_help = "Examples:\n  sendonce grant gateway --recover\n  sendonce grant acme_app --tenant acme\n  sendonce grant reporting --system"
)]
pub struct Grant {
    /// A role that exists. This grant replaces any earlier one
    role: String,
    /// Bind the role and its members to one tenant, whatever they set
    #[arg(long, conflicts_with_all = ["system", "recover"])]
    tenant: Option<String>,
    /// Let it read every tenant's effects, in sendonce.all_effects
    #[arg(long)]
    system: bool,
    /// Let it recover every tenant's turns
    #[arg(long)]
    recover: bool,
}

impl Grant {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let Self { role, tenant, system, recover } = self;
        let scope = tenant.as_ref().map_or("any tenant that it sets".into(), |tenant| format!("tenant {tenant} only"));
        roles::grant(&mut engine.owner("grant").await?, &role, &roles::Grant { tenant, system, recover }).await?;
        println!("{role} may now use sendonce for {scope}.");
        if system {
            println!("It may also read every tenant's effects.");
        }
        if recover {
            println!("It may also recover every tenant's turns.");
        }
        Ok(())
    }
}
