//! Files, buttons and mentions.

use sendonce::effect::Outcome;
use sendonce::kinds::{Parcel, Rendered};

use super::markup::render;
use super::references::{slot, start};
use super::{message, open, parcel, send};
use crate::conformance::discord::Discord;
use crate::conformance::files::{Upload, attachment, read_form};
use crate::conformance::matrix::Matrix;
use crate::conformance::slack::{self, Slack};
use crate::conformance::telegram::Telegram;
use crate::conformance::{Api, Fault, Meaning, Mock, Provider, answer};
use crate::rig::*;

fn in_forms<A>(mock: &Mock<A>, field: &str) -> Vec<Upload> {
    mock.state().inbox.0.iter().filter_map(|sent| Some(read_form(&sent.request, field)?.1)).collect()
}

#[tokio::test]
async fn files_follow_the_text_byte_for_byte_and_go_with_it() {
    async fn test<A: Api>(uploads: fn(&Mock<A>) -> Vec<Upload>) {
        let (mock, rig, _sendonce) = start::<A>().await;
        let files = [("résumé 1&2.pdf", (0..=255).cycle().take(300_000).collect()), ("b.bin", b"\r\n--\0".to_vec())];
        let files = files.map(|(name, content)| Upload { name: name.into(), content });
        let mut reply = A::message("Here");
        reply["attachments"] = files.iter().map(|file| attachment(&file.name, &file.content)).collect();
        // The second file has to wait, which repeats nothing before it.
        let later = A::errors().into_iter().find(|(meaning, _)| *meaning == Meaning::Wait).unwrap().1;
        mock.script(vec![Fault::None, Fault::None, Fault::Answer(later)]);
        let row = rig.until_state(&rig.enqueue(slot("reply", reply)).await, "sent").await;

        assert!(mock.delivered() == ["Here".into(), files[0].text(), files[1].text()]);
        let mut uploads = uploads(&mock);
        uploads.dedup();
        assert!(uploads == files);
        assert_eq!(row["parts"][2]["receipt"]["file"], "b.bin", "{row}");
        let stored: usize = rig.sql("select max(length(pieces::text)) from sendonce.ledger").await.parse().unwrap_or(0);
        assert!(stored < 2000, "the pieces hold no file");

        rig.until_state(&rig.enqueue(slot("undo", json!({"delete": {"slot": "reply"}}))).await, "sent").await;
        assert!(mock.delivered().is_empty());
    }
    tokio::join!(
        test::<Telegram>(|mock| in_forms(mock, "document")),
        test::<Slack>(|mock| mock.state().api.uploads.clone()),
        test::<Discord>(|mock| in_forms(mock, "files[0]")),
        test::<Matrix>(|mock| mock.state().api.uploads.clone()),
    );
}

#[tokio::test]
async fn an_upload_that_fails_leaves_no_doubt_and_holds_up_no_text() {
    async fn outcome<A: Api>(reply: Reply) -> Outcome {
        let mock = Mock::<A>::start().await;
        mock.receiver.script([reply]);
        let sender = open(&mock.destination("out")).unwrap();
        let json = json!({"to": A::message("")["to"], "attachments": [attachment("a.pdf", b"a")]});
        let parcel = Parcel { message: message(&json).json, ..parcel(&*sender, &json) };
        let outcome = send(&*sender, &parcel).await;
        assert!(mock.sends().is_empty());
        outcome
    }
    for reply in [Reply::hang_up(), Reply::status(502), answer(404, json!({"errcode": "M_UNRECOGNIZED"}))] {
        assert!(matches!(outcome::<Matrix>(reply.clone()).await, Outcome::Retry(_)));
        assert!(matches!(outcome::<Slack>(reply).await, Outcome::Retry(_)));
    }
    assert_eq!(outcome::<Slack>(slack::error("missing_scope")).await, Outcome::Refused("missing_scope".into()));
}

#[test]
fn buttons_stand_under_the_last_piece() {
    let link = json!({"text": "Open", "url": "https://e.example/7"});
    let fields = json!({"text": "word ".repeat(1000), "buttons": [link, {"text": "Yes", "data": "yes:7"}]});

    let pieces = render::<Telegram>(fields.clone()).unwrap();
    let keyboard = json!({"inline_keyboard": [[link], [{"text": "Yes", "callback_data": "yes:7"}]]});
    assert_eq!([&pieces[0]["reply_markup"], &pieces[1]["reply_markup"]], [&Value::Null, &keyboard]);

    let pieces = render::<Slack>(fields.clone()).unwrap();
    let label = |text| json!({"type": "plain_text", "text": text});
    let actions = json!({"type": "actions", "elements": [
        {"type": "button", "text": label("Open"), "action_id": "button_0", "url": "https://e.example/7"},
        {"type": "button", "text": label("Yes"), "action_id": "button_1", "value": "yes:7"},
    ]});
    assert_eq!([&pieces[0]["blocks"], &pieces[1]["blocks"][1]], [&Value::Null, &actions]);
    assert_eq!(slack::shown(&pieces[1]).unwrap(), pieces[1]["text"], "beside a block, the text needs one too");

    let pieces = render::<Discord>(fields.clone()).unwrap();
    let rows = json!([{"type": 1, "components": [
        {"type": 2, "style": 5, "label": "Open", "url": "https://e.example/7"},
        {"type": 2, "style": 2, "label": "Yes", "custom_id": "yes:7"},
    ]}]);
    assert_eq!([&pieces[1]["components"], &pieces[2]["components"]], [&Value::Null, &rows]);
    let rows = render::<Discord>(json!({"buttons": vec![&link; 6]})).unwrap().remove(0)["components"].take();
    assert_eq!((rows[0]["components"][4].is_object(), rows[1]["components"][0].is_object()), (true, true));

    assert!(render::<Matrix>(fields).unwrap_err().contains("`buttons`"));
    let event = render::<Matrix>(json!({"text": "a < b", "buttons": [link]})).unwrap().remove(0);
    assert_eq!(event["body"], "a < b\n\nOpen (https://e.example/7)");
    assert_eq!(event["formatted_body"], "a &lt; b<br><br><a href=\"https://e.example/7\">Open</a>");
}

