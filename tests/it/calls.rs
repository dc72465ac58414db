//! What the kind `http` does beyond the conformance suite, whose mock of Stripe it uses.

use std::collections::HashMap;

use crate::conformance::stripe::{Stripe, error};
use crate::conformance::{Api, Fault, Mock, Provider, answer};
use crate::rig::*;

fn desk(server: &Receiver, path: &str) -> String {
    format!(
        "[destinations.desk]\nkind = 'http'\nurl = '{}{path}'\nheaders = {{ X-Api-Key = 'desk-key-0123', X-Team = 'support' }}\n",
        server.url
    )
}

#[tokio::test]
async fn a_call_arrives_as_its_message_says() {
    let server = Receiver::start().await;
    let rig = Rig::new(&desk(&server, "/api/v2/?account=7")).await;
    let _sendonce = rig.spawn("run");
    let exact = r#"{"type":"paid","id":7}"#;
    for (message, expected) in [
        (json!({}), "POST /api/v2/?account=7  0 "),
        (json!({"method": "GET", "path": "tickets", "query": {"q": "a b"}}), "GET /api/v2/tickets?account=7&q=a+b   "),
        (json!({"method": "PATCH", "path": "/t/1", "json": [1]}), "PATCH /api/v2/t/1?account=7 application/json 3 [1]"),
        (
            json!({"body": exact, "headers": {"Content-Type": "application/json"}}),
            &format!("POST /api/v2/?account=7 application/json 22 {exact}"),
        ),
    ] {
        rig.until_state(&rig.enqueue(effect("desk", message)).await, "sent").await;
        let request = server.requests().pop().unwrap();
        let [kind, length, key] = ["content-type", "content-length", "x-api-key"].map(|name| request.header(name));
        let body = String::from_utf8_lossy(&request.body);
        assert_eq!(
            (&*format!("{} {} {kind} {length} {body}", request.method, request.uri), key),
            (expected, "desk-key-0123")
        );
    }
    let key = rig.enqueue(effect("desk", json!({"path": "/../admin"}))).await;
    assert!(rig.until_state(&key, "failed").await["error"].to_string().contains("could leave"));
    assert_eq!(server.requests().len(), 4);
    let reporting = effect("desk", json!({})).with("report_to", "desk");
    assert!(rig.session("app").await.error(&format!("select key from {reporting}")).await.contains("report_to"));
}

#[tokio::test]
async fn the_answer_is_kept_and_a_replayed_turn_reads_it() {
    let server = Receiver::start().await;
    let rig = Rig::new(&desk(&server, "")).await;
    let _sendonce = rig.spawn("run");
    let long = "é".repeat(40_000);
    let whole = json!({"id": 7, "owner": null, "text": "x".repeat(5000)});
    for (reply, state, receipt) in [
        (answer(201, whole.clone()), "sent", json!({"status": 201, "body": whole})),
        (Reply::status(204), "sent", json!({"status": 204, "body": null})),
        (Reply::status(200).body("1.50\0"), "sent", json!({"status": 200, "body": "1.50"})),
        (Reply::status(200).body(&long), "sent", json!({"status": 200, "body": long[..65_522], "truncated": true})),
        (
            answer(200, json!(["desk-key-0123", "support"])),
            "sent",
            json!({"status": 200, "body": ["[token]", "support"]}),
        ),
        (answer(400, json!(["support"])), "failed", json!({"status": 400, "body": ["[token]"]})),
        (answer(422, json!({"field": null})), "failed", json!({"status": 422, "body": {"field": null}})),
        (Reply::status(409).body("exists"), "failed", json!({"status": 409, "body": "exists"})),
        (Reply::status(303), "in_doubt", json!(null)),
        (Reply::status(500), "in_doubt", json!(null)),
    ] {
        server.script([reply]);
        let (call, before) = (effect("desk", json!({"path": "/tickets"})), server.requests().len());
        let key = rig.enqueue(call.clone()).await;
        rig.until_state(&key, state).await;
        assert_eq!(rig.enqueue(call).await, key);
        assert_eq!((&rig.effect(&key).await["receipt"], server.requests().len()), (&receipt, before + 1));
    }
}

#[tokio::test]
async fn an_answer_gives_away_no_secret_in_the_path_or_at_the_cut() {
    let server = Receiver::start().await;
    let rig = Rig::new(&desk(&server, "/subscription_schedules/bot1:hush-hush-hush")).await;
    let _sendonce = rig.spawn("run");
    let receipt = async |reply: Reply, state: &str| {
        server.script([reply]);
        rig.until_state(&rig.enqueue(effect("desk", json!({}))).await, state).await["receipt"].clone()
    };
    let missing = receipt(Reply::status(404).body("No /subscription_schedules/bot1:hush-hush-hush"), "failed").await;
    assert_eq!(missing["body"], "No /subscription_schedules/[token]");
    let cut = receipt(Reply::status(200).body("x".repeat(65_536 - 12) + "desk-key-0123"), "sent").await;
    assert_eq!(cut["body"].as_str().unwrap().trim_start_matches('x'), "");
}

