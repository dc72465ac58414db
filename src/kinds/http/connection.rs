//! One HTTP/1.1 connection, used in the task of the effect that holds it. httparse does the parsing.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use futures_util::future::{OptionFuture, join, maybe_done, pending};
use hyper::StatusCode;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, ReadHalf, WriteHalf};
use tokio::time::timeout;

use super::Reply;

const HEAD_LIMIT: u64 = 64 << 10;
const BODY_LIMIT: u64 = 4 << 20;
pub const MOST_HEADERS: usize = 128;
/// The status has decided by then, and a body that dawdles must not turn it into a timeout.
const BODY_TIMEOUT: Duration = Duration::from_secs(5);

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

type Reader = BufReader<ReadHalf<Box<dyn Stream>>>;

pub struct Connection {
    reader: Reader,
    writer: WriteHalf<Box<dyn Stream>>,
}

/// Where a reply's body ends (RFC 9112, section 6.3).
#[derive(Clone, Copy, PartialEq)]
enum End {
    After(u64),
    LastChunk,
    Close,
}

impl Connection {
    pub(super) fn new(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Self {
        let (reader, writer) = tokio::io::split(Box::new(stream) as Box<dyn Stream>);
        Self { reader: BufReader::with_capacity(2048, reader), writer }
    }

    /// Whether the server has neither hung up nor spoken out of turn.
    pub(super) fn is_quiet(&mut self) -> bool {
        tokio::task::coop::unconstrained(self.reader.fill_buf()).now_or_never().is_none()
    }

    /// Sends a request. Gives the reply, and whether the connection can take another.
    pub(super) async fn exchange(&mut self, mut request: impl Buf) -> io::Result<(Reply, bool)> {
        let began = Instant::now();
        let mut write = pin!(maybe_done(async {
            while request.has_remaining() {
                self.writer.write_all(request.chunk()).await?;
                request.advance(request.chunk().len());
            }
            self.writer.flush().await
        }));
        // A server may answer a large request before it has read it all.
        let (mut reply, end, stays_open) = tokio::select! {
            biased;
            never = write.as_mut().then(|()| pending()) => never,
            head = read_head(&mut self.reader) => head?,
        };
        reply.took = began.elapsed();
        // A refusal stands as it is. A success counts only once the whole request has left.
        let is_success = reply.status.is_success();
        let rest = OptionFuture::from(is_success.then_some(write.as_mut()));
        let (_, body) = join(rest, timeout(BODY_TIMEOUT, read_body(&mut self.reader, end))).await;
        let is_written = match write.take_output() {
            Some(Err(_)) if is_success => {
                return Err(io::Error::other(format!("it hung up on the request, after an early {}", reply.status)));
            }
            written => matches!(written, Some(Ok(()))),
        };
        let Ok(Ok(body)) = body else { return Ok((reply, false)) };
        reply.body = body.into();
        Ok((reply, is_written && stays_open && end != End::Close))
    }
}

/// Reads the head of the final reply, passing over any such as `100 Continue`.
async fn read_head(reader: &mut Reader) -> io::Result<(Reply, End, bool)> {
    let mut reader = reader.take(HEAD_LIMIT);
    loop {
        let mut head = Vec::with_capacity(256);
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") {
            if reader.read_until(b'\n', &mut head).await? == 0 {
                let why = if reader.limit() == 0 { "the reply's head is too long" } else { "the connection closed" };
                return Err(io::Error::other(why));
            }
        }
        let (status, end, stays_open) = parse_head(&head).ok_or_else(|| io::Error::other("the reply is not HTTP"))?;
        if !status.is_informational() {
            return Ok((Reply { status, head, body: Bytes::new(), took: Duration::ZERO }, end, stays_open));
        }
    }
}

fn parse_head(head: &[u8]) -> Option<(StatusCode, End, bool)> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut parsed = httparse::Response::new(&mut headers);
    parsed.parse(head).ok().filter(httparse::Status::is_complete)?;
    let status = StatusCode::from_u16(parsed.code?).ok()?;
    let words = |name: &'static str| {
        let named = parsed.headers.iter().filter(move |header| header.name.eq_ignore_ascii_case(name));
        named.flat_map(|header| header.value.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii)
    };
    let mut lengths = words("content-length").map(|word| str::from_utf8(word).ok()?.parse().ok());
    let end = match (words("transfer-encoding").next_back(), lengths.next()) {
        _ if matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) => End::After(0),
        (Some(coding), _) if coding.eq_ignore_ascii_case(b"chunked") => End::LastChunk,
        (None, Some(Some(length))) if lengths.all(|other| other == Some(length)) => End::After(length),
        _ => End::Close,
    };
    let closes = words("connection").any(|word| word.eq_ignore_ascii_case(b"close"));
    Some((status, end, parsed.version == Some(1) && !closes))
}

async fn read_body(reader: &mut Reader, end: End) -> io::Result<Vec<u8>> {
    let (mut reader, mut body) = (reader.take(BODY_LIMIT), Vec::new());
    match end {
        End::After(length) => read_exactly(&mut reader, length, &mut body).await?,
        // Many servers hang up without ending TLS first. A kind cannot take half of a JSON reply for the whole.
        End::Close => drop(reader.read_to_end(&mut body).await),
        End::LastChunk => loop {
            let mut line = Vec::new();
            reader.read_until(b'\n', &mut line).await?;
            let Ok(httparse::Status::Complete((_, length))) = httparse::parse_chunk_size(&line) else {
                return Err(ErrorKind::InvalidData.into());
            };
            read_exactly(&mut reader, length, &mut body).await?;
            // An empty line ends each chunk. After the last, it may follow trailers.
            while reader.read_until(b'\n', &mut line).await? > 2 {}
            if length == 0 {
                break;
            }
        },
    }
    if reader.limit() > 0 { Ok(body) } else { Err(ErrorKind::FileTooLarge.into()) }
}

async fn read_exactly(reader: impl AsyncRead + Unpin, length: u64, body: &mut Vec<u8>) -> io::Result<()> {
    let read = reader.take(length).read_to_end(body).await?;
    if read as u64 == length { Ok(()) } else { Err(ErrorKind::UnexpectedEof.into()) }
}

#[cfg(test)]
mod tests;
