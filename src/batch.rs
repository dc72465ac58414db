//! Many callers, one statement: each batch takes the questions that have piled up since the last.

use futures_util::FutureExt;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

pub fn channel<Q, A>() -> (Batcher<Q, A>, Batches<Q, A>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Batcher(sender), Batches(receiver))
}

pub struct Batcher<Q, A>(mpsc::UnboundedSender<(Q, oneshot::Sender<A>)>);

impl<Q, A> Batcher<Q, A> {
    /// Asks at once, before it is awaited. `None` if the batch had no answer to this question.
    pub fn ask(&self, question: Q) -> impl Future<Output = Option<A>> + use<Q, A> {
        let (reply, answer) = oneshot::channel();
        self.0.send((question, reply)).ok();
        answer.map(Result::ok)
    }
}

pub struct Batches<Q, A>(mpsc::UnboundedReceiver<(Q, oneshot::Sender<A>)>);

impl<Q, A> Batches<Q, A> {
    /// Up to `most` questions with their reply slots, or `None` once the caller has gone. May be dropped.
    pub async fn next(&mut self, most: usize) -> Option<(Vec<Q>, Vec<oneshot::Sender<A>>)> {
        let mut batch = Vec::new();
        (self.0.recv_many(&mut batch, most).await > 0).then(|| batch.into_iter().unzip())
    }

    /// How many questions have piled up.
    pub fn waiting(&self) -> usize {
        self.0.len()
    }

    /// Adds to a batch until it has `wanted` questions, or the time is up.
    pub async fn fill(&mut self, batch: &mut (Vec<Q>, Vec<oneshot::Sender<A>>), wanted: usize, until: Instant) {
        while batch.0.len() < wanted
            && Instant::now() < until
            && let Ok(Some((questions, replies))) = timeout_at(until, self.next(wanted - batch.0.len())).await
        {
            batch.0.extend(questions);
            batch.1.extend(replies);
        }
    }
}
