//! A reply that is shown while it is being written.

use super::pieces::long_text;
use super::references::{slot, start, words};
use crate::conformance::discord::Discord;
use crate::conformance::matrix::Matrix;
use crate::conformance::slack::Slack;
use crate::conformance::telegram::{self, Telegram};
use crate::conformance::{Api, Fault, Mock, Provider};
use crate::rig::*;

fn call(slot: &str, message: &Value) -> String {
    format!("select outcome from sendonce.stream('t', '{slot}', 'out', {}, 'acme')", quote(message))
}

async fn stream<A: Api>(rig: &Rig, text: &str) -> String {
    rig.session("app").await.sql(&call("reply", &A::message(text))).await
}

async fn finish<A: Api>(rig: &Rig, text: &str) -> String {
    rig.enqueue(slot("reply", A::message(text))).await
}

async fn until_shown<A: Api>(mock: &Mock<A>, text: &str) {
    until("the draft", async || words(mock) == text.replace(' ', "")).await;
}

async fn until_nothing_is_left(rig: &Rig) {
    let tables =
        ["queue", "streams", "drafts", "reviews"].map(|table| format!("(select count(*) from sendonce.{table})"));
    rig.until_sql(&format!("select {}", tables.join(" + ")), "0").await;
}

#[tokio::test]
async fn drafts_grow_and_shrink_and_end_as_one_final_text_with_no_history() {
    async fn test<A: Api>(limit: usize) {
        let (mock, rig, _sendonce) = start::<A>().await;
        assert_eq!(stream::<A>(&rig, " ").await, "skipped");
        let long = long_text(limit);
        // The third is a replayed turn that begins anew, in other words.
        for text in ["He", &long, "Well", &long.replace('w', "x")] {
            assert_eq!(stream::<A>(&rig, text).await, "drafted");
            until_shown(&mock, text).await;
        }
        assert_eq!(rig.sql("select state in ('pending', 'sending'), draft from sendonce.all_effects").await, "t|t");

        let last = format!("select outcome from {}", slot("reply", A::message("Hello")));
        assert_eq!(rig.session("app").await.sql(&format!("{last}; {last}")).await, "created\nreplayed");
        assert_eq!(stream::<A>(&rig, "late").await, "final");
        until_nothing_is_left(&rig).await;
        assert_eq!(mock.delivered(), ["Hello"]);
        assert!(!mock.state().inbox.0[0].is_deleted);
        let row = "select state, draft, message ->> 'text', receipt is not null from sendonce.all_effects";
        assert_eq!(rig.sql(row).await, "sent|f|Hello|t");
        let before = "select count(*) from sendonce.all_attempts a, sendonce.all_effects e where a.at < e.created_at";
        assert_eq!(rig.sql(before).await, "0");
        assert_eq!(rig.run("status --json").await.json()["counts"]["sent"], 1);
    }
    tokio::join!(test::<Telegram>(4096), test::<Slack>(4000), test::<Discord>(2000), test::<Matrix>(60_000));
}

#[tokio::test]
async fn stale_drafts_are_skipped_and_a_final_text_that_is_shown_already_is_not_written_again() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    mock.script(vec![Fault::AcceptAndStall]);
    stream::<Telegram>(&rig, "0").await;
    until_shown(&mock, "0").await;
    let drafts: Vec<_> = (1..=50).map(|n| call("reply", &Telegram::message(&n.to_string()))).collect();
    rig.session("app").await.sql(&drafts.join(";")).await;
    mock.receiver.release();
    until_shown(&mock, "50").await;
    rig.until_state(&finish::<Telegram>(&rig, "50").await, "sent").await;
    assert_eq!(mock.sends().len(), 2);
}

#[tokio::test]
async fn a_stream_keeps_its_place_at_first_and_then_holds_up_nothing() {
    let mock = Mock::<Telegram>::start().await;
    let rig = Rig::new(&mock.destination("out")).await;
    rig.enqueue(slot("before", Telegram::message("before"))).await;
    rig.session("app").await.sql(&call("unseen", &Telegram::message("draft"))).await;
    stream::<Telegram>(&rig, "open").await;
    rig.enqueue_all([slot("after", Telegram::message("after")), slot("unseen", Telegram::message("final"))]).await;
    let _sendonce = rig.spawn("run");
    until_eq("messages", ["before", "final", "open", "after"], async || mock.delivered()).await;
    assert_eq!(mock.sends().len(), 4);
}

#[tokio::test]
async fn a_first_draft_that_is_not_answered_is_never_posted_twice() {
    async fn test<A: Api>(ending: &str) {
        let (mock, rig, _sendonce) = start::<A>().await;
        mock.script(vec![Fault::AcceptAndCut]);
        stream::<A>(&rig, "one").await;
        until_shown(&mock, "one").await;
        stream::<A>(&rig, "one two").await;
        rig.until_state(&finish::<A>(&rig, "three").await, ending).await;
        assert_eq!(mock.delivered(), [if ending == "sent" { "three" } else { "one" }]);
    }
    tokio::join!(test::<Matrix>("sent"), test::<Discord>("sent"), test::<Slack>("sent"), test::<Telegram>("in_doubt"));
}

