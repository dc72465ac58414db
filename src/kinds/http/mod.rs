//! HTTP for the kinds that speak it: connect first, write after the claim, and never repeat a request.
//!
//! General clients hide the connection, follow redirects and retry, so this one is made of hyper's bare connections.

mod connection;
mod endpoint;
mod multipart;
mod oauth;
mod reply;
mod request;
mod route;
mod token;
mod vault;
mod watched;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Full;
pub use hyper::Method;
use hyper::Uri;
use hyper::header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue, IntoHeaderName, PROXY_AUTHORIZATION, USER_AGENT};
use url::{Position, Url};

use super::net::Net;
use super::pool::Pool;
use super::{Prepared, Ready};
use crate::config::Settings;
use crate::effect::Outcome;
use connection::Connection;
pub use endpoint::Endpoint;
pub use multipart::Multipart;
pub use oauth::OAuth;
pub use reply::{Reply, retry, wait};
pub use request::Request;
use route::{Access, EXPECTED_URL, Route};
pub use token::Token;
pub(crate) use vault::Vault;

/// How long any idle connection is used again: less than any server's keep-alive.
const IDLE: Duration = Duration::from_secs(1);
const LONGEST_IDLE: Duration = Duration::from_secs(300);

/// How much of a reply's body is kept, unless the request says otherwise. A tenant's server gets less room.
const KEPT_OF_SEND: usize = 128 << 10;
const KEPT_OF_FETCH: usize = 4 << 20;
const KEPT_OF_TENANTS_FETCH: usize = 1 << 20;

/// Connections to one provider.
pub struct Client {
    url: Url,
    /// `url` as a request names it.
    target: Option<Uri>,
    /// The start of `url`, if a request must name it.
    origin: String,
    /// What every path begins with.
    base: String,
    /// What every request carries.
    headers: HeaderMap,
    route: Route,
    pool: Pool<Box<Connection>>,
}

