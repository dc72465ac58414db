//! What hosted mail servers do and no server that a test can install does.

use std::io;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::mail_smtp::{attempt, classes, open, to};
use crate::rig::*;

/// Given a line and the recipients so far, gives a reply other than the usual one. A mail's content is the line `.`.
type Quirk = Arc<dyn Fn(&str, &[String]) -> Option<&'static [u8]> + Send + Sync>;

struct Hosted {
    url: String,
    /// The recipients of each mail that it took.
    taken: Arc<Mutex<Vec<Vec<String>>>>,
    _server: AbortOnDropHandle<()>,
}

impl Hosted {
    async fn with(quirk: Quirk) -> Self {
        let (listener, taken) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<_>>::default());
        let (url, shared) = (format!("smtp://{}", listener.local_addr().unwrap()), Arc::clone(&taken));
        let server = tokio::spawn(async move {
            let mut sessions = JoinSet::new();
            loop {
                sessions.spawn(session(listener.accept().await.unwrap().0, quirk.clone(), shared.clone()));
            }
        });
        Self { url, taken, _server: AbortOnDropHandle::new(server) }
    }
}

async fn session(stream: TcpStream, quirk: Quirk, taken: Arc<Mutex<Vec<Vec<String>>>>) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut lines, mut recipients, mut in_mail) = (BufReader::new(stream).lines(), Vec::new(), false);
    lines.get_mut().write_all(b"220 hosted.example\r\n").await?;
    while let Some(line) = lines.next_line().await? {
        if in_mail && line != "." {
            continue;
        }
        let reply = quirk(&line, &recipients).unwrap_or(match line.split(' ').next() {
            Some("EHLO") => b"250-hosted.example\r\n250 AUTH LOGIN XOAUTH2",
            Some("DATA") => b"354 go on",
            _ => b"250 ok",
        });
        match line.strip_prefix("RCPT TO:") {
            Some(address) if reply[0] == b'2' => recipients.push(address.to_owned()),
            None if in_mail && reply[0] == b'2' => taken.lock().unwrap().push(recipients.clone()),
            None if line.starts_with("MAIL") => recipients.clear(),
            _ => {}
        }
        in_mail = reply.starts_with(b"354");
        lines.get_mut().write_all(&[reply, b"\r\n"].concat()).await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_reply_need_not_be_utf8() {
    let server = Hosted::with(Arc::new(|line, _| (line == ".").then_some(b"250 Message accept\xe9"))).await;
    let outcome = &attempt(&open(&server.url, json!({})).unwrap(), to(&["ana@example.com"])).await[0];
    assert!(outcome.starts_with("Sent") && outcome.contains("250 Message accept"), "{outcome}");
}

#[tokio::test]
async fn a_server_that_takes_fifty_recipients_gets_a_hundred_in_two_transactions() {
    const TOO_MANY: &[u8] = b"554 Transaction failed: Recipient count exceeds 50.";
    let at_the_dot = Hosted::with(Arc::new(|line, taken| (line == "." && taken.len() > 50).then_some(TOO_MANY))).await;
    let at_rcpt =
        Hosted::with(Arc::new(|line, taken| (line.starts_with("RCPT") && taken.len() == 50).then_some(TOO_MANY)));
    let servers = [at_the_dot, at_rcpt.await];
    let destination = |(n, server): (_, &Hosted)| {
        format!("[destinations.mail{n}]\nkind = 'smtp'\nurl = '{}'\nfrom = 'a@acme.example'\n", server.url)
    };
    let rig = Rig::new(&servers.iter().enumerate().map(destination).collect::<String>()).await;
    let _sendonce = rig.spawn("run");
    let everyone: Vec<_> = (100..200).map(|n| format!("user{n}@example.com")).collect();
    for (n, server) in servers.iter().enumerate() {
        let key = rig.enqueue(effect(&format!("mail{n}"), json!({"bcc": everyone, "text": "Hi"}))).await;
        rig.until_state(&key, "sent").await;
        let expected: Vec<_> = everyone.iter().map(|address| format!("<{address}>")).collect();
        assert_eq!(*server.taken.lock().unwrap(), expected.chunks(50).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn auth_login_is_used_where_plain_is_not_offered() {
    let server = Hosted::with(Arc::new(|line, _| match line {
        "AUTH LOGIN" => Some(b"334 VXNlcm5hbWU6"),
        "YW5h" => Some(b"334 UGFzc3dvcmQ6"),
        "cHc=" => Some(b"235 2.7.0 Accepted"),
        _ => None,
    }))
    .await;
    let destination = open(&server.url, json!({"username": "ana", "password": "pw"})).unwrap();
    assert_eq!(classes(&destination, to(&["ana@example.com"])).await, "Sent");
}

#[tokio::test]
async fn xoauth2_keeps_its_token_and_replaces_one_that_is_revoked() {
    let oauth = TokenServer::start(json!(3600)).await;
    let tokens = oauth.tokens.clone();
    // Gmail answers a bad token with a challenge, and the empty line that follows with its refusal.
    let server = Hosted::with(Arc::new(move |line, _| {
        let Some(login) = line.strip_prefix("AUTH XOAUTH2 ") else {
            return line.is_empty().then_some(b"535 5.7.8 Username and Password not accepted");
        };
        let login = String::from_utf8(BASE64_STANDARD.decode(login).unwrap()).unwrap();
        let token =
            login.strip_prefix("user=no-reply@acme.example\x01auth=Bearer ").and_then(|it| it.strip_suffix("\x01\x01"));
        Some(if token.is_some_and(|token| tokens.is_valid(token)) { b"235 2.7.0 Accepted" } else { b"334 e30=" })
    }))
    .await;

    let destination = open(&server.url, json!({"oauth": oauth.settings()})).unwrap();
    destination.sender.check().await.unwrap();
    destination.sender.check().await.unwrap();
    assert_eq!(oauth.tokens.issued(), 1);
    oauth.tokens.revoke_all();
    assert_eq!(classes(&destination, to(&["ana@example.com"])).await, "Sent");
    assert_eq!(oauth.tokens.issued(), 2);

    let stranger = open(&server.url, json!({"oauth": oauth.settings(), "username": "bo@acme.example"})).unwrap();
    let outcome = &attempt(&stranger, to(&["ana@example.com"])).await[0];
    assert!(outcome.starts_with("Broken") && outcome.contains("authentication failed: 535 5.7.8"), "{outcome}");
    assert_eq!(oauth.tokens.issued(), 3);
}
