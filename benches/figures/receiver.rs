//! Providers on loopback that only count, and answer as briefly as a sender accepts.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Notify;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use crate::install::variable;
use crate::measure::Samples;

const PATIENCE: Duration = Duration::from_secs(120);
/// A message that has this near its start is counted apart from the rest.
pub const PROBE: &str = r#""probe""#;

#[derive(Clone, Copy)]
pub enum Protocol {
    Http { body: &'static str, delay: Duration },
    Https,
    Smtp,
}

pub struct Receiver {
    pub address: SocketAddr,
    pub url: String,
    pub messages: Arc<Counter>,
    pub probes: Arc<Counter>,
    _listening: AbortOnDropHandle<()>,
}

/// Wakes its one waiter only at the count that it waits for.
#[derive(Default)]
pub struct Counter {
    count: AtomicU64,
    awaited: AtomicU64,
    reached: Notify,
    ages_ms: Mutex<Vec<f64>>,
}

impl Counter {
    pub fn get(&self) -> u64 {
        self.count.load(Relaxed)
    }

    pub async fn reach(&self, count: u64) -> Result<()> {
        self.awaited.store(count, Relaxed);
        while self.get() < count {
            let reached = tokio::time::timeout(PATIENCE, self.reached.notified()).await;
            reached.with_context(|| format!("only {} of {count} messages arrived", self.get()))?;
        }
        Ok(())
    }

    /// How long after its making each message arrived, of those that say when that was.
    pub fn ages_ms(&self) -> Samples {
        Samples(self.ages_ms.lock().unwrap().clone())
    }

    fn note_age(&self, message: &[u8]) -> Option<()> {
        let (_, rest) = str::from_utf8(message).ok()?.split_once("born-")?;
        let born = UNIX_EPOCH + Duration::from_micros(rest.split_once('-')?.0.parse().ok()?);
        self.ages_ms.lock().unwrap().push(born.elapsed().ok()?.as_secs_f64() * 1e3);
        Some(())
    }

    fn add(&self) {
        if self.count.fetch_add(1, Relaxed) + 1 == self.awaited.load(Relaxed) {
            self.reached.notify_one();
        }
    }
}

impl Receiver {
    pub fn start(protocol: Protocol) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_nodelay(true)?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let listener = socket.listen(4096)?;
        let address = listener.local_addr()?;
        let (messages, probes) = (Arc::<Counter>::default(), Arc::<Counter>::default());
        let counters = (messages.clone(), probes.clone());
        let (scheme, tls) = match protocol {
            Protocol::Http { .. } => ("http", None),
            Protocol::Https => ("https", Some(acceptor()?)),
            Protocol::Smtp => ("smtp", None),
        };
        let listening = tokio::spawn(async move {
            loop {
                let (stream, _) = listener.accept().await.expect("the receiver cannot accept a connection");
                let ((messages, probes), tls) = (counters.clone(), tls.clone());
                tokio::spawn(async move {
                    match (protocol, tls) {
                        (_, Some(tls)) => http(tls.accept(stream).await?, "", Duration::ZERO, &messages, &probes).await,
                        (Protocol::Http { body, delay }, _) => http(stream, body, delay, &messages, &probes).await,
                        _ => smtp(BufReader::new(stream), &messages).await,
                    }
                });
            }
        });
        Ok(Self {
            address,
            url: format!("{scheme}://{address}"),
            messages,
            probes,
            _listening: AbortOnDropHandle::new(listening),
        })
    }
}

/// The certificate that signed the receiver's. `scripts/bench` makes both.
pub fn authority() -> Option<PathBuf> {
    Some(PathBuf::from(std::env::var_os("BENCH_FOLDER")?).join("ca.pem"))
}

fn acceptor() -> Result<TlsAcceptor> {
    let pem = PathBuf::from(variable("BENCH_FOLDER")?).join("receiver.pem");
    let config = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![CertificateDer::from_pem_file(&pem)?], PrivateKeyDer::from_pem_file(&pem)?)?;
    Ok(Arc::new(config).into())
}

async fn next_line(stream: &mut (impl AsyncBufRead + Unpin), line: &mut Vec<u8>) -> io::Result<()> {
    line.clear();
    match stream.read_until(b'\n', line).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

async fn http(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    body: &str,
    delay: Duration,
    messages: &Counter,
    probes: &Counter,
) -> io::Result<()> {
    let reply =
        format!("HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let (mut stream, mut line, mut request) = (BufReader::new(stream), Vec::new(), Vec::new());
    loop {
        request.clear();
        next_line(&mut stream, &mut line).await?;
        while line != b"\r\n" {
            if let Some(length) = line.strip_prefix(b"content-length:") {
                request.resize(String::from_utf8_lossy(length).trim().parse().map_err(io::Error::other)?, 0);
            }
            next_line(&mut stream, &mut line).await?;
        }
        stream.read_exact(&mut request).await?;
        match &request[..] {
            // Matrix asks who it is.
            [] => {}
            request if request.windows(PROBE.len()).take(256).any(|word| word == PROBE.as_bytes()) => probes.add(),
            request => {
                messages.note_age(request);
                messages.add();
            }
        }
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        stream.write_all(reply.as_bytes()).await?;
        stream.flush().await?;
    }
}

async fn smtp(mut stream: BufReader<TcpStream>, messages: &Counter) -> io::Result<()> {
    let (mut line, mut replies, mut in_data) = (Vec::new(), b"220 ready\r\n".to_vec(), false);
    loop {
        // Commands that came together are answered together.
        if stream.buffer().is_empty() {
            stream.write_all(&replies).await?;
            replies.clear();
        }
        next_line(&mut stream, &mut line).await?;
        let reply: &[u8] = match &line[..] {
            b".\r\n" => {
                in_data = false;
                messages.add();
                b"250 queued\r\n"
            }
            _ if in_data => b"",
            b"DATA\r\n" => {
                in_data = true;
                b"354 go on\r\n"
            }
            line if line.starts_with(b"EHLO") => b"250-bench\r\n250 PIPELINING\r\n",
            _ => b"250 ok\r\n",
        };
        replies.extend(reply);
    }
}
