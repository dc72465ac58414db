//! HTTP for the kinds that speak it: connect first, write after the claim, and never repeat a request.
//!
//! General clients hide the connection, follow redirects and retry. Even hyper's bare one spends a task, channels and
//! 16 KiB on each connection, which came to a fifth of a worker's time.

mod connection;
mod reply;
mod request;
mod token;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use bytes::{Buf, Bytes};
pub use hyper::Method;
use hyper::header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue, IntoHeaderName, USER_AGENT};
use url::{Host, Position, Url};

use super::net::{Net, Tls};
use super::pool::Pool;
use super::{Prepared, Ready};
use crate::config::Settings;
use crate::effect::Outcome;
use connection::Connection;
pub use reply::{Reply, retry, wait};
pub use request::Request;
pub use token::Token;

/// A server that closes an idle connection just as we write makes an unknown outcome, so stay under any keep-alive.
const IDLE: Duration = Duration::from_secs(1);

/// Connections to one provider.
pub struct Client {
    url: Url,
    /// What every path begins with.
    base: String,
    host: Host,
    port: u16,
    /// What every request carries, and the same as lines.
    headers: HeaderMap,
    lines: Vec<u8>,
    tls: Option<Tls>,
    net: Net,
    pool: Pool<Connection>,
}

impl Client {
    /// Takes the settings `url` and `ca`.
    pub fn open(settings: &mut Settings, net: &Net) -> Result<Self> {
        let url: Url = settings.required("url")?;
        let (Some(host), Some(port), "http" | "https") = (url.host(), url.port_or_known_default(), url.scheme()) else {
            return Err(settings.invalid("url", "expected http:// or https://"));
        };
        if !url.username().is_empty() || url.password().is_some() {
            return Err(settings.invalid("url", "a user or password in the address would not be sent"));
        }
        let ca = net.take_ca(settings)?;
        let authority = url[Position::BeforeHost..Position::AfterPort].to_owned();
        let client = Self {
            base: url.path().trim_end_matches('/').into(),
            host: host.to_owned(),
            port,
            headers: HeaderMap::new(),
            lines: Vec::new(),
            tls: (url.scheme() == "https").then(|| Tls::new(ca)).transpose()?,
            net: net.clone(),
            pool: Pool::new(IDLE),
            url,
        };
        (client.with(HOST, &authority)?.with(CONTENT_TYPE, "application/json")?)
            .with(USER_AGENT, concat!("sendonce/", env!("CARGO_PKG_VERSION")))
    }

    /// Sets a header for every request.
    pub fn with(mut self, name: impl IntoHeaderName, value: &str) -> Result<Self> {
        self.headers.insert(name, HeaderValue::try_from(value)?);
        let lines =
            self.headers.iter().flat_map(|(name, value)| [name.as_ref(), b": ".as_slice(), value.as_bytes(), b"\r\n"]);
        self.lines = lines.flatten().copied().collect();
        Ok(self)
    }

    /// Has every request carry `Authorization: SCHEME TOKEN`.
    pub fn authorized(self, scheme: &str, token: &Token) -> Result<Self> {
        self.with("authorization", &format!("{scheme} {}", token.expose()))
    }

    /// Puts requests below an API's own path, such as `/api`, which the `url` may already end in.
    pub fn below(mut self, api: &str) -> Self {
        self.base = [self.base.strip_suffix(api).unwrap_or(&self.base), api].concat();
        self
    }

    /// The destination's `url`, which may hold a secret.
    pub fn url(&self) -> &Url {
        &self.url
    }

    /// Begins a JSON request to `path` below the destination's `url`.
    pub fn request(&self, method: Method, path: &str) -> Request {
        Request::new(method, &[&self.base, path].concat(), &self.lines)
    }

    /// Begins a JSON request to the destination's `url` itself, with its query.
    pub fn request_to_url(&self, method: Method) -> Request {
        Request::new(method, &self.url[Position::BeforePath..Position::AfterQuery], &self.lines)
    }

    /// Connects, and leaves the write to the barrier. `read` says what the reply means.
    pub async fn prepare<'a>(
        &'a self,
        request: Request,
        body: Bytes,
        read: impl FnOnce(Reply) -> Outcome + Send + 'a,
    ) -> Prepared<'a> {
        match self.line_up(request, body).await {
            Ok((connection, request)) => Prepared::Ready(Box::new(Call { client: self, connection, request, read })),
            Err(outcome) => Prepared::Stopped(outcome),
        }
    }

    /// Makes a request that changes nothing, and so needs no barrier.
    pub async fn fetch(&self, request: Request) -> Result<Reply, Outcome> {
        let (connection, request) = self.line_up(request, Bytes::new()).await?;
        self.exchange(connection, request).await.map_err(|outcome| Outcome::Retry(outcome.into_reason()))
    }

    /// Tries to connect, and says why it cannot.
    pub async fn check(&self) -> Result<(), String> {
        self.connect().await.map(drop)
    }

    async fn connect(&self) -> Result<Connection, String> {
        let connect = async {
            let stream = self.net.connect(&self.host, self.port).await?;
            std::io::Result::Ok(match &self.tls {
                Some(tls) => Connection::new(tls.connect(&self.host, stream).await?),
                None => Connection::new(stream),
            })
        };
        connect.await.map_err(|error| format!("cannot connect to {}:{}: {error}", self.host, self.port))
    }

    async fn line_up(&self, request: Request, body: Bytes) -> Result<(Connection, impl Buf + Send + use<>), Outcome> {
        let unsound =
            || Outcome::Refused("cannot form the request: its path or a header holds a stray character".into());
        let request = request.finish(body).ok_or_else(unsound)?;
        while let Some(mut connection) = self.pool.take() {
            if connection.is_quiet() {
                return Ok((connection, request));
            }
        }
        // Boxed, so that the usual way through does not carry room for a TLS handshake.
        Ok((Box::pin(self.connect()).await.map_err(Outcome::Broken)?, request))
    }

    async fn exchange(&self, mut connection: Connection, request: impl Buf) -> Result<Reply, Outcome> {
        // It has waited for the claim since it was last looked at.
        if !connection.is_quiet() {
            return Err(Outcome::Retry("the connection closed first".into()));
        }
        let exchanged = connection.exchange(request).await;
        let (reply, is_reusable) = exchanged.map_err(|error| Outcome::Unknown(format!("no answer: {error}")))?;
        if is_reusable {
            self.pool.put(connection);
        }
        Ok(reply)
    }
}

struct Call<'a, B, R> {
    client: &'a Client,
    connection: Connection,
    request: B,
    read: R,
}

#[async_trait]
impl<B: Buf + Send, R: FnOnce(Reply) -> Outcome + Send> Ready for Call<'_, B, R> {
    async fn send(self: Box<Self>) -> Outcome {
        self.client.exchange(self.connection, self.request).await.map_or_else(|outcome| outcome, self.read)
    }
}
