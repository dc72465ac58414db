//! Statements that keep failing. A process can look healthy, and send nothing because of one of them.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

/// One failure is weather. This many in a row, over this long, are a fault.
const TIMES: u32 = 3;
const LASTING: Duration = Duration::from_secs(2);
/// A statement that has not been tried for this long is no longer held against the process.
const FORGOTTEN: Duration = Duration::from_secs(5);

/// The statements that failed when they last ran, by their text.
#[derive(Default)]
pub struct Faults(Mutex<HashMap<String, Streak>>);

struct Streak {
    first: Instant,
    last: Instant,
    times: u32,
    error: String,
}

impl Faults {
    pub fn succeeded(&self, statement: &str) {
        let mut streaks = self.0.lock().unwrap();
        if !streaks.is_empty() {
            streaks.remove(statement);
        }
    }

    pub fn failed(&self, statement: &str, error: String) {
        let (mut streaks, now) = (self.0.lock().unwrap(), Instant::now());
        let (first, times) = streaks.get(statement).map_or((now, 0), |streak| (streak.first, streak.times));
        streaks.insert(statement.into(), Streak { first, last: now, times: times + 1, error });
    }

    /// The error of the statement that has kept failing for longest.
    pub fn lasting(&self) -> Option<String> {
        let mut streaks = self.0.lock().unwrap();
        streaks.retain(|_, streak| streak.last.elapsed() < FORGOTTEN);
        let lasting = streaks.values().filter(|streak| streak.times >= TIMES && streak.last - streak.first >= LASTING);
        lasting.min_by_key(|streak| streak.first).map(|streak| streak.error.clone())
    }
}
