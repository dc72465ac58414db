//! Rates, as token buckets.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::db::feed::FlowId;

/// Allows `rate` sends a second, and a burst of one second's worth.
///
/// A hint that nobody has claimed yet still takes up room in the bucket, so workers that come back meet no
/// larger burst.
#[derive(Debug)]
pub struct Bucket {
    rate: f64,
    tokens: f64,
    unclaimed: usize,
    at: Instant,
}

impl Bucket {
    /// Starts with one token, since another relay may just have spent the rest.
    pub fn new(rate: f64, now: Instant) -> Self {
        Self { rate, tokens: 1.0, unclaimed: 0, at: now }
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    pub fn available(&self, now: Instant) -> usize {
        self.tokens_at(now) as usize
    }

    /// How long until there are this many tokens.
    pub fn wait(&self, tokens: usize, now: Instant) -> Duration {
        let missing = tokens as f64 - self.tokens_at(now);
        if missing <= 0.0 {
            return Duration::ZERO;
        }
        // If they do not fit, time alone will not bring them, however little is missing.
        let missing = if (tokens + self.unclaimed) as f64 > self.burst() { missing.max(0.5) } else { missing };
        // Rounded up: waking a nanosecond early would find no token and nothing to wait for.
        Duration::from_secs_f64(missing / self.rate) + Duration::from_micros(1)
    }

    pub fn take(&mut self, now: Instant) {
        (self.tokens, self.at) = (self.tokens_at(now) - 1.0, now);
        self.unclaimed += 1;
    }

    /// A hint has been claimed, or never will be.
    pub fn confirm(&mut self, now: Instant) {
        (self.tokens, self.at) = (self.tokens_at(now), now);
        self.unclaimed = self.unclaimed.saturating_sub(1);
    }

    /// Whether it has been full for this long.
    fn is_idle(&self, time: Duration, now: Instant) -> bool {
        let filling = (now - self.at).checked_sub(time);
        filling.is_some_and(|filling| self.tokens_at(self.at + filling) >= self.burst())
    }

    fn burst(&self) -> f64 {
        self.rate.max(1.0)
    }

    fn tokens_at(&self, now: Instant) -> f64 {
        (self.tokens + (now - self.at).as_secs_f64() * self.rate).min(self.burst() - self.unclaimed as f64)
    }
}

/// A bucket for each recipient who has had something lately.
///
/// What a recipient's rate holds back waits in Postgres, and is told when to come back. So that one requester's flood
/// does not keep the others from that recipient, each requester may reserve only one token at a time. Its other
/// effects are told to come back after that one, spaced by the rate.
#[derive(Debug)]
pub struct Recipients {
    rate: f64,
    buckets: FxHashMap<i64, Bucket>,
    wait_lists: FxHashMap<i64, WaitList>,
    tidy_at: usize,
}

/// A tenant, and whether its effect is `bulk`.
type Requester = (Arc<str>, bool);

#[derive(Debug, Default)]
struct WaitList {
    /// Whom the next tokens are kept for.
    reservations: Vec<Reservation>,
    /// When the last of each requester's other effects comes back.
    booked: FxHashMap<Requester, Instant>,
}

/// When an effect first made a reservation, and its id. Every wait list goes by this order, so two mails with the
/// same recipients never wait for each other.
type Ticket = (Instant, i64);

#[derive(Clone, Debug)]
struct Reservation {
    ticket: Ticket,
    requester: Requester,
    back_at: Instant,
}

impl Recipients {
    /// No effect is deferred for much longer than this, so that a raised rate is noticed.
    const HORIZON: Duration = Duration::from_secs(3600);
    /// An effect that is this late for its reservation has been cancelled, most likely.
    const GRACE: Duration = Duration::from_secs(1);

    pub fn new(rate: f64) -> Self {
        Self { rate, buckets: FxHashMap::default(), wait_lists: FxHashMap::default(), tidy_at: 0 }
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    /// Takes a token from each recipient, or none and says when to come back.
    pub fn take(&mut self, flow: &FlowId, effect: i64, recipients: &[i64], now: Instant) -> Result<(), Duration> {
        self.tidy(now);
        let reservations = recipients
            .iter()
            .filter_map(|recipient| self.wait_lists.get(recipient))
            .flat_map(|list| &list.reservations);
        let ticket = reservations
            .map(|reservation| reservation.ticket)
            .find(|ticket| ticket.1 == effect)
            .unwrap_or((now, effect));
        let wait = recipients.iter().map(|recipient| self.wait(*recipient, ticket, now)).max().unwrap_or_default();
        if !wait.is_zero() {
            let reservation = Reservation { ticket, requester: (flow.tenant.clone(), flow.bulk), back_at: now + wait };
            return Err(self.book(reservation, recipients) - now);
        }
        for recipient in recipients {
            let full = || Bucket { tokens: f64::MAX, ..Bucket::new(self.rate, now) };
            self.buckets.entry(*recipient).or_insert_with(full).take(now);
            if let Some(list) = self.wait_lists.get_mut(recipient) {
                list.reservations.retain(|reservation| reservation.ticket != ticket);
            }
        }
        Ok(())
    }

    pub fn confirm(&mut self, recipients: &[i64], now: Instant) {
        for recipient in recipients {
            if let Some(bucket) = self.buckets.get_mut(recipient) {
                bucket.confirm(now);
            }
        }
    }

    /// How long until the recipient has a token that is not kept for another effect.
    fn wait(&mut self, recipient: i64, ticket: Ticket, now: Instant) -> Duration {
        let Some(bucket) = self.buckets.get(&recipient) else { return Duration::ZERO };
        let ahead = self.wait_lists.get_mut(&recipient).map_or(0, |list| {
            list.reservations.retain(|reservation| now < reservation.back_at + Self::GRACE);
            if list.reservations.is_empty() && bucket.is_idle(Self::GRACE, now) {
                list.booked.clear();
            }
            list.reservations.iter().filter(|reservation| reservation.ticket < ticket).count()
        });
        bucket.wait(ahead + 1, now)
    }

    /// Says when the effect is to come back, and makes the reservation unless its requester has one already.
    fn book(&mut self, reservation: Reservation, recipients: &[i64]) -> Instant {
        let is_rival =
            |other: &Reservation| other.requester == reservation.requester && other.ticket != reservation.ticket;
        let back_at = reservation.back_at;
        for recipient in recipients {
            if let Some(list) = self.wait_lists.get_mut(recipient).filter(|list| list.reservations.iter().any(is_rival))
            {
                let booked = list.booked.entry(reservation.requester).or_insert(back_at);
                let next = *booked + Duration::from_secs_f64(1.0 / self.rate);
                *booked = if next > back_at + Self::HORIZON { back_at } else { next.max(back_at) };
                return *booked;
            }
        }
        for recipient in recipients {
            let reservations = &mut self.wait_lists.entry(*recipient).or_default().reservations;
            reservations.retain(|other| other.ticket != reservation.ticket);
            reservations.push(reservation.clone());
        }
        back_at
    }

    /// A full bucket is the same as none.
    fn tidy(&mut self, now: Instant) {
        if self.buckets.len() + self.wait_lists.len() >= self.tidy_at {
            self.buckets.retain(|_, bucket| !bucket.is_idle(Self::GRACE, now));
            self.wait_lists.retain(|recipient, _| self.buckets.contains_key(recipient));
            self.tidy_at = 2 * (self.buckets.len() + self.wait_lists.len()) + 1024;
        }
    }
}
