//! Probes that are no effect, for a destination where a failed send would leave one in doubt.

use std::panic::AssertUnwindSafe;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use crate::db::attempts::Signal;
use crate::kinds::Destination;

/// After this many unknown outcomes with no success between, each send waits for a probe.
const UNANSWERED: u32 = 3;
const TIMEOUT: Duration = Duration::from_secs(10);
/// A provider may fail every probe and yet take messages. So one goes without a probe after this long, and then after
/// twice as long each time.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);

/// Decides when one destination's sends need a probe first.
pub struct ProbeGate(Mutex<State>);

#[derive(Default)]
struct State {
    unanswered: u32,
    /// The one tenant's share that they all belong to. Its messages may be the cause, so one send of another is risked.
    suspect: Option<u32>,
    /// When sends began to wait for probes, and how long after that the next goes without one.
    gated: Option<(Instant, Duration)>,
}

impl ProbeGate {
    /// `is_unanswered` says that the database knows of a run of unknown outcomes.
    pub fn new(is_unanswered: bool) -> Self {
        Self(State { unanswered: if is_unanswered { UNANSWERED } else { 0 }, ..State::default() }.into())
    }

    pub fn note(&self, signal: Signal, share: u32) {
        let mut state = self.0.lock().unwrap();
        match signal {
            Signal::Sent => *state = State::default(),
            Signal::Unanswered => {
                state.suspect = (state.unanswered == 0 || state.suspect == Some(share)).then_some(share);
                state.unanswered = state.unanswered.saturating_add(1);
            }
            _ => {}
        }
    }

    /// Whether the send that is about to begin needs a probe.
    pub fn needs_probe(&self, share: u32, now: Instant) -> bool {
        let mut state = self.0.lock().unwrap();
        if state.unanswered < UNANSWERED || state.suspect.take_if(|suspect| *suspect != share).is_some() {
            return false;
        }
        let (since, trusted_for) = state.gated.get_or_insert((now, TRUSTED_FOR));
        let is_trusted = now < *since + *trusted_for;
        if !is_trusted {
            *trusted_for = 2 * (now - *since);
        }
        is_trusted
    }
}

/// Says why the destination does not answer, if it does not.
pub async fn probe(destination: &Destination) -> Result<(), String> {
    within_time(destination, destination.sender.probe()).await
}

/// Whether the destination answers, and takes its credentials.
pub async fn is_mended(destination: &Destination) -> bool {
    within_time(destination, destination.sender.check()).await.is_ok() && probe(destination).await.is_ok()
}

async fn within_time(destination: &Destination, probe: impl Future<Output = Result<(), String>>) -> Result<(), String> {
    match tokio::time::timeout(destination.policy.timeout.min(TIMEOUT), AssertUnwindSafe(probe).catch_unwind()).await {
        Ok(answer) => answer.unwrap_or_else(|_| Err("the sender panicked in a probe".into())),
        Err(_) => Err("no answer to a probe".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_of_unknown_outcomes_needs_probes_until_a_success() {
        let (gate, now) = (ProbeGate::new(false), Instant::now());
        let needs =
            [Signal::Unanswered, Signal::Unanswered, Signal::Unanswered, Signal::Failed, Signal::Sent].map(|it| {
                gate.note(it, 1);
                gate.needs_probe(1, now)
            });
        assert_eq!(needs, [false, false, true, true, false]);
    }

    #[test]
    fn three_days_of_failed_probes_risk_seven_effects() {
        let (gate, start) = (ProbeGate::new(true), Instant::now());
        let tries = (0..72 * 240).map(|quarter_minute| start + quarter_minute * Duration::from_secs(15));
        assert_eq!(tries.filter(|now| !gate.needs_probe(1, *now)).count(), 7);
    }
}
