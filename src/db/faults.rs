//! Statements that keep failing. A process can look healthy, and send nothing because of one of them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// A statement is at fault once its failures, with no success between, are this far apart.
const LASTING: Duration = Duration::from_secs(2);
/// A statement that has not been tried again within this time is no longer held against the process.
const FORGOTTEN: Duration = Duration::from_secs(5);

/// The statements that failed when they last ran, by their text.
#[derive(Default)]
pub struct Faults(Mutex<HashMap<String, Streak>>);

struct Streak {
    first: Instant,
    last: Instant,
    /// How long the next try may take to fail.
    timeout: Duration,
    error: String,
}

impl Faults {
    pub fn succeeded(&self, statement: &str) {
        let mut streaks = self.0.lock().unwrap();
        if !streaks.is_empty() {
            streaks.remove(statement);
        }
    }

    pub fn failed(&self, statement: &str, timeout: Duration, error: String) {
        let (mut streaks, now) = (self.0.lock().unwrap(), Instant::now());
        let first = streaks.get(statement).map_or(now, |streak| streak.first);
        streaks.insert(statement.into(), Streak { first, last: now, timeout, error });
    }

    /// The error of the statement that has kept failing for longest.
    pub fn lasting(&self) -> Option<String> {
        let mut streaks = self.0.lock().unwrap();
        streaks.retain(|_, streak| streak.last.elapsed() < FORGOTTEN + streak.timeout);
        let lasting = streaks.values().filter(|streak| streak.last - streak.first >= LASTING);
        lasting.min_by_key(|streak| streak.first).map(|streak| streak.error.clone())
    }
}
