//! `restored`: decides about what may have gone out in a time that the database has forgotten.

use anstream::println;
use anyhow::{Context, Result};
use clap::Args;
use sqlx::Connection;

use super::output::{confirm, count, is_interactive, progress};
use crate::Engine;
use crate::db::{DbError, restore};

#[derive(Args)]
#[command(
    after_help = "Relays and workers notice a restored dump or a promoted standby, and hold what may have gone out.
This ends the hold. A copy of the server's files cannot be noticed: run this on one before anything starts.

Examples:
  pg_restore --no-owner --no-acl -d \"$SENDONCE_DATABASE_URL\" app.dump && sendonce migrate && sendonce restored"
)]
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
        // One transaction, so that an interruption cannot leave a database that only looks safe.
        let mut transaction = db.begin().await.map_err(DbError)?;
        let held = restore::hold(&mut transaction).await?.context(
            "nothing is held, and a relay or a worker is connected: if this database was restored, stop them all first",
        )?;
        if !self.yes && is_interactive() {
            let fate = if self.nothing_lost { "sends" } else { "puts in doubt whatever is due of" };
            confirm(&format!("This {fate} {}. Go ahead?", count(held, "held effect")))?;
        }
        let bar = progress("ending the hold", held as u64);
        let mut doubted = 0;
        while let (released @ 1.., in_doubt) = restore::release(&mut transaction, self.nothing_lost).await? {
            doubted += in_doubt;
            bar.inc(released as u64);
        }
        let turns = restore::release_turns(&mut transaction, self.nothing_lost).await?;
        transaction.commit().await.map_err(DbError)?;
        drop(bar);

        println!("Put {} in doubt and set {} aside.", count(doubted, "effect"), count(turns, "turn"));
        if !self.nothing_lost {
            println!("Whatever was enqueued, approved, retried, resolved or cancelled after the backup is forgotten.");
            println!("Tokens revoked, data erased and destinations removed since then are back: do those again.");
        }
        Ok(())
    }
}
