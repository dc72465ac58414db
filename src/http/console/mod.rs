//! The console: pages made on the server, which load nothing from elsewhere and work without scripts.

mod actions;
mod attachments;
mod chart;
mod content;
mod destinations;
mod effect;
mod find;
mod frame;
mod health;
mod lists;
mod login;
mod message;
mod offers;
mod overview;
mod response;
mod rows;
mod search;
mod session;
mod setup;
mod suppressions;
mod tenants;
mod turns;
mod words;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::{
    ACCEPT, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
    X_DNS_PREFETCH_CONTROL,
};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use super::{App, Problem};
use response::Refusal;
pub use session::EndingSessions;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const LONGEST_FORM: usize = 64 << 10;
const LONGEST_REQUEST: std::time::Duration = std::time::Duration::from_secs(30);

pub fn router() -> Router<Arc<App>> {
    let asset = |kind: &'static str, text: &'static str| get(([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(overview::show))
        .route("/login", get(login::login_page).post(login::login))
        .route("/logout", post(login::logout))
        .route("/find", get(find::find))
        .route("/effects", get(lists::search))
        .route("/inbox/{state}", get(lists::inbox))
        .route("/effects/{key}", get(effect::show))
        .route("/effects/{key}/html", get(content::html))
        .route("/effects/{key}/files/{number}", get(content::file))
        .route("/effects/{key}/message", get(content::whole))
        .route("/decisions", post(actions::propose))
        .route("/decisions/{id}", get(actions::show).post(actions::carry_out))
        .route("/destinations", get(destinations::list))
        .route("/destinations/{name}", get(destinations::show).post(destinations::switch))
        .route("/setup", get(setup::form).post(setup::save))
        .route("/setup/remove", post(setup::remove))
        .route("/suppressions", get(suppressions::list).post(suppressions::change))
        .route("/turns", get(turns::show).post(turns::settle))
        .route("/assets/console.css", asset("text/css; charset=utf-8", include_str!("assets/console.css")))
        .route("/assets/console.js", asset("text/javascript; charset=utf-8", include_str!("assets/console.js")))
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .route_layer(from_fn(guard))
        .route_layer(DefaultBodyLimit::max(LONGEST_FORM))
}

/// For a path or a method that no route has: a browser gets a page, and a program the problem itself.
pub fn refuse(request: &Request, problem: Problem) -> Response {
    let accept = request.headers().get(ACCEPT).and_then(|accept| accept.to_str().ok()).unwrap_or_default();
    match accept.contains("text/html") && !request.uri().path().starts_with("/v1/") {
        true => protect(Refusal(problem).into_response()),
        false => problem.into_response(),
    }
}

async fn guard(request: Request, next: Next) -> Response {
    let refuse = |status, why| Refusal(Problem::new(status, why)).into_response();
    let response = match !request.method().is_safe() && session::is_cross_site(request.headers()) {
        true => refuse(StatusCode::FORBIDDEN, "another site sent this form"),
        false => (tokio::time::timeout(LONGEST_REQUEST, next.run(request)).await)
            .unwrap_or_else(|_| refuse(StatusCode::SERVICE_UNAVAILABLE, "the request took too long")),
    };
    protect(as_page(response).await)
}

/// axum refuses a malformed path, query or form in plain text.
async fn as_page(response: Response) -> Response {
    let status = response.status();
    let is_plain = response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
    if !(status.is_client_error() && is_plain) {
        return response;
    }
    let cause = axum::body::to_bytes(response.into_body(), LONGEST_FORM).await.unwrap_or_default();
    Refusal(Problem::new(status, String::from_utf8_lossy(&cause))).into_response()
}

fn protect(mut response: Response) -> Response {
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "same-origin"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (X_DNS_PREFETCH_CONTROL, "off"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
