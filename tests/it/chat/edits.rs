//! Editing and deleting, tried on each kind alone.

use sendonce::effect::Outcome;
use sendonce::kinds::{Action, Parcel, Rendered, Sender};

use super::{message, open, parcel, send};
use crate::conformance::discord::{self, Discord};
use crate::conformance::matrix::Matrix;
use crate::conformance::slack::Slack;
use crate::conformance::telegram::Telegram;
use crate::conformance::{Api, Fault, Mock, Provider};
use crate::rig::*;

/// The provider's usual message with these fields on top.
fn with<A: Api>(fields: Value) -> Value {
    let mut json = A::message("Hi");
    json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    json
}

async fn post(sender: &dyn Sender, json: &Value) -> Value {
    match send(sender, &parcel(sender, json)).await {
        Outcome::Sent(receipt) => receipt,
        other => panic!("{other:?}"),
    }
}

fn deletion<A: Api>(receipt: &Value) -> Parcel {
    let to = A::message("")["to"].to_string().trim_matches('"').into();
    Parcel { key: uuid::Uuid::new_v4(), action: Action::Delete { to, receipt: receipt.clone() }, ..Parcel::default() }
}

#[tokio::test]
async fn an_edit_and_a_deletion_can_be_repeated_by_receipt_or_id() {
    async fn test<A: Api>(thread: &str) {
        let mock = Mock::<A>::start().await;
        let sender = open(&mock.destination("out")).unwrap();
        assert!(sender.edits());
        let in_thread = post(&*sender, &with::<A>(json!({"thread": thread}))).await;
        let by_id = json!({"id": post(&*sender, &A::message("Hi")).await["id"]});
        post(&*sender, &A::message("untouched")).await;

        for receipt in [&in_thread, &by_id] {
            for (text, format) in [("**new**", "markdown"), ("*a* <b> &lt;", "plain"), ("*a* <b> &lt;", "plain")] {
                let piece = parcel(&*sender, &with::<A>(json!({"text": text, "format": format})));
                let edit = Parcel { action: Action::Edit(receipt.clone()), ..piece };
                assert_eq!(send(&*sender, &edit).await, Outcome::Sent(receipt.clone()));
            }
        }
        assert_eq!(mock.delivered(), ["*a* <b> &lt;", "*a* <b> &lt;", "untouched"]);

        for receipt in [&in_thread, &by_id, &in_thread, &by_id] {
            assert_eq!(send(&*sender, &deletion::<A>(receipt)).await, Outcome::Sent(receipt.clone()));
        }
        assert_eq!(mock.delivered(), ["untouched"]);
        assert!(matches!(send(&*sender, &deletion::<A>(&json!({"id": null}))).await, Outcome::Undeliverable(_)));
    }
    tokio::join!(test::<Telegram>("7"), test::<Slack>("1.7"), test::<Discord>("7"), test::<Matrix>("$7"));
}

#[tokio::test]
async fn the_longest_piece_also_fits_as_an_edit() {
    async fn test<A: Api>() {
        let mock = Mock::<A>::start().await;
        let sender = open(&mock.destination("out")).unwrap();
        let receipt = post(&*sender, &A::message("Hi")).await;
        let Ok(Rendered::Pieces(mut pieces)) = sender.render(&message(&A::message(&"\u{1}".repeat(12_000)))) else {
            panic!()
        };
        let edit = Parcel { payload: pieces.remove(0).into(), action: Action::Edit(receipt), ..Parcel::default() };
        assert!(matches!(send(&*sender, &edit).await, Outcome::Sent(_)));
        assert!(mock.delivered()[0].len() >= 2000);
    }
    tokio::join!(test::<Telegram>(), test::<Slack>(), test::<Discord>(), test::<Matrix>());
}

#[tokio::test]
async fn an_edit_of_a_deleted_message_is_refused() {
    async fn test<A: Api>() {
        let mock = Mock::<A>::start().await;
        let sender = open(&mock.destination("out")).unwrap();
        let receipt = post(&*sender, &A::message("Hi")).await;
        send(&*sender, &deletion::<A>(&receipt)).await;
        let edit = Parcel { action: Action::Edit(receipt), is_repeat: true, ..parcel(&*sender, &A::message("new")) };
        assert!(matches!(send(&*sender, &edit).await, Outcome::Undeliverable(_)));
    }
    tokio::join!(test::<Telegram>(), test::<Slack>(), test::<Discord>());
}

#[tokio::test]
async fn discords_unknown_message_refuses_a_first_attempt() {
    let mock = Mock::<Discord>::start().await;
    mock.script(vec![Fault::Answer(discord::error(404, 10008, "Unknown Message"))]);
    let sender = open(&mock.destination("out")).unwrap();
    assert!(matches!(send(&*sender, &parcel(&*sender, &Discord::message("Hi"))).await, Outcome::Undeliverable(_)));
}

#[tokio::test]
async fn a_reference_leads_under_its_message_or_into_its_thread() {
    /// The requests that refer to a message outside any thread, and to one inside.
    async fn requests<A: Api>(thread: &str) -> (Value, [Request; 2]) {
        let mock = Mock::<A>::start().await;
        let sender = open(&mock.destination("out")).unwrap();
        let outside = post(&*sender, &A::message("Hi")).await;
        let inside = post(&*sender, &with::<A>(json!({"thread": thread}))).await;
        post(&*sender, &with::<A>(json!({"thread": outside}))).await;
        post(&*sender, &with::<A>(json!({"reply_to": inside}))).await;
        (outside["id"].clone(), [2, 3].map(|place| mock.receiver.requests()[place].clone()))
    }
    let (id, [under, inside]) = requests::<Telegram>("7").await;
    assert_eq!(
        (&under.json()["reply_parameters"]["message_id"], &under.json()["message_thread_id"]),
        (&id, &Value::Null)
    );
    assert_eq!(inside.json()["message_thread_id"], 7);

    let (id, [under, inside]) = requests::<Slack>("1.7").await;
    assert_eq!((&under.json()["thread_ts"], &inside.json()["thread_ts"]), (&id, &json!("1.7")));

    let (id, [under, inside]) = requests::<Discord>("7").await;
    assert_eq!(
        (&under.json()["message_reference"]["message_id"], inside.uri.path()),
        (&id, "/api/v10/channels/7/messages")
    );

    let (id, [under, inside]) = requests::<Matrix>("$7").await;
    assert_eq!(
        (&under.json()["m.relates_to"]["event_id"], &inside.json()["m.relates_to"]["event_id"]),
        (&id, &json!("$7"))
    );
}

#[tokio::test]
async fn telegrams_general_topic_is_not_named_and_slacks_timestamp_gets_its_zeros_back() {
    let telegram = Mock::<Telegram>::start().await;
    post(&*open(&telegram.destination("out")).unwrap(), &with::<Telegram>(json!({"thread": 1}))).await;
    assert_eq!(telegram.bodies()[0].get("message_thread_id"), None);

    let slack = Mock::<Slack>::start().await;
    for thread in [json!(1700000000.0001), json!(1700000000), json!("1700000000.123456")] {
        post(&*open(&slack.destination("out")).unwrap(), &with::<Slack>(json!({"thread": thread}))).await;
    }
    let threads: Vec<_> = slack.bodies().iter().map(|body| body["thread_ts"].clone()).collect();
    assert_eq!(threads, ["1700000000.000100", "1700000000.000000", "1700000000.123456"]);
}
