//! `token create`, `token list` and `token revoke`.

use anstream::{eprintln, println};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;

use super::output::{self, print_json, time};
use crate::Engine;
use crate::db::tokens::{self, Permission};

#[derive(Subcommand)]
pub enum Token {
    /// Make a token and print it. It cannot be shown again
    #[command(
        after_help = "Examples:\n  sendonce token create --tenant acme\n  sendonce token create --tenant acme --scope read,approve --name ana\n  sendonce token create --operator --scope read,resolve"
    )]
    Create {
        /// The tenant for which it acts
        #[arg(long, required_unless_present = "operator")]
        tenant: Option<String>,
        /// For the console only: it shows counts for all tenants, and opens one at a time
        #[arg(long, conflicts_with = "tenant")]
        operator: bool,
        /// All that it may do
        #[arg(long = "scope", alias = "scopes", value_delimiter = ',', default_value = "send,read")]
        scopes: Vec<Permission>,
        /// Who holds it. The history of effects shows this
        #[arg(long)]
        name: Option<String>,
    },
    /// List tokens, without their text
    List {
        /// Only this tenant's
        #[arg(long)]
        tenant: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Stop a token from working, at once
    Revoke {
        /// Its id in `token list`, or the token itself
        token: String,
    },
}

impl Token {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let db = &mut engine.owner("token").await?;
        match self {
            Self::Create { tenant, mut scopes, name, .. } => {
                ensure!(
                    tenant.as_ref().is_none_or(|id| (1..=255).contains(&id.len())),
                    "a tenant takes 1 to 255 bytes"
                );
                ensure!(
                    name.as_ref().is_none_or(|name| (1..=200).contains(&name.len())),
                    "a name takes 1 to 200 bytes"
                );
                scopes.sort();
                scopes.dedup();
                let (id, token) = tokens::create(db, tenant.as_deref(), name.as_deref(), &scopes).await?;
                eprintln!("Token {id} may {}. It cannot be shown again.", words(&scopes));
                println!("{token}");
            }
            Self::List { tenant, json } => {
                let tokens = tokens::list(db, tenant.as_deref()).await?;
                match json {
                    true => print_json(&tokens)?,
                    false => println!("{}", table(&tokens)),
                }
            }
            Self::Revoke { token } => {
                let id =
                    tokens::revoke(db, &token).await?.context("there is no such token: see `sendonce token list`")?;
                println!("Token {id} is revoked.");
            }
        }
        Ok(())
    }
}

fn words(scopes: &[Permission]) -> String {
    scopes.iter().map(Permission::to_string).collect::<Vec<_>>().join(", ")
}

fn table(tokens: &[tokens::Listed]) -> String {
    let row = |token: &tokens::Listed| {
        [
            token.id.to_string(),
            token.tenant.as_deref().unwrap_or("(operator)").into(),
            token.name.clone().unwrap_or_default(),
            words(&token.scopes),
            time(token.created_at),
            token.revoked_at.map(time).unwrap_or_default(),
        ]
    };
    output::table(["ID", "TENANT", "NAME", "SCOPES", "CREATED", "REVOKED"], tokens.iter().map(row))
}
