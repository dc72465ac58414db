//! Waiting for an effect to end, in the library and over HTTP.

use std::time::Duration;

use futures_util::future::join_all;
use sendonce::{State, Waiter};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::library::{UNSENT, pool};
use crate::rig::*;

const CANCEL_ALL: &str = "select sendonce.set_tenant('acme'); select count(sendonce.cancel(key)) from sendonce.effects";

/// Enqueues effects of `acme` that wait for approval, and gives their keys.
async fn held(rig: &Rig, count: usize) -> Vec<String> {
    let effects = format!(
        "select key from sendonce.enqueue_many(tenant => 'acme', effects => (select jsonb_agg(jsonb_build_object(
            'turn', 't', 'slot', n, 'destination', 'crm', 'message', n, 'needs_approval', true))
            from generate_series(1, {count}) n))"
    );
    rig.sql(&effects).await.lines().map(String::from).collect()
}

/// Waits until some process has asked for waiters, which shows that they have got that far.
async fn until_looked(rig: &Rig) {
    let mut admin = rig.superuser().await;
    let looks = "select from pg_stat_activity where datname = current_database() and query like '%sendonce.progress(%'
                 and pid <> pg_backend_pid()";
    until("a look", async || admin.sql(&format!("select exists ({looks})")).await == "t").await;
}

#[tokio::test]
async fn the_library_waits_for_the_ending_or_the_time_and_only_for_its_tenant() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let waiter = Waiter::new(&pool(&rig).await);
    let key = rig.enqueue(effect("crm", json!(1))).await.parse().unwrap();

    let early = waiter.wait("acme", key, Duration::from_millis(20)).await.unwrap().unwrap();
    assert_eq!((early.state, early.ended), (State::Pending, false));
    assert_eq!(within("no wait", waiter.wait("zeta", key, Duration::MAX)).await.unwrap(), None);

    let _sendonce = rig.spawn("run");
    for ended in within("the ending", join_all([(); 2].map(|()| waiter.wait("acme", key, Duration::MAX)))).await {
        let ended = ended.unwrap().unwrap();
        assert_eq!((ended.state, ended.ended, ended.receipt), (State::Sent, true, Some(json!({"status": 200}))));
    }

    rig.run(&format!("grant {} --tenant zeta", rig.create_role("bound").await)).await.ok();
    let mut bound = rig.session("bound").await;
    assert_eq!(bound.sql(&format!("select * from sendonce.progress('{{{key}}}')")).await, "");
    assert!(
        bound.error(&format!("select sendonce.progress('{{{key}}}', '{{acme}}')")).await.contains("not the current")
    );
}

#[tokio::test]
async fn a_request_waits_for_the_ending_or_the_time_and_outlives_a_lost_connection() {
    let rig = Rig::new(UNSENT).await;
    let server = Served::start(rig.command("serve")).await;
    let (acme, zeta) = (server.client(&rig, "--tenant acme").await, server.client(&rig, "--tenant zeta").await);
    let key = held(&rig, 1).await.remove(0);
    let path = |wait: &str| format!("/v1/effects/{key}?wait={wait}");
    zeta.get(&path("5min")).await.refused(404, "no such effect");
    acme.get(&path("6min")).await.refused(422, "at most 5min");
    acme.get(&path("soon")).await.refused(400, "wait");

    let long = path("5min");
    let (answer, ()) = tokio::join!(acme.get(&long), async {
        until_looked(&rig).await;
        let cut = "select pg_terminate_backend(pid, 9000) from pg_stat_activity where usename = ";
        rig.superuser().await.sql(&format!("{cut}'{}'", rig.role("app"))).await;
        until_looked(&rig).await;
        assert_eq!(acme.get(&path("50ms")).await.ok()["state"], "awaiting_approval");
        rig.sql(CANCEL_ALL).await;
    });
    let effect = answer.ok();
    assert_eq!((&effect["state"], &effect["message"]), (&json!("cancelled"), &json!(1)));
}

#[tokio::test]
async fn a_server_that_stops_answers_those_who_wait() {
    let rig = Rig::new(&format!("shutdown_timeout = '5min'\n{UNSENT}")).await;
    let mut server = Served::start(rig.command("serve")).await;
    let acme = server.client(&rig, "--tenant acme").await;
    let path = format!("/v1/effects/{}?wait=5min", held(&rig, 1).await[0]);
    let (answer, ()) = tokio::join!(acme.get(&path), async {
        until_looked(&rig).await;
        server.process.terminate().await.ok();
    });
    assert_eq!(answer.ok()["state"], "awaiting_approval");
}

#[tokio::test]
#[ignore = "opens 10,000 connections"]
async fn ten_thousand_requests_wait_at_once_and_others_are_still_served() {
    rlimit::increase_nofile_limit(1 << 15).unwrap();
    let rig = Rig::new(UNSENT).await;
    let server = Served::start(rig.command("serve")).await;
    let acme = server.client(&rig, "--tenant acme").await;
    let mut connections = Vec::new();
    for key in held(&rig, 10_000).await {
        let mut connection = TcpStream::connect(server.url.trim_start_matches("http://")).await.unwrap();
        let head = format!("Host: test\r\nAuthorization: Bearer {}\r\nConnection: close", acme.token);
        let request = format!("GET /v1/effects/{key}?wait=5min HTTP/1.1\r\n{head}\r\n\r\n");
        connection.write_all(request.as_bytes()).await.unwrap();
        connections.push(connection);
    }
    acme.get("/v1/destinations").await.ok();
    rig.sql(CANCEL_ALL).await;
    for mut connection in connections {
        let mut answer = String::new();
        within("an answer", connection.read_to_string(&mut answer)).await.unwrap();
        assert!(answer.contains(r#""state":"cancelled""#), "{answer}");
    }
}