impl Client {
    /// Takes the settings `url`, `proxy`, `ca` and `client_cert`.
    pub fn open(settings: &mut Settings, net: &Net) -> Result<Self> {
        let url = take_url(settings, "url")?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(settings.invalid("url", "a user or password in the address would not be sent"));
        }
        Self::open_at(&url, settings, net)
    }

    /// A client for another address of the same provider, with the same proxy and certificates and none of the headers.
    pub fn at(&self, url: &Url) -> Result<Self> {
        Self::new(url, self.route.access.clone())
    }

    fn open_at(url: &Url, settings: &mut Settings, net: &Net) -> Result<Self> {
        let access = Access::take(settings, net)?;
        if access.trust.client_cert().is_some() && url.scheme() != "https" {
            return Err(settings.invalid("client_cert", "it needs a `url` that begins with https://"));
        }
        Self::new(url, access)
    }

    fn new(url: &Url, access: Access) -> Result<Self> {
        let route = Route::new(url, access)?;
        let authority = &url[Position::BeforeHost..Position::AfterPort];
        let origin = if route.is_forwarded() { format!("http://{authority}") } else { String::new() };
        let mut headers = HeaderMap::new();
        headers.insert(HOST, authority.try_into()?);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("sendonce/", env!("CARGO_PKG_VERSION"))));
        headers.extend(route.proxy_login().map(|login| (PROXY_AUTHORIZATION, login)));
        Ok(Self {
            target: request::target(&origin, &url[Position::BeforePath..Position::AfterQuery]),
            base: url.path().trim_end_matches('/').into(),
            pool: Pool::with_spares(IDLE, LONGEST_IDLE, |connection| connection.is_open()),
            url: url.clone(),
            origin,
            headers,
            route,
        })
    }

    /// Sets a header for every request.
    pub fn with(mut self, name: impl IntoHeaderName, value: &str) -> Result<Self> {
        self.headers.insert(name, HeaderValue::try_from(value)?);
        Ok(self)
    }

    /// Has every request carry `Authorization: SCHEME TOKEN`.
    pub fn authorized(self, scheme: &str, token: &Token) -> Result<Self> {
        self.with("authorization", &format!("{scheme} {}", token.expose()))
    }

    /// Has every request carry a Basic login.
    pub fn basic(self, user: &str, password: &str) -> Result<Self> {
        self.with("authorization", &format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
    }

    /// Puts requests below an API's own path, such as `/api`, which the `url` may already end in.
    pub fn below(mut self, api: &str) -> Self {
        self.base = [self.base.strip_suffix(api).unwrap_or(&self.base), api].concat();
        self
    }

    /// Says that the provider ignores repeats, so that an idle connection is worth trying at any age.
    pub fn dedupes(&self) {
        self.pool.expect(LONGEST_IDLE);
    }

    /// The destination's `url`, which may hold a secret.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Begins a JSON request to `path` below the destination's `url`.
    pub fn request(&self, method: Method, path: &str) -> Request {
        Request::new(method, request::target(&self.origin, &[&self.base, path].concat()), &self.headers)
    }

    /// Begins a JSON request to `PATH?QUERY` below the destination's `url`, whose own query goes first.
    /// Without a path, it goes to that of the `url`.
    pub fn request_below(&self, method: Method, target: &str) -> Request {
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let path = if path.is_empty() { self.url.path().into() } else { [&self.base, path].concat() };
        let query: Vec<_> = self.url.query().into_iter().chain([query]).filter(|it| !it.is_empty()).collect();
        let target = if query.is_empty() { path } else { format!("{path}?{}", query.join("&")) };
        Request::new(method, request::target(&self.origin, &target), &self.headers)
    }

    /// Begins a JSON request to the destination's `url` itself, with its query.
    pub fn request_to_url(&self, method: Method) -> Request {
        Request::new(method, self.target.clone(), &self.headers)
    }

    /// Connects, and leaves the write to the barrier. `read` says what the reply means.
    pub async fn prepare<'a>(
        &'a self,
        request: Request,
        body: Bytes,
        read: impl FnOnce(Reply) -> Outcome + Send + 'a,
    ) -> Prepared<'a> {
        match self.line_up(request, body, KEPT_OF_SEND).await {
            Ok(call) => Prepared::Ready(Box::new((call, read))),
            Err(outcome) => Prepared::Stopped(outcome),
        }
    }

    /// Makes a request that changes nothing, and so needs no barrier.
    pub async fn fetch(&self, request: Request) -> Result<Reply, Outcome> {
        self.fetch_with(request, Bytes::new()).await
    }

    /// The same with a body, such as an upload that nobody sees until a message names it.
    pub async fn fetch_with(&self, request: Request, body: Bytes) -> Result<Reply, Outcome> {
        let keep = if self.route.access.net.is_for_tenants() { KEPT_OF_TENANTS_FETCH } else { KEPT_OF_FETCH };
        self.line_up(request, body, keep).await?.make().await.map_err(|outcome| match outcome {
            Outcome::Unknown(reason) => Outcome::Retry(reason),
            other => other,
        })
    }

    /// Tries to connect, and says why it cannot.
    pub async fn check(&self) -> Result<(), String> {
        self.route.connect().await.map(drop)
    }

    async fn line_up(&self, request: Request, body: Bytes, keep: usize) -> Result<Call<'_>, Outcome> {
        let unsound =
            || Outcome::Refused("cannot form the request: its path or a header holds a stray character".into());
        let (keep, request) = (request.keep.unwrap_or(keep), request.finish(body).ok_or_else(unsound)?);
        let connection = loop {
            match self.pool.take() {
                Some(mut connection) => {
                    if connection.is_open() {
                        break connection;
                    }
                }
                // Boxed, so that the usual way through does not carry room for a TLS handshake.
                None => break Box::pin(self.route.connect()).await.map_err(Outcome::Broken)?,
            }
        };
        Ok(Call { client: self, connection, request, keep })
    }

    fn put_back(&self, mut connection: Box<Connection>, reply: &Reply) {
        // Some proxies hang up after each reply without saying so.
        let is_kept_alive = || reply.header("connection").is_some_and(|word| word.eq_ignore_ascii_case("keep-alive"));
        if connection.is_open() && (!self.route.is_forwarded() || is_kept_alive()) {
            if let Some(patience) = reply.keep_alive() {
                self.pool.expect(patience);
            }
            self.pool.put(connection);
        }
    }
}

fn take_url(settings: &mut Settings, key: &str) -> Result<Url> {
    let url: Url = settings.required(key)?;
    if matches!(url.scheme(), "http" | "https") { Ok(url) } else { Err(settings.invalid(key, EXPECTED_URL)) }
}

/// A request that has its connection.
struct Call<'a> {
    client: &'a Client,
    connection: Box<Connection>,
    request: hyper::Request<Full<Bytes>>,
    keep: usize,
}

impl Call<'_> {
    async fn make(mut self) -> Result<Reply, Outcome> {
        let reply = self.connection.exchange(self.request, self.keep).await?;
        self.client.put_back(self.connection, &reply);
        match reply.status.as_u16() {
            407 if self.client.route.is_forwarded() => Err(Outcome::Broken(format!("HTTP {}", reply.status))),
            _ => Ok(reply),
        }
    }
}

#[async_trait]
impl<R: FnOnce(Reply) -> Outcome + Send> Ready for (Call<'_>, R) {
    async fn send(self: Box<Self>) -> Outcome {
        let (call, read) = *self;
        call.make().await.map_or_else(|outcome| outcome, read)
    }
}
