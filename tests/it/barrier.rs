//! Each effect goes out once, and what follows when nobody knows whether it did.

use crate::rig::*;

/// One effect for a receiver with this script. `settings` are further keys of the destination.
async fn one_effect(dedupe_window: &str, settings: &str, script: impl Into<Vec<Reply>>) -> (Rig, Receiver, String) {
    let hook = Receiver::start().await;
    hook.script(script);
    let rig = Rig::new(&(hook.destination("crm", dedupe_window) + settings)).await;
    let key = rig.enqueue(effect("crm", json!({})).with("turn", "turn-42")).await;
    (rig, hook, key)
}

/// Sends another effect, by when anything that was wrongly queued before it has been tried too.
async fn flush(rig: &Rig) {
    rig.enqueue(effect("crm", json!({}))).await;
    rig.until_drained().await;
}

#[tokio::test]
async fn two_relays_and_three_workers_send_each_effect_once() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let _processes = ["relay", "worker", "worker", "run"].map(|role| rig.spawn(role));
    let batch = |tenant: &str| {
        rig.enqueue_all(
            vec![tenant.to_owned(); 200].into_iter().map(|tenant| effect("crm", json!({})).with("tenant", tenant)),
        )
    };
    let (acme, globex) = tokio::join!(batch("acme"), batch("globex"));
    rig.until_sql("select state, count(*) from sendonce.all_effects group by 1", "sent|400").await;
    assert!(acme.iter().chain(&globex).all(|key| hook.count(key) == 1));
}

#[tokio::test]
async fn a_transaction_that_commits_late_is_neither_early_nor_missed() {
    let (rig, hook, _) = one_effect("0s", "", []).await;
    let _sendonce = rig.spawn("run");
    let mut slow = rig.session("app").await;
    let key = slow.sql(&format!("begin; select key from {}", effect("crm", json!({})))).await;
    flush(&rig).await;
    assert_eq!(hook.count(&key), 0);
    slow.sql("commit").await;
    rig.until_state(&key, "sent").await;
}

#[tokio::test]
async fn a_replay_after_the_send_sends_nothing() {
    let (rig, hook, key) = one_effect("0s", "", []).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "sent").await;
    let replay = effect("crm", json!({"reworded": true})).with("turn", "turn-42");
    assert_eq!(rig.session("app").await.sql(&format!("select outcome, state from {replay}")).await, "differs|sent");
    flush(&rig).await;
    assert_eq!(hook.count(&key), 1);
}

#[tokio::test]
async fn silence_or_a_cut_connection_leaves_an_effect_in_doubt() {
    for reply in [Reply::hang_up(), Reply::status(200).held()] {
        let (rig, hook, key) = one_effect("0s", "timeout = '1s'", [reply]).await;
        let _sendonce = rig.spawn("run");
        let row = rig.until_state(&key, "in_doubt").await;
        assert!(row["error"].is_string() && row["finished_at"].is_string(), "{row}");
        flush(&rig).await;
        assert_eq!(hook.count(&key), 1);
    }
}

#[tokio::test]
async fn a_receiver_that_dedupes_gets_the_same_key_again() {
    let (rig, hook, key) = one_effect("24h", "", [Reply::hang_up(), Reply::status(502)]).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "sent").await;
    assert_eq!((hook.count(&key), hook.requests().len()), (3, 3));
}

#[tokio::test]
async fn nothing_is_sent_again_that_could_finish_outside_the_window() {
    let (rig, hook, key) = one_effect("20s", "timeout = '19500ms'", [Reply::hang_up()]).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "in_doubt").await;
    assert_eq!(hook.count(&key), 1);
}

#[tokio::test]
async fn a_later_refusal_does_not_settle_an_unknown_attempt() {
    let (rig, hook, key) = one_effect("24h", "", [Reply::hang_up(), Reply::status(422)]).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "in_doubt").await;
    assert_eq!(hook.count(&key), 2);
}

#[tokio::test]
async fn a_cancel_loses_once_a_part_is_claimed_or_unknown() {
    let (rig, hook, key) = one_effect("0s", "", [Reply::hang_up().held()]).await;
    let _sendonce = rig.spawn("run");
    let cancel = format!("set local sendonce.tenant = 'acme'; select sendonce.cancel('{key}')");
    hook.until_requests(1).await;
    assert_eq!(rig.sql(&cancel).await, "sending");
    hook.release();
    rig.until_state(&key, "in_doubt").await;
    assert_eq!(rig.sql(&cancel).await, "in_doubt");
}

