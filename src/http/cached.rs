//! Lets anybody ask for what takes a query, without letting them load the database.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};

const SHORTEST: Duration = Duration::from_secs(1);

/// The last answer, or its absence, and until when it stands.
type Kept<T> = Option<(Instant, Option<T>)>;

pub struct Cached<T>(Arc<Mutex<Kept<T>>>);

impl<T> Default for Cached<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Send + 'static> Cached<T> {
    /// Reads one at a time. An answer stands for a second, or for ten times as long as it took.
    pub async fn get(&self, patience: Duration, read: impl Future<Output = Option<T>> + Send + 'static) -> Option<T> {
        let mut kept = self.0.clone().lock_owned().await;
        if let Some((_, answer)) = kept.as_ref().filter(|(until, _)| Instant::now() < *until) {
            return answer.clone();
        }
        // In a task, or a client could start a query, hang up, and start the next.
        let reading = tokio::spawn(async move {
            let began = Instant::now();
            let answer = timeout(patience, read).await.ok().flatten();
            let stands = if answer.is_some() { 10 * began.elapsed() } else { began.elapsed() };
            *kept = Some((Instant::now() + stands.max(SHORTEST), answer.clone()));
            answer
        });
        reading.await.ok().flatten()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn hanging_up_does_not_start_another_read() {
        let cached = Cached::default();
        assert_eq!(cached.get(SHORTEST, async { Some(1) }).now_or_never(), None);
        assert_eq!(cached.get(SHORTEST, async { Some(2) }).await, Some(1));
    }
}
