//! Stops before Discord would say no, because it bans an address that earns 10,000 of 401, 403 and 429 in ten minutes.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use url::Url;

use crate::effect::{Outcome, Scope};
use crate::kinds::http::Reply;

/// A process may earn a burst of such replies, and then one in each `COST`: 2,200 in ten minutes.
const BURST: u32 = 1000;
const COST: Duration = Duration::from_millis(500);
const BAN_WINDOW: Duration = Duration::from_secs(600);

/// For each server, when this process will have paid for all such replies. Every bot here shares one address.
static PAID_AT: LazyLock<Mutex<HashMap<String, Instant>>> = LazyLock::new(Mutex::default);

/// One bot's standing with Discord.
pub struct Limits {
    server: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// When each route whose allowance is used up gets a new one.
    used_up: HashMap<String, Instant>,
    last_offence: Option<Instant>,
}

impl Limits {
    pub fn new(url: &Url) -> Self {
        Self { server: url.origin().ascii_serialization(), state: Mutex::default() }
    }

    /// The wait that a request must keep, if any. A bot that gives no offence never waits for the others.
    pub fn admit(&self, route: &str, now: Instant) -> Result<(), Outcome> {
        let state = self.state.lock().unwrap();
        let until = |at: Option<&Instant>| at.and_then(|at| at.checked_duration_since(now));
        if let Some(wait) = until(state.used_up.get(route)) {
            return Err(Outcome::Wait {
                reason: "the channel's rate limit is used up".into(),
                wait,
                scope: Scope::Effect,
            });
        }
        if state.last_offence.is_some_and(|at| now - at < BAN_WINDOW)
            && let Some(wait) =
                until(PAID_AT.lock().unwrap().get(&self.server)).and_then(|due| due.checked_sub(COST * BURST))
        {
            let reason = "slowed down, because Discord bans an address that it refuses too often".into();
            return Err(Outcome::Wait { reason, wait, scope: Scope::Destination });
        }
        Ok(())
    }

    pub fn note(&self, route: &str, reply: &Reply) {
        let now = Instant::now();
        if reply.header("x-ratelimit-remaining") == Some("0")
            && let Some(Ok(seconds @ 0.0..=3600.0)) = reply.header("x-ratelimit-reset-after").map(str::parse)
        {
            let used_up = &mut self.state.lock().unwrap().used_up;
            used_up.retain(|_, renewal| *renewal > now);
            used_up.insert(route.into(), now + Duration::from_secs_f64(seconds));
        }
        if matches!(reply.status.as_u16(), 401 | 403 | 429) {
            self.note_offence(now);
        }
    }

    fn note_offence(&self, now: Instant) {
        self.state.lock().unwrap().last_offence = Some(now);
        let mut paid_at = PAID_AT.lock().unwrap();
        paid_at.retain(|_, at| *at > now);
        *paid_at.entry(self.server.clone()).or_insert(now) += COST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bots_that_are_always_refused_stay_far_below_the_ban_and_hold_up_no_other() {
        let url = Url::parse("https://discord.example").unwrap();
        let (refused, healthy) = ([(); 3].map(|()| Limits::new(&url)), Limits::new(&url));
        let (start, mut offences) = (Instant::now(), 0);
        // Each tries at Discord's 50 a second.
        for now in (0..600 * 50).map(|tick| start + Duration::from_millis(20) * tick) {
            for bot in refused.iter().filter(|bot| bot.admit("route", now).is_ok()) {
                bot.note_offence(now);
                offences += 1;
            }
            assert_eq!(healthy.admit("route", now), Ok(()));
        }
        assert!((2190..=2210).contains(&offences), "{offences}");
    }
}
