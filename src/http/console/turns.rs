//! Turns that were set aside: nothing runs them again until a person says so.

use askama::Template;
use axum::extract::Query;
use axum::response::{Redirect, Response};
use serde::Deserialize;

use super::frame::Frame;
use super::response::{Refusal, missing, render};
use super::search::PAGE;
use super::session::{Signed, Visit};
use super::{message, tenants, words};
use crate::client::turns;
use crate::db::console;
use crate::db::tokens::Permission;
use crate::db::turn_list::{self, Turn, TurnState};
use crate::http::auth;

/// A turn's name may be anything, even `..`, so it is never part of a path.
#[derive(Deserialize)]
pub struct Asked {
    turn: Option<String>,
    /// The last turn on the page before.
    after: Option<String>,
}

#[derive(Template)]
#[template(path = "turns.html", config = "src/http/console/askama.toml")]
struct TurnsPage {
    frame: Frame,
    turns: Vec<Turn>,
    has_more: bool,
}

#[derive(Template)]
#[template(path = "turn.html", config = "src/http/console/askama.toml")]
struct TurnPage {
    frame: Frame,
    turn: Turn,
    /// `None` once erased.
    input: Option<String>,
}

impl TurnPage {
    fn state(&self) -> (&'static str, &'static str) {
        match self.turn.state {
            TurnState::Running => ("Running", "busy"),
            TurnState::Finished => ("Finished", "good"),
            TurnState::SetAside => ("Set aside", "warn"),
        }
    }
}

pub async fn show(visit: Visit, Query(asked): Query<Asked>) -> Result<Response, Refusal> {
    let frame = Frame::new(visit, "turns").await?;
    if frame.visit.tenant.is_none() {
        return Ok(tenants::choose(frame, "set_aside", &[("turn", asked.turn.as_deref().unwrap_or_default())]));
    }
    let mut db = frame.visit.begin().await?;
    if let Some(name) = &asked.turn {
        let turn = turn_list::page(&mut *db, Some(name), None, None, 1).await?.pop();
        let turn = turn.ok_or_else(|| missing("no turn of this name was begun"))?;
        let input = console::effects::input_of_turn(&mut db, name).await?.map(|json| message::indent(&json).0);
        return Ok(render(&TurnPage { frame, turn, input }));
    }
    let (state, most) = (Some(TurnState::SetAside), i64::from(PAGE) + 1);
    let mut turns = turn_list::page(&mut *db, None, state, asked.after.as_deref(), most).await?;
    let has_more = turns.len() > PAGE as usize;
    turns.truncate(PAGE as usize);
    Ok(render(&TurnsPage { frame, turns, has_more }))
}

#[derive(Deserialize)]
pub struct Verdict {
    turn: String,
    action: Choice,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Choice {
    Retry,
    Dismiss,
}

/// If the turn is no longer set aside, nothing is done, and its page shows what became of it.
pub async fn settle(Signed(visit, Verdict { turn, action }): Signed<Verdict>) -> Result<Redirect, Refusal> {
    auth::require(&visit.caller, Permission::Resolve)?;
    let mut db = visit.begin().await?;
    match action {
        Choice::Retry => turns::retry(&mut *db, &turn).await?,
        Choice::Dismiss => turns::dismiss(&mut *db, &turn).await?,
    };
    db.commit().await?;
    Ok(Redirect::to(&visit.link("/turns", &[("turn", &turn)])))
}