#[tokio::test]
async fn an_unanswered_piece_that_the_final_text_does_not_reach_is_found_and_deleted() {
    async fn test<A: Api>(limit: usize) {
        let (mock, rig, _sendonce) = start::<A>().await;
        mock.script(vec![Fault::None, Fault::None, Fault::AcceptAndCut]);
        stream::<A>(&rig, &long_text(limit)).await;
        until("three pieces", async || mock.delivered().len() >= 3).await;
        rig.until_state(&finish::<A>(&rig, "short").await, "sent").await;
        assert_eq!(mock.delivered(), ["short"]);
    }
    tokio::join!(test::<Matrix>(60_000), test::<Discord>(2000), test::<Slack>(4000));
}

#[tokio::test]
async fn a_piece_whose_deletion_is_not_answered_is_posted_anew_when_the_text_grows_again() {
    async fn test<A: Api>(limit: usize) {
        let (mock, rig, mut sendonce) = start::<A>().await;
        let long = long_text(limit);
        stream::<A>(&rig, &long).await;
        until_shown(&mock, &long).await;
        mock.script(vec![Fault::None, Fault::AcceptAndStall]);
        stream::<A>(&rig, "A replay").await;
        until("the deletion", async || mock.state().inbox.0[1].is_deleted).await;
        sendonce.kill();

        let last = long.replace('w', "x");
        let key = finish::<A>(&rig, &last).await;
        let _sendonce = rig.spawn("run");
        rig.until_state(&key, "sent").await;
        assert!(words(&mock) == last.replace(' ', ""));
    }
    tokio::join!(test::<Telegram>(4096), test::<Matrix>(60_000));
}

#[tokio::test]
async fn a_final_text_that_is_retried_edits_its_draft_and_goes_on_in_the_same_thread() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    mock.script(vec![Fault::None, Fault::Answer(telegram::error(400, "Bad Request: chat not found", json!({})))]);
    rig.session("app").await.sql(&call("reply", &json!({"to": 7, "thread": 77, "text": "half"}))).await;
    until_shown(&mock, "half").await;
    let long = long_text(4096);
    let key = rig.enqueue(slot("reply", json!({"to": 7, "text": long}))).await;
    rig.until_state(&key, "failed").await;
    rig.run(&format!("retry {key}")).await.ok();
    rig.until_state(&key, "sent").await;
    assert!(words(&mock) == long.replace(' ', ""));
    assert!(mock.state().inbox.0.iter().all(|piece| piece.request.json()["message_thread_id"] == 77));
}

#[tokio::test]
async fn what_a_frozen_worker_writes_late_is_put_right() {
    /// The worker is frozen while the provider has its request, and thawed once the final text has ended as `ending`.
    async fn test(faults: Vec<Fault<Reply>>, ending: &str) {
        let mock = Mock::<Telegram>::start().await;
        let rig = Rig::new(&mock.destination("out")).await;
        let (_relay, mut frozen) = (rig.spawn("relay"), rig.spawn("worker"));
        let drafts = faults.len();
        mock.script(faults);
        for draft in 0..drafts {
            stream::<Telegram>(&rig, &format!("draft {draft}")).await;
            until_shown(&mock, &format!("draft {draft}")).await;
        }
        frozen.signal("STOP");
        let _other = rig.spawn("worker");
        let key = finish::<Telegram>(&rig, "final").await;
        rig.until_state(&key, ending).await;

        // As if the provider had only now come to the request.
        mock.state().inbox.0[0].text = "a late draft".into();
        mock.state().inbox.0[0].edits.pop();
        mock.receiver.release();
        frozen.signal("CONT");
        until_eq("the final text", ["final"], async || mock.delivered()).await;
        rig.until_state(&key, "sent").await;
    }
    tokio::join!(test(vec![Fault::AcceptAndStall], "in_doubt"), test(vec![Fault::None, Fault::AcceptAndStall], "sent"));
}

#[tokio::test]
async fn no_draft_gets_round_an_approval() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    stream::<Telegram>(&rig, "Let me see").await;
    until_shown(&mock, "Let me see").await;
    let held = slot("reply", Telegram::message("Refunded")).with("needs_approval", true);
    let unshown = call("reply", &Telegram::message("Refunded!"));
    let answer = rig.session("app").await.sql(&format!("{unshown}; select key from {held}; {unshown}")).await;
    let [_, key, "final"] = answer.lines().collect::<Vec<_>>()[..] else { panic!("{answer}") };
    rig.until_sql("select count(*) from sendonce.streams", "0").await;
    rig.until_state(&rig.enqueue(slot("next", Telegram::message("next"))).await, "sent").await;
    assert_eq!(mock.delivered(), ["Let me see", "next"]);

    rig.call("approve", key).await;
    rig.until_state(key, "sent").await;
    assert_eq!(mock.delivered(), ["Refunded", "next"]);
}

