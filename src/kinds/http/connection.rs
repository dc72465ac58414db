//! One HTTP/1.1 connection of hyper's. It has no task of its own: the effect that holds it drives it.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use anyhow::{Error, anyhow};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use rustls::AlertDescription::*;
use tokio::task::coop::unconstrained;
use tokio::time::timeout;

use super::Reply;
use super::watched::{Watched, Writes};
use crate::effect::Outcome;
use crate::kinds::net::Stream;

/// The longest head, and how much of an unwanted body is read for the sake of using the connection again.
const BUFFER_BYTES: usize = 64 << 10;
/// The status has decided by then, and a body that dawdles must not turn it into a timeout.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    /// Reads and writes while it is polled. `None` once the connection has ended.
    driver: Option<http1::Connection<TokioIo<Watched>, Full<Bytes>>>,
    /// Why it ended, if no request was there to be told.
    error: Option<hyper::Error>,
    writes: Writes,
}

impl Connection {
    pub async fn new(stream: Box<dyn Stream>) -> hyper::Result<Box<Self>> {
        let (stream, writes) = Watched::new(stream);
        let (sender, driver) = http1::Builder::new()
            .max_buf_size(BUFFER_BYTES)
            // An untidy header is no reason to doubt the status.
            .ignore_invalid_headers_in_responses(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .handshake(TokioIo::new(stream))
            .await?;
        Ok(Box::new(Self { sender, driver: Some(driver), error: None, writes }))
    }

    /// Whether it can take a request: the server has neither hung up nor spoken out of turn.
    pub fn is_open(&mut self) -> bool {
        let drive_once = poll_fn(|context| {
            self.drive(context);
            Poll::Ready(())
        });
        unconstrained(drive_once).now_or_never();
        self.driver.is_some() && self.sender.is_ready() && self.writes.are_done()
    }

    /// Sends a request, and keeps up to `keep` bytes of the reply's body.
    pub async fn exchange(&mut self, request: hyper::Request<Full<Bytes>>, keep: usize) -> Result<Reply, Outcome> {
        let began = Instant::now();
        // Before it writes, hyper looks whether the server has hung up, and then hands the request back.
        let response = self.sender.try_send_request(request);
        let (head, body) = match self.wait(response).await {
            Ok(response) => response.into_parts(),
            Err(error) if error.message().is_some() => {
                let cause = self.error.take().unwrap_or(error.into_error());
                return Err(failure(cause, |_| Outcome::Retry("the connection closed first".into())));
            }
            Err(error) => return Err(failure(error.into_error(), |why| Outcome::Unknown(format!("no answer: {why}")))),
        };
        let mut reply = Reply {
            status: head.status,
            headers: head.headers,
            body: Bytes::new(),
            is_whole: true,
            took: began.elapsed(),
        };
        if !body.is_end_stream() {
            let mut kept = Vec::new();
            reply.is_whole = timeout(BODY_TIMEOUT, self.read_body(body, keep, &mut kept)).await.unwrap_or(false);
            reply.body = kept.into();
        }
        // A server may answer a large request before it has read it all. Its refusal stands, but not its success.
        if reply.status.is_success() && !poll_fn(|context| self.poll_written(context)).await {
            let why = format!("no answer: it hung up on the request, after an early {}", reply.status);
            return Err(Outcome::Unknown(why));
        }
        Ok(reply)
    }

    /// Gives whether `kept` is the whole body.
    async fn read_body(&mut self, mut body: Incoming, keep: usize, kept: &mut Vec<u8>) -> bool {
        let mut length = 0;
        while let Some(frame) = self.wait(body.frame()).await {
            let Ok(frame) = frame else { return false };
            let data = frame.into_data().unwrap_or_default();
            kept.extend(&data[..data.len().min(keep - kept.len())]);
            length += data.len();
            if length > keep.max(BUFFER_BYTES) {
                self.driver = None;
                break;
            }
        }
        length <= keep
    }

    fn poll_written(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        if !self.writes.are_done() {
            self.drive(context);
        }
        let is_under_way = !self.writes.are_done() && !self.writes.have_failed() && self.driver.is_some();
        if is_under_way { Poll::Pending } else { Poll::Ready(self.writes.are_done()) }
    }

    /// Waits for something that only the driver can bring about, and which therefore needs no wake-up of its own.
    async fn wait<T>(&mut self, result: impl Future<Output = T>) -> T {
        let mut result = pin!(unconstrained(result));
        poll_fn(|context| {
            self.drive(context);
            result.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        })
        .await
    }

    fn drive(&mut self, context: &mut Context<'_>) {
        if let Some(Poll::Ready(end)) = self.driver.as_mut().map(|driver| driver.poll_unpin(context)) {
            (self.driver, self.error) = (None, end.err());
        }
    }
}

/// In TLS 1.3 a server turns a client's certificate down only after the handshake, and then has read no request.
fn failure(error: hyper::Error, otherwise: impl FnOnce(Error) -> Outcome) -> Outcome {
    let why = match &error {
        error if error.is_incomplete_message() => anyhow!("the connection closed"),
        error if error.is_parse_too_large() => anyhow!("the reply's head is too long"),
        error if error.is_parse() => anyhow!("the reply is not HTTP"),
        _ => Error::new(error),
    };
    let alert = why.chain().find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref());
    match alert {
        Some(rustls::Error::AlertReceived(
            alert @ (CertificateRequired
            | BadCertificate
            | UnsupportedCertificate
            | CertificateRevoked
            | CertificateExpired
            | CertificateUnknown
            | UnknownCA
            | AccessDenied
            | HandshakeFailure
            | DecryptError),
        )) => Outcome::Broken(format!("the server wants a `client_cert` that it trusts (TLS alert {alert:?})")),
        _ => otherwise(anyhow!("{}", why.root_cause())),
    }
}

#[cfg(test)]
mod tests;
