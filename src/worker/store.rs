//! The database as one effect sees it. Behind each call is a loop that batches, on a connection of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;

use super::claimed::Blocks;
use super::halving::{Halving, Rejected};
use super::lease;
use crate::batch::{self, Batcher, Batches};
use crate::db::attempts::{self, AttemptRecord, ClaimRequest, Loaded, Names, PartResult, Recorded};
use crate::db::{Database, Session};
use crate::effect::{Hint, Outcome};
use crate::reconnect::Reconnect;

/// A larger message is read apart, so that it holds up no small one.
pub const LARGE: i32 = 64 << 10;
/// Short enough to notice a dead connection and renew the lease over a new one.
const TIMEOUT: Duration = Duration::from_secs(4);
const LARGE_TIMEOUT: Duration = Duration::from_secs(60);
/// Rows in one statement.
const MOST: usize = 1024;
const RECORDS_AT_ONCE: usize = 128;
/// A statement costs Postgres as much as dozens of rows do, and its commit holds up the next claim's. So `record_sent`
/// takes a `BREATHER`, in which more rows pile up, after a batch with a `CROWD` of effects that had long waited for
/// their slots. Those come from a backlog, whose next effects are here already and wait for no record.
const CROWD: usize = 4;
const BREATHER: Duration = Duration::from_millis(6);
const RECORD_AGAIN: Duration = Duration::from_millis(100);

pub struct Store {
    /// An attempt must be covered here before it is claimed.
    pub blocks: Blocks,
    small: Batcher<Hint, Result<Loaded, Rejected>>,
    large: Batcher<Hint, Result<Loaded, Rejected>>,
    claims: Batcher<ClaimRequest, Result<i64, Rejected>>,
    /// Each with how long it waited for its slot.
    first_tries: Batcher<(Arc<AttemptRecord>, Duration), ()>,
    records: Batcher<Arc<AttemptRecord>, Result<Recorded, Rejected>>,
    reachable: watch::Receiver<bool>,
}

impl Store {
    /// The loops end when the store is dropped.
    pub fn open(database: &Database, name: &str, loops: &mut JoinSet<()>) -> Self {
        let session = |timeout| Session::new(database, timeout);
        let (reached, reachable) = watch::channel(false);
        let blocks = Blocks::default();
        Self {
            small: start(loops, |batches| load(session(TIMEOUT), batches)),
            large: start(loops, |batches| serve(session(LARGE_TIMEOUT), batches, 4, attempts::load)),
            claims: start(loops, |batches| {
                lease::keep(session(TIMEOUT), name.into(), blocks.clone(), batches, reached)
            }),
            first_tries: start(loops, |batches| record_sent(session(TIMEOUT), batches)),
            records: start(loops, |batches| serve(session(2 * TIMEOUT), batches, RECORDS_AT_ONCE, attempts::record)),
            reachable,
            blocks,
        }
    }

    pub async fn until_reachable(&self) {
        self.reachable.clone().wait_for(|reachable| *reachable).await.ok();
    }

    /// Begins at once, before it is awaited. `None` if the hint is stale or the database is away. Either way the relay
    /// sees to it.
    pub fn load(&self, hint: Hint) -> impl Future<Output = Option<Loaded>> {
        let answer = if hint.size > LARGE { &self.large } else { &self.small }.ask(hint);
        async move {
            let answer = answer.await?;
            self.unless_rejected(hint, answer).await
        }
    }

    /// The token of a claim that is known to have committed. Must not be dropped: the claim would stay held.
    pub async fn claim(&self, request: ClaimRequest) -> Option<i64> {
        self.unless_rejected(request.hint, self.claims.ask(request).await?).await
    }

    /// Records a first try that sent every part, and gives whether it could. If not, call [`Self::record`].
    pub async fn record_sent(&self, sent: Arc<AttemptRecord>, queued_for: Duration) -> bool {
        self.first_tries.ask((sent, queued_for)).await.is_some()
    }

    /// Keeps the record until the database has it. Gives the effect's state, whether its destination has closed, and
    /// its names.
    pub async fn record(&self, mut record: Arc<AttemptRecord>) -> (String, bool, Names) {
        loop {
            match self.records.ask(record.clone()).await {
                Some(Ok(Recorded { state: Some(state), closed, names })) => return (state, closed, names),
                // How the attempt ended matters more than the provider's words.
                Some(Err(Rejected(why))) => record = Arc::new(record.without_words(&why)),
                _ => {}
            }
            tokio::time::sleep(RECORD_AGAIN).await;
        }
    }

    /// An effect that Postgres rejects backs off by itself, with the reason as its error. Nothing of it was sent.
    async fn unless_rejected<T>(&self, hint: Hint, answer: Result<T, Rejected>) -> Option<T> {
        if let Err(Rejected(why)) = &answer {
            tracing::warn!(key = %hint.key, "{why}");
            let results = vec![PartResult::new(0, Outcome::Retry(why.clone()))];
            Box::pin(self.record(Arc::new(AttemptRecord { hint, token: None, attempt: None, results }))).await;
        }
        answer.ok()
    }
}

fn start<Q, A, F>(loops: &mut JoinSet<()>, run: impl FnOnce(Batches<Q, A>) -> F) -> Batcher<Q, A>
where
    F: Future<Output = ()> + Send + 'static,
{
    let (caller, batches) = batch::channel();
    loops.spawn(run(batches));
    caller
}

/// Answers each batch, of `most` questions at most, with `statement`. While the database is away, none gets an answer.
async fn serve<Q, A>(
    mut session: Session,
    mut batches: Batches<Q, Result<A, Rejected>>,
    most: usize,
    statement: impl AsyncFn(&mut Session, &[Q]) -> Result<Vec<(usize, A)>>,
) {
    let mut reconnect = Reconnect::default();
    while let Some((questions, replies)) = batches.next(most).await {
        let mut batch = Halving::new(questions.len());
        while let Some(rows) = batch.next() {
            if let Err(error) = batch.take(statement(&mut session, &questions[rows]).await) {
                reconnect.after(&error).await;
                break;
            }
        }
        batch.reply(replies);
    }
}

/// Connecting and planning take as long as dozens of effects do, so an empty batch does both before the first comes.
async fn load(mut session: Session, batches: Batches<Hint, Result<Loaded, Rejected>>) {
    attempts::load(&mut session, &[]).await.ok();
    serve(session, batches, MOST, attempts::load).await;
}

async fn record_sent(mut session: Session, mut batches: Batches<(Arc<AttemptRecord>, Duration), ()>) {
    let mut reconnect = Reconnect::default();
    while let Some((batch, replies)) = batches.next(MOST).await {
        let from_backlog = batch.iter().filter(|(_, queued_for)| *queued_for >= 2 * BREATHER).count();
        let sent: Vec<_> = batch.into_iter().map(|(record, _)| record).collect();
        match attempts::record_sent(&mut session, &sent).await {
            Ok(ended) => {
                for (reply, _) in replies.into_iter().zip(ended).filter(|(_, ended)| *ended) {
                    reply.send(()).ok();
                }
            }
            Err(error) => reconnect.after(&error).await,
        }
        if from_backlog >= CROWD && sent.len() < MOST {
            tokio::time::sleep(BREATHER).await;
        }
    }
}
