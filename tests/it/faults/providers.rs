//! Two webhook receivers and a mail server that note what reaches each recipient, and misbehave on request.
//!
//! They use plain threads and keep a few numbers per message, so that a debug build can take a million.

use std::collections::HashSet;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::hostile;
use super::workload::{Id, Label};
use crate::rig::WEBHOOK_SECRET;

const TIMEOUT: Duration = Duration::from_secs(3);

/// What happens to one message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mishap {
    HangsUpBeforeTaking,
    HangsUpAfterTaking,
    /// Takes it, and answers when sendonce has stopped waiting.
    AnswersTooLate,
    AsksForARetry,
}

/// One part in a recipient's hands.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub label: Label,
    pub part: usize,
}

#[derive(Default)]
pub struct Inbox {
    pub arrivals: Vec<Arrival>,
    /// Requests that the deduping receiver had seen before.
    pub deduped: usize,
    /// For the next messages.
    pub mishaps: Vec<Mishap>,
    seen: HashSet<String>,
}

pub struct Providers {
    pub inbox: Arc<Mutex<Inbox>>,
    /// TOML for the destinations `forgets`, `dedupes` and `mail`.
    pub config: String,
}

impl Providers {
    pub fn start() -> Self {
        let inbox = Arc::default();
        let (http, smtp) = (listen(Arc::downgrade(&inbox), http), listen(Arc::downgrade(&inbox), smtp));
        let common = format!("concurrency = 32\ntimeout = '{}s'\n", TIMEOUT.as_secs());
        let webhook = |name, window| {
            format!(
                "[destinations.{name}]\nkind = 'webhook'\nurl = 'http://127.0.0.1:{http}/{name}'\n\
                 secret = '{WEBHOOK_SECRET}'\ndedupe_window = '{window}'\n{common}"
            )
        };
        let mail = format!(
            "[destinations.mail]\nkind = 'smtp'\nurl = 'smtp://127.0.0.1:{smtp}'\nfrom = 'app@example.com'\n{common}"
        );
        Self { inbox, config: webhook("forgets", "0s") + &webhook("dedupes", "24h") + &mail }
    }

    pub fn arrivals(&self) -> usize {
        self.inbox.lock().unwrap().arrivals.len()
    }
}

/// Whether the providers turn this part down for good.
pub fn refuses(id: Id, part: usize) -> bool {
    (id.turn * 7 + id.slot + part).is_multiple_of(101)
}

fn listen(inbox: Weak<Mutex<Inbox>>, serve: fn(Peer) -> io::Result<()>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        while let (Ok((stream, _)), Some(inbox)) = (listener.accept(), inbox.upgrade()) {
            std::thread::spawn(move || serve(Peer { stream: BufReader::new(stream), inbox }));
        }
    });
    port
}

struct Peer {
    stream: BufReader<TcpStream>,
    inbox: Arc<Mutex<Inbox>>,
}

impl Peer {
    /// Reads lines until the text ends in `end`.
    fn read(&mut self, end: &str) -> io::Result<String> {
        let mut text = String::with_capacity(512);
        while !text.ends_with(end) {
            if self.stream.read_line(&mut text)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(text)
    }

    fn say(&mut self, text: &str) -> io::Result<()> {
        self.stream.get_mut().write_all(text.as_bytes())
    }

    /// Gives whether the message was accepted, or an error to hang up.
    fn take(&self, label: Label, parts: &[usize], dedupe_key: Option<&str>) -> io::Result<bool> {
        let mut inbox = self.inbox.lock().unwrap();
        let mishap = inbox.mishaps.pop();
        match mishap {
            Some(Mishap::AsksForARetry) => return Ok(false),
            Some(Mishap::HangsUpBeforeTaking) => {}
            _ if dedupe_key.is_some_and(|key| !inbox.seen.insert(key.into())) => inbox.deduped += 1,
            _ => inbox.arrivals.extend(parts.iter().map(|&part| Arrival { label, part })),
        }
        drop(inbox);
        match mishap {
            Some(Mishap::AnswersTooLate) => std::thread::sleep(TIMEOUT + Duration::from_secs(1)),
            Some(_) => return Err(io::ErrorKind::ConnectionAborted.into()),
            None => {}
        }
        Ok(true)
    }
}

fn header<'a>(head: &'a str, name: &str) -> &'a str {
    head.split_once(name).and_then(|(_, rest)| rest.lines().next()).unwrap()
}

fn http(mut peer: Peer) -> io::Result<()> {
    loop {
        let head = peer.read("\r\n\r\n")?;
        if head.starts_with("HEAD") {
            peer.say("HTTP/1.1 405 \r\ncontent-length: 0\r\n\r\n")?;
            continue;
        }
        let mut body = vec![0; header(&head, "content-length: ").parse().unwrap()];
        peer.stream.read_exact(&mut body)?;
        let body = str::from_utf8(&body).unwrap().trim_matches('"');
        match hostile::demand(body) {
            Some(Some(status)) => {
                peer.say(&format!("HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n"))?;
                continue;
            }
            // Until sendonce hangs up.
            Some(None) => return peer.read("\0").map(drop),
            None => {}
        }
        let label = Label::parse(body);
        let dedupe_key = head.starts_with("POST /dedupes").then(|| header(&head, "webhook-id: "));
        let status = match refuses(label.id, 0) {
            true => 422,
            false if peer.take(label, &[0], dedupe_key)? => 200,
            false => 500,
        };
        peer.say(&format!("HTTP/1.1 {status} \r\ncontent-length: 0\r\n\r\n"))?;
    }
}

/// A recipient is `PART@example.com`, or `PART@refused.example.com`.
fn smtp(mut peer: Peer) -> io::Result<()> {
    let mut parts = Vec::new();
    peer.say("220 ready\r\n")?;
    loop {
        let line = peer.read("\r\n")?;
        let reply = match &line[..4] {
            "RCPT" if line.contains("@refused") => "550 5.1.1 no such user\r\n",
            "RCPT" if peer.inbox.lock().unwrap().mishaps.pop_if(|next| *next == Mishap::AsksForARetry).is_some() => {
                "451 4.2.0 greylisted\r\n"
            }
            "RCPT" => {
                parts.push(line.split(['<', '@']).nth(1).unwrap().parse().unwrap());
                "250 ok\r\n"
            }
            "DATA" => {
                peer.say("354 go on\r\n")?;
                let mail = peer.read("\r\n.\r\n")?;
                let taken = peer.take(Label::parse(header(&mail, "Subject: ")), &parts, None)?;
                if taken { "250 queued\r\n" } else { "451 4.3.0 try again\r\n" }
            }
            _ => {
                parts.clear();
                "250 ok\r\n"
            }
        };
        peer.say(reply)?;
    }
}
