//! WhatsApp and SMS: what they make of a message, and the callbacks that settle their doubt.

use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use sendonce::effect::Outcome;
use url::Url;

use super::markup::render;
use super::references::slot;
use super::{open, parcel, send};
use crate::conformance::files::attachment;
use crate::conformance::twilio::{self, Twilio};
use crate::conformance::whatsapp::{self, WhatsApp};
use crate::conformance::{Api, Fault, Mock, Provider};
use crate::rig::*;

const ANSWER: &str =
    "# Plan\n\nUse *this*, ~~not~~ `a_b`, un**believ**ably. [More](https://e.example)\n\n> a\n> b\n\n```\nls\n```";

#[test]
fn an_answer_in_whatsapps_markup_and_as_an_sms() {
    let fields = json!({"text": ANSWER, "format": "markdown", "reply_to": "wamid.1"});
    let body = render::<WhatsApp>(fields.clone()).unwrap().remove(0);
    let marked = "*Plan*\n\nUse _this_, ~not~ `a_b`, unbelievably. More (https://e.example)\n\n> a\n> b\n\n```ls```";
    assert_eq!((&body["text"]["body"], &body["context"]), (&json!(marked), &json!({"message_id": "wamid.1"})));
    let plain = "Plan\n\nUse this, not a_b, unbelievably. More (https://e.example)\n\na\nb\n\nls";
    assert_eq!(render::<Twilio>(fields).unwrap()[0]["Body"], plain);
}

#[test]
fn whatsapp_has_templates_and_three_buttons() {
    let template = json!({"name": "shipped", "language": "en_US", "components": [{"type": "body", "parameters": []}]});
    let body = render::<WhatsApp>(json!({"text": null, "template": template})).unwrap().remove(0);
    assert_eq!((&body["type"], &body["template"]["language"]["code"]), (&json!("template"), &json!("en_US")));
    assert_eq!(body["template"]["components"], template["components"]);
    assert!(render::<WhatsApp>(json!({"text": null, "template": {"name": "a"}})).unwrap_err().contains("`language`"));

    let buttons = json!([{"text": "Open", "url": "https://e.example"}, {"text": "Yes", "data": "yes"}]);
    let pieces = render::<WhatsApp>(json!({"text": "word ".repeat(300), "buttons": buttons})).unwrap();
    assert_eq!([&pieces[0]["type"], &pieces[1]["type"]], ["text", "interactive"]);
    let last = &pieces[1]["interactive"];
    assert!(last["body"]["text"].as_str().unwrap().ends_with("Open (https://e.example)"));
    assert_eq!(last["action"]["buttons"], json!([{"type": "reply", "reply": {"id": "yes", "title": "Yes"}}]));
    let four: Vec<_> = (0..4).map(|data| json!({"text": "a", "data": data.to_string()})).collect();
    assert!(render::<WhatsApp>(json!({"buttons": four})).unwrap_err().contains("at most 3"));
}

#[test]
fn what_a_phone_cannot_show_is_refused_by_name() {
    assert!(render::<WhatsApp>(json!({"thread": 7})).unwrap_err().contains("`thread`"));
    assert!(
        render::<Twilio>(json!({"attachments": [attachment("a.pdf", b"a")]})).unwrap_err().contains("`attachments`")
    );
}

#[tokio::test]
async fn a_messaging_service_takes_the_place_of_a_number() {
    let (mock, service) = (Mock::<Twilio>::start().await, format!("MG{:032}", 7));
    let sender = open(&mock.destination("out").replace("+15550001111", &service)).unwrap();
    assert_eq!(send(&*sender, &parcel(&*sender, &Twilio::message("Hi"))).await, Outcome::Sent(json!({"id": "SM1"})));
    assert_eq!(
        Vec::from_iter(twilio::form(&mock.receiver.requests()[0]).into_keys()),
        ["Body", "MessagingServiceSid", "To"]
    );
}

/// A text of three pieces, whose second is accepted and never answered. Gives its key, and where callbacks go.
async fn in_doubt<A: Api>(limit: usize, settings: &str) -> (Mock<A>, Rig, Process, String, String) {
    let (mock, port) = (Mock::<A>::start().await, free_port());
    mock.script(vec![Fault::None, Fault::AcceptAndCut]);
    let rig = Rig::new(&(mock.destination("out") + settings)).await;
    let sendonce = rig.spawn(&format!("run --listen 127.0.0.1:{port}"));
    let key = rig.enqueue(effect("out", A::message(&"word ".repeat(limit / 2)))).await;
    rig.until_state(&key, "in_doubt").await;
    (mock, rig, sendonce, key, format!("http://127.0.0.1:{port}/callbacks/out"))
}

async fn deliveries(rig: &Rig) -> String {
    rig.sql("select status, coalesce(detail, '') from sendonce.all_deliveries order by status").await
}

