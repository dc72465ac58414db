//! Acting on effects, in two steps: a page says what will happen to which, and its button does that to just those.

use askama::Template;
use axum::Form;
use axum::response::Response;
use uuid::Uuid;

use super::frame::Frame;
use super::offers::{OFFERS, Offer, fill};
use super::response::{Refusal, render};
use super::search::{PAGE, Search};
use super::session::Visit;
use super::words;
use crate::db::effects::{self, Acted, Row, Visibility};
use crate::http::{Problem, auth};

const MOST_AT_ONCE: usize = 1000;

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
#[template(path = "confirm.html", config = "src/http/console/askama.toml")]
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
#[template(path = "done.html", config = "src/http/console/askama.toml")]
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