#[tokio::test]
async fn on_doubt_resend_tries_exactly_once_more() {
    for (hang_ups, state) in [(1, "sent"), (3, "in_doubt")] {
        let (rig, hook, key) = one_effect("0s", "on_doubt = 'resend'", vec![Reply::hang_up(); hang_ups]).await;
        let _sendonce = rig.spawn("run");
        rig.until_state(&key, state).await;
        assert_eq!(hook.count(&key), 2);
    }
}

#[tokio::test]
async fn a_killed_workers_claims_move_on_and_go_out_again_only_where_that_is_safe() {
    let hook = Receiver::start().await;
    hook.script(vec![Reply::status(200).held(); 2]);
    let rig = Rig::new(&(hook.destination("forgets", "0s") + &hook.destination("dedupes", "24h"))).await;
    let keys = rig.enqueue_all(["forgets", "dedupes"].map(|name| effect(name, json!({})))).await;
    let (_relay, mut doomed) = (rig.spawn("relay"), rig.spawn("worker"));
    hook.until_requests(2).await;
    let _heir = rig.spawn("worker");
    doomed.kill();
    let killed_at = rig.sql("select now()").await;
    rig.until_state(&keys[0], "in_doubt").await;
    rig.until_state(&keys[1], "sent").await;
    assert_eq!((hook.count(&keys[0]), hook.count(&keys[1])), (1, 2));
    let in_time = format!("select max(finished_at) < '{killed_at}'::timestamptz + '15s' from sendonce.all_effects");
    assert_eq!(rig.sql(&in_time).await, "t");
}

#[tokio::test]
async fn a_frozen_workers_late_receipt_settles_the_doubt_and_withdraws_a_resend() {
    let (rig, hook, left) = one_effect("0s", "timeout = '2min'", vec![Reply::status(200).held(); 2]).await;
    let resent = rig.enqueue(effect("crm", json!({}))).await;
    let (mut relay, mut worker) = (rig.spawn("relay"), rig.spawn("worker"));
    hook.until_requests(2).await;
    worker.signal("STOP");
    hook.release();
    rig.until_sql("select string_agg(state, ' ') from sendonce.all_effects", "in_doubt in_doubt").await;
    // With no relay the resend stays unclaimed, whichever the worker does first on waking.
    relay.kill();
    rig.run(&format!("resolve {resent} --resend")).await.ok();
    worker.signal("CONT");
    for key in [&left, &resent] {
        assert_eq!(rig.until_state(key, "sent").await["receipt"], json!({"status": 200}));
    }
    let _relay = rig.spawn("relay");
    flush(&rig).await;
    assert_eq!((hook.count(&left), hook.count(&resent)), (1, 1));
}

#[tokio::test]
async fn sigterm_finishes_the_sends_in_flight_and_leaves_the_rest_pending() {
    let (rig, hook, _) = one_effect("0s", "concurrency = 4", vec![Reply::status(200).held(); 4]).await;
    rig.enqueue_all((1..20).map(|_| effect("crm", json!({})))).await;
    let mut sendonce = rig.spawn("run");
    hook.until_requests(4).await;
    sendonce.signal("TERM");
    sendonce.until_logged("stopping").await;
    hook.release();
    sendonce.exit().await.ok();
    let (states, sent) =
        ("select state, count(*) from sendonce.all_effects group by 1 order by 1", hook.requests().len());
    assert_eq!(rig.sql(states).await, format!("pending|{}\nsent|{sent}", 20 - sent));

    let _sendonce = rig.spawn("run");
    rig.until_sql(states, "sent|20").await;
    assert_eq!(hook.requests().len(), 20);
}

#[tokio::test]
async fn past_the_shutdown_timeout_it_names_the_keys_and_exits_1() {
    let (rig, hook, key) = one_effect("0s", "", [Reply::status(200).held()]).await;
    let (mut relay, mut worker) =
        (rig.spawn("relay"), rig.command("worker").env("SENDONCE_SHUTDOWN_TIMEOUT", "200ms").spawn());
    hook.until_requests(1).await;
    let output = worker.terminate().await;
    output.fails_with(&key);
    assert_eq!(output.code, Some(1));
    relay.terminate().await.ok();
}

#[tokio::test]
async fn a_worker_is_ready_to_load_before_its_first_effect() {
    let rig = Rig::new(&Receiver::start().await.destination("crm", "0s")).await;
    let _worker = rig.spawn("worker");
    let loaders = "select count(*) from pg_stat_activity
                   where datname = current_database() and state = 'idle' and query like '%resolve_message%'";
    rig.until_sql(loaders, "1").await;
}
