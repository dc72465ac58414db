//! The barrier's check: which parts of an effect may be sent now, and in what form.

use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use bytes::Bytes;
use chrono::{DateTime, Utc};
use futures_util::FutureExt;

use super::probe::Held;
use super::render::Renderer;
use super::{change, suppression};
use crate::db::attempts::{Attempt, Loaded, PartResult};
use crate::effect::{Hint, Outcome, Part, PartState, fingerprint, piece_key};
use crate::kinds::{Destination, Family, Message, Parcel, Recovery, Rendered};

/// Kept free at the end of a dedupe window, for clocks and for the claim.
const MARGIN: Duration = Duration::from_secs(1);
const MOST_PIECES: usize = 1000;

/// One attempt, ready to be prepared.
#[derive(Default)]
pub struct Plan {
    pub parcel: Parcel,
    /// The parts that the parcel is for, in the order of its recipients.
    pub parts: Vec<usize>,
    pub attempt: Attempt,
    /// What is already known about this attempt's parts.
    pub results: Vec<PartResult>,
    /// When a write would be too late for the provider's dedupe window.
    pub deadline: Option<Instant>,
}

impl Plan {
    /// `read_at` is a moment before the effect was loaded.
    pub async fn new(renderer: &Renderer<'_>, effect: Loaded, read_at: Instant) -> Self {
        let Renderer { destination, hint, budget } = renderer;
        let mut plan = Self::default();
        let mut stored = effect.parts.map(|parts| parts.0).unwrap_or_default();
        let message = Message { key: hint.key, created_at: effect.created_at, json: effect.message.into() };
        if destination.kind.family == Family::Chat {
            plan.parcel.message = message.json.clone();
        }
        let suppressed = effect.suppressed;
        let packed = match (effect.change, effect.piece) {
            (None, None) if destination.kind.family == Family::Mail && (stored.len() > 1 || !suppressed.is_empty()) => {
                Box::pin(suppression::pack_mail(&mut plan, renderer, message, &stored, &suppressed)).await
            }
            _ if suppression::stops_all(&suppressed, &stored) => Err(suppression::reason(&suppressed[0])),
            (Some(change), _) => {
                Box::pin(change::pack(&mut plan, renderer, change.0, message)).await.map(|parts| stored = parts)
            }
            (None, Some(piece)) => {
                plan.pack_piece(hint, open_parts(&stored).next(), piece);
                Ok(())
            }
            (None, None) => renderer.render(message).await.and_then(|split| plan.pack(hint, split, &stored)),
        };
        if let Err(reason) = packed {
            let refuse = |part| PartResult::without_signal(part, Outcome::Refused(reason.clone()));
            (plan.parts, plan.results) = (Vec::new(), open_parts(&stored).map(refuse).collect());
            return plan;
        }

        let unknown =
            plan.parts.iter().filter_map(|part| stored.get(*part)).find(|part| part.state == PartState::Checking);
        plan.parcel.is_repeat = unknown.is_some();
        if unknown.is_none() && !matches!(destination.sender.recovery(), Recovery::Dedupe(_)) {
            return plan;
        }
        let _pages = if destination.sender.recovery() == Recovery::Lookup { budget.look_up(hint).await } else { None };
        let recovering = async {
            let recovered =
                AssertUnwindSafe(plan.recover(destination, unknown, effect.now, read_at)).catch_unwind().await;
            recovered.unwrap_or_else(|_| Err(Outcome::Refused("the sender panicked".into())))
        };
        match Box::pin(tokio::time::timeout(destination.policy.timeout, recovering))
            .await
            .unwrap_or_else(|_| Err(Outcome::Retry("the provider did not answer a query in time".into())))
        {
            Ok(None) => {}
            Ok(Some(why_not)) => plan.hold_in_doubt(destination, &stored, why_not),
            Err(outcome) => plan.end(outcome),
        }
        plan
    }

    /// Gives every part that is left the same outcome.
    pub fn end(&mut self, outcome: Outcome) {
        self.results.extend(PartResult::each(&self.parts, outcome));
        self.parts.clear();
    }

    /// Ends the attempt before anything is sent, and leaves every part to be tried again.
    pub fn hold(&mut self, held: Held) {
        match held {
            Held::Down(reason) => self.end(Outcome::Broken(reason)),
            Held::Spaced => {
                self.end(Outcome::Broken("earlier sends got no answer, so few are risked until one does".into()));
                self.results.iter_mut().for_each(PartResult::blame_the_tenant);
            }
        }
    }

    /// Takes out the recipients that the provider turned down, given by their places in the parcel.
    pub fn decline(parts: &mut Vec<usize>, results: &mut Vec<PartResult>, declined: Vec<(usize, Outcome)>) {
        let declined: Vec<_> = declined
            .into_iter()
            .filter_map(|(place, outcome)| Some(PartResult::new(*parts.get(place)?, outcome)))
            .collect();
        parts.retain(|part| declined.iter().all(|result| result.part != *part));
        results.extend(declined);
    }

