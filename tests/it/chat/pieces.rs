//! A long text that meets trouble half way.

use crate::conformance::discord::Discord;
use crate::conformance::matrix::Matrix;
use crate::conformance::slack::Slack;
use crate::conformance::telegram::Telegram;
use crate::conformance::{Api, Fault, Meaning, Mock, Provider, Recovery, WAIT};
use crate::rig::*;

/// Numbered words, enough for three pieces of `limit` characters.
pub fn long_text(limit: usize) -> String {
    (0..limit * 5 / 2 / 7).map(|word| format!("w{word:05} ")).collect()
}

/// Enqueues a long text and a short one for the same chat. The second piece meets the fault.
async fn start<A: Api>(text: &str, fault: Fault<Reply>) -> (Mock<A>, Rig, String) {
    let mock = Mock::<A>::start().await;
    mock.script(vec![Fault::None, fault]);
    let rig = Rig::new(&mock.destination("out")).await;
    let keys = rig.enqueue_all([effect("out", A::message(text)), effect("out", A::message("bye"))]).await;
    (mock, rig, keys[0].clone())
}

/// What an operator's `resolve` and `retry` do.
async fn act(rig: &Rig, key: &str, action: &str) {
    let sql = format!("set sendonce.tenant = 'acme'; select done from sendonce.act('{key}', '{action}')");
    assert_eq!(rig.sql(&sql).await, "t");
}

fn error<A: Api>(wanted: Meaning) -> Fault<Reply> {
    Fault::Answer(A::errors().into_iter().find(|(meaning, _)| *meaning == wanted).unwrap().1)
}

#[tokio::test]
async fn a_429_neither_repeats_the_head_nor_drops_the_tail() {
    async fn test<A: Api>(limit: usize) {
        let text = long_text(limit);
        let (mock, rig, key) = start::<A>(&text, error::<A>(Meaning::Wait)).await;
        let _sendonce = rig.spawn("run");
        rig.until_drained().await;
        assert_eq!(rig.effect(&key).await["state"], "sent");
        assert!(mock.delivered().concat() == text + "bye");
        let sends = mock.sends();
        assert!(sends.len() == 5 && sends[2] - sends[1] >= WAIT, "{sends:?}");
    }
    tokio::join!(test::<Telegram>(4096), test::<Slack>(4000), test::<Discord>(2000), test::<Matrix>(60_000));
}

#[tokio::test]
async fn a_crash_neither_repeats_the_head_nor_drops_the_tail() {
    async fn test<A: Api>(limit: usize) {
        let text = long_text(limit);
        let (mock, rig, key) = start::<A>(&text, Fault::AcceptAndStall).await;
        let mut first = rig.spawn("run");
        until_eq("pieces", 2, async || mock.delivered().len()).await;
        first.kill();
        let _second = rig.spawn("run");
        rig.until_drained().await;
        if A::RECOVERY == Recovery::None {
            // The tail waits until somebody says what became of the second piece. The chat's next message does not.
            assert_eq!(rig.effect(&key).await["state"], "in_doubt");
            assert_eq!(mock.delivered()[2..], ["bye"]);
            act(&rig, &key, "sent").await;
        }
        rig.until_state(&key, "sent").await;
        let mut delivered = mock.delivered();
        assert_eq!(delivered.remove(if A::RECOVERY == Recovery::None { 2 } else { 3 }), "bye");
        assert!(delivered.concat() == text);
    }
    tokio::join!(test::<Telegram>(4096), test::<Slack>(4000), test::<Discord>(2000), test::<Matrix>(60_000));
}

#[tokio::test]
async fn a_refused_piece_stops_the_text_and_retry_sends_only_the_rest() {
    let text = long_text(2000);
    let (mock, rig, key) = start::<Discord>(&text, error::<Discord>(Meaning::Refused)).await;
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    assert_eq!((&rig.effect(&key).await["state"], mock.delivered().len()), (&json!("failed"), 2));

    act(&rig, &key, "retry").await;
    rig.until_state(&key, "sent").await;
    let mut delivered = mock.delivered();
    assert_eq!(delivered.remove(1), "bye");
    assert!(delivered.concat() == text);
}

#[tokio::test]
async fn a_large_text_goes_piece_by_piece_until_its_reader_is_suppressed() {
    let text = long_text(60_000);
    let (mock, rig, key) = start::<Telegram>(&text, error::<Telegram>(Meaning::Refused)).await;
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    let reader = rig.sql("select message::jsonb ->> 'to' from sendonce.ledger limit 1").await;

    rig.run(&format!("suppress --tenant acme -- {reader}")).await.ok();
    act(&rig, &key, "retry").await;
    assert!(rig.until_state(&key, "failed").await["error"].as_str().unwrap().contains("is suppressed"));
    assert_eq!(mock.delivered().len(), 2);

    rig.run(&format!("unsuppress --tenant acme -- {reader}")).await.ok();
    act(&rig, &key, "retry").await;
    rig.until_state(&key, "sent").await;
    let mut delivered = mock.delivered();
    assert_eq!(delivered.remove(1), "bye");
    assert!(delivered.concat() == text);
}