#[test]
fn a_button_that_the_provider_would_refuse_stops_the_whole_message() {
    let button = |text: &str, data: &str| json!({"buttons": [{"text": text, "data": data}]});
    assert!(render::<Telegram>(button("Yes", &"é".repeat(33))).unwrap_err().contains("64 bytes"));
    assert!(render::<Slack>(button(&"a".repeat(76), "1")).unwrap_err().contains("`text` takes 1 to 75"));
    assert!(render::<Discord>(button("Yes", &"a".repeat(101))).unwrap_err().contains("`data` takes 1 to 100"));
}

#[test]
fn only_the_people_in_mentions_are_notified() {
    fn mention<A: Api>(id: &str, format: &str) -> Value {
        let text = format!("Hi <@{}> and <@99>", id.trim_start_matches('@'));
        render::<A>(json!({"text": text, "format": format, "mentions": [id]})).unwrap().remove(0)
    }
    for format in ["plain", "markdown"] {
        assert_eq!(mention::<Telegram>("7", format)["text"], "Hi <a href=\"tg://user?id=7\">@7</a> and &lt;@99&gt;");
        assert_eq!(mention::<Telegram>("ana_b", format)["text"], "Hi @ana_b and &lt;@99&gt;");

        let post = mention::<Slack>("U7", format);
        assert_eq!(post["text"], "Hi <@U7> and &lt;@99&gt;");
        assert_eq!(post["blocks"][0]["elements"][0]["elements"][1], json!({"type": "user", "user_id": "U7"}));

        let body = mention::<Discord>("7", format);
        assert_eq!(body["content"], "Hi <@7> and \\<@99>");
        assert_eq!(body["allowed_mentions"], json!({"parse": [], "users": ["7"]}));

        let event = mention::<Matrix>("@_ana_:e.example", format);
        assert_eq!(event["m.mentions"], json!({"user_ids": ["@_ana_:e.example"]}));
        assert_eq!(event["body"], "Hi @_ana_:e.example and <@99>");
        assert!(event["formatted_body"].as_str().unwrap().contains("href=\"https://matrix.to/#/@_ana_:e.example\""));
    }
    let in_code = json!({"text": "`<@7>`", "format": "markdown", "mentions": [7]});
    assert_eq!(render::<Discord>(in_code).unwrap()[0]["allowed_mentions"], json!({"parse": []}));
    assert!(render::<Slack>(json!({"mentions": ["!channel"]})).unwrap_err().contains("`mentions`"));
}

#[test]
fn a_username_in_a_text_notifies_nobody_on_telegram() {
    let text = "😀 @ana_b, ana@e.example https://e.example/@bob @carl";
    let plain = render::<Telegram>(json!({"text": text})).unwrap().remove(0);
    let code = |offset: usize, length: usize| json!({"type": "code", "offset": offset, "length": length});
    assert_eq!((&plain["text"], &plain["entities"]), (&json!(text), &json!([code(3, 6), code(48, 5)])));
    let marked = render::<Telegram>(json!({"text": "**@ana_b** `@bob`", "format": "markdown"})).unwrap().remove(0);
    assert_eq!(marked["text"], "<b><code>@ana_b</code></b> <code>@bob</code>");
}

#[test]
fn a_kind_that_knows_only_text_gets_links_for_buttons_and_refuses_the_rest_by_name() {
    let text_only = |json: Value| {
        let message = message(&json);
        sendonce::kinds::chat::Chat::read(&message)?.render(|piece| Some(piece.plain()))
    };
    let buttons = json!([{"text": "Open", "url": "https://e.example"}]);
    let Ok(Rendered::Whole(text)) = text_only(json!({"to": 1, "text": "Hi <@7>", "mentions": [7], "buttons": buttons}))
    else {
        panic!()
    };
    assert_eq!(text, "Hi @7\n\nOpen (https://e.example)");
    for (field, value) in [
        ("attachments", json!([attachment("a.pdf", b"a")])),
        ("buttons", json!([{"text": "Yes", "data": "1"}])),
        ("edit", json!(7)),
    ] {
        assert!(text_only(json!({"to": 1, "text": "Hi", field: value})).unwrap_err().contains(&format!("`{field}`")));
    }
    assert!(text_only(json!({"to": 1, "template": {"name": "a"}})).unwrap_err().contains("`template`"));
}

#[tokio::test]
async fn an_upload_that_takes_too_long_is_no_fault_of_the_destination() {
    let mock = Mock::<Slack>::start().await;
    mock.receiver.answer(|_| Reply::status(200).held());
    let rig = Rig::new(&(mock.destination("out") + "timeout = '1s'")).await;
    let _sendonce = rig.spawn("run");
    rig.enqueue(effect("out", json!({"to": "C1", "attachments": [attachment("a.pdf", b"a")]}))).await;
    let first = "set sendonce.tenant = 'acme'; select event from sendonce.attempts order by at limit 1";
    until_eq("the first attempt", "retry".to_owned(), async || rig.sql(first).await).await;
}
