//! Acting on effects. A form proposes a decision, its page says what will happen to which, and that page's button
//! carries it out, once. Every page comes from a plain GET, so reloading it or going back to it changes nothing.

use std::collections::BTreeMap;

use askama::Template;
use axum::Form;
use axum::extract::{Path, Query};
use axum::response::{Redirect, Response};
use serde::Deserialize;
use serde::de::IgnoredAny;
use sqlx::PgConnection;
use uuid::Uuid;

use super::frame::Frame;
use super::offers::{OFFERS, Offer, fill};
use super::response::{Refusal, local, missing, render};
use super::rows::{self, Line};
use super::search::{PAGE, Search};
use super::session::{Signed, Visit};
use super::words;
use crate::db::console::decisions::{self, Decision, Proposal};
use crate::db::effects::{self, Acted, Visibility};
use crate::http::{Problem, auth};

const MOST_AT_ONCE: usize = 1000;

/// The page on which the decision began, with its filter. It may name a person, so it is not stored.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Origin {
    back: String,
}

/// The query holds the list's search, and the form the action and the ticked keys, or `all`.
pub async fn propose(
    visit: Visit,
    Query(search): Query<Search>,
    Form(fields): Form<Vec<(String, String)>>,
) -> Result<Redirect, Refusal> {
    let values = |wanted: &'static str| fields.iter().filter(move |(name, _)| name == wanted).map(|(_, value)| value);
    let field = |wanted| values(wanted).next().map_or("", String::as_str);
    visit.check_form(field("csrf"))?;
    let offer = OFFERS.into_iter().find(|offer| offer.name == field("action"));
    let action = offer.ok_or_else(|| Problem::invalid("there is no such action"))?.action;
    auth::permit(&visit.caller, action)?;
    let as_of = field("as_of").parse().map_err(|_| Problem::invalid("the form is incomplete; load its page again"))?;

    // Oldest first, so that they rejoin their lanes in order. An inbox lists them newest first.
    let mut db = visit.begin().await?;
    let mut candidates = Vec::new();
    if field("all") == "on" {
        for filter in search.filters()? {
            filter.state.ok_or_else(|| Problem::invalid("all pages can be chosen only in an inbox"))?;
            candidates.extend(effects::keys(&mut db, Visibility::Tenant, &filter).await?);
        }
    } else {
        let keys: Result<_, _> = values("key").rev().map(|key| key.parse()).collect();
        candidates = keys.map_err(|_| Problem::invalid("a key is a UUID"))?;
        if candidates.is_empty() {
            return Err(Problem::invalid("select at least one effect").into());
        }
    }
    let mut proposal = Proposal { action, as_of, keys: Vec::new(), left_out: BTreeMap::new(), left_over: 0 };
    choose(&mut db, &candidates, &mut proposal).await?;
    let id = decisions::propose(&mut db, &proposal).await?;
    db.commit().await?;
    Ok(Redirect::to(&visit.link(format!("/decisions/{id}"), &[("back", field("back"))])))
}

/// Takes the first thousand to which the action can be done. Those to which it cannot must not use up the round.
async fn choose(db: &mut PgConnection, candidates: &[Uuid], proposal: &mut Proposal) -> Result<(), Problem> {
    for batch in candidates.chunks(MOST_AT_ONCE) {
        if proposal.keys.len() == MOST_AT_ONCE {
            proposal.left_over += batch.len() as i32;
            continue;
        }
        for (key, obstacle) in decisions::obstacles(db, batch, proposal.action, proposal.as_of).await? {
            match obstacle {
                Some(reason) => *proposal.left_out.entry(reason).or_default() += 1,
                None if proposal.keys.len() < MOST_AT_ONCE => proposal.keys.push(key),
                None => proposal.left_over += 1,
            }
        }
    }
    Ok(())
}

#[derive(Template)]
#[template(path = "confirm.html", config = "src/http/console/askama.toml")]
struct ConfirmPage {
    frame: Frame,
    offer: Offer,
    proposal: Proposal,
    /// The first few of its effects.
    lines: Vec<Line>,
    here: String,
    back: String,
}

#[derive(Template)]
#[template(path = "done.html", config = "src/http/console/askama.toml")]
struct DonePage {
    frame: Frame,
    offer: Offer,
    done: usize,
    /// The skipped ones come first.
    acted: Vec<Acted>,
    back: String,
}

pub async fn show(visit: Visit, Path(id): Path<Uuid>, Query(origin): Query<Origin>) -> Result<Response, Refusal> {
    let mut db = visit.begin().await?;
    let Decision { proposal, results } = get(&mut db, id).await?;
    let offer = Offer::of(proposal.action);
    let back = local(&origin.back).map_or_else(|| visit.link("/", &[]), String::from);
    let section = back.strip_prefix("/inbox/").and_then(|rest| rest.split('?').next()).unwrap_or("effects").to_owned();
    if let Some(mut acted) = results.map(|results| results.0) {
        drop(db);
        acted.sort_by_key(|acted| acted.done);
        let done = acted.iter().filter(|acted| acted.done).count();
        return Ok(render(&DonePage { frame: Frame::after_change(visit, &section).await, offer, done, acted, back }));
    }
    let mut first = Vec::new();
    for &key in proposal.keys.iter().take(PAGE as usize) {
        first.extend(effects::row(&mut db, key).await?);
    }
    let lines = rows::describe(&mut db, first).await?;
    drop(db);
    let here = visit.link(format!("/decisions/{id}"), &[("back", &origin.back)]);
    Ok(render(&ConfirmPage { frame: Frame::new(visit, &section).await?, offer, proposal, lines, here, back }))
}

pub async fn carry_out(
    Path(id): Path<Uuid>,
    Query(origin): Query<Origin>,
    Signed(visit, _): Signed<IgnoredAny>,
) -> Result<Redirect, Refusal> {
    let mut db = visit.begin().await?;
    auth::permit(&visit.caller, get(&mut db, id).await?.proposal.action)?;
    decisions::carry_out(&mut db, id, &visit.caller.actor()).await?;
    db.commit().await?;
    Ok(Redirect::to(&visit.link(format!("/decisions/{id}"), &[("back", &origin.back)])))
}

async fn get(db: &mut PgConnection, id: Uuid) -> Result<Decision, Refusal> {
    decisions::get(db, id).await?.ok_or_else(|| missing("this decision is too old; choose its effects again"))
}
