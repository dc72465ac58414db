//! One destination's effects between the relay and their end: how many may be out, and when to look at them.

use std::time::{Duration, Instant};

use super::rate::{Bucket, Recipients};
use crate::db::feed::{Entry, FlowId, Limits, Sighting};
use crate::effect::Hint;

/// Workers get this much work ahead, so this is what a backlog costs another tenant's message.
const AHEAD: Duration = Duration::from_millis(250);
const MOST_AHEAD: f64 = 4096.0;
const LOOK: std::ops::RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_millis(100);
/// A hint that stays unclaimed for this long may be on a row that an app has locked.
const SUSPECT: Duration = Duration::from_millis(500);
/// After this long it may have been lost, by the broker or by a worker.
const OVERDUE: Duration = Duration::from_secs(2);

pub struct Window {
    pub limits: Limits,
    closed_until: Instant,
    /// It has been closed, so workers may have dropped what is published.
    dropped: bool,
    bucket: Option<Bucket>,
    recipients: Option<Recipients>,
    /// Oldest first.
    flights: Vec<Flight>,
    aside: usize,
    claimed: usize,
    /// Endings that fade over [`AHEAD`], and so the number that the destination drains in that time.
    drained: f64,
    looked_at: Instant,
}

pub struct Flight {
    pub flow: FlowId,
    pub entry: Entry,
    stage: Stage,
    since: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Published,
    Claimed,
    /// Being deferred, or locked by an app. It is watched, but takes no room.
    Aside,
}

/// Why an effect left the window.
pub enum Left {
    /// It ended, or re-entered the queue under a new version.
    Moved(Flight),
    /// It has yet to go.
    Back(Flight),
}

