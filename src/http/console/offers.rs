//! The actions that the console offers, in words.

use super::session::Visit;
use super::words;
use crate::db::effects::Action;
use crate::effect::State;
use crate::http::auth;

/// An action, in words. `{}` stands for "3 effects".
#[derive(Clone, Copy)]
pub struct Offer {
    pub action: Action,
    pub name: &'static str,
    pub button: &'static str,
    pub order: &'static str,
    pub done: &'static str,
    pub consequence: &'static str,
    pub is_risky: bool,
}

pub const OFFERS: [Offer; 7] = [
    Offer {
        action: Action::Sent,
        name: "sent",
        button: "Mark as sent",
        order: "Mark {} as sent",
        done: "{} marked as sent",
        consequence: "Each unknown part is recorded as sent, for good, and is not sent again. If one did not arrive, its \
                      recipient will never get it. Parts that waited behind it then go.",
        is_risky: false,
    },
    Offer {
        action: Action::Resend,
        name: "resend",
        button: "Send again",
        order: "Send {} again",
        done: "{} queued to be sent again",
        consequence: "Each unknown part is sent again, so its recipient may get it twice. Parts known to be sent are not.",
        is_risky: true,
    },
    Offer {
        action: Action::Retry,
        name: "retry",
        button: "Retry",
        order: "Retry {}",
        done: "{} queued to be tried again",
        consequence: "The parts that nobody got are tried again, from the back of their lanes. Nobody gets anything twice.",
        is_risky: false,
    },
    Offer {
        action: Action::Dismiss,
        name: "dismiss",
        button: "Dismiss",
        order: "Dismiss {}",
        done: "{} dismissed",
        consequence: "Each leaves its inbox as it is, failed or unknown, and nothing more of it is sent. This cannot be undone.",
        is_risky: false,
    },
    Offer {
        action: Action::Approve,
        name: "approve",
        button: "Approve",
        order: "Approve {}",
        done: "{} approved",
        consequence: "Each is sent now, or at its set time. A message that has gone cannot be called back.",
        is_risky: false,
    },
    Offer {
        action: Action::Reject,
        name: "reject",
        button: "Reject",
        order: "Reject {}",
        done: "{} rejected",
        consequence: "Each is cancelled and never sent, even if the app enqueues it again. This cannot be undone.",
        is_risky: true,
    },
    Offer {
        action: Action::Cancel,
        name: "cancel",
        button: "Cancel sending",
        order: "Cancel {}",
        done: "{} cancelled",
        consequence: "Each is never sent, even if the app enqueues it again. One that has begun to go is left alone.",
        is_risky: true,
    },
];

impl Offer {
    pub fn of(action: Action) -> Self {
        OFFERS.into_iter().find(|offer| offer.action == action).expect("every action is offered")
    }
}

/// What this visitor may do to an effect in `state`.
pub fn offers(visit: &Visit, state: State) -> Vec<Offer> {
    let is_open =
        |offer: &Offer| offer.action.states().contains(&state) && auth::permit(&visit.caller, offer.action).is_ok();
    let mut open: Vec<_> = OFFERS.into_iter().filter(is_open).collect();
    // Where both apply they do the same.
    if open.iter().any(|offer| offer.action == Action::Reject) {
        open.retain(|offer| offer.action != Action::Cancel);
    }
    open
}

pub fn fill(pattern: &str, count: usize) -> String {
    pattern.replace("{}", &words::some(count, "effect"))
}
