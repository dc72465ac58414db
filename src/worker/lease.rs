//! The worker's one lease, and the claims made under it.

use std::time::Duration;

use tokio::sync::watch;

use crate::batch::Batches;
use crate::db::Session;
use crate::db::attempts::{self, ClaimRequest, Try};
use crate::db::chores::{Process, random_id};
use crate::reconnect::Reconnect;
use crate::telemetry::health::{self, Standing};

const HEARTBEAT: Duration = Duration::from_secs(1);
const CLAIMS_AT_ONCE: usize = 1024;

/// Answers each confirmed claim with its token, and beats while there are none. Gives the lease up when the worker ends.
///
/// `reachable` tells whether the database answered the last time.
pub async fn keep(
    mut session: Session,
    name: String,
    mut batches: Batches<ClaimRequest, i64>,
    reachable: watch::Sender<bool>,
) {
    let mut reconnect = Reconnect::default();
    let mut fence = 0;
    loop {
        let worker = Process::new("worker", &name);
        while let Err(error) = worker.check_in(&mut session).await {
            reconnect.after(&error).await;
        }
        reachable.send_replace(true);
        loop {
            let next = tokio::time::timeout(HEARTBEAT, batches.next(CLAIMS_AT_ONCE)).await;
            let Some((requests, replies)) = next.unwrap_or(Some(Default::default())) else {
                worker.check_out(&mut session).await.ok();
                return;
            };

            // A claim that errored may have committed, so ask until the answer is known.
            let mut this = Try { worker: worker.id, fence, token: random_id() };
            let held = loop {
                this.fence += 1;
                match attempts::claim(&mut session, &this, &requests).await {
                    Ok(held) => break held,
                    Err(error) => {
                        health::WORKER_DATABASE.set(Standing::NoDatabase);
                        reachable.send_replace(false);
                        reconnect.after(&error).await;
                    }
                }
            };
            fence = this.fence;
            health::WORKER_DATABASE.set(Standing::Ok);
            reachable.send_replace(true);

            let Some(held) = held else { break };
            for (reply, _) in replies.into_iter().zip(held).filter(|(_, held)| *held) {
                reply.send(this.token).ok();
            }
        }
        tracing::warn!("this worker was taken for dead and its claims were taken over; it starts a new lease");
    }
}
