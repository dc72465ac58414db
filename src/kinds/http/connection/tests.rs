use proptest::prelude::*;
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream};

use super::*;

const KEEP: usize = 100 << 10;
const HEAD: &str = "POST / HTTP/1.1\r\ncontent-length: 4096\r\n\r\n";

async fn connect(step: usize) -> (Box<Connection>, DuplexStream) {
    let (client, server) = tokio::io::duplex(step);
    (Connection::new(Box::new(client)).await.unwrap(), server)
}

fn post() -> hyper::Request<Full<Bytes>> {
    hyper::Request::post("/").body(vec![0; 4096].into()).unwrap()
}

async fn take(server: &mut DuplexStream, body_bytes: usize) {
    server.read_exact(&mut vec![0; HEAD.len() + body_bytes]).await.unwrap();
}

/// Has a server give `reply`, `step` bytes at a time, and hang up. Gives the status, the body and whether it is whole.
async fn read(reply: &[u8], step: usize) -> Result<(u16, Bytes, bool), Outcome> {
    let (mut connection, mut server) = connect(step).await;
    let serve = async move {
        take(&mut server, 4096).await;
        server.write_all(reply).await
    };
    let reply = tokio::join!(async move { connection.exchange(post(), KEEP).await }, serve).0?;
    Ok((reply.status.as_u16(), reply.body, reply.is_whole))
}

#[tokio::test]
async fn a_reply_ends_where_its_head_says_however_it_is_cut_up() {
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: Chunked\r\n\r\n";
    for (reply, status, body, is_whole) in [
        ("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", 200, "ok", true),
        ("HTTP/1.1 200\nContent-Length: 2, 2\n\nok", 200, "ok", true),
        ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: x\r\n\r\nHTTP/1.1 204 \r\n\r\n", 204, "", true),
        (&format!("{CHUNKED}2\r\nok\r\n0\r\nexpires: never\r\n\r\n"), 200, "ok", true),
        ("HTTP/1.1 200 OK\r\nx y: 1\r\nz: 1\r\n 2\r\ncontent-length: 0\r\n\r\n", 200, "", true),
        ("HTTP/1.0 503 Busy\r\n\r\nuntil it closes", 503, "until it closes", true),
        // The status stands when the body is broken.
        ("HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nok", 200, "ok", false),
        (&format!("{CHUNKED}2\r\nok\r\n"), 200, "ok", false),
    ] {
        for step in [1, 7, 4096] {
            assert_eq!(read(reply.as_bytes(), step).await.unwrap(), (status, body.into(), is_whole), "{reply:?}");
        }
    }
}

#[tokio::test]
async fn a_long_body_is_neither_kept_nor_read() {
    let (mut connection, mut server) = connect(4096).await;
    let serve = async {
        take(&mut server, 4096).await;
        server.write_all(format!("HTTP/1.1 200 OK\r\n\r\n{}", "x".repeat(2 * KEEP)).as_bytes()).await
    };
    let (reply, served) = tokio::join!(connection.exchange(post(), KEEP), serve);
    assert!(reply.is_ok_and(|reply| reply.body.len() == KEEP && !reply.is_whole) && served.is_err());
}

#[tokio::test]
async fn without_a_whole_head_there_is_no_answer() {
    let endless = format!("HTTP/1.1 200 OK\r\nlink: {}", "x".repeat(2 * BUFFER_BYTES));
    for (reply, why) in [
        ("", "the connection closed"),
        ("HTTP/1.1 200 OK\r\n", "the connection closed"),
        ("220 mail.example ESMTP\r\n\r\n", "the reply is not HTTP"),
        (&endless, "the reply's head is too long"),
    ] {
        assert_eq!(read(reply.as_bytes(), 4096).await, Err(Outcome::Unknown(format!("no answer: {why}"))));
    }
}

#[tokio::test]
async fn an_early_refusal_stands_and_an_early_success_only_once_the_whole_request_has_left() {
    for more in ["", "connection: close\r\n"] {
        for (status, taken, is_heard) in [(413, 0, true), (200, 4096, true), (200, 100, false)] {
            let (mut connection, mut server) = connect(64).await;
            let serve = async move {
                server.read_u8().await.unwrap();
                let reply = format!("HTTP/1.1 {status} \r\n{more}content-length: 0\r\n\r\n");
                server.write_all(reply.as_bytes()).await.unwrap();
                server.read_exact(&mut vec![0; HEAD.len() - 1 + taken]).await.unwrap();
            };
            let heard = tokio::join!(connection.exchange(post(), 0), serve).0.map(|reply| reply.status.as_u16());
            assert_eq!(heard.ok(), is_heard.then_some(status), "{more} {status} {taken}");
        }
    }
}

#[tokio::test]
async fn nothing_is_written_to_a_server_that_spoke_or_hung_up() {
    for (words, is_looked_at) in [("HTTP/1.1 408 Timeout\r\n\r\n", true), ("?", false), ("", true), ("", false)] {
        let (mut connection, mut server) = connect(64).await;
        assert!(connection.is_open());
        if words.is_empty() { server.shutdown().await } else { server.write_all(words.as_bytes()).await }.unwrap();
        assert!(!(is_looked_at && connection.is_open()));
        assert!(matches!(connection.exchange(post(), 0).await, Err(Outcome::Retry(_))), "{words:?} {is_looked_at}");
        assert!(server.read_u8().await.is_err());
    }
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn any_chunks_make_their_body(chunks in prop::collection::vec("[\r\n0a;]{1,40}", 0..9), step in 1..64usize) {
        let framed: String = chunks.iter().map(|chunk| format!("{:x}\r\n{chunk}\r\n", chunk.len())).collect();
        let reply = format!("HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n{framed}0\r\n\r\n");
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        prop_assert_eq!(runtime.block_on(read(reply.as_bytes(), step)).unwrap(), (200, chunks.concat().into(), true));
    }
}