impl Window {
    /// Closed, until it is told its limits.
    pub fn new(now: Instant) -> Self {
        Self {
            limits: Limits { paused: true, ..Limits::default() },
            closed_until: now,
            dropped: false,
            bucket: None,
            recipients: None,
            flights: Vec::new(),
            aside: 0,
            claimed: 0,
            drained: 0.0,
            looked_at: now,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.flights.is_empty()
    }

    /// How many are published or claimed.
    pub fn out(&self) -> usize {
        self.flights.len() - self.aside
    }

    /// Effects that end a second, lately.
    pub fn pace(&self, now: Instant) -> f64 {
        self.drained_at(now) / AHEAD.as_secs_f64()
    }

    /// Takes new limits. If they close the destination, workers drop their hints, so those are given back.
    ///
    /// Under a rate they stay and keep their tokens instead: a worker that is away or busy may yet claim them.
    pub fn limit(&mut self, limits: Limits, now: Instant) -> Vec<Flight> {
        if self.bucket.as_ref().map(Bucket::rate) != limits.rate {
            self.bucket = limits.rate.map(|rate| Bucket::new(rate, now));
        }
        if self.recipients.as_ref().map(Recipients::rate) != limits.rate_per_recipient {
            self.recipients = limits.rate_per_recipient.map(Recipients::new);
        }
        self.closed_until = now + Duration::from_secs_f64(limits.wait);
        let closed = limits.paused || limits.wait > 0.0;
        if closed && self.has_rate() && !limits.down {
            (self.limits, self.dropped) = (limits, true);
            return Vec::new();
        }
        self.limits = limits;
        let withdrawn: Vec<_> =
            self.flights.extract_if(.., |flight| closed && flight.stage == Stage::Published).collect();
        withdrawn.iter().for_each(|flight| self.settle(&flight.entry, now));
        withdrawn
    }

    /// How many more may be published now.
    pub fn room(&self, now: Instant) -> usize {
        if !self.is_open(now) {
            return 0;
        }
        // More claims than `concurrency` mean more workers. One spare hint finds out whether there are.
        let slots = self.claimed.max(self.limits.concurrency as usize);
        let size = if self.limits.down { 1 } else { slots + 1 + self.drained_at(now).min(MOST_AHEAD) as usize };
        let tokens = self.bucket.as_ref().map_or(usize::MAX, |bucket| bucket.available(now));
        size.saturating_sub(self.out()).min(tokens)
    }

    /// Takes an entry in, and gives its hint, or else how long its recipients' rate puts it off.
    pub fn admit(&mut self, flow: &FlowId, mut entry: Entry, now: Instant) -> Result<Hint, Duration> {
        entry.hint.revision = self.limits.revision;
        let admitted = match (&mut self.recipients, &entry.recipients) {
            (Some(buckets), Some(recipients)) => {
                buckets.take(flow, entry.hint.id, recipients, now).map(|()| entry.hint)
            }
            _ => Ok(entry.hint),
        };
        match admitted {
            Ok(_) => self.bucket.iter_mut().for_each(|bucket| bucket.take(now)),
            Err(_) => self.aside += 1,
        }
        if self.flights.is_empty() {
            (self.drained, self.looked_at) = (self.drained_at(now), now);
        }
        let stage = if admitted.is_ok() { Stage::Published } else { Stage::Aside };
        self.flights.push(Flight { flow: flow.clone(), entry, stage, since: now });
        admitted
    }

    /// When room opens by the clock alone.
    pub fn opens_at(&self, now: Instant) -> Option<Instant> {
        let token = self.bucket.as_ref().map_or(now, |bucket| now + bucket.wait(1, now));
        Some(token.max(self.closed_until)).filter(|at| *at > now && !self.limits.paused)
    }

    /// When to look next: about four times in an effect's stay if something waits on it, and otherwise seldom.
    pub fn look_at(&self, backlog: bool) -> Option<Instant> {
        let (oldest, newest) = (self.flights.first()?, self.flights.last()?);
        let waited_on = backlog || newest.entry.lane.is_some() || self.has_rate();
        let stay = AHEAD.mul_f64(self.out().max(1) as f64 / self.drained.max(0.1));
        let interval = match waited_on {
            true => (stay / 4).min(self.looked_at.saturating_duration_since(oldest.since) / 2),
            false => *LOOK.end(),
        };
        // A look costs about a microsecond a row, which should stay a small share of the time.
        let cost = Duration::from_micros(12) * self.flights.len() as u32;
        Some(self.looked_at + interval.clamp(*LOOK.start(), *LOOK.end()).max(cost))
    }

    /// Adds the ids to look at.
    pub fn watched(&self, now: Instant, ids: &mut Vec<i64>, suspects: &mut Vec<i64>) {
        for flight in &self.flights {
            ids.push(flight.entry.hint.id);
            // An app that has locked one row has often locked the next.
            if flight.stage != Stage::Claimed && (self.aside > 0 || now - flight.since >= SUSPECT) {
                suspects.push(flight.entry.hint.id);
            }
        }
    }

    /// Takes the result of a look. Gives what has left, and adds to `overdue` what should be published again.
    pub fn observe(
        &mut self,
        sight: impl Fn(i64) -> Option<Sighting>,
        now: Instant,
        overdue: &mut Vec<Hint>,
    ) -> Vec<Left> {
        (self.drained, self.looked_at) = (self.drained_at(now), now);
        let (mut left, open) = (Vec::new(), self.is_open(now));
        let reopened = open && std::mem::take(&mut self.dropped);
        for mut flight in std::mem::take(&mut self.flights) {
            let (hint, before) = (flight.entry.hint, flight.stage);
            let seen = sight(hint.id).filter(|seen| seen.version == hint.version);
            if before == Stage::Published && seen.is_none_or(|seen| seen.claimed || seen.locked) {
                self.settle(&flight.entry, now);
            }
            match seen {
                None => {
                    self.drained += f64::from(before != Stage::Aside);
                    left.push(Left::Moved(flight));
                    continue;
                }
                Some(Sighting { claimed: true, .. }) => flight.stage = Stage::Claimed,
                Some(Sighting { locked: true, .. }) => flight.stage = Stage::Aside,
                Some(_) if before != Stage::Published => {
                    left.push(Left::Back(flight));
                    continue;
                }
                Some(_) if reopened || open && now - flight.since >= OVERDUE => {
                    flight.since = now;
                    overdue.push(Hint { revision: self.limits.revision, ..hint });
                }
                Some(_) => {}
            }
            self.flights.push(flight);
        }
        let count = |stage| self.flights.iter().filter(|flight| flight.stage == stage).count();
        (self.claimed, self.aside) = (count(Stage::Claimed), count(Stage::Aside));
        left
    }

    fn is_open(&self, now: Instant) -> bool {
        !self.limits.paused && now >= self.closed_until
    }

    fn has_rate(&self) -> bool {
        self.bucket.is_some() || self.recipients.is_some()
    }

    fn settle(&mut self, entry: &Entry, now: Instant) {
        self.bucket.iter_mut().for_each(|bucket| bucket.settle(now));
        if let (Some(buckets), Some(recipients)) = (&mut self.recipients, &entry.recipients) {
            buckets.settle(recipients, now);
        }
    }

    fn drained_at(&self, now: Instant) -> f64 {
        self.drained * (-(now - self.looked_at).div_duration_f64(AHEAD)).exp()
    }
}
