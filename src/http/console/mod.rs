//! The console: pages made on the server, which load nothing from elsewhere and work without scripts.

mod actions;
mod chart;
mod effect;
mod find;
mod frame;
mod lists;
mod message;
mod offers;
mod overview;
mod response;
mod search;
mod session;
mod tenants;
mod words;

use std::sync::Arc;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request};
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
    X_DNS_PREFETCH_CONTROL,
};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};

use super::{App, Problem};
use response::Refusal;

const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      frame-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
const LONGEST_FORM: usize = 64 << 10;
const LONGEST_REQUEST: std::time::Duration = std::time::Duration::from_secs(30);

pub fn router() -> Router<Arc<App>> {
    let asset = |kind: &'static str, text: &'static str| get(([(CONTENT_TYPE, kind)], text));
    Router::new()
        .route("/", get(overview::show))
        .route("/login", get(session::login_page).post(session::login))
        .route("/logout", post(session::logout))
        .route("/find", get(find::find))
        .route("/effects", get(lists::search))
        .route("/inbox/{state}", get(lists::inbox))
        .route("/effects/{key}", get(effect::show))
        .route("/effects/{key}/html", get(effect::html))
        .route("/effects/{key}/message", get(effect::download))
        .route("/confirm", post(actions::confirm))
        .route("/act", post(actions::act))
        .route("/assets/console.css", asset("text/css; charset=utf-8", include_str!("assets/console.css")))
        .route("/assets/console.js", asset("text/javascript; charset=utf-8", include_str!("assets/console.js")))
        .route("/assets/icon.svg", asset("image/svg+xml", include_str!("assets/icon.svg")))
        .route_layer(from_fn(guard))
        .route_layer(DefaultBodyLimit::max(LONGEST_FORM))
}

async fn guard(request: Request, next: Next) -> Response {
    let refuse = |status, why| Refusal(Problem::new(status, why)).into_response();
    let mut response = match !request.method().is_safe() && session::is_cross_site(request.headers()) {
        true => refuse(StatusCode::FORBIDDEN, "another site sent this form"),
        false => (tokio::time::timeout(LONGEST_REQUEST, next.run(request)).await)
            .unwrap_or_else(|_| refuse(StatusCode::SERVICE_UNAVAILABLE, "the request took too long")),
    };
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
