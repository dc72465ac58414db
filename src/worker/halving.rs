//! Running a batch so that one row which Postgres rejects holds up no other.

use std::ops::Range;

use anyhow::Result;

use crate::db::is_about_a_row;

/// What Postgres said of a row that it will not take.
#[derive(Clone, Debug)]
pub struct Rejected(pub String);

/// The answers to a batch, which is halved until each rejected row stands alone.
///
/// Run the statement on each range that [`Self::next`] gives, and pass its result to [`Self::take`].
pub struct Halving<A> {
    left: Vec<Range<usize>>,
    answers: Vec<Option<Result<A, Rejected>>>,
}

impl<A> Halving<A> {
    pub fn new(rows: usize) -> Self {
        Self { left: std::iter::once(0..rows).collect(), answers: (0..rows).map(|_| None).collect() }
    }

    pub fn next(&self) -> Option<Range<usize>> {
        self.left.last().cloned()
    }

    /// Takes answers by their places in the range. An error that is about no row comes back, and the range stays next.
    pub fn take(&mut self, result: Result<impl IntoIterator<Item = (usize, A)>>) -> Result<()> {
        let Some(Range { start, end }) = self.left.pop() else { return Ok(()) };
        match result {
            Ok(answers) => answers.into_iter().for_each(|(place, it)| self.answers[start + place] = Some(Ok(it))),
            Err(error) if start == end || !is_about_a_row(&error) => {
                self.left.push(start..end);
                return Err(error);
            }
            Err(error) if end - start == 1 => self.answers[start] = Some(Err(Rejected(format!("{error:#}")))),
            Err(_) => self.left.extend([start.midpoint(end)..end, start..start.midpoint(end)]),
        }
        Ok(())
    }

    /// Sends each answer that there is.
    pub fn reply(self, replies: Vec<tokio::sync::oneshot::Sender<Result<A, Rejected>>>) {
        for (reply, answer) in replies.into_iter().zip(self.answers) {
            answer.and_then(|answer| reply.send(answer).ok());
        }
    }
}
