//! What a webhook's receiver gets, and what each of its replies does.

use std::collections::HashMap;
use std::time::Duration;

use crate::rig::*;

/// One destination for each status, named after it, so that one's troubles cannot slow another's effect.
/// Each answers its status once, and then 200. Gives the effects' keys, in order.
async fn answering_once(statuses: &[u16]) -> (Rig, Receiver, Vec<String>) {
    let hook = Receiver::start().await;
    let config: String = statuses.iter().map(|status| hook.destination(&format!("s{status}"), "0s")).collect();
    let mut first: HashMap<_, _> = statuses.iter().map(|status| (format!("/s{status}"), *status)).collect();
    let elsewhere = format!("{}/elsewhere", hook.url);
    hook.answer(move |request| {
        Reply::status(first.remove(request.uri.path()).unwrap_or(200)).header("location", &elsewhere)
    });
    let rig = Rig::new(&config).await;
    let keys = rig.enqueue_all(statuses.iter().map(|status| effect(&format!("s{status}"), json!({})))).await;
    (rig, hook, keys)
}

async fn assert_ends(statuses: &[u16], state: &str, requests: usize) {
    let (rig, hook, keys) = answering_once(statuses).await;
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    for (status, key) in statuses.iter().zip(&keys) {
        let row = rig.effect(key).await;
        assert_eq!(
            (&row["state"], &row["attempts"], hook.count(key)),
            (&json!(state), &json!(requests), requests),
            "{row}"
        );
        let reason =
            if state == "sent" { "select a from sendonce.attempts a" } else { "select error from sendonce.effects" };
        let reason = rig.sql(&format!("set sendonce.tenant = 'acme'; {reason} where key = '{key}'")).await;
        assert!(reason.replace(key, "").contains(&status.to_string()), "{status}: {reason}");
    }
    assert!(hook.requests().iter().all(|request| request.uri != "/elsewhere"));
}

#[tokio::test]
async fn any_2xx_is_a_receipt() {
    assert_ends(&[200, 201, 202, 204], "sent", 1).await;
}

#[tokio::test]
async fn a_permanent_refusal_fails_at_once() {
    assert_ends(&[400, 409, 413, 422], "failed", 1).await;
}

#[tokio::test]
async fn other_errors_are_retried() {
    assert_ends(&[408, 418, 429, 500], "sent", 2).await;
}

#[tokio::test]
async fn a_wrong_address_or_login_keeps_its_effects_until_it_is_mended() {
    assert_ends(&[301, 307, 401, 403, 404], "sent", 2).await;
}

#[tokio::test]
async fn a_gateways_error_is_an_unknown_outcome() {
    assert_ends(&[502, 503, 504, 520, 524], "in_doubt", 1).await;
}

#[tokio::test]
async fn the_reference_library_accepts_the_signature_and_no_other_body() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let message = json!({"text": "Olá \"Ana\"\n😀", "items": [1, 2.5, null]});
    let key = rig.enqueue(effect("crm", message.clone())).await;
    let _sendonce = rig.spawn("run");
    let request = &hook.until_requests(1).await[0];
    assert_eq!((request.method.as_str(), request.key(), request.json()), ("POST", &*key, message));
    assert_eq!(request.header("content-type"), "application/json");

    let headers: HashMap<_, _> =
        request.headers.keys().map(|name| (name.as_str(), request.header(name.as_str()))).collect();
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/it/verify_webhook.py");
    let verify = || Command::new("python3").args([script, WEBHOOK_SECRET, &json!(headers).to_string()]);
    verify().stdin(&request.body).output().await.ok();
    verify().stdin("{}").output().await.fails_with("WebhookVerificationError");
}

#[tokio::test]
async fn any_json_is_a_body() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let bodies =
        ["null", "[]", "\"text\"", "123456789012345678901234567890.10", &format!("\"{}\"", "x".repeat(3 << 20))];
    let keys = rig.enqueue_all(bodies.map(|body| effect("crm", json!({})).with("message", body))).await;
    let _sendonce = rig.spawn("run");
    let requests = hook.until_requests(bodies.len()).await;
    for (key, body) in keys.iter().zip(bodies) {
        assert!(requests.iter().any(|request| request.key() == key && request.body == body), "{body:.40}");
    }
}

#[tokio::test]
async fn retries_back_off_and_repeat_the_same_request() {
    let hook = Receiver::start().await;
    hook.script([Reply::status(500), Reply::status(500)]);
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let key = rig.enqueue(effect("crm", json!({"order": 7}))).await;
    let _sendonce = rig.spawn("run");
    let row = rig.until_state(&key, "sent").await;
    assert_eq!((&row["attempts"], &row["error"], &row["receipt"]), (&json!(3), &json!(null), &json!({"status": 200})));
    let requests = hook.requests();
    assert!(requests.iter().all(|request| request.key() == key && request.body == requests[0].body));
    assert!(requests[1].at - requests[0].at > Duration::from_millis(500));
    assert!(requests[2].at - requests[1].at > Duration::from_millis(1300));
}

#[tokio::test]
async fn a_receiver_that_is_down_puts_nothing_in_doubt() {
    let port = free_port();
    let config = format!(
        "[destinations.crm]\nkind = 'webhook'\nurl = 'http://127.0.0.1:{port}'\nsecret = '{WEBHOOK_SECRET}'\ndedupe_window = '0s'"
    );
    let rig = Rig::new(&config).await;
    let key = rig.enqueue(effect("crm", json!({}))).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql("select state, error ilike '%refused%' from sendonce.all_effects", "pending|t").await;
    let hook = Receiver::on(port).await;
    rig.until_state(&key, "sent").await;
    assert_eq!(hook.count(&key), 1);
}

#[tokio::test]
async fn json_logs_name_the_key_and_no_content_or_secret() {
    let hook = Receiver::start().await;
    hook.script([Reply::status(500).body("confidential")]);
    let rig =
        Rig::new(&format!("log = {{ format = 'json', level = 'trace' }}\n{}", hook.destination("crm", "0s"))).await;
    let key = rig.enqueue(effect("crm", json!({"text": "confidential"}))).await;
    let mut sendonce = rig.spawn("run");
    rig.until_state(&key, "sent").await;
    let log = sendonce.terminate().await.text();
    assert!(log.lines().all(|line| serde_json::from_str::<Value>(line).is_ok()), "{log}");
    assert!(log.lines().any(|line| line.contains(&key) && line.contains("HTTP 500")), "{log}");
    for secret in ["confidential", WEBHOOK_SECRET.trim_start_matches("whsec_"), "guest:guest"] {
        assert!(!log.contains(secret), "{secret} in {log}");
    }
}

#[tokio::test]
async fn retry_after_is_capped_and_only_a_429_or_503_is_no_failure() {
    let hook = Receiver::start().await;
    hook.answer(|request| Reply::status(request.uri.path()[2..].parse().unwrap()).header("retry-after", "999999"));
    let rig = Rig::new(&(hook.destination("s429", "0s") + &hook.destination("s500", "0s"))).await;
    rig.enqueue_all(["s429", "s500"].map(|name| effect(name, json!({})))).await;
    let _sendonce = rig.spawn("run");
    let waits =
        "select attempts, deadline is not null, due_at - now() between '23h' and '24h' from sendonce.queue order by id";
    rig.until_sql(waits, "0|f|t\n1|t|t").await;
}