#[tokio::test]
async fn no_answer_makes_its_effect_unreadable() {
    let server = Receiver::start().await;
    let rig = Rig::new(&desk(&server, "")).await;
    let _sendonce = rig.spawn("run");
    let nested = |levels| "[".repeat(levels) + "1" + &"]".repeat(levels);
    for (body, is_text) in [(nested(100), false), (nested(127), true), ("[1.7976931348623157e308]".into(), true)] {
        server.script([Reply::status(200).body(&body)]);
        let row = rig.until_state(&rig.enqueue(effect("desk", json!({}))).await, "sent").await;
        assert_eq!(row["receipt"]["body"], if is_text { json!(body) } else { body.parse::<Value>().unwrap() });
    }
    rig.command("list --json").output().await.ok();
}

#[tokio::test]
async fn a_probe_runs_no_code_that_a_get_would() {
    let server = Receiver::start().await;
    let rig = Rig::new(&desk(&server, "/open-the-door")).await;
    let _sendonce = rig.spawn("run");
    server.script([504; 3].map(Reply::status));
    for state in ["in_doubt", "in_doubt", "in_doubt", "sent"] {
        rig.until_state(&rig.enqueue(effect("desk", json!({"method": "GET"}))).await, state).await;
    }
    let mut methods: Vec<_> = server.requests().iter().map(|request| request.method.to_string()).collect();
    methods.dedup();
    assert_eq!(methods[..3], ["GET", "OPTIONS", "GET"]);
}

#[tokio::test]
async fn a_repeat_under_the_key_gets_the_first_answer_whatever_it_was() {
    let running = || Fault::Answer(error(409, "idempotency_error", "Another request is in progress"));
    let cases = [
        ("paid", vec![Fault::AcceptAndCut, running()], "sent", 3),
        ("declined", vec![Fault::AcceptAndCut], "failed", 2),
        ("declined", vec![Fault::Cut], "failed", 2),
        ("crash", vec![], "in_doubt", 2),
        // It comes before the key is looked at, and so says nothing of the first attempt.
        ("paid", vec![Fault::AcceptAndCut, Fault::Answer(error(400, "invalid_request_error", ""))], "in_doubt", 2),
    ];
    let (mut apis, mut config) = (Vec::new(), String::new());
    for (n, (_, faults, ..)) in cases.iter().enumerate() {
        apis.push(Mock::<Stripe>::start().await);
        apis[n].script(faults.clone());
        config += &apis[n].destination(&format!("pay{n}"));
    }
    let rig = Rig::new(&config).await;
    let _sendonce = rig.spawn("run");
    let charges = cases.iter().enumerate().map(|(n, (text, ..))| effect(&format!("pay{n}"), Stripe::message(text)));
    for ((key, stripe), (_, _, state, requests)) in rig.enqueue_all(charges).await.iter().zip(&apis).zip(&cases) {
        let row = rig.until_state(key, state).await;
        assert_eq!((stripe.sends().len(), stripe.state().api.stored.len()), (*requests, 1), "{row}");
        let (_, status, body) = stripe.state().api.stored[key].clone();
        assert!(*state == "in_doubt" || row["receipt"] == json!({"status": status, "body": body}), "{row}");
    }
}

#[tokio::test]
async fn an_unanswered_call_is_not_repeated_under_another_login() {
    let stripe = Mock::<Stripe>::start().await;
    let rig = Rig::new(&stripe.destination("pay")).await;
    stripe.script(vec![Fault::AcceptAndAnswer(Reply::hang_up().held())]);
    let mut sendonce = rig.spawn("run");
    let key = rig.enqueue(effect("pay", Stripe::message("paid"))).await;
    stripe.receiver.until_requests(1).await;
    sendonce.signal("TERM");
    stripe.receiver.release();
    sendonce.exit().await.ok();

    rig.configure(&stripe.destination("pay").replace(Stripe::SECRET, "sk_of_another_account"));
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "in_doubt").await;
    assert_eq!(stripe.sends().len(), 1);
}

#[tokio::test]
#[ignore = "slow: scripts/test --slow"]
async fn ten_kills_leave_each_call_made_once_with_its_answer() {
    const CALLS: usize = 4000;
    let stripe = Mock::<Stripe>::start().await;
    let rig = Rig::new(&stripe.destination("pay")).await;
    let text = |n: usize| if n.is_multiple_of(10) { "declined".into() } else { n.to_string() };
    rig.enqueue_all((0..CALLS).map(|n| effect("pay", Stripe::message(&text(n))))).await;
    for kill in 1..=10 {
        stripe.script(vec![Fault::AcceptAndStall; 4]);
        let mut sendonce = rig.spawn("run");
        until("more calls", async || stripe.state().api.stored.len() >= kill * CALLS / 12).await;
        sendonce.kill();
    }
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;

    let states = rig.sql("select state, count(*) from sendonce.all_effects group by 1 order by 1").await;
    assert_eq!((&*states, stripe.delivered().len()), ("failed|400\nsent|3600", 3600));
    let receipts = rig.sql("select jsonb_object_agg(key, receipt) from sendonce.all_effects").await;
    let receipts: HashMap<String, Value> = serde_json::from_str(&receipts).unwrap();
    for (key, (_, status, body)) in &stripe.state().api.stored {
        assert_eq!(receipts[key], json!({"status": status, "body": body}));
    }
    println!("{} requests were repeats", stripe.sends().len() - CALLS);
    assert!(stripe.sends().len() > CALLS, "no kill came during a call");
}
