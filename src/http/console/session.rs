//! Who is behind each request.
//!
//! The cookie holds a random secret, whose hash the database ties to a token. Signing out ends the session, and
//! revoking the token ends all of its sessions.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Form;
use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::http::header::{COOKIE, HOST, ORIGIN};
use axum::http::request::Parts;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use sqlx::PgTransaction;

use super::response::{Refusal, link};
use crate::db::console::sessions;
use crate::db::request;
use crate::db::tokens::{self, Caller, Hash, Permission};
use crate::http::{App, Problem, auth};
use crate::reconnect::Reconnect;

pub const COOKIE_NAME: &str = "sendonce_session";
const MOST_ENDING: usize = 1000;
/// How long signing out waits for the database.
const PATIENCE: Duration = Duration::from_secs(1);

/// A request from somebody who may read.
pub struct Visit {
    pub app: Arc<App>,
    pub caller: Arc<Caller>,
    /// The token's tenant, or the one that an operator has opened.
    pub tenant: Option<String>,
    /// What each form must send back. Only a holder of the cookie can work it out.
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
        let (secret, caller) = match (cookie(&request.headers), auth::bearer(&request.headers)) {
            (Some(secret), _) => (secret, resume(app, tokens::hash(secret)).await),
            (None, Some(token)) => (token, admit(app, tokens::hash(token)).await),
            (None, None) => return Err(sign_in()),
        };
        let caller = caller.map_err(|problem| match problem.status {
            401 => sign_in(),
            _ => Refusal(problem).into_response(),
        })?;
        let opened = Query::<Opened>::try_from_uri(&request.uri).ok().and_then(|query| query.0.tenant);
        Ok(Self {
            app: app.clone(),
            tenant: caller.tenant.clone().or(opened.filter(|tenant| !tenant.is_empty())),
            csrf: csrf_of(secret),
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
        self.open_tenant()?;
        self.begin_for_any().await
    }

    /// The same, for what an operator may also do with no tenant open.
    pub async fn begin_for_any(&self) -> Result<PgTransaction<'static>, Problem> {
        Ok(request::begin(&self.app.pool, self.tenant.as_deref()).await?)
    }

    pub fn open_tenant(&self) -> Result<&str, Problem> {
        self.tenant.as_deref().ok_or_else(|| Problem::invalid("open a tenant first"))
    }

    /// An address in the console that keeps an operator's tenant open.
    pub fn link(&self, path: impl AsRef<str>, query: &[(&str, &str)]) -> String {
        let tenant = self.tenant.as_deref().filter(|_| self.is_operator());
        link(path.as_ref(), &[&[("tenant", tenant.unwrap_or_default())], query].concat())
    }

    pub fn check_form(&self, csrf: &str) -> Result<(), Problem> {
        check_csrf(csrf, &self.csrf)
    }

    /// Not even an operator chooses where a tenant's messages go.
    pub fn may_set_up(&self) -> bool {
        !self.is_operator() && self.may(Permission::Manage)
    }

    pub fn may(&self, scope: Permission) -> bool {
        self.caller.scopes.contains(&scope)
    }
}

/// A form that a page of this session sent.
pub struct Signed<T>(pub Visit, pub T);

#[derive(Deserialize)]
struct WithCsrf<T> {
    #[serde(default)]
    csrf: String,
    #[serde(flatten)]
    fields: T,
}

impl<T: DeserializeOwned> FromRequest<Arc<App>> for Signed<T> {
    type Rejection = Response;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Response> {
        let (mut parts, body) = request.into_parts();
        let visit = Visit::from_request_parts(&mut parts, app).await?;
        let form = Form::<WithCsrf<T>>::from_request(Request::from_parts(parts, body), app).await;
        let Form(WithCsrf { csrf, fields }) = form.map_err(IntoResponse::into_response)?;
        visit.check_form(&csrf).map_err(|problem| Refusal(problem).into_response())?;
        Ok(Self(visit, fields))
    }
}

pub fn csrf_of(secret: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(tokens::hash(&format!("csrf {secret}")))
}

pub fn check_csrf(sent: &str, expected: &str) -> Result<(), Problem> {
    // Comparing digests tells nothing by its timing.
    match tokens::hash(sent) == tokens::hash(expected) {
        true => Ok(()),
        false => Err(Problem::new(StatusCode::FORBIDDEN, "the form is not from this session; load its page again")),
    }
}

pub async fn admit(app: &App, token: Hash) -> Result<Arc<Caller>, Problem> {
    let caller = app.gate.admit_hash(token).await?;
    auth::require(&caller, Permission::Read).map(|()| caller)
}

async fn resume(app: &App, session: Hash) -> Result<Arc<Caller>, Problem> {
    let is_ending = app.ending_sessions.0.lock().unwrap().contains(&session);
    let token = if is_ending { None } else { sessions::token_of(&app.pool, &session).await? };
    admit(app, token.ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "the session has ended"))?).await
}

/// Sessions whose end the database has yet to hear of. This process refuses them already.
#[derive(Default)]
pub struct EndingSessions(Mutex<HashSet<Hash>>);

/// Ends a session. If the database is down, that goes on in the background until it is back.
pub async fn end(app: Arc<App>, session: Hash) {
    {
        let mut ending = app.ending_sessions.0.lock().unwrap();
        if ending.len() >= MOST_ENDING || !ending.insert(session) {
            return;
        }
    }
    let ended = tokio::spawn(async move {
        let mut reconnect = Reconnect::default();
        while let Err(error) = sessions::close(&app.pool, &session).await {
            reconnect.after(&anyhow::Error::from(error).context("cannot end a session of the console")).await;
        }
        app.ending_sessions.0.lock().unwrap().remove(&session);
    });
    tokio::time::timeout(PATIENCE, ended).await.ok();
}

pub fn cookie(headers: &HeaderMap) -> Option<&str> {
    let pairs = headers.get_all(COOKIE).iter().flat_map(|header| header.as_bytes().split(|byte| *byte == b';'));
    pairs
        .filter_map(|pair| str::from_utf8(pair).ok())
        .find_map(|pair| pair.trim().strip_prefix(COOKIE_NAME)?.strip_prefix('='))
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
