use proptest::prelude::*;

use super::*;

/// Has a server give `reply`, `step` bytes at a time, and hang up. Gives the status, the body and whether to reuse.
async fn read(reply: &[u8], step: usize) -> io::Result<(u16, Bytes, bool)> {
    let (client, mut server) = tokio::io::duplex(step);
    let serve = async move { server.read_u8().await.and(server.write_all(reply).await) };
    let exchange = async move { Connection::new(client).exchange(&b"?"[..]).await };
    let (reply, reusable) = tokio::join!(exchange, serve).0?;
    Ok((reply.status.as_u16(), reply.body, reusable))
}

#[tokio::test]
async fn a_reply_ends_where_its_head_says_however_it_is_cut_up() {
    const CHUNKED: &str = "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: Chunked\r\n\r\n";
    let long = format!("HTTP/1.1 200 OK\r\n\r\n{}", "x".repeat(BODY_LIMIT as usize + 1));
    for (reply, status, body, reusable) in [
        ("HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok", 200, "ok", true),
        ("HTTP/1.1 200\nContent-Length: 2, 2\n\nok", 200, "ok", true),
        ("HTTP/1.1 204 No Content\r\n\r\n", 204, "", true),
        ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: x\r\n\r\nHTTP/1.1 204 \r\n\r\n", 204, "", true),
        (&format!("{CHUNKED}2\r\nok\r\nA;a=b\r\n\r\n\r\n345678\r\n0\r\n\r\n"), 200, "ok\r\n\r\n345678", true),
        (&format!("{CHUNKED}2\r\nok\r\n0\r\nexpires: never\r\n\r\n"), 200, "ok", true),
        ("HTTP/1.1 200 OK\r\nconnection: keep-alive, Close\r\ncontent-length: 2\r\n\r\nok", 200, "ok", false),
        ("HTTP/1.0 200 OK\r\ncontent-length: 2\r\n\r\nok", 200, "ok", false),
        ("HTTP/1.1 503 Busy\r\n\r\nuntil it closes", 503, "until it closes", false),
        ("HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nok", 200, "ok", false),
        // The status stands when the body is broken.
        ("HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nok", 200, "", false),
        (&format!("{CHUNKED}2\r\nok\r\n"), 200, "", false),
        (&format!("{CHUNKED}ffffffffffffffff\r\nok"), 200, "", false),
    ] {
        for step in [1, 7, 4096] {
            assert_eq!(read(reply.as_bytes(), step).await.unwrap(), (status, body.into(), reusable), "{reply:?}");
        }
    }
    assert_eq!(read(long.as_bytes(), 4096).await.unwrap(), (200, Bytes::new(), false));
}

#[tokio::test]
async fn without_a_whole_head_there_is_no_answer() {
    let endless = "HTTP/1.1 100 Continue\r\n\r\n".repeat(3000);
    for (reply, why) in [
        ("", "closed"),
        ("HTTP/1.1 200 OK\r\n", "closed"),
        ("220 mail.example ESMTP\r\n\r\n", "not HTTP"),
        (&endless, "too long"),
    ] {
        assert!(read(reply.as_bytes(), 4096).await.unwrap_err().to_string().contains(why), "{why}");
    }
}

#[tokio::test]
async fn a_refusal_is_heard_while_the_request_is_still_being_written() {
    let (client, mut server) = tokio::io::duplex(64);
    server.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    let (reply, reusable) = Connection::new(client).exchange(&[0; 4096][..]).await.unwrap();
    assert_eq!((reply.status.as_u16(), reusable), (413, false));
}

#[tokio::test]
async fn an_early_success_counts_only_once_the_whole_request_has_left() {
    for (taken, is_sent) in [(4096, true), (100, false)] {
        let (client, mut server) = tokio::io::duplex(64);
        server.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
        let serve = async move { server.read_exact(&mut vec![0; taken]).await };
        let (exchanged, served) = tokio::join!(async { Connection::new(client).exchange(&[0; 4096][..]).await }, serve);
        assert_eq!((exchanged.is_ok(), served.unwrap()), (is_sent, taken));
    }
}

#[tokio::test]
async fn a_server_that_spoke_or_hung_up_is_not_quiet() {
    for words in ["HTTP/1.1 408 Timeout\r\n\r\n", ""] {
        let (client, mut server) = tokio::io::duplex(64);
        let mut connection = Connection::new(client);
        assert!(connection.is_quiet());
        if words.is_empty() { server.shutdown().await } else { server.write_all(words.as_bytes()).await }.unwrap();
        assert!(!connection.is_quiet());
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
