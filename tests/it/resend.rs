//! What the `resend` kind does beyond the conformance suite, whose mock it uses.

use std::collections::HashSet;

use sendonce::config::Settings;
use sendonce::kinds::net::Net;
use sendonce::kinds::{BUILT_IN, Destination};

use crate::conformance::resend::{Resend, error};
use crate::conformance::{Api, Fault, Mock, Provider, answer};
use crate::rig::*;

fn mail(subject: impl ToString) -> Effect {
    effect("mail", json!({"to": "ana@example.com", "subject": subject.to_string(), "text": "Hi"}))
}

#[tokio::test]
async fn every_field_reaches_resend_in_its_form() {
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    let _sendonce = rig.spawn("run");
    let message = json!({
        "to": "García, José <jose@example.com>", "cc": ["bo@example.com", "jose@example.com"], "bcc": "cy@example.com",
        "reply_to": "help@acme.example", "subject": "Grüße\r\nBcc: x", "text": "Hi", "html": "<img src=\"cid:logo\">",
        "headers": {"In-Reply-To": "<first@example.com>"},
        "attachments": [{"filename": "logo.png", "content_type": "image/png", "content": "aG\nk=", "content_id": "<logo>"}],
    });
    let key = rig.enqueue(effect("mail", message)).await;
    assert_eq!(rig.until_state(&key, "sent").await["receipt"], json!({"id": "mail-1"}));
    let expected = json!({
        "from": "Acme <no-reply@acme.example>",
        "to": ["\"García, José\" <jose@example.com>"], "cc": ["bo@example.com"], "bcc": ["cy@example.com"],
        "reply_to": ["help@acme.example"], "subject": "Grüße Bcc: x", "text": "Hi", "html": "<img src=\"cid:logo\">",
        "headers": {"In-Reply-To": "<first@example.com>", "Message-ID": format!("<{key}@acme.example>")},
        "attachments": [{"filename": "logo.png", "content_type": "image/png", "content": "aGk=", "content_id": "logo"}],
    });
    assert_eq!(resend.bodies(), [expected]);
    assert_eq!(resend.receiver.requests()[0].header("idempotency-key"), key);
}

#[tokio::test]
async fn what_resend_will_never_take_fails_and_holds_up_no_other() {
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    let _sendonce = rig.spawn("run");
    let crowd: Vec<_> = (0..51).map(|n| format!("user{n}@example.com")).collect();
    for (message, cause) in [
        (json!({"to": "ana@example.com", "text": "Hi"}), "`subject`"),
        (json!({"to": crowd, "subject": "Hi"}), "1 to 50 addresses in `to`"),
        (json!({"to": "ana@example.com", "subject": "Hi", "from": "a@unverified.example"}), "not verified"),
    ] {
        let key = rig.enqueue(effect("mail", message)).await;
        let error = rig.until_state(&key, "failed").await["error"].to_string();
        assert!(error.contains(cause), "{error}");
    }
    rig.until_state(&rig.enqueue(mail("Hi")).await, "sent").await;
    assert_eq!(resend.bodies().len(), 1);
}

#[tokio::test]
async fn an_unanswered_request_is_repeated_under_its_key_until_resend_answers() {
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    resend.script(vec![
        Fault::AcceptAndCut,
        Fault::Answer(error(409, "concurrent_idempotent_requests", "The first request is in progress")),
    ]);
    let _sendonce = rig.spawn("run");
    let key = rig.enqueue(mail("Hi")).await;
    assert_eq!(rig.until_state(&key, "sent").await["receipt"], json!({"id": "mail-1"}));
    assert_eq!((resend.receiver.requests().len(), resend.bodies().len()), (3, 1));
}

