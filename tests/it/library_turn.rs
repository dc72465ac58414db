//! The library's turn, which renews its own lease.

use std::time::Duration;

use sendonce::turns::Limits;
use sendonce::{Error, Turn};

use crate::library::{UNSENT, pool};
use crate::rig::*;

const LEASE: Duration = Duration::from_millis(300);

/// Waits until the turn's lease has been moved past its present end.
async fn until_renewed(rig: &Rig) {
    let end = rig.sql("select lease_ends_at from sendonce.all_turns").await;
    rig.until_sql(&format!("select lease_ends_at > '{end}'::timestamptz + '0.3s' from sendonce.all_turns"), "t").await;
}

#[tokio::test]
async fn a_turn_is_renewed_while_held_and_recovered_once_dropped() {
    let rig = Rig::new(UNSENT).await;
    rig.run(&format!("grant {} --recover", rig.role("app"))).await.ok();
    let pool = pool(&rig).await;
    let first = Turn::begin(&pool, "acme", "t", ("ana", 7), LEASE).await.unwrap().unwrap();
    assert_eq!(first.step("plan", async { Ok::<_, Error>(1) }).await.unwrap(), 1);
    until_renewed(&rig).await;
    let cut = format!("select pg_terminate_backend(pid) from pg_stat_activity where usename = '{}'", rig.role("app"));
    rig.superuser().await.sql(&cut).await;
    until_renewed(&rig).await;
    drop(first);

    let mut recovered = Vec::new();
    until("the lease to run out", async || {
        recovered = Turn::recover(&pool, 10).await.unwrap();
        !recovered.is_empty()
    })
    .await;
    let second = recovered.remove(0);
    assert_eq!((second.tenant(), second.name(), second.attempt()), ("acme", "t", 2));
    assert_eq!(second.input::<(String, i32)>().unwrap(), ("ana".into(), 7));
    assert_eq!(second.step::<i32, Error>("plan", async { panic!("asked again") }).await.unwrap(), 1);
    assert_eq!(second.remember("plan", 2).await.unwrap(), 1);

    // An app may spawn a turn, and hold its transaction open through renewals.
    let mut transaction = second.transaction().await.unwrap();
    sendonce::enqueue(&mut *transaction, &second.effect("reply", "crm", json!(1))).await.unwrap();
    until_renewed(&rig).await;
    tokio::spawn(second.finish(transaction)).await.unwrap().unwrap();
    assert_eq!(rig.sql("select tenant, turn, slot from sendonce.all_effects").await, "acme|t|reply");
    assert!(Turn::begin(&pool, "acme", "t", (), LEASE).await.unwrap().is_none());
}

#[tokio::test]
async fn a_superseded_turn_learns_of_it_and_can_commit_nothing() {
    let rig = Rig::new(UNSENT).await;
    let pool = pool(&rig).await;
    let old = Turn::begin(&pool, "acme", "t", (), LEASE).await.unwrap().unwrap();
    rig.sql("select sendonce.set_aside(tenant, turn, 'restored') from sendonce.runs where state = 'running'; select sendonce.retry_turn('t', 'acme')").await;
    let new = Turn::recover_tenant(&pool, "acme", 1).await.unwrap().remove(0);
    within("the loss to be noticed", old.lost()).await;

    let reply = async |turn: &Turn| {
        let mut transaction = turn.transaction().await.unwrap();
        sendonce::enqueue(&mut *transaction, &turn.effect("reply", "crm", json!(turn.attempt()))).await.unwrap();
        transaction
    };
    assert!(matches!(old.commit(reply(&old).await).await, Err(Error::Stale(_))));
    let transaction = reply(&old).await;
    assert!(matches!(old.finish(transaction).await, Err(Error::Stale(_))));
    new.commit(reply(&new).await).await.unwrap();
    assert_eq!(rig.sql("select message from sendonce.all_effects").await, "2");
}

#[tokio::test]
async fn max_attempts_reaches_the_database_from_the_library_and_over_http() {
    let rig = Rig::new(UNSENT).await;
    let (pool, server) = (pool(&rig).await, Served::start(rig.command("serve")).await);
    drop(Turn::begin(&pool, "acme", "a", (), Limits { lease: LEASE, max_attempts: 1 }).await.unwrap());
    let api = server.client(&rig, "--tenant acme").await;
    api.post("/v1/turns/b/begin", json!({"lease": "300ms", "max_attempts": 0})).await.refused(422, "1 to 1000");
    api.post("/v1/turns/b/begin", json!({"lease": "300ms", "max_attempts": 1})).await.ok();
    rig.until_sql("select bool_and(lease_ends_at < now()) from sendonce.all_turns", "t").await;
    assert!(Turn::recover_tenant(&pool, "acme", 9).await.unwrap().is_empty());
    assert_eq!(rig.sql("select state from sendonce.all_turns").await, "set_aside\nset_aside");
}
