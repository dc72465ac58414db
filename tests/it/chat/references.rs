//! Chat messages that answer, edit or delete the message of another slot.

use super::pieces::long_text;
use crate::conformance::discord::Discord;
use crate::conformance::matrix::Matrix;
use crate::conformance::slack::Slack;
use crate::conformance::telegram::{self, Telegram};
use crate::conformance::{Api, Fault, Mock, Provider};
use crate::rig::*;

pub async fn start<A: Api>() -> (Mock<A>, Rig, Process) {
    let mock = Mock::<A>::start().await;
    let rig = Rig::new(&(mock.destination("out") + "draft_rate = 'none'")).await;
    let sendonce = rig.spawn("run");
    (mock, rig, sendonce)
}

pub fn slot(name: &str, message: Value) -> Effect {
    effect("out", message).with("turn", "t").with("slot", name)
}

fn edit(name: &str, of: &str, text: &str) -> Effect {
    slot(name, json!({"edit": {"slot": of}, "text": text}))
}

/// What the reader sees, without the white space at which pieces are cut.
pub fn words<A: Api>(mock: &Mock<A>) -> String {
    mock.delivered().concat().replace(' ', "")
}

#[tokio::test]
async fn a_reply_and_a_thread_get_the_id_of_a_message_of_the_same_commit_or_of_another_turn() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    let reply = slot("second", json!({"to": 7, "text": "two", "reply_to": {"slot": "first"}})).with("lane", "other");
    rig.enqueue_all([
        slot("zero", json!({"to": 7, "text": "zero"})),
        slot("first", json!({"to": 7, "text": "one"})),
        reply,
    ])
    .await;
    rig.enqueue(effect("out", json!({"to": 7, "text": "three", "thread": {"turn": "t", "slot": "second"}}))).await;
    rig.until_drained().await;
    let replied_to: Vec<_> =
        mock.bodies().iter().map(|body| body["reply_parameters"]["message_id"].to_string()).collect();
    assert_eq!(replied_to, ["null", "null", "2", "3"]);

    mock.script(vec![Fault::Answer(telegram::error(400, "Bad Request: chat not found", json!({})))]);
    let keys = rig.enqueue_all([slot("lost", json!({"to": 8, "text": "x"})), edit("fix", "lost", "y")]).await;
    assert_eq!(rig.until_state(&keys[1], "failed").await["error"], r#"it was to edit slot "lost", which failed"#);
}

#[tokio::test]
async fn a_text_grows_shrinks_grows_again_and_is_deleted() {
    async fn test<A: Api>(limit: usize) {
        let (mock, rig, _sendonce) = start::<A>().await;
        let long = long_text(limit);
        rig.enqueue_all([slot("first", A::message("short")), edit("grown", "first", &long)]).await;
        rig.until_drained().await;
        assert!(words(&mock) == long.replace(' ', "") && mock.delivered().len() >= 3);

        // An edit of an edit is one of the same message.
        rig.enqueue(edit("shrunk", "grown", "small")).await;
        rig.until_drained().await;
        assert_eq!(mock.delivered(), ["small"]);
        assert!(!mock.state().inbox.0[0].is_deleted);

        rig.enqueue(edit("again", "first", &long.replace('w', "x"))).await;
        rig.until_drained().await;
        assert!(words(&mock) == long.replace('w', "x").replace(' ', ""));

        let delete = |name| slot(name, json!({"delete": {"slot": "first"}}));
        let keys = rig.enqueue_all([delete("gone"), delete("twice"), edit("too late", "first", "x")]).await;
        assert_eq!(rig.until_state(&keys[2], "failed").await["error"], "that message has been deleted");
        assert_eq!(rig.sql("select count(*) from sendonce.all_effects where state = 'sent'").await, "6");
        assert!(mock.delivered().is_empty());
    }
    tokio::join!(test::<Telegram>(4096), test::<Slack>(4000), test::<Discord>(2000), test::<Matrix>(60_000));
}

#[tokio::test]
async fn edits_go_one_at_a_time_and_in_order_even_in_lanes_of_their_own() {
    let (mock, rig, _sendonce) = start::<Discord>().await;
    let long = long_text(2000);
    let edits = (0..12).map(|n| edit(&format!("e{n}"), "first", &format!("v{n} {long}")).with("lane", n));
    rig.enqueue_all([slot("first", Discord::message("v"))].into_iter().chain(edits)).await;
    rig.until_drained().await;
    assert!(words(&mock) == format!("v11{long}").replace(' ', ""));
    let state = mock.state();
    let versions: Vec<_> =
        state.inbox.0[0].edits.iter().map(|edit| edit.json()["content"].as_str().unwrap()[..3].to_owned()).collect();
    assert_eq!(versions, (0..12).map(|n| format!("v{n} ")[..3].to_owned()).collect::<Vec<_>>());
    assert_eq!(state.inbox.0.len(), 3);
}

