//! `restored`: makes a restored database safe to start on.

use anstream::println;
use anyhow::{Result, ensure};
use clap::Args;
use sqlx::Connection;

use super::output::{confirm, count, is_interactive, progress};
use crate::Engine;
use crate::db::{DbError, restore};

#[derive(Args)]
#[command(after_help = "Run it after `migrate`, and before any app, relay or worker starts on the restored database.

Examples:
  pg_restore --no-owner --no-acl -d \"$SENDONCE_DATABASE_URL\" app.dump && sendonce migrate && sendonce restored")]
pub struct Restored {
    /// Apps, relays and workers were stopped before the backup and have not run since: keep the backlog and the turns
    #[arg(long)]
    nothing_lost: bool,
    /// Do not ask at a terminal
    #[arg(long, short)]
    yes: bool,
}

impl Restored {
    pub async fn run(self, engine: &Engine) -> Result<()> {
        let mut db = engine.owner("restored").await?;
        ensure!(
            !restore::is_in_use(&mut db).await?,
            "a relay or a worker is connected to this database: stop them all first"
        );
        // One transaction, so that an interruption cannot leave a database that only looks safe.
        let mut transaction = db.begin().await.map_err(DbError)?;
        let suspects = restore::suspects(&mut transaction, self.nothing_lost).await?;
        if !self.yes && is_interactive() {
            confirm(&format!("This puts {} in doubt. Go ahead?", count(suspects.len(), "effect")))?;
        }
        let bar = progress("putting in doubt", suspects.len() as u64);
        let mut doubted = 0;
        for batch in suspects.chunks(1000) {
            doubted += restore::doubt(&mut transaction, batch, self.nothing_lost).await?;
            bar.inc(batch.len() as u64);
        }
        let turns = if self.nothing_lost { 0 } else { restore::set_turns_aside(&mut transaction).await? };
        restore::start_afresh(&mut transaction).await?;
        transaction.commit().await.map_err(DbError)?;
        drop(bar);

        println!(
            "Put {} in doubt and set {} aside. Relays and workers may start.",
            count(doubted, "effect"),
            count(turns, "turn")
        );
        if !self.nothing_lost {
            println!("Whatever was enqueued, approved, retried, resolved or cancelled after the backup is forgotten.");
            println!("Tokens revoked, data erased and destinations removed since then are back: do those again.");
        }
        Ok(())
    }
}
