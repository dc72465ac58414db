//! A suppressed recipient's part fails, and the others go.

use super::*;
use crate::conformance::resend::Resend;
use crate::conformance::telegram::Telegram;
use crate::conformance::{Mock, Provider};

async fn assert_suppressed(rig: &Rig, key: &str) {
    let error = rig.until_state(key, "failed").await["error"].to_string();
    assert!(error.contains("suppressed"), "{error}");
}

#[tokio::test]
async fn a_suppression_stops_one_tenants_mail_to_one_address_until_it_is_lifted() {
    let (postfix, hook) = (Postfix::start().await, Receiver::start().await);
    let rig = Rig::new(&(postfix.destination("mail") + &hook.destination("crm", "0s"))).await;
    rig.run("suppress --tenant acme ANA@example.com ana@bücher.example --reason asked").await.ok();
    rig.run("suppress --tenant acme --bulk-only bo@example.com ana@example.com").await.ok();
    rig.run("suppress --tenant acme a@example.com,b@example.com").await.fails_with("one address at a time");
    assert_eq!(rig.run("suppressions --tenant acme --to Ana@example.com --json").await.json()[0]["bulk_only"], false);
    let _sendonce = rig.spawn("run");

    let both = rig
        .enqueue(effect("mail", json!({"to": "Ana <Ana@example.com>", "bcc": "bo@example.com", "text": "Hi"})))
        .await;
    let stopped = [mail_to("bo@example.com").with("priority", "bulk"), mail_to("ana@bücher.example")];
    // So many refusals in a row must not be taken for the destination's fault.
    for key in rig.enqueue_all(stopped.into_iter().chain((0..40).map(|_| mail_to("ana@example.com")))).await {
        assert_suppressed(&rig, &key).await;
    }
    assert_suppressed(&rig, &both).await;
    assert_eq!(part_states(&rig, &both).await, ["failed", "sent"]);
    for effect in [mail_to("ana@example.com").with("tenant", "globex"), effect("crm", json!({"to": "ana@example.com"}))]
    {
        rig.until_state(&rig.enqueue(effect).await, "sent").await;
    }

    rig.run("unsuppress --tenant acme ana@example.com").await.ok();
    rig.run(&format!("retry {both}")).await.ok();
    let all = ["Ana@example.com", "ana@example.com", "bo@example.com"];
    until_eq("the mails", all, async || postfix.delivered()).await;
}

#[tokio::test]
async fn a_provider_that_takes_whole_mails_gets_one_for_the_others() {
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    as_acme(&rig, "select sendonce.suppress('ana@example.com', 'asked')").await;
    let _sendonce = rig.spawn("run");
    assert_suppressed(&rig, &rig.enqueue(mail_to("ana@example.com")).await).await;

    let mail = json!({"to": "ana@example.com", "cc": "Bo <bo@example.com>", "bcc": "cy@example.com", "subject": "Hi"});
    let key = rig.enqueue(effect("mail", mail)).await;
    assert_suppressed(&rig, &key).await;
    as_acme(&rig, "select sendonce.unsuppress('ana@example.com')").await;
    rig.run(&format!("retry {key}")).await.ok();
    rig.until_state(&key, "sent").await;
    let recipients: Vec<_> = resend.bodies().iter().map(|mail| json!([mail["to"], mail["cc"], mail["bcc"]])).collect();
    assert_eq!(
        recipients,
        [json!([["Bo <bo@example.com>"], null, ["cy@example.com"]]), json!([["ana@example.com"], null, null])]
    );
}

#[tokio::test]
async fn an_unanswered_mail_is_repeated_as_it_was_whatever_has_been_lifted_since() {
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    as_acme(&rig, "select sendonce.suppress('ana@example.com')").await;
    resend.receiver.answer(|_| Reply::status(200).held());
    let (_relay, mut worker) = (rig.spawn("relay"), rig.spawn("worker"));
    let key = rig.enqueue(mail_to(json!(["ana@example.com", "bo@example.com"]))).await;
    resend.receiver.until_requests(1).await;
    worker.kill();
    as_acme(&rig, "select sendonce.unsuppress('ana@example.com'), sendonce.suppress('bo@example.com')").await;
    resend.receiver.answer(|_| Reply::status(200).body(json!({"id": "1"})));
    let _worker = rig.spawn("worker");
    rig.until_state(&key, "sent").await;

    let sends: Vec<_> = resend.receiver.requests().into_iter().filter(|request| request.method == "POST").collect();
    let sends: Vec<_> = sends.iter().map(|it| (it.json()["to"].clone(), it.header("idempotency-key"))).collect();
    assert_eq!((sends.len(), &sends[0]), (3, &sends[1]));
    assert_eq!([&sends[1].0, &sends[2].0], [&json!(["bo@example.com"]), &json!(["ana@example.com"])]);
    assert_ne!(sends[1].1, sends[2].1);
}

#[tokio::test]
async fn a_chat_can_be_suppressed() {
    let telegram = Mock::<Telegram>::start().await;
    let rig = Rig::new(&telegram.destination("chat")).await;
    rig.run("suppress --tenant acme -1007").await.ok();
    let _sendonce = rig.spawn("run");
    assert_suppressed(&rig, &rig.enqueue(effect("chat", json!({"to": -1007, "text": "Hi ".repeat(3000)}))).await).await;
    rig.until_state(&rig.enqueue(effect("chat", json!({"to": 1007, "text": "Hi"}))).await, "sent").await;
    assert_eq!(telegram.bodies().len(), 1);
}
