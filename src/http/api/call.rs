//! One request from a tenant. A handler reads it in this order: scope, path, body. So a refusal costs no more than it must.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequest, FromRequestParts, Path, Query, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use serde::de::DeserializeOwned;
use sqlx::PgTransaction;

use super::body::{self, Share};
use crate::db::effects::Action;
use crate::db::request;
use crate::db::tokens::{Caller, Permission};
use crate::http::{App, Problem, auth};

/// A request whose token is a tenant's, and whose scope has yet to be checked.
pub struct Unchecked(Call);

pub struct Call {
    pub app: Arc<App>,
    pub caller: Arc<Caller>,
    pub tenant: String,
    pub head: Parts,
    // A body cannot be shared between threads, and a handler's borrows of the call must be.
    body: std::sync::Mutex<Body>,
    share: Share,
}

impl FromRequest<Arc<App>> for Unchecked {
    type Rejection = Problem;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self, Problem> {
        let (head, body) = request.into_parts();
        let token = auth::bearer(&head.headers)
            .ok_or_else(|| Problem::new(StatusCode::UNAUTHORIZED, "send the header `Authorization: Bearer TOKEN`"))?;
        let caller = app.gate.admit(token).await?;
        let tenant = (caller.tenant.clone()).ok_or_else(|| {
            Problem::new(StatusCode::FORBIDDEN, "an operator's token is for the console: use a tenant's")
        })?;
        Ok(Self(Call { app: app.clone(), caller, tenant, head, body: body.into(), share: Share::new() }))
    }
}

impl Unchecked {
    pub fn require(self, scope: Permission) -> Result<Call, Problem> {
        auth::require(&self.0.caller, scope).map(|()| self.0)
    }

    pub fn permit(self, action: Action) -> Result<Call, Problem> {
        auth::permit(&self.0.caller, action).map(|()| self.0)
    }
}

impl Call {
    pub async fn path<T: DeserializeOwned + Send>(&mut self) -> Result<T, Problem> {
        let path = Path::from_request_parts(&mut self.head, &()).await;
        path.map(|Path(path)| path).map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.body_text()))
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        let query = Query::try_from_uri(&self.head.uri);
        query.map(|Query(query)| query).map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.body_text()))
    }

    pub async fn json<T: DeserializeOwned + Send + 'static>(&mut self, limit: usize) -> Result<T, Problem> {
        let body = std::mem::take(self.body.get_mut().unwrap());
        let json;
        (json, self.share) = body::read(body, limit, self.app.config.http.client_timeout, &self.app.memory).await?;
        self.compute(move || body::parse(&json, limit)).await?
    }

    /// Does work that grows with the body. For a large one it leaves this thread, which a worker's lease may need.
    pub async fn compute<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Problem> {
        match self.share.is_empty() {
            true => Ok(work()),
            false => tokio::task::spawn_blocking(work).await.map_err(Problem::unavailable),
        }
    }

    /// A transaction that sees only this tenant.
    pub async fn begin(&self) -> Result<PgTransaction<'static>, Problem> {
        Ok(request::begin(&self.app.pool, Some(&self.tenant)).await?)
    }
}