#[tokio::test]
async fn an_edit_or_a_deletion_that_is_cut_off_is_repeated_and_leaves_no_doubt() {
    let (mock, rig, mut sendonce) = start::<Telegram>().await;
    let keys =
        rig.enqueue_all([slot("a", json!({"to": 1, "text": "a"})), slot("b", json!({"to": 2, "text": "b"}))]).await;
    rig.until_drained().await;
    let id = rig.effect(&keys[1]).await["receipt"]["id"].clone();

    mock.script(vec![Fault::AcceptAndCut, Fault::AcceptAndStall]);
    let deletion = rig.enqueue(slot("by id", json!({"to": 2, "delete": id}))).await;
    rig.until_sql(&format!("select attempts from sendonce.all_effects where key = '{deletion}'"), "1").await;
    rig.enqueue(edit("fix", "a", "A")).await;
    until_eq("the edit", ["A"], async || mock.delivered()).await;
    sendonce.kill();
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    assert_eq!(rig.sql("select distinct state from sendonce.all_effects").await, "sent");
    assert_eq!(mock.delivered(), ["A"]);
}

#[tokio::test]
async fn an_edit_or_a_deletion_that_is_retried_changes_the_same_message() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    rig.until_state(&rig.enqueue(slot("first", Telegram::message("one"))).await, "sent").await;
    let deletion = slot("gone", json!({"delete": {"slot": "first"}}));
    for (change, shown) in [(edit("fix", "first", "two"), vec!["two"]), (deletion, vec![])] {
        mock.script(vec![Fault::Answer(telegram::error(400, "Bad Request: chat not found", json!({})))]);
        let key = rig.enqueue(change).await;
        rig.until_state(&key, "failed").await;
        rig.run(&format!("retry {key}")).await.ok();
        rig.until_state(&key, "sent").await;
        assert_eq!(mock.delivered(), shown);
    }
}

#[tokio::test]
async fn an_edit_puts_back_a_text_that_an_edit_by_id_replaced() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    let by_id = slot("b", json!({"to": 7, "edit": 1, "text": "B"}));
    let first = slot("first", json!({"to": 7, "text": "one"}));
    for effect in [first, edit("a", "first", "A"), by_id, edit("c", "first", "A")] {
        rig.until_state(&rig.enqueue(effect).await, "sent").await;
    }
    assert_eq!(mock.delivered(), ["A"]);
}

#[tokio::test]
async fn a_later_edit_waits_while_a_piece_that_an_earlier_one_added_is_in_doubt() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    let two = "word ".repeat(1000);
    mock.script(vec![Fault::None, Fault::None, Fault::Cut]);
    let effects = [slot("first", Telegram::message("one")), edit("a", "first", &two), edit("b", "first", &two)];
    let keys = rig.enqueue_all(effects.into_iter().chain([slot("next", Telegram::message("next"))])).await;
    rig.until_state(&keys[3], "sent").await;
    assert_eq!(
        (&rig.effect(&keys[1]).await["state"], &rig.effect(&keys[2]).await["waits_for"]),
        (&json!("in_doubt"), &json!(keys[1]))
    );
    rig.run(&format!("resolve {} --resend", keys[1])).await.ok();
    rig.until_state(&keys[2], "sent").await;
    assert_eq!(mock.state().inbox.0.len(), 3);
}

#[tokio::test]
async fn a_reference_that_could_change_the_wrong_message_is_refused() {
    let mock = Mock::<Telegram>::start().await;
    let rig = Rig::new(&(mock.destination("out") + &mock.destination("other"))).await;
    rig.enqueue(slot("first", json!({"to": 7, "text": "one"}))).await;
    let first = json!({"slot": "first"});
    let mut app = rig.session("app").await;
    for (effect, cause) in [
        (slot("a", json!({"to": 8, "edit": first, "text": "x"})), r#"edit: slot "first" went to another chat"#),
        (edit("a", "first", "x").with("destination", "other"), r#"goes to another destination, "out""#),
        (edit("a", "first", "x").with("tenant", "globex"), "has not been enqueued"),
        (slot("a", json!({"delete": first, "text": "x"})), "delete: it goes without text"),
        (slot("a", json!({"delete": 5})), r#"an id needs "to""#),
        (slot("a", json!({"to": 7, "delete": [5]})), "expected an id"),
        (
            slot("a", json!({"to": 7, "text": "x", "reply_to": {"slot": "first", "trun": "u"}})),
            r#"only "slot" and "turn""#,
        ),
    ] {
        let error = app.error(&format!("select from {effect}")).await;
        assert!(error.contains(cause), "{error}");
    }
}