#[tokio::test]
async fn a_request_is_repeated_only_if_it_would_end_within_the_keys_day() {
    for (timeout, state, requests) in [("23h", "sent", 2), ("24h", "in_doubt", 1)] {
        let resend = Mock::<Resend>::start().await;
        let rig = Rig::new(&format!("{}timeout = '{timeout}'", resend.destination("mail"))).await;
        resend.script(vec![Fault::AcceptAndCut]);
        let _sendonce = rig.spawn("run");
        rig.until_state(&rig.enqueue(mail("Hi")).await, state).await;
        assert_eq!((resend.sends().len(), resend.bodies().len()), (requests, 1));
    }
}

#[tokio::test]
async fn an_unanswered_request_is_not_repeated_for_another_account_or_sender() {
    for (old, new) in [(Resend::SECRET, "re_of_another_team"), ("Acme <", "Acme Ltd <")] {
        let resend = Mock::<Resend>::start().await;
        let rig = Rig::new(&resend.destination("mail")).await;
        resend.script(vec![Fault::AcceptAndAnswer(Reply::hang_up().held())]);
        let mut sendonce = rig.spawn("run");
        let key = rig.enqueue(mail("Hi")).await;
        resend.receiver.until_requests(1).await;
        sendonce.signal("TERM");
        resend.receiver.release();
        sendonce.exit().await.ok();

        rig.configure(&resend.destination("mail").replace(old, new));
        let _sendonce = rig.spawn("run");
        rig.until_state(&key, "in_doubt").await;
        assert_eq!(resend.receiver.requests().len(), 1);
    }
}

#[tokio::test]
async fn a_key_that_resend_had_with_another_mail_is_not_tried_until_it_forgets() {
    let resend = Mock::<Resend>::start().await;
    let used = json!({"statusCode": 409, "name": "invalid_idempotent_request", "message": "Another payload"});
    resend.script(vec![Fault::Answer(answer(409, used))]);
    let rig = Rig::new(&resend.destination("mail")).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(&rig.enqueue(mail("Hi")).await, "in_doubt").await;
    assert_eq!(resend.sends().len(), 1);
}

#[tokio::test]
async fn the_check_passes_a_key_that_may_only_send_and_no_wrong_one() {
    let resend = Mock::<Resend>::start().await;
    let check = async |token: &str| {
        let settings = json!({"kind": "resend", "url": resend.receiver.url, "token": token, "from": "a@acme.example"});
        let settings = Settings::new("mail", serde_json::from_value(settings).unwrap());
        Destination::open("mail", settings, BUILT_IN, &Net::default()).unwrap().sender.check().await
    };
    assert_eq!(check(Resend::SECRET).await, Ok(()));
    assert_eq!(check("re_wrong").await.unwrap_err(), "HTTP 400, validation_error: API key is invalid");
    assert!(resend.sends().is_empty());
}

#[tokio::test]
#[ignore = "slow: scripts/test --slow"]
async fn ten_kills_in_a_backlog_leave_no_duplicate_no_loss_and_no_doubt() {
    const MAILS: usize = 4000;
    let resend = Mock::<Resend>::start().await;
    let rig = Rig::new(&resend.destination("mail")).await;
    rig.enqueue_all((0..MAILS).map(mail)).await;
    for _ in 0..10 {
        // Each kill finds mails that Resend has sent and not yet answered for, and others in every earlier stage.
        resend.script(vec![Fault::AcceptAndStall; 4]);
        let before = resend.sends().len();
        let mut sendonce = rig.spawn("run");
        resend.receiver.until_requests(before + 100).await;
        sendonce.kill();
        assert!(resend.bodies().len() < MAILS, "the backlog ran out before the last kill");
    }
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;

    assert_eq!(rig.sql("select state, count(*) from sendonce.all_effects group by 1").await, format!("sent|{MAILS}"));
    let (sent, requests) = (resend.bodies(), resend.receiver.requests().len());
    let subjects: HashSet<_> = sent.iter().map(|mail| mail["subject"].as_str()).collect();
    assert_eq!((sent.len(), subjects.len()), (MAILS, MAILS));
    assert!(requests > MAILS, "no request was repeated");
    println!("{} requests were repeated under their keys", requests - MAILS);
}
