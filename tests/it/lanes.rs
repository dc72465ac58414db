//! A lane's effects go one after another.

use std::collections::HashSet;

use crate::rig::*;

async fn install() -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::new(&(hook.destination("crm", "0s") + &hook.destination("erp", "0s"))).await, hook)
}

fn in_lane(destination: &str) -> Effect {
    effect(destination, json!({})).with("lane", "ana")
}

#[tokio::test]
async fn order_holds_across_retries_workers_a_relay_failover_and_a_purged_queue() {
    let (rig, hook) = install().await;
    let (mut requests, mut refused) = (0, HashSet::new());
    hook.answer(move |request| {
        requests += 1;
        Reply::status(if requests % 25 == 0 && refused.insert(request.key().to_string()) { 500 } else { 200 })
    });
    let lanes = effect("crm", json!({})).with_sql("lane", "(n % 8)::text");
    let mut keys = rig.enqueue_many(80, lanes.clone()).await;
    let mut relay = rig.spawn("relay");
    relay.until_logged("relay is active").await;
    let _standby = rig.spawn("relay");
    let _workers = [rig.spawn("worker"), rig.spawn("worker")];

    hook.until_requests(30).await;
    relay.kill();
    keys.extend(rig.enqueue_many(80, lanes.with("turn", "second")).await);
    rig.broker.purge("webhook").await;
    rig.until_drained().await;

    let arrived = hook.keys();
    assert!(arrived.len() > keys.len(), "nothing was retried");
    for lane in 0..8 {
        let expected: Vec<_> = keys.iter().skip(lane).step_by(8).collect();
        let mut found: Vec<_> = arrived.iter().filter(|key| expected.contains(key)).collect();
        found.dedup();
        assert_eq!(found, expected);
    }
}

#[tokio::test]
async fn a_head_in_flight_holds_its_lane_at_every_destination_and_nothing_else() {
    let (rig, hook) = install().await;
    hook.script([Reply::status(200).held()]);
    let _sendonce = rig.spawn("run");
    let lane = rig.enqueue_all([in_lane("crm"), in_lane("erp").with("priority", "bulk"), in_lane("crm")]).await;
    hook.until_requests(1).await;
    let namesake = rig.enqueue(in_lane("erp").with("tenant", "globex")).await;
    rig.until_state(&namesake, "sent").await;
    let loose = rig.send_one("crm").await;
    hook.release();
    rig.until_drained().await;
    assert_eq!(hook.keys(), [&lane[0], &namesake, &loose, &lane[1], &lane[2]].map(String::as_str));
}

#[tokio::test]
async fn a_head_that_fails_or_is_in_doubt_frees_its_lane_and_one_retried_by_hand_joins_at_the_back() {
    let (rig, hook) = install().await;
    hook.script([Reply::hang_up(), Reply::status(400), Reply::status(200).held()]);
    let _sendonce = rig.spawn("run");
    let keys = rig.enqueue_many(4, in_lane("crm")).await;
    hook.until_requests(3).await;
    assert_eq!(rig.effect(&keys[0]).await["state"], "in_doubt");
    rig.run(&format!("retry {}", keys[1])).await.ok();
    hook.release();
    rig.until_drained().await;
    assert_eq!(hook.keys(), [0, 1, 2, 3, 1].map(|nth| keys[nth].as_str()));
}

#[tokio::test]
async fn what_waits_for_its_time_or_for_approval_holds_no_lane_and_joins_at_the_back() {
    let (rig, hook) = install().await;
    let scheduled = in_lane("crm").with_sql("send_at", "now() + interval '1s'");
    let keys =
        rig.enqueue_all([in_lane("crm").with("needs_approval", true), scheduled, in_lane("crm"), in_lane("crm")]).await;
    hook.script([Reply::status(200).held()]);
    let _sendonce = rig.spawn("run");
    hook.until_requests(1).await;
    until("the time to come", async || rig.effect(&keys[1]).await["next_attempt_at"].is_null()).await;
    assert_eq!(rig.call("approve", &keys[0]).await, "pending");
    hook.release();
    rig.until_drained().await;
    assert_eq!(hook.keys(), [2, 3, 1, 0].map(|nth| keys[nth].as_str()));
}

#[tokio::test]
async fn a_head_that_is_cancelled_or_expires_at_a_paused_destination_frees_its_lane_elsewhere() {
    let (rig, hook) = install().await;
    rig.run("pause crm").await.ok();
    let _sendonce = rig.spawn("run");
    let expiring = in_lane("crm").with_sql("expires_at", "now() + interval '2s'");
    let keys = rig.enqueue_all([in_lane("erp"), in_lane("crm"), in_lane("erp"), expiring, in_lane("erp")]).await;
    rig.until_state(&keys[0], "sent").await;
    let loose = rig.send_one("erp").await;
    assert_eq!(rig.call("cancel", &keys[1]).await, "cancelled");
    rig.until_drained().await;
    assert_eq!(hook.keys(), [&keys[0], &loose, &keys[2], &keys[4]].map(String::as_str));
}

#[tokio::test]
async fn chat_messages_to_one_recipient_share_a_lane_unless_they_name_another() {
    let api = Receiver::start().await;
    let sent = Reply::status(200).body(json!({"ok": true, "result": {"message_id": 1, "chat": {"id": 7}}}));
    api.answer(move |request| if request.json()["text"] == "first" { sent.clone().held() } else { sent.clone() });
    let bot = format!("[destinations.bot]\nkind = 'telegram'\ntoken = '1:a'\nurl = '{}'\n", api.url);
    let rig = Rig::new(&(bot + "rate_per_recipient = 'none'")).await;
    let say = |to: i64, text: &str| effect("bot", json!({"to": to, "text": text}));
    let _sendonce = rig.spawn("run");
    rig.enqueue_all([say(7, "first"), say(7, "second")]).await;
    api.until_requests(1).await;
    for other in [say(8, "elsewhere"), say(7, "aside").with("lane", "alerts")] {
        rig.until_state(&rig.enqueue(other).await, "sent").await;
    }
    api.release();
    rig.until_drained().await;
    let texts: Vec<_> = api.requests().iter().map(|request| request.json()["text"].clone()).collect();
    assert_eq!(texts, ["first", "elsewhere", "aside", "second"]);
}

#[tokio::test]
async fn a_second_relay_cannot_let_the_end_of_a_scheduled_lane_join_before_its_start() {
    let (rig, _hook) = install().await;
    rig.enqueue_many(2001, in_lane("crm").with_sql("send_at", "now() + interval '1h'")).await;
    rig.sql("update sendonce.queue set due_at = now()").await;
    let (mut first, mut second) = (rig.session("owner").await, rig.session("owner").await);
    first.sql("begin; select sendonce.advance()").await;
    assert!(second.error("set lock_timeout = '50ms'; select sendonce.advance()").await.contains("lock timeout"));
}