    /// Picks the parts that are next, and makes their parcel.
    pub fn pack(&mut self, hint: &Hint, split: Rendered, stored: &[Part]) -> Result<(), String> {
        let count = match &split {
            Rendered::Whole(_) => 1,
            Rendered::Pieces(pieces) => pieces.len(),
            Rendered::Recipients { addresses, .. } => addresses.len(),
        };
        if !(1..=MOST_PIECES).contains(&count) {
            return Err(format!("the message makes {count} parts; it must make 1 to {MOST_PIECES}"));
        }
        if !stored.is_empty() && stored.len() != count {
            return Err("the destination has changed, and would split the message differently".into());
        }
        let splits = stored.is_empty() && count > 1;
        self.parts = if stored.is_empty() { (0..count).collect() } else { open_parts(stored).collect() };
        self.parcel.key = hint.key;
        match split {
            Rendered::Whole(payload) => self.parcel.payload = payload,
            Rendered::Pieces(pieces) if pieces.iter().any(|piece| piece.contains('\0')) => {
                return Err("a piece holds NUL".into());
            }
            Rendered::Pieces(mut pieces) => {
                let next = self.parts.first().copied();
                self.attempt.pieces = splits.then(|| pieces.clone());
                self.pack_piece(hint, next, pieces.swap_remove(next.unwrap_or_default()));
            }
            Rendered::Recipients { from, addresses, payload } => {
                self.parcel.recipients = self.parts.iter().map(|part| addresses[*part].clone()).collect();
                (self.parcel.from, self.parcel.payload) = (from, payload);
                self.attempt.names = splits.then_some(addresses);
            }
        }
        Ok(())
    }

    fn pack_piece(&mut self, hint: &Hint, part: Option<usize>, payload: String) {
        self.parts = part.into_iter().collect();
        (self.parcel.key, self.parcel.payload) = (piece_key(hint.key, part.unwrap_or_default()), Bytes::from(payload));
    }

    /// Tries to settle an `unknown` earlier attempt by a look-up, or to make its repeat safe by the provider's dedupe
    /// window. Gives `None` if the parts may be sent, and otherwise why not.
    async fn recover(
        &mut self,
        destination: &Destination,
        unknown: Option<&Part>,
        now: DateTime<Utc>,
        read_at: Instant,
    ) -> Result<Option<&'static str>, Outcome> {
        let recovery = destination.sender.recovery();
        if let Recovery::Dedupe(_) = recovery {
            self.attempt.identity = Some(fingerprint(destination.sender.identity().await?));
        }
        let Some((part, since)) = unknown.and_then(|part| Some((part, part.unknown_since?))) else { return Ok(None) };
        Ok(match recovery {
            Recovery::None => Some("the provider cannot tell whether it has the message"),
            Recovery::Lookup => match destination.sender.look_up(&self.parcel, since).await? {
                Some(receipt) => return Err(Outcome::Sent(receipt)),
                None => Some("the message was not found at the provider, which does not prove that it was not sent"),
            },
            Recovery::Dedupe(_) if part.identity != self.attempt.identity => {
                Some("the destination has changed, so the provider would not know the key")
            }
            Recovery::Dedupe(window) => {
                let spent = (now - since).to_std().unwrap_or_default() + destination.policy.timeout + MARGIN;
                self.deadline = window.checked_sub(spent).map(|left| read_at + left).filter(|at| *at > Instant::now());
                self.deadline.is_none().then_some("another try could not finish inside the provider's dedupe window")
            }
        })
    }

    /// Leaves the unknown parts in doubt, unless the destination wants each sent once more.
    fn hold_in_doubt(&mut self, destination: &Destination, stored: &[Part], why: &str) {
        let held =
            |part: &Part| part.state == PartState::Checking && (part.resent || !destination.policy.resend_on_doubt);
        let results = self.parts.iter().filter(|part| held(&stored[**part])).map(|part| {
            let first_error = stored[*part].error.as_deref().unwrap_or("no answer");
            PartResult::unsettled(*part, &format!("{first_error}; {why}"))
        });
        self.results.extend(results);
        match self.results.is_empty() {
            true => self.attempt.blind = true,
            // Any other parts come round again at once.
            false => self.parts.clear(),
        }
    }
}

/// With nothing stored, the message is one open part.
fn open_parts(stored: &[Part]) -> impl Iterator<Item = usize> {
    let is_open = |part: &Part| matches!(part.state, PartState::Pending | PartState::Checking);
    (0..stored.len().max(1)).filter(move |part| stored.get(*part).is_none_or(is_open))
}
