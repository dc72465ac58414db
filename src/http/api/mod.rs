//! The API under `/v1`, and its OpenAPI document.

mod actions;
pub(super) mod body;
mod call;
mod deliveries;
mod destinations;
mod drafts;
mod effects;
mod enqueue;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::get;
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use body::Memory;

use super::{App, Problem, problem};

/// How long a request may wait for the database.
const LONGEST_WORK: Duration = Duration::from_secs(30);

#[derive(OpenApi)]
#[openapi(
    info(description = "Sends each mail, chat message and webhook once. The token fixes the tenant."),
    components(schemas(Problem)),
    security(("token" = []))
)]
struct Document;

pub fn router() -> Router<Arc<App>> {
    let (router, document) = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(enqueue::enqueue))
        .routes(routes!(drafts::stream))
        .routes(routes!(effects::list_effects))
        .routes(routes!(effects::get_effect))
        .routes(routes!(effects::list_attempts))
        .routes(routes!(actions::cancel))
        .routes(routes!(actions::approve))
        .routes(routes!(actions::reject))
        .routes(routes!(actions::retry))
        .routes(routes!(actions::resolve))
        .routes(routes!(deliveries::list_deliveries, deliveries::record_delivery))
        .routes(routes!(deliveries::list_suppressions))
        .routes(routes!(deliveries::suppress, deliveries::unsuppress))
        .routes(routes!(turns::list_turns))
        .routes(routes!(turns::recover_turns))
        .routes(routes!(turns::begin_turn))
        .routes(routes!(turns::renew_turn))
        .routes(routes!(turns::finish_turn))
        .routes(routes!(turns::retry_turn))
        .routes(routes!(turns::dismiss_turn))
        .routes(routes!(turns::remember, turns::recall))
        .routes(routes!(destinations::list_destinations))
        .routes(routes!(
            destinations::get_destination,
            destinations::set_destination,
            destinations::change_destination,
            destinations::remove_destination
        ))
        .split_for_parts();
    let document = Bytes::from(complete(document).to_json().expect("the document is JSON"));
    router
        .route_layer(middleware::from_fn(in_time))
        .route("/openapi.json", get(([(CONTENT_TYPE, "application/json")], document)))
}

/// Adds what all operations have in common.
fn complete(mut document: utoipa::openapi::OpenApi) -> utoipa::openapi::OpenApi {
    const PROBLEMS: [(&str, &str); 10] = [
        ("400", "The body is not JSON, or the path or query cannot be read"),
        ("401", "The token is missing, unknown or revoked"),
        ("403", "The token may not do this"),
        ("404", "The tenant has no such thing"),
        ("408", "The body came too slowly"),
        ("409", "The present state does not allow it"),
        ("413", "The body is too large"),
        ("422", "A value is wrong, or past a limit"),
        ("429", "Too many requests: see Retry-After"),
        ("503", "Busy, or the database is away: repeat the request"),
    ];
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", bearer);
    let paths = document.paths.paths.values_mut();
    let operations =
        paths.flat_map(|path| [&mut path.get, &mut path.put, &mut path.post, &mut path.patch, &mut path.delete]);
    for operation in operations.flatten() {
        for (status, meaning) in PROBLEMS {
            let content = Content::new(Some(Ref::from_schema_name("Problem")));
            let response = ResponseBuilder::new().description(meaning).content(problem::MEDIA_TYPE, content);
            operation.responses.responses.entry(status.into()).or_insert(response.into());
        }
    }
    document
}

async fn in_time(request: Request, next: Next) -> Result<Response, Problem> {
    let patience = LONGEST_WORK + body::travel_time(request.body().size_hint().upper().unwrap_or(u64::MAX));
    tokio::time::timeout(patience + effects::wait(request.uri()), next.run(request)).await.map_err(Problem::unavailable)
}
