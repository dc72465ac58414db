//! Signing in, and who is behind each request.
//!
//! The cookie holds the token itself, so there is no session to store, and revoking the token ends it everywhere.

use std::sync::Arc;

use askama::Template;
use axum::Form;
use axum::extract::{FromRequestParts, Query, State};
use axum::http::header::{COOKIE, HOST, ORIGIN, SET_COOKIE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use sqlx::PgTransaction;

use super::response::{Refusal, link, render};
use super::words;
use crate::db::request;
use crate::db::tokens::{self, Caller, Permission};
use crate::http::{App, Problem, auth};

const NAME: &str = "sendonce_token";
const SECONDS: u32 = 12 * 3600;

/// A request from somebody who may read.
pub struct Visit {
    pub app: Arc<App>,
    pub caller: Arc<Caller>,
    /// The token's tenant, or the one that an operator has opened.
    pub tenant: Option<String>,
    /// What each form must send back. Only a holder of the token can work it out.
    pub csrf: String,
}

#[derive(Deserialize)]
struct Opened {
    tenant: Option<String>,
}

impl FromRequestParts<Arc<App>> for Visit {
    type Rejection = Response;

    async fn from_request_parts(request: &mut Parts, app: &Arc<App>) -> Result<Self, Response> {
        let next = request.uri.path_and_query().filter(|_| request.method.is_safe()).map_or("", |path| path.as_str());
        let sign_in =
            || Redirect::to(&link("/login", &[("next", if next == "/" { "" } else { next })])).into_response();
        let token = cookie(&request.headers).or(auth::bearer(&request.headers)).ok_or_else(sign_in)?;
        let caller = admit(app, token).await.map_err(|problem| match problem.status {
            401 => sign_in(),
            _ => Refusal(problem).into_response(),
        })?;
        let opened = Query::<Opened>::try_from_uri(&request.uri).ok().and_then(|query| query.0.tenant);
        Ok(Self {
            app: app.clone(),
            tenant: caller.tenant.clone().or(opened.filter(|tenant| !tenant.is_empty())),
            csrf: BASE64_URL_SAFE_NO_PAD.encode(tokens::hash(&format!("csrf {token}"))),
            caller,
        })
    }
}

impl Visit {
    pub fn is_operator(&self) -> bool {
        self.caller.tenant.is_none()
    }

    /// A transaction that sees the tenant, and nobody else.
    pub async fn begin(&self) -> Result<PgTransaction<'static>, Problem> {
        let tenant = self.tenant.as_ref().ok_or_else(|| Problem::invalid("open a tenant first"))?;
        Ok(request::begin(&self.app.pool, Some(tenant)).await?)
    }

    /// An address in the console that keeps an operator's tenant open.
    pub fn link(&self, path: impl AsRef<str>, query: &[(&str, &str)]) -> String {
        let tenant = self.tenant.as_deref().filter(|_| self.is_operator());
        link(path.as_ref(), &[&[("tenant", tenant.unwrap_or_default())], query].concat())
    }

    pub fn check_form(&self, csrf: &str) -> Result<(), Problem> {
        // Comparing digests tells nothing by its timing.
        match tokens::hash(csrf) == tokens::hash(&self.csrf) {
            true => Ok(()),
            false => Err(Problem::new(StatusCode::FORBIDDEN, "the form is not from this session; load its page again")),
        }
    }
}

async fn admit(app: &App, token: &str) -> Result<Arc<Caller>, Problem> {
    let caller = app.gate.admit(token).await?;
    auth::require(&caller, Permission::Read).map(|()| caller)
}

fn cookie(headers: &HeaderMap) -> Option<&str> {
    let pairs = headers.get_all(COOKIE).iter().flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    pairs
        .filter_map(|pair| str::from_utf8(pair).ok())
        .find_map(|pair| pair.trim().strip_prefix(NAME)?.strip_prefix('='))
}

/// Whether a browser says that another site made this request. This guards signing in too, which has no session yet.
pub fn is_cross_site(headers: &HeaderMap) -> bool {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
        (Some(site), _) => !matches!(site, "same-origin" | "none"),
        (None, Some(origin)) => origin.split_once("://").is_none_or(|(_, host)| Some(host) != header(HOST.as_str())),
        (None, None) => false,
    }
}

#[derive(Template)]
#[template(path = "login.html", config = "src/http/console/askama.toml")]
struct LoginPage<'a> {
    next: &'a str,
    error: Option<&'a str>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Login {
    token: String,
    next: String,
}

pub async fn login_page(Query(login): Query<Login>) -> Response {
    render(&LoginPage { next: &login.next, error: None })
}

pub async fn login(State(app): State<Arc<App>>, headers: HeaderMap, Form(login): Form<Login>) -> Response {
    let (token, next) = (login.token.trim(), login.next.as_str());
    if let Err(problem) = admit(&app, token).await {
        let page = render(&LoginPage { next, error: Some(&problem.detail) });
        return (StatusCode::from_u16(problem.status).unwrap_or_default(), page).into_response();
    }
    // Browsers take `//host` and `/\host` for other sites, and skip white space on the way.
    let is_ours = next.starts_with('/')
        && !next.starts_with("//")
        && next.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'\\');
    set_cookie(&headers, token, SECONDS, if is_ours { next } else { "/" })
}

#[derive(Deserialize)]
pub struct Logout {
    #[serde(default)]
    csrf: String,
}

pub async fn logout(visit: Visit, headers: HeaderMap, Form(form): Form<Logout>) -> Result<Response, Refusal> {
    visit.check_form(&form.csrf)?;
    Ok(set_cookie(&headers, "", 0, "/login"))
}

fn set_cookie(headers: &HeaderMap, token: &str, seconds: u32, next: &str) -> Response {
    // TLS ends at a proxy, but the browser says which scheme it used.
    let is_https = headers.get(ORIGIN).is_some_and(|origin| origin.as_bytes().starts_with(b"https://"));
    let secure = if is_https { "; Secure" } else { "" };
    let cookie = format!("{NAME}={token}; Path=/; Max-Age={seconds}; HttpOnly; SameSite=Lax{secure}");
    ([(SET_COOKIE, cookie)], Redirect::to(next)).into_response()
}
