//! What the figures mean, in words.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Destination, Status};
use crate::brief::brief;
use crate::effect::State;

/// How long due work may stand still before that counts as trouble.
const STALL: Duration = Duration::from_secs(60);

/// Why a destination's effects wait. The first that applies is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Why {
    Paused,
    Down,
    ProviderWait,
    NoRelay,
    NoWorker,
    Stalled,
    Rate,
    Sending,
    Retrying,
    Scheduled,
    AwaitingApproval,
    #[default]
    Idle,
}

impl Status {
    /// How long ago `time` was.
    pub fn age(&self, time: DateTime<Utc>) -> Duration {
        (self.at - time).to_std().unwrap_or_default()
    }

    /// What needs a person: doubt, broken destinations, and due work that is not moving.
    pub fn problems(&self) -> Vec<String> {
        let in_doubt = self.counts.of(State::InDoubt);
        let doubt = (in_doubt > 0).then(|| format!("{in_doubt} in doubt"));
        let troubled = self
            .destinations
            .iter()
            .filter(|destination| matches!(destination.why, Why::Down | Why::NoRelay | Why::NoWorker | Why::Stalled));
        let held = self.held.as_ref().map(ToString::to_string);
        held.into_iter().chain(doubt).chain(troubled.map(|it| format!("{}: {}", it.label(), it.explanation))).collect()
    }
}

impl Destination {
    /// Its name, and its tenant's if it is not shared.
    pub fn label(&self) -> String {
        self.tenant.as_ref().map_or_else(|| self.name.clone(), |tenant| format!("{} ({tenant})", self.name))
    }

    pub(super) fn explain(&self, status: &Status) -> (Why, String) {
        let span = |time: DateTime<Utc>| brief((status.at - time).abs().to_std().unwrap_or_default());
        let next = self.next_at.map_or("now".into(), |time| format!("in {}", span(time.max(status.at))));
        let sending = self.counts.of(State::Sending);
        let active = self.due + sending > 0;
        let slowest = self.rate.into_iter().chain(self.rate_per_recipient).reduce(f64::min);
        let patience = STALL.as_secs_f64() + slowest.map_or(0.0, f64::recip);
        let still_since = self.free_since.max(self.moved_at).filter(|_| self.free_since.is_some() && sending == 0);
        let counted_at = status.counted_at.unwrap_or(status.at);

        if let Some(since) = self.paused_at {
            (Why::Paused, format!("paused for {}", span(since)))
        } else if let Some(since) = self.down_since {
            let probe = self.wait_until.map_or("with the next effect".into(), |time| format!("in {}", span(time)));
            (Why::Down, format!("down for {}, next probe {probe}", span(since)))
        } else if let Some(until) = self.wait_until {
            (Why::ProviderWait, format!("the provider asked to wait {} more", span(until)))
        } else if active && status.relays == 0 {
            (Why::NoRelay, "no relay is running".into())
        } else if active && status.workers == 0 {
            (Why::NoWorker, "no worker is running".into())
        } else if let Some(since) = still_since.filter(|&since| (counted_at - since).as_seconds_f64() > patience) {
            (Why::Stalled, format!("nothing has moved for {}: run `sendonce doctor`", span(since)))
        } else if self.due > 0 && slowest.is_some() {
            let limits = [(self.rate, ""), (self.rate_per_recipient, " per recipient")];
            let limits = limits.iter().filter_map(|(rate, whose)| Some(format!("{}{whose}", per_unit((*rate)?))));
            (Why::Rate, format!("held to its rate of {}", limits.collect::<Vec<_>>().join(" and ")))
        } else if sending > 0 || self.due > 0 && self.retrying == 0 {
            (Why::Sending, "sending".into())
        } else if self.retrying > 0 {
            (Why::Retrying, format!("retrying, next {next}"))
        } else if self.scheduled > 0 {
            (Why::Scheduled, format!("scheduled, next {next}"))
        } else if self.counts.of(State::AwaitingApproval) > 0 {
            (Why::AwaitingApproval, "awaiting approval".into())
        } else {
            (Why::Idle, "idle".into())
        }
    }
}

fn per_unit(per_second: f64) -> String {
    let rates = [(per_second, "s"), (per_second * 60.0, "m"), (per_second * 3600.0, "h")];
    let (count, unit) = rates.into_iter().find(|(count, _)| *count >= 1.0).unwrap_or(rates[2]);
    format!("{}/{unit}", (count * 100.0).round() / 100.0)
}
