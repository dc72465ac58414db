//! One effect: its message, its parts and its timeline.

use std::collections::HashMap;

use askama::Template;
use axum::extract::Path;
use axum::response::{IntoResponse, Redirect, Response};
use uuid::Uuid;

use super::frame::Frame;
use super::message::{self, Preview};
use super::offers::{Offer, offers};
use super::response::{Refusal, aside, destination_path, link, missing, render};
use super::session::Visit;
use super::words;
use crate::db::console::effects::Body;
use crate::db::effects::{self, Attempt, Effect, Row, Visibility};
use crate::db::{console, deliveries, tokens};
use crate::effect::{Part, Receipt, State};

const MOST_TRIES: usize = 200;
/// Each picture that the page shows has the server read the whole message again.
const MOST_PICTURES: usize = 4;

#[derive(Template)]
#[template(path = "effect.html", config = "src/http/console/askama.toml")]
struct EffectPage {
    frame: Frame,
    row: Row,
    /// `None` once erased.
    message: Option<Preview>,
    /// The text of each piece that is in doubt or has failed, by its place among the parts.
    pieces: HashMap<usize, String>,
    bodies: Vec<Body>,
    deliveries: Vec<deliveries::Row>,
    /// The effect that it waits for just now.
    awaited: Option<Row>,
    timeline: Vec<Attempt>,
    has_earlier: bool,
    offers: Vec<Offer>,
}

impl EffectPage {
    fn parts(&self) -> &[Part] {
        self.row.parts.as_ref().map(|parts| parts.as_slice()).filter(|parts| parts.len() > 1).unwrap_or_default()
    }

    fn here(&self) -> String {
        self.frame.link(format!("/effects/{}", self.row.key))
    }

    fn below(&self, name: &str) -> String {
        format!("/effects/{}/{name}", self.row.key)
    }

    fn file(&self, number: usize) -> String {
        self.frame.link(self.below(&format!("files/{number}")))
    }

    fn meaning(&self) -> Option<&'static str> {
        match self.row.state {
            State::Sent if self.row.receipt.as_ref().is_some_and(is_dry_run) => {
                Some("This was a dry run: nobody got it.")
            }
            State::InDoubt => Some("It may or may not have been sent, and will not be sent again unasked."),
            State::Failed => Some("It was refused or given up."),
            State::AwaitingApproval => Some("It goes only if somebody approves it."),
            State::Pending | State::Sending if self.row.draft => {
                Some("It is being streamed, and waits for its final text.")
            }
            State::Pending if self.row.error.is_some() => Some("It will be tried again."),
            _ => None,
        }
    }
}

fn is_dry_run(receipt: &Receipt) -> bool {
    receipt["dry_run"] == true
}

/// A receipt without its body, which has a card of its own.
fn briefly(receipt: &Receipt) -> String {
    let mut receipt = receipt.clone();
    receipt.as_object_mut().map(|fields| fields.remove("body"));
    words::cut(&receipt.to_string(), 500)
}

fn laid_out(body: &Body) -> String {
    if body.is_json { message::indent(&body.text).0 } else { body.text.clone() }
}

/// An event's title and its colour. The worker's `retry` and an operator's differ by who did it.
fn tell(attempt: &Attempt) -> (String, &'static str) {
    let (title, tone) = match (attempt.event.as_str(), attempt.actor.is_some()) {
        ("sent", _) if attempt.receipt.as_ref().is_some_and(is_dry_run) => ("A dry run kept it", ""),
        ("sent", _) => ("The provider accepted it", "good"),
        ("refused", _) => ("The provider refused it", "bad"),
        ("broken", _) => ("The destination was down", "bad"),
        ("retry", false) => ("An attempt failed", "warn"),
        ("wait", _) => ("The provider asked for a wait", "busy"),
        ("unknown", _) => ("An attempt's outcome is unknown", "warn"),
        ("unsettled", _) => ("Nothing settled the unknown attempt", "warn"),
        ("differs", _) => ("A replay differed", ""),
        ("retry", true) => ("Retried", "busy"),
        ("approve", _) => ("Approved", "busy"),
        ("reject", _) => ("Rejected", ""),
        ("cancel", _) => ("Cancelled", ""),
        ("resolve_sent", _) => ("Marked as sent", "good"),
        ("resolve_resend", _) => ("Queued to be sent again", "busy"),
        ("resolve_dismiss", _) => ("Dismissed", ""),
        (other, _) => return (words::label(other), ""),
    };
    (title.into(), tone)
}

pub async fn show(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    // A link that a tenant copied does not say whose effect it is.
    if visit.tenant.is_none()
        && let Some(tenant) = tokens::tenant_of(&visit.app.pool, &visit.caller, key).await?
    {
        return Ok(Redirect::to(&link(&format!("/effects/{key}"), &[("tenant", &tenant)])).into_response());
    }
    let unknown = || missing("there is no effect with this key");
    visit.tenant.as_ref().ok_or_else(unknown)?;

    let frame = Frame::new(visit, "effects").await?;
    let mut db = frame.visit.begin().await?;
    let Effect { row, message } = effects::get(&mut db, Visibility::Tenant, key).await?.ok_or_else(unknown)?;
    let (timeline, has_earlier) = console::effects::timeline(&mut db, key, MOST_TRIES).await?;
    let family = console::effects::family(&mut db, key).await?;
    let pieces = console::effects::troubled_pieces(&mut db, key).await?;
    let bodies = console::effects::bodies(&mut db, key).await?;
    let deliveries = deliveries::of(&mut db, Visibility::Tenant, &[key]).await?;
    let awaited = match row.waits_for {
        Some(other) => effects::row(&mut db, other).await?,
        None => None,
    };
    drop(db);
    let pieces = pieces.into_iter().map(|(place, payload)| (place, message::text_of_piece(&payload))).collect();
    let message = aside(move || message.map(|json| Preview::new(json.get(), family))).await?;
    let offers = offers(&frame.visit, row.state);
    Ok(render(&EffectPage { frame, row, message, pieces, bodies, deliveries, awaited, timeline, has_earlier, offers }))
}
