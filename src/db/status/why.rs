//! What the figures mean, in words.

use std::time::Duration;

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};

use super::{Destination, Status};
use crate::brief::brief;
use crate::effect::State;

/// How long work may stand still before that is worth a word, and before it counts as trouble.
const SLOW: Duration = Duration::from_secs(10);
const STALL: Duration = Duration::from_secs(60);
/// Fewer failures in a row say little about their destination.
const RUN_OF_FAILURES: i64 = 3;

/// Why a destination's effects wait. The first that applies is given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Why {
    Paused,
    Gone,
    Down,
    ProviderWait,
    NoRelay,
    NoWorker,
    NoBroker,
    BrokerBlocked,
    /// Postgres keeps refusing a statement.
    Failing,
    Hung,
    Stalled,
    TenantsDown,
    Slow,
    Refusing,
    Retrying,
    Rate,
    Sending,
    Blocked,
    Scheduled,
    AwaitingApproval,
    #[default]
    Idle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Good,
    /// Worth a look, but it may pass by itself.
    Warn,
    Bad,
}

impl Why {
    pub fn level(self) -> Level {
        use Why::*;
        match self {
            Gone | Down | NoRelay | NoWorker | NoBroker | BrokerBlocked | Failing | Hung | Stalled => Level::Bad,
            Paused | ProviderWait | TenantsDown | Slow | Refusing | Retrying => Level::Warn,
            Rate | Sending | Blocked | Scheduled | AwaitingApproval | Idle => Level::Good,
        }
    }
}

impl Status {
    /// How long ago `time` was.
    pub fn age(&self, time: DateTime<Utc>) -> Duration {
        (self.at - time).to_std().unwrap_or_default()
    }

    /// What needs a person: an outage, what is held or in doubt, and destinations that do not move.
    pub fn problems(&self) -> Vec<String> {
        let in_doubt = self.counts.of(State::InDoubt);
        let doubt = (in_doubt > 0).then(|| format!("{in_doubt} in doubt"));
        let held = self.held.as_ref().map(ToString::to_string);
        let troubled = self.troubled().map(|it| format!("{}: {}", it.label(), it.explanation));
        self.explain_outage().map(String::from).into_iter().chain(held).chain(doubt).chain(troubled).collect()
    }

    /// The destinations that have trouble of their own, rather than the outage of all.
    pub fn troubled(&self) -> impl Iterator<Item = &Destination> {
        self.destinations.iter().filter(|it| it.why.level() == Level::Bad && Some(it.why) != self.outage)
    }

    pub fn explain_outage(&self) -> Option<&'static str> {
        self.outage.map(|why| match why {
            Why::NoRelay => "no relay is running",
            Why::NoWorker => "no worker is running",
            Why::NoBroker => "RabbitMQ cannot be reached",
            Why::BrokerBlocked => "RabbitMQ is blocked by a memory or disk alarm",
            _ => "Postgres keeps refusing a statement: run `sendonce doctor`",
        })
    }

    /// One relay and one worker that can work are enough. But only the relay that leads hears of the broker's alarm.
    pub(super) fn find_outage(&self) -> Option<Why> {
        let of_role = |role, if_none| {
            let faults = self.processes.iter().filter(|process| process.role == role).map(|process| process.fault);
            Some(faults.collect::<Option<Vec<_>>>()?.pop().unwrap_or(if_none))
        };
        let alarm = self.processes.iter().filter_map(|process| process.fault).find(|why| *why == Why::BrokerBlocked);
        alarm.or(of_role("relay", Why::NoRelay)).or(of_role("worker", Why::NoWorker))
    }
}

impl Destination {
    /// Its name, and its tenant's if it is not shared.
    pub fn label(&self) -> String {
        self.tenant.as_ref().map_or_else(|| self.name.clone(), |tenant| format!("{} ({tenant})", self.name))
    }

    /// How many pending effects are not due yet.
    pub fn later(&self) -> i64 {
        self.scheduled + self.retrying + self.blocked
    }