#[tokio::test]
async fn whatsapps_callback_settles_an_unanswered_piece() {
    let settings = "callback_secret = 'app-secret'\nverify_token = 'hello'";
    let (mock, rig, _sendonce, key, url) = in_doubt::<WhatsApp>(4096, settings).await;
    for (token, status) in [("hello", 200), ("other", 401)] {
        let query = [("hub.mode", "subscribe"), ("hub.verify_token", token), ("hub.challenge", "115")];
        let reply = http_client().get(&url).query(&query).send().await.unwrap();
        assert_eq!((reply.status().as_u16(), reply.text().await.unwrap() == "115"), (status, status == 200));
    }
    let call = async |secret: &str, value: Value| {
        let body =
            json!({"object": "whatsapp_business_account", "entry": [{"changes": [{"value": value}]}]}).to_string();
        let signature = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()), body.as_bytes());
        let request =
            http_client().post(&url).header("x-hub-signature-256", format!("sha256={}", hex::encode(signature)));
        request.body(body).send().await.unwrap().status().is_success()
    };
    let report = |piece: usize, status: &str, errors: Value| {
        let reference = mock.bodies()[piece]["biz_opaque_callback_data"].clone();
        json!({"statuses": [{"id": format!("wamid.{}", piece + 1), "status": status, "timestamp": "1700000000",
                             "recipient_id": "15551230000", "biz_opaque_callback_data": reference, "errors": errors}]})
    };
    assert!(!call("another secret", report(1, "read", json!([]))).await);
    assert!(call("app-secret", json!({"messages": [{"from": "15551230000", "type": "text"}]})).await);
    let failure = json!([{"code": 131026, "title": "Undeliverable", "message": "Undeliverable"}]);
    assert!(call("app-secret", report(0, "failed", failure)).await);
    assert_eq!(rig.effect(&key).await["state"], "in_doubt", "none of these speaks of the second piece");

    assert!(call("app-secret", report(1, "delivered", json!([]))).await);
    let row = rig.until_state(&key, "sent").await;
    assert_eq!((&row["parts"][1]["receipt"]["id"], mock.delivered().len()), (&json!("wamid.2"), 3));
    assert_eq!(deliveries(&rig).await, "bounced|code 131026: Undeliverable\ndelivered|");
    rig.until_state(&rig.enqueue(effect("out", WhatsApp::message("not suppressed"))).await, "sent").await;
}

#[tokio::test]
async fn twilios_callback_settles_an_unanswered_piece_behind_a_proxy() {
    let (mock, rig, _sendonce, key, url) = in_doubt::<Twilio>(1600, "callback_url = 'https://acme.example/sms'").await;
    let call = async |token: &str, status: &str, code: &str| {
        let mut public = Url::parse(&twilio::form(&mock.receiver.requests()[1])["StatusCallback"]).unwrap();
        public.set_fragment(None);
        let signed = format!("{public}ErrorCode{code}MessageSidSM2MessageStatus{status}To+15551230000");
        let signature =
            hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, token.as_bytes()), signed.as_bytes());
        let fields = [("To", "+15551230000"), ("MessageStatus", status), ("MessageSid", "SM2"), ("ErrorCode", code)];
        let request = http_client().post(format!("{url}?{}", public.query().unwrap())).form(&fields);
        request
            .header("x-twilio-signature", BASE64_STANDARD.encode(signature))
            .send()
            .await
            .unwrap()
            .status()
            .is_success()
    };
    assert!(!call("another token", "sent", "").await);
    assert_eq!(rig.effect(&key).await["state"], "in_doubt");
    assert!(call(Twilio::SECRET, "sent", "").await);
    let row = rig.until_state(&key, "sent").await;
    assert_eq!((&row["parts"][1]["receipt"]["id"], mock.delivered().len()), (&json!("SM2"), 3));

    assert!(call(Twilio::SECRET, "undelivered", "30006").await);
    assert_eq!(deliveries(&rig).await, "accepted|\nbounced|code 30006");
    assert_eq!(rig.sql("set sendonce.tenant = 'acme'; select count(*) from sendonce.suppressions").await, "1");
}

#[tokio::test]
async fn an_sms_goes_instead_of_a_message_that_whatsapp_refuses() {
    let (whatsapp, sms) = (Mock::<WhatsApp>::start().await, Mock::<Twilio>::start().await);
    whatsapp.script(vec![Fault::Answer(whatsapp::error(400, 131047))]);
    let rig = Rig::new(&(whatsapp.destination("out") + &sms.destination("sms"))).await;
    let _sendonce = rig.spawn("run");
    for (name, text) in [("a", "refused"), ("b", "taken")] {
        let fallback = effect("sms", Twilio::message(text)).with("turn", "t").with("slot", format!("{name}-sms"));
        rig.enqueue_all([slot(name, WhatsApp::message(text)), fallback.with("instead_of", name)]).await;
    }
    rig.until_drained().await;
    assert_eq!((whatsapp.delivered(), sms.delivered()), (vec!["taken".into()], vec!["refused".into()]));
}
