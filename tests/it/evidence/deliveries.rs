//! The one path that takes every delivery, through the app's own calls.

use super::*;

#[tokio::test]
async fn a_delivery_settles_its_own_recipient_once_and_is_reported() {
    let hook = Receiver::start().await;
    let mail = mail_to(json!(["Ana <Ana@example.com>", "bo@example.com"])).with("report_to", "app");
    let (rig, key) = in_doubt(mail, &hook.destination("app", "1h")).await;

    assert_eq!(record(&rig, &key, "ANA@example.com", "delivered").await, "t");
    assert_eq!(record(&rig, &key, "ana@example.com", "delivered").await, "f");
    assert_eq!(part_states(&rig, &key).await, ["sent", "unknown"]);
    record(&rig, &key, "", "accepted").await;
    record(&rig, &key, "bo@example.com", "bounced").await;
    assert_eq!(rig.effect(&key).await["state"], "sent");
    assert_eq!(
        rig.sql(&deliveries_of(&key)).await,
        "ana@example.com accepted, ana@example.com delivered, bo@example.com accepted, bo@example.com bounced"
    );

    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    let reports: Vec<Value> = hook.requests().iter().map(|it| serde_json::from_slice(&it.body).unwrap()).collect();
    let deliveries: Vec<_> =
        reports.iter().filter(|it| it["type"].as_str().unwrap().starts_with("delivery.")).collect();
    assert_eq!(deliveries.len(), 4);
    assert_eq!(deliveries[3]["type"], "delivery.bounced");
    let data = &deliveries[3]["data"];
    assert_eq!([&data["key"], &data["recipient"], &data["detail"]], [&key, "bo@example.com", "for bo@example.com"]);
}

#[tokio::test]
async fn a_report_without_a_recipient_settles_nothing_when_two_attempts_may_have_arrived() {
    let (rig, key) = in_doubt(mail_to(json!(["ana@example.com", "bo@example.com"])), "").await;
    rig.sql("update sendonce.outcomes set parts = jsonb_set(parts, '{1,unknown_since}', to_jsonb(now()))").await;
    record(&rig, &key, "", "accepted").await;
    assert_eq!(part_states(&rig, &key).await, ["unknown", "unknown"]);
    record(&rig, &key, "ana@example.com", "deferred").await;
    record(&rig, &key, "", "read").await;
    assert_eq!(part_states(&rig, &key).await, ["sent", "unknown"]);
}

#[tokio::test]
async fn a_delivery_overtakes_a_resend_and_cannot_be_about_what_never_left() {
    let (rig, key) = in_doubt(mail_to("ana@example.com"), "").await;
    rig.run(&format!("resolve --resend {key}")).await.ok();
    let untried = rig.enqueue(mail_to("ana@example.com")).await;
    let mut app = rig.session("app").await;
    let call = |key, rest| format!("select sendonce.record_delivery('{key}', {rest})");

    app.sql("set sendonce.tenant = 'globex'").await;
    assert_eq!(app.sql(&call(&key, "'ana@example.com', 'bounced'")).await, "");
    app.sql("set sendonce.tenant = 'acme'").await;
    assert!(app.error(&call(&untried, "null, 'read'")).await.contains("has not been tried"));
    assert!(app.error(&call(&key, "'bo@example.com', 'bounced'")).await.contains("is no recipient"));
    assert!(app.error(&call(&key, "null, 'lost'")).await.contains("status is accepted"));
    assert_eq!(rig.effect(&key).await["state"], "pending");

    record(&rig, &key, "", "delivered").await;
    assert_eq!(rig.effect(&key).await["state"], "sent");
    assert_eq!(app.sql("select recipient from sendonce.deliveries").await, "ana@example.com");
    assert_eq!(app.sql("set sendonce.tenant = 'globex'; select count(*) from sendonce.deliveries").await, "0");
}

#[tokio::test]
async fn a_delivery_may_come_before_the_reply_whether_or_not_the_worker_lives_to_see_that() {
    let sink = Sink::with(&["-W", ".:4"]).await;
    let rig = Rig::new(&sink.destination("mail")).await;
    let (_relay, mut worker) = (rig.spawn("relay"), rig.spawn("worker"));
    let answered = rig.enqueue(mail_to("ana@example.com")).await;
    rig.until_state(&answered, "sending").await;
    record(&rig, &answered, "", "accepted").await;
    assert!(rig.until_state(&answered, "sent").await["receipt"]["reply"].is_string());
    assert_eq!(as_acme(&rig, "select event from sendonce.attempts").await, "sent");

    let cut_off = rig.enqueue(mail_to(json!(["ana@example.com", "bo@example.com"]))).await;
    rig.until_state(&cut_off, "sending").await;
    worker.kill();
    record(&rig, &cut_off, "bo@example.com", "delivered").await;
    record(&rig, &cut_off, "", "accepted").await;
    rig.until_state(&cut_off, "sent").await;
}

#[tokio::test]
async fn the_api_records_and_lists_deliveries_and_suppressions() {
    let (rig, key) = in_doubt(mail_to("ana@example.com"), "").await;
    let served = Served::start(rig.command("serve")).await;
    let api = served.client(&rig, "--tenant acme --scope read --scope resolve").await;
    let (path, bounce) = (format!("/v1/effects/{key}/deliveries"), json!({"status": "bounced", "detail": "5.1.1"}));
    served.client(&rig, "--tenant acme --scope send").await.post(&path, bounce.clone()).await.refused(403, "resolve");
    let other = served.client(&rig, "--tenant globex --scope read --scope resolve").await;
    other.post(&path, bounce.clone()).await.refused(404, "effect");
    api.post(&path, json!({"status": "read", "recipient": "bo@example.com"})).await.refused(422, "no recipient");

    assert_eq!(api.post(&path, bounce).await.ok(), json!({"new": true}));
    assert_eq!(api.get(&path).await.ok()["deliveries"][0]["detail"], "5.1.1");
    let found = api.get("/v1/effects?to=ANA@example.com").await.ok();
    assert_eq!([&found["effects"][0]["key"], &found["effects"][0]["state"]], [&key, "sent"]);

    api.put("/v1/suppressions/bo@example.com", json!({"reason": "asked"})).await.ok();
    assert_eq!(api.get("/v1/suppressions?address=Ana@example.com").await.ok()["suppressions"][0]["reason"], "bounced");
    other.delete("/v1/suppressions/ana@example.com").await.refused(404, "suppression");
    api.delete("/v1/suppressions/ana@example.com").await.ok();
    assert_eq!(as_acme(&rig, "select address, reason from sendonce.suppressions").await, "bo@example.com|asked");
    assert_eq!(other.get("/v1/suppressions").await.ok()["suppressions"], json!([]));
}