    pub(super) fn explain(&self, status: &Status) -> (Why, String) {
        let span = |time: DateTime<Utc>| brief((status.at - time).abs().to_std().unwrap_or_default());
        let next = self.next_at.map_or("now".into(), |time| format!("in {}", span(time.max(status.at))));
        let is_active = self.due + self.counts.of(State::Sending) > 0;
        let outage = status.outage.zip(status.explain_outage()).filter(|_| is_active);

        if let Some(since) = self.paused_at {
            match self.gone {
                true => (Why::Gone, format!("its receiver said {} ago that it is gone, so it is paused", span(since))),
                false => (Why::Paused, format!("paused for {}", span(since))),
            }
        } else if let Some(since) = self.down_since {
            let probe = self.wait_until.map_or("with the next effect".into(), |time| format!("in {}", span(time)));
            (Why::Down, format!("down for {}, next probe {probe}", span(since)))
        } else if let Some(until) = self.wait_until {
            (Why::ProviderWait, format!("the provider asked to wait {} more", span(until)))
        } else if let Some((why, explanation)) = outage {
            (why, explanation.into())
        } else if let Some(standstill) = self.standstill(status) {
            standstill
        } else if self.tenants_down > 0 {
            (Why::TenantsDown, self.explain_tenants_down())
        } else if self.failures >= RUN_OF_FAILURES {
            (Why::Refusing, format!("its latest {} effects failed or ended in doubt", self.failures))
        } else if self.is_failing() || self.retrying > 0 && self.free_since.is_none() && self.sending_since.is_none() {
            (Why::Retrying, format!("retrying, next {next}"))
        } else if let Some(limits) = self.limits().filter(|_| self.due > 0) {
            (Why::Rate, format!("held to its rate of {limits}"))
        } else if is_active {
            (Why::Sending, "sending".into())
        } else if self.blocked > 0 {
            let what =
                if status.held.is_some() { "`sendonce restored`" } else { "other effects, or for streamed text" };
            (Why::Blocked, format!("waiting for {what}"))
        } else if self.scheduled > 0 {
            (Why::Scheduled, format!("scheduled, next {next}"))
        } else if self.counts.of(State::AwaitingApproval) > 0 {
            (Why::AwaitingApproval, "awaiting approval".into())
        } else {
            (Why::Idle, "idle".into())
        }
    }

    /// Whether effects have been failing, with no success since that began.
    fn is_failing(&self) -> bool {
        self.failing_since > self.sent_at
    }

    /// Sends that get no answer, or due work that nothing takes up.
    fn standstill(&self, status: &Status) -> Option<(Why, String)> {
        let counted_at = status.counted_at.unwrap_or(status.at);
        let still_for = |since: DateTime<Utc>, moved_at: Option<DateTime<Utc>>| {
            (counted_at - moved_at.map_or(since, |at| at.max(since))).to_std().unwrap_or_default()
        };
        if let Some(since) = self.sending_since {
            let silence = still_for(since, self.sent_at);
            let why = if silence > STALL { Why::Hung } else { Why::Slow };
            return (silence > SLOW).then(|| (why, format!("no answer for {}", brief(silence))));
        }
        // A tenant whose breaker is open has due effects, and they are meant to stand still.
        let since = self.free_since.filter(|_| self.tenants_down == 0)?;
        let still = still_for(since, self.moved_at.max(self.rate_used_at));
        let slowest = self.rate.into_iter().chain(self.rate_per_recipient).reduce(f64::min);
        let overdue = still.as_secs_f64() - slowest.map_or(0.0, f64::recip);
        let why = if overdue > STALL.as_secs_f64() { Why::Stalled } else { Why::Slow };
        (overdue > SLOW.as_secs_f64())
            .then(|| (why, format!("nothing has moved for {}: run `sendonce doctor`", brief(still))))
    }

    fn explain_tenants_down(&self) -> String {
        match self.tenants_down {
            1 => "down for 1 tenant, whose effects keep failing".into(),
            many => format!("down for {many} tenants, whose effects keep failing"),
        }
    }

    fn limits(&self) -> Option<String> {
        let limits = [(self.rate, ""), (self.rate_per_recipient, " per recipient")];
        let limits = limits.iter().filter_map(|(rate, whose)| Some(format!("{}{whose}", per_unit((*rate)?))));
        limits.reduce(|one, other| format!("{one} and {other}"))
    }
}

fn per_unit(per_second: f64) -> String {
    let rates = [(per_second, "s"), (per_second * 60.0, "m"), (per_second * 3600.0, "h")];
    let (count, unit) = rates.into_iter().find(|(count, _)| *count >= 1.0).unwrap_or(rates[2]);
    format!("{}/{unit}", (count * 100.0).round() / 100.0)
}
