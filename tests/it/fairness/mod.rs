//! Tenants take turns, and `bulk` yields to `normal`.

mod breakers;
mod neighbours;

use crate::rig::*;

async fn install(settings: &str) -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::new(&(hook.destination("crm", "0s") + settings)).await, hook)
}

fn of(tenant: &str) -> Effect {
    effect("crm", json!({"tenant": tenant})).with("tenant", tenant)
}

/// How many of a backlog that has begun to drain go before an effect that comes then.
async fn overtakers(backlog: Effect, latecomer: Effect) -> usize {
    let (rig, hook) = install("concurrency = 4").await;
    rig.enqueue_many(2000, backlog).await;
    hook.answer(|_| Reply::status(200).held());
    let _sendonce = rig.spawn("run");
    hook.until_requests(4).await;
    let key = rig.enqueue(latecomer).await;
    until("the latecomer", async || {
        hook.release();
        hook.count(&key) == 1
    })
    .await;
    hook.keys().iter().position(|arrived| *arrived == key).unwrap()
}

#[tokio::test]
async fn a_tenants_message_overtakes_anothers_backlog() {
    let count = overtakers(of("globex"), of("acme")).await;
    assert!(count < 200, "{count} went first");
}

#[tokio::test]
async fn a_password_reset_overtakes_its_own_tenants_announcement() {
    let count = overtakers(of("acme").with("priority", "bulk"), of("acme")).await;
    assert!(count < 200, "{count} went first");
}

#[tokio::test]
async fn tenants_share_a_destination_equally_and_bulk_gets_a_little() {
    let (rig, hook) = install("concurrency = 1\nrate = '200/s'").await;
    rig.enqueue_many(200, of("news").with("priority", "bulk")).await;
    rig.enqueue_many(400, of("large")).await;
    rig.enqueue_many(100, of("small")).await;
    let _sendonce = rig.spawn("run");
    let requests = hook.until_requests(160).await;
    let turns = ["large", "small", "news"]
        .map(|tenant| requests[..160].iter().filter(|request| request.json()["tenant"] == tenant).count());
    assert!(turns[0].abs_diff(turns[1]) <= 20 && (3..=20).contains(&turns[2]), "{turns:?}");
}

#[tokio::test]
async fn what_is_scheduled_throttled_or_in_a_blocked_lane_holds_up_nothing_behind_it() {
    let (rig, hook) = install("rate_per_recipient = '1/h'").await;
    hook.answer(|request| match request.json()["head"].is_null() {
        true => Reply::status(200),
        false => Reply::status(500).header("retry-after", "3600"),
    });
    rig.enqueue(effect("crm", json!({"head": true})).with("lane", "blocked")).await;
    rig.enqueue_many(1000, of("acme").with("lane", "blocked")).await;
    rig.enqueue_many(1000, of("acme").with_sql("send_at", "now() + interval '1h'")).await;
    rig.enqueue_many(1000, effect("crm", json!({"to": "ana"}))).await;
    let _sendonce = rig.spawn("run");
    rig.send_one("crm").await;
    hook.until_requests(3).await;
    rig.send_one("crm").await;
    assert_eq!(hook.requests().len(), 4, "the head, one for ana, and the two behind them");
}

#[tokio::test]
async fn what_comes_due_after_a_scheduled_flood_does_not_wait_for_all_of_it() {
    let (rig, _hook) = install("").await;
    // Enqueued for later, and then brought forward, so that no clock is raced.
    rig.enqueue_many(2500, of("globex").with_sql("send_at", "now() + interval '1h'")).await;
    let key = rig.enqueue(of("acme").with_sql("send_at", "now() + interval '61min'")).await;
    rig.sql("update sendonce.queue set due_at = due_at - interval '2h'; select sendonce.advance()").await;
    assert_eq!(rig.effect(&key).await["next_attempt_at"], Value::Null);
    assert_eq!(rig.sql("select count(next_attempt_at) from sendonce.all_effects").await, "500");
}

#[tokio::test]
async fn what_was_told_to_wait_does_not_go_behind_its_tenants_backlog() {
    let (rig, hook) = install("rate = '20/s'").await;
    hook.script([Reply::status(429).header("retry-after", "1")]);
    rig.enqueue_many(400, of("acme")).await;
    let _sendonce = rig.spawn("run");
    let first = hook.until_requests(1).await[0].key().to_string();
    rig.until_state(&first, "sent").await;
    assert!(hook.keys().iter().rposition(|key| *key == first).unwrap() < 200);
}
