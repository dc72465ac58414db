//! Many callers, one statement: it takes whatever has piled up since the last, and never waits for more.

use tokio::sync::{mpsc, oneshot};

pub fn channel<Q, A>() -> (Batcher<Q, A>, Batches<Q, A>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Batcher(sender), Batches(receiver))
}

pub struct Batcher<Q, A>(mpsc::UnboundedSender<(Q, oneshot::Sender<A>)>);

impl<Q, A> Batcher<Q, A> {
    /// `None` if the batch had no answer to this question.
    pub async fn ask(&self, question: Q) -> Option<A> {
        let (reply, answer) = oneshot::channel();
        self.0.send((question, reply)).ok()?;
        answer.await.ok()
    }
}

pub struct Batches<Q, A>(mpsc::UnboundedReceiver<(Q, oneshot::Sender<A>)>);

impl<Q, A> Batches<Q, A> {
    /// Up to `most` questions with their reply slots, or `None` once the caller has gone. May be dropped.
    pub async fn next(&mut self, most: usize) -> Option<(Vec<Q>, Vec<oneshot::Sender<A>>)> {
        let mut batch = Vec::new();
        (self.0.recv_many(&mut batch, most).await > 0).then(|| batch.into_iter().unzip())
    }
}