#[tokio::test]
async fn a_stream_that_was_left_expires_and_its_final_text_still_edits_the_same_message() {
    let (mock, rig, _sendonce) = start::<Telegram>().await;
    stream::<Telegram>(&rig, "half").await;
    rig.until_sql("select resting from sendonce.streams", "t").await;
    // As after a crash of Postgres, an hour ago.
    rig.sql("delete from sendonce.drafts; update sendonce.streams set opened_at = now() - interval '2 hours'").await;
    rig.until_sql("select state from sendonce.all_effects", "expired").await;
    rig.until_state(&finish::<Telegram>(&rig, "whole").await, "sent").await;
    assert_eq!(mock.delivered(), ["whole"]);
    until_nothing_is_left(&rig).await;
    assert_eq!(rig.run("status --json").await.json()["counts"]["expired"], 0);
}

#[tokio::test]
async fn drafts_take_at_most_half_of_a_rate() {
    let mock = Mock::<Telegram>::start().await;
    let rig = Rig::new(&mock.destination("out").replace("rate = 'none'", "rate = '20/s'")).await;
    let _sendonce = rig.spawn("run");
    let mut app = rig.session("app").await;
    let draft = "jsonb_build_object('to', n, 'text', clock_timestamp()::text)";
    let all = format!("select from generate_series(1, 20) n, sendonce.stream('t', n::text, 'out', {draft}, 'acme')");
    until("every stream to be edited", async || {
        app.sql(&all).await;
        mock.state().inbox.0.iter().filter(|message| !message.edits.is_empty()).count() == 20
    })
    .await;
    // By the database's clock, which a busy machine does not distort.
    let span = "select extract(epoch from max(released_at) - min(released_at)) >= 15 / 10.0 from sendonce.streams";
    assert_eq!(rig.sql(span).await, "t");
}

#[tokio::test]
async fn tenants_take_turns_at_drafts_however_many_streams_one_has_or_opens() {
    let mock = Mock::<Telegram>::start().await;
    let rig = Rig::new(&(mock.destination("out") + "draft_rate = '2/s'")).await;
    let _sendonce = rig.spawn("run");
    let mut app = rig.session("app").await;
    let draft = "jsonb_build_object('to', n, 'text', clock_timestamp()::text)";
    let all = |tenant, last| {
        format!("select from generate_series(1, {last}) n, sendonce.stream('t', n::text, 'out', {draft}, '{tenant}');")
    };
    let edited = |tenant| format!("select count(released_at) from sendonce.streams where tenant = '{tenant}'");
    let mut crowd = 100;
    app.sql(&all("crowd", crowd)).await;
    until("three drafts of the lone tenant", async || {
        crowd += 1;
        app.sql(&(all("crowd", crowd) + &all("lone", 1))).await;
        mock.state().inbox.0.iter().any(|message| message.edits.len() == 3)
    })
    .await;
    assert_eq!(rig.sql(&edited("lone")).await, "1");
    assert!(rig.sql(&edited("crowd")).await.parse::<u32>().unwrap() < 50);
}

#[tokio::test]
async fn a_draft_goes_nowhere_but_to_its_first_chat_and_only_where_it_can_be_edited() {
    let (mock, hook) = (Mock::<Telegram>::start().await, Receiver::start().await);
    let rig = Rig::new(&(mock.destination("out") + &hook.destination("crm", "0s"))).await;
    let mut app = rig.session("app").await;
    let draft = call("reply", &json!({"to": 7, "text": "Hi"}));
    assert_eq!(app.sql(&draft.replace("'out'", "'crm'")).await, "skipped");
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "0");

    app.sql(&draft).await;
    for (sql, cause) in [
        (call("reply", &json!({"to": 8, "text": "Hi"})), "streamed to another destination or chat"),
        (format!("select from {}", slot("reply", json!({"to": 8, "text": "Hi"}))), "another destination or chat"),
        (
            format!("select from {}", slot("b", json!({"to": 7, "text": "Hi"})).with("after", "reply")),
            "not been enqueued",
        ),
        (call("b", &json!({"to": 7, "text": "Hi", "edit": 5})), "a draft is a chat message"),
        (call("b", &json!("Hi")), "a draft is a chat message"),
        (call("", &json!({"to": 7, "text": "Hi"})), "slot takes 1 to 255 bytes"),
        (call("b", &json!({"to": 7, "text": "x".repeat(5 << 20)})), "over 4 MiB"),
        (draft.replace("'reply', 'out'", "'b', 'nowhere'"), "unknown destination"),
    ] {
        let error = app.error(&sql).await;
        assert!(error.contains(cause), "{error}");
    }
}
