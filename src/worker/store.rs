//! The database as one effect sees it. Behind each call is a loop that batches, on a connection of its own.

use std::sync::Arc;
use std::time::Duration;

use sqlx::postgres::PgConnectOptions;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::lease;
use crate::batch::{self, Batcher, Batches};
use crate::db::Session;
use crate::db::attempts::{self, AttemptRecord, ClaimRequest, Loaded, Recorded};
use crate::effect::Hint;
use crate::reconnect::Reconnect;

/// A larger message is read apart, so that it holds up no small one.
pub const LARGE: i32 = 64 << 10;
/// Short enough to notice a dead connection and renew the lease over a new one.
const TIMEOUT: Duration = Duration::from_secs(4);
const LARGE_TIMEOUT: Duration = Duration::from_secs(60);
/// Rows in one statement.
const MOST: usize = 1024;
/// A statement costs Postgres as much as dozens of rows do, and no send waits for this one. So after this many rows
/// there is a breather, in which more pile up.
const CROWD: usize = 64;
const BREATHER: Duration = Duration::from_millis(6);
const RECORD_AGAIN: Duration = Duration::from_millis(100);

pub struct Store {
    small: Batcher<Hint, Loaded>,
    large: Batcher<Hint, Loaded>,
    claims: Batcher<ClaimRequest, i64>,
    first_tries: Batcher<Arc<AttemptRecord>, ()>,
    records: Batcher<Arc<AttemptRecord>, Recorded>,
    reachable: watch::Receiver<bool>,
}

impl Store {
    /// The loops end when the store is dropped.
    pub fn open(database: &PgConnectOptions, name: &str, loops: &mut JoinSet<()>) -> Self {
        let session = |timeout| Session::new(database, timeout);
        let (reached, reachable) = watch::channel(false);
        Self {
            small: start(loops, |batches| load(session(TIMEOUT), batches, MOST)),
            large: start(loops, |batches| load(session(LARGE_TIMEOUT), batches, 4)),
            claims: start(loops, |batches| lease::keep(session(TIMEOUT), name.into(), batches, reached)),
            first_tries: start(loops, |batches| record_sent(session(TIMEOUT), batches)),
            records: start(loops, |batches| record(session(2 * TIMEOUT), batches)),
            reachable,
        }
    }

    pub async fn until_reachable(&self) {
        self.reachable.clone().wait_for(|reachable| *reachable).await.ok();
    }

    /// `None` if the hint is stale or the database is away. Either way the relay sees to it.
    pub async fn load(&self, hint: Hint) -> Option<Loaded> {
        if hint.size > LARGE { &self.large } else { &self.small }.ask(hint).await
    }

    /// The token of a claim that is known to have committed. Must not be dropped: the claim would stay held.
    pub async fn claim(&self, request: ClaimRequest) -> Option<i64> {
        self.claims.ask(request).await
    }

    /// Whether that was recorded. If not, [`Self::record`] does it.
    pub async fn record_sent(&self, sent: Arc<AttemptRecord>) -> bool {
        self.first_tries.ask(sent).await.is_some()
    }

    /// Keeps the record until the database has it. Gives the effect's state, and whether its destination has closed.
    pub async fn record(&self, record: Arc<AttemptRecord>) -> (String, bool) {
        loop {
            if let Some(Recorded { state: Some(state), closed }) = self.records.ask(record.clone()).await {
                return (state, closed);
            }
            tokio::time::sleep(RECORD_AGAIN).await;
        }
    }
}

fn start<Q, A, F>(loops: &mut JoinSet<()>, serve: impl FnOnce(Batches<Q, A>) -> F) -> Batcher<Q, A>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (caller, batches) = batch::channel();
    loops.spawn(serve(batches));
    caller
}

async fn load(mut session: Session, mut batches: Batches<Hint, Loaded>, most: usize) {
    let mut reconnect = Reconnect::default();
    while let Some((hints, replies)) = batches.next(most).await {
        match attempts::load(&mut session, &hints).await {
            Ok(rows) => {
                let mut replies: Vec<_> = replies.into_iter().map(Some).collect();
                for (nth, row) in rows {
                    replies[nth].take().and_then(|reply| reply.send(row).ok());
                }
            }
            Err(error) => reconnect.after(&error).await,
        }
    }
}

async fn record_sent(mut session: Session, mut batches: Batches<Arc<AttemptRecord>, ()>) {
    let mut reconnect = Reconnect::default();
    while let Some((sent, replies)) = batches.next(MOST).await {
        match attempts::record_sent(&mut session, &sent).await {
            Ok(ended) => {
                for (reply, _) in replies.into_iter().zip(ended).filter(|(_, ended)| *ended) {
                    reply.send(()).ok();
                }
            }
            Err(error) => reconnect.after(&error).await,
        }
        if (CROWD..MOST).contains(&sent.len()) {
            tokio::time::sleep(BREATHER).await;
        }
    }
}

async fn record(mut session: Session, mut batches: Batches<Arc<AttemptRecord>, Recorded>) {
    let mut reconnect = Reconnect::default();
    let mut most = 128;
    while let Some((records, replies)) = batches.next(most).await {
        match attempts::record(&mut session, &records).await {
            Ok(answers) => {
                answers.into_iter().zip(replies).for_each(|(answer, reply)| drop(reply.send(answer)));
                most = (2 * most).min(128);
            }
            // One record that Postgres will not take must not keep the others out.
            Err(error) => {
                most = 1;
                reconnect.after(&error).await;
            }
        }
    }
}
