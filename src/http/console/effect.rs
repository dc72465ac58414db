//! One effect: its message, its parts and its timeline.

use askama::Template;
use axum::extract::Path;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{Html, IntoResponse, Response};
use sqlx::PgConnection;
use uuid::Uuid;

use super::frame::Frame;
use super::message::{self, Preview};
use super::offers::{Offer, offers};
use super::response::{Refusal, missing, render};
use super::session::Visit;
use super::words;
use crate::db::effects::{self, Attempt, Effect, Row, Visibility};
use crate::effect::{Part, State};
use crate::http::Problem;

/// `sandbox` holds even if the frame is opened by itself.
const MAIL_POLICY: &str =
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; frame-ancestors 'self'";
const MOST_EVENTS: usize = 200;

#[derive(Template)]
#[template(path = "effect.html", config = "src/http/console/askama.toml")]
struct EffectPage {
    frame: Frame,
    row: Row,
    /// `None` once erased.
    message: Option<Preview>,
    timeline: Vec<Attempt>,
    has_earlier: bool,
    offers: Vec<Offer>,
}

impl EffectPage {
    fn parts(&self) -> &[Part] {
        self.row.parts.as_ref().map(|parts| parts.as_slice()).filter(|parts| parts.len() > 1).unwrap_or_default()
    }

    fn below(&self, name: &str) -> String {
        format!("/effects/{}/{name}", self.row.key)
    }

    fn meaning(&self) -> Option<&'static str> {
        match self.row.state {
            State::InDoubt => Some("It may or may not have been sent, and will not be sent again unasked."),
            State::Failed => Some("It was refused or given up."),
            State::AwaitingApproval => Some("It goes only if somebody approves it."),
            State::Pending if self.row.error.is_some() => Some("It will be tried again."),
            _ => None,
        }
    }
}

/// An event's title and its colour. The worker's `retry` and an operator's differ by who did it.
fn tell(attempt: &Attempt) -> (String, &'static str) {
    let (title, tone) = match (attempt.event.as_str(), attempt.actor.is_some()) {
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
        ("cancel", _) => ("Cancelled", ""),
        ("resolve_sent", _) => ("Marked as sent", "good"),
        ("resolve_resend", _) => ("Queued to be sent again", "busy"),
        ("resolve_dismiss", _) => ("Dismissed", ""),
        (other, _) => return (words::label(other), ""),
    };
    (title.into(), tone)
}

pub async fn show(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    let mut db = visit.begin().await?;
    let Effect { row, message } = get(&mut db, key).await?;
    let mut timeline = effects::attempts(&mut db, Visibility::Tenant, key).await?;
    drop(db);
    let has_earlier = timeline.drain(..timeline.len().saturating_sub(MOST_EVENTS)).count() > 0;
    let message = aside(move || message.map(|json| Preview::new(json.get()))).await?;
    let offers = offers(&visit, row.state);
    let frame = Frame::new(visit, "effects").await?;
    Ok(render(&EffectPage { frame, row, message, timeline, has_earlier, offers }))
}

pub async fn html(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    let message = get(&mut *visit.begin().await?, key).await?.message;
    let html = aside(move || message::html(message?.get())).await?.ok_or_else(|| missing("the message has no HTML"))?;
    Ok(([(CONTENT_SECURITY_POLICY, MAIL_POLICY)], Html(html)).into_response())
}

pub async fn download(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    let message = get(&mut *visit.begin().await?, key).await?.message;
    let json: Box<str> = message.ok_or_else(|| missing("the message has been erased"))?.0.into();
    let file = format!("attachment; filename={key}.json");
    Ok(([(CONTENT_TYPE, "application/json"), (CONTENT_DISPOSITION, &file)], json).into_response())
}

async fn get(db: &mut PgConnection, key: Uuid) -> Result<Effect, Refusal> {
    effects::get(db, Visibility::Tenant, key).await?.ok_or_else(|| missing("there is no effect with this key"))
}

/// Reading 25 MiB must not hold up a worker in the same process.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Problem> {
    tokio::task::spawn_blocking(work).await.map_err(Problem::unavailable)
}
