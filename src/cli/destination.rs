//! `destination set`, `change`, `list`, `remove` and `reseal`.

use std::path::{Path, PathBuf};

use anstream::println;
use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Map, Value};
use sqlx::Connection;

use super::output::{self, print_json};
use crate::Engine;
use crate::config::{sources, text};
use crate::db::destinations::{self, Manager};

#[derive(Subcommand)]
pub enum Destination {
    /// Create or replace a tenant's own destination
    #[command(
        after_help = "Examples:\n  sendonce destination set bot --tenant acme --file bot.toml\n  sendonce destination set mail --tenant acme kind=smtp url=smtps://smtp.acme.example from=hi@acme.example"
    )]
    Set(Given),
    /// Change some settings of a tenant's own destination, and keep the others
    #[command(after_help = "Examples:\n  sendonce destination change crm --tenant acme rate=5/s headers.X-Old=")]
    Change(Given),
    /// List destinations, with the host and path of tenants' own
    List {
        /// Only this tenant's own
        #[arg(long)]
        tenant: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove a destination. Its unfinished effects fail
    Remove {
        /// The destination's name
        name: String,
        /// Whose it is. Without this, a shared destination that has left the configuration
        #[arg(long)]
        tenant: Option<String>,
    },
    /// Encrypt all tenants' settings anew under SENDONCE_SECRET_KEY, so that the other keys can go
    Reseal,
}

#[derive(Args)]
pub struct Given {
    /// The destination's name
    name: String,
    /// Whose it is
    #[arg(long)]
    tenant: String,
    /// The settings in TOML or JSON; - is stdin. Other users of a machine can see arguments, so put secrets here
    #[arg(long, required_unless_present = "settings")]
    file: Option<PathBuf>,
    /// Settings, which override the file's. KEY= takes one away, and headers.NAME or oauth.NAME is within a table
    #[arg(value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

impl Destination {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let db = &mut engine.owner("destination").await?;
        match self {
            Self::Set(Given { name, tenant, file, settings }) => {
                let (destination, sealed) =
                    engine.own().accept(&tenant, &name, gather(file.as_deref(), &settings)?).await?;
                let by = Manager::Owner(Some(&tenant));
                let is_new = destinations::set(db, by, &destination.registration(), &sealed).await?;
                println!("{} {name} for {tenant}.", if is_new { "Created" } else { "Replaced" });
            }
            Self::Change(Given { name, tenant, file, settings }) => {
                let (changes, by) = (gather(file.as_deref(), &settings)?, Manager::Owner(Some(&tenant)));
                let mut transaction = db.begin().await?;
                let old = destinations::lock_settings(&mut transaction, by, &name).await?;
                let old = old.with_context(|| format!("{tenant} has no destination `{name}` of its own"))?;
                let (destination, sealed) = engine.own().accept_changes(&tenant, &name, &old, changes).await?;
                destinations::set(&mut transaction, by, &destination.registration(), &sealed).await?;
                transaction.commit().await?;
                println!("Changed {name} for {tenant}.");
            }
            Self::List { tenant, json } => {
                let (mut all, own) = (destinations::list(db, tenant.as_deref()).await?, engine.own());
                for one in &mut all {
                    let sealed = one.tenant.as_ref().zip(one.sealed.as_ref());
                    one.url = sealed.and_then(|(tenant, sealed)| own.address(tenant, &one.name, sealed));
                }
                match json {
                    true => print_json(&all)?,
                    false => println!("{}", table(&all)),
                }
            }
            Self::Remove { name, tenant } => {
                ensure!(
                    tenant.is_some() || !engine.config().destinations.contains_key(&name),
                    "`{name}` is still in the configuration, which would bring it back; for a tenant's own, give --tenant"
                );
                let pool = crate::db::pool(engine.owner_options("destination")?, 1);
                let ended = destinations::remove(&pool, Manager::Owner(tenant.as_deref()), &name).await?;
                let ended = ended.with_context(|| {
                    format!("there is no such destination `{name}`: see `sendonce destination list`")
                })?;
                println!("Removed {name}, and ended {ended} of its effects. Any that remain will fail too.");
            }
            Self::Reseal => {
                let (keys, mut resealed, mut shut) = (&engine.config().keys, 0, Vec::new());
                for (id, tenant, name, old) in destinations::sealed(db).await? {
                    let Some(plain) = keys.open(&tenant, &name, &old) else {
                        shut.push(format!("{name:?} of {tenant:?}"));
                        continue;
                    };
                    destinations::reseal(db, id, &old, &keys.seal(&tenant, &name, &plain)?).await?;
                    resealed += 1;
                }
                println!("Destinations resealed: {resealed}.");
                ensure!(shut.is_empty(), "no key opens {}: add theirs to SENDONCE_OTHER_SECRET_KEYS", shut.join(", "));
            }
        }
        Ok(())
    }
}

fn gather(file: Option<&Path>, pairs: &[String]) -> Result<Map<String, Value>> {
    let text = match file {
        None => String::new(),
        Some(path) if path == "-" => text::read(std::io::stdin())?,
        Some(path) => text::open(path)?,
    };
    let mut values: Map<String, Value> = sources::parse_either(&text)?;
    for pair in pairs {
        let (key, value) = pair.split_once('=').context("a setting is written KEY=VALUE")?;
        let value = if value.is_empty() { Value::Null } else { value.into() };
        let (table, key) = match key.split_once('.') {
            Some((table, key)) => (values.entry(table).or_insert_with(|| Map::new().into()).as_object_mut(), key),
            None => (Some(&mut values), key),
        };
        table.with_context(|| format!("`{key}` is within a setting that is no table"))?.insert(key.into(), value);
    }
    Ok(values)
}

fn table(all: &[destinations::Listed]) -> String {
    let rows = all.iter().map(|one| {
        [one.tenant.as_deref().unwrap_or("(shared)"), &one.name, &one.kind, one.url.as_deref().unwrap_or_default()]
            .map(String::from)
    });
    output::table(["TENANT", "NAME", "KIND", "URL"], rows)
}
