//! Acting on effects, in two steps: a page says what will happen to which, and its button does that to just those.

use askama::Template;
use axum::Form;
use axum::response::Response;
use uuid::Uuid;

use super::lists::{PAGE, Search};
use super::page::{Frame, Refusal, render};
use super::session::Visit;
use super::words;
use crate::db::effects::{self, Acted, Action, Row, Visibility};
use crate::effect::State;
use crate::http::{Problem, auth};

const MOST_AT_ONCE: usize = 1000;

/// An action, in words. `{}` stands for "3 effects".
#[derive(Clone, Copy)]
pub struct Offer {
    action: Action,
    pub name: &'static str,
    pub button: &'static str,
    order: &'static str,
    done: &'static str,
    consequence: &'static str,
    pub is_risky: bool,
}

const OFFERS: [Offer; 6] = [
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
        action: Action::Dismiss,
        name: "dismiss",
        button: "Dismiss",
        order: "Dismiss {}",
        done: "{} dismissed",
        consequence: "Nothing more is sent, and the outcome stays unknown. This cannot be undone.",
        is_risky: false,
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
        action: Action::Approve,
        name: "approve",
        button: "Approve",
        order: "Approve {}",
        done: "{} approved",
        consequence: "Each is sent now, or at its set time. A message that has gone cannot be called back.",
        is_risky: false,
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

/// What this visitor may do to an effect in `state`.
pub fn offers(visit: &Visit, state: State) -> Vec<Offer> {
    let is_open =
        |offer: &Offer| offer.action.states().contains(&state) && auth::permit(&visit.caller, offer.action).is_ok();
    OFFERS.into_iter().filter(is_open).collect()
}

fn fill(pattern: &str, count: usize) -> String {
    pattern.replace("{}", &words::some(count, "effect"))
}

type Fields = Vec<(String, String)>;

/// Reads a form, if it is this session's and the token allows its action.
fn read(visit: &Visit, fields: &Fields) -> Result<(Offer, Vec<Uuid>), Problem> {
    visit.check_form(field(fields, "csrf"))?;
    let offer = OFFERS.into_iter().find(|offer| offer.name == field(fields, "action"));
    let offer = offer.ok_or_else(|| Problem::invalid("there is no such action"))?;
    auth::permit(&visit.caller, offer.action)?;
    let keys = fields.iter().filter(|(name, _)| name == "key").map(|(_, key)| key.parse());
    let keys: Vec<Uuid> = keys.collect::<Result<_, _>>().map_err(|_| Problem::invalid("a key is a UUID"))?;
    match keys.len() {
        1..=MOST_AT_ONCE => Ok((offer, keys)),
        0 if field(fields, "all") == "on" => Ok((offer, keys)),
        _ => Err(Problem::invalid(format!("select 1 to {MOST_AT_ONCE} effects"))),
    }
}

fn field<'a>(fields: &'a Fields, wanted: &str) -> &'a str {
    fields.iter().find(|(name, _)| name == wanted).map_or("", |(_, value)| value)
}

#[derive(Template)]
#[template(path = "confirm.html")]
struct ConfirmPage {
    frame: Frame,
    offer: Offer,
    keys: Vec<Uuid>,
    /// The first few of `keys`.
    rows: Vec<Row>,
    skipped: usize,
    left_over: usize,
    back: String,
}

pub async fn confirm(visit: Visit, Form(fields): Form<Fields>) -> Result<Response, Refusal> {
    let (offer, mut keys) = read(&visit, &fields)?;
    let state = offer.action.states()[0].to_string();
    let (destination, turn) = (field(&fields, "destination"), field(&fields, "turn"));
    let back = match field(&fields, "from") {
        "effect" if keys.len() == 1 => visit.link(format!("/effects/{}", keys[0]), &[]),
        _ => visit.link(format!("/inbox/{state}"), &[("destination", destination), ("turn", turn)]),
    };

    // Oldest first, so that they rejoin their lanes in order. An inbox lists them newest first.
    keys.reverse();
    let mut db = visit.begin().await?;
    if field(&fields, "all") == "on" {
        let search =
            Search { state: state.clone(), destination: destination.into(), turn: turn.into(), ..Search::default() };
        keys = effects::keys(&mut db, Visibility::Tenant, &search.filter()?).await?;
    }
    let left_over = keys.len().saturating_sub(MOST_AT_ONCE);
    keys.truncate(MOST_AT_ONCE);

    let (mut rows, mut skipped) = (Vec::new(), Vec::new());
    for &key in keys.iter().take(PAGE as usize) {
        match effects::row(&mut db, key).await?.filter(|row| offer.action.states().contains(&row.state)) {
            Some(row) => rows.push(row),
            None => skipped.push(key),
        }
    }
    drop(db);
    keys.retain(|key| !skipped.contains(key));
    let frame = Frame::new(visit, &state).await?;
    Ok(render(&ConfirmPage { frame, offer, keys, rows, skipped: skipped.len(), left_over, back }))
}

#[derive(Template)]
#[template(path = "done.html")]
struct DonePage {
    frame: Frame,
    offer: Offer,
    done: usize,
    /// The skipped ones come first.
    acted: Vec<Acted>,
}

pub async fn act(visit: Visit, Form(fields): Form<Fields>) -> Result<Response, Refusal> {
    let (offer, keys) = read(&visit, &fields)?;
    let mut db = visit.begin().await?;
    let mut acted = effects::act(&mut db, Visibility::Tenant, &keys, offer.action, Some(&visit.caller.actor())).await?;
    db.commit().await?;
    acted.sort_by_key(|acted| acted.done);
    let done = acted.iter().filter(|acted| acted.done).count();
    let frame = Frame::after_change(visit, &offer.action.states()[0].to_string()).await;
    Ok(render(&DonePage { frame, offer, done, acted }))
}
