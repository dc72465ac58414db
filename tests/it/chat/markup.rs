//! What each kind makes of a text, read back as its provider would read it.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sendonce::kinds::Rendered;
use sendonce::kinds::chat::Chat;

use super::{message, open};
use crate::conformance::{Api, discord, matrix, slack, telegram};
use crate::rig::{Value, json};

type Reader = fn(&Value) -> Result<String, String>;

fn payloads(rendered: Rendered) -> Vec<String> {
    match rendered {
        Rendered::Whole(payload) => vec![String::from_utf8(payload.into()).unwrap()],
        Rendered::Pieces(pieces) => pieces,
        Rendered::Recipients { .. } => unreachable!(),
    }
}

/// The request bodies for the provider's usual message with these fields on top. Nothing is sent.
pub fn render<A: Api>(fields: Value) -> Result<Vec<Value>, String> {
    let sender = open(&format!("[destinations.out]\nurl = 'http://127.0.0.1:1'\n{}", A::settings())).unwrap();
    let mut json = A::message("Hi");
    json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    let payloads = payloads(sender.render(&message(&json))?);
    Ok(payloads.iter().map(|payload| serde_json::from_str(payload.lines().last().unwrap()).unwrap()).collect())
}

fn markdown<A: Api>(text: &str) -> Value {
    render::<A>(json!({"text": text, "format": "markdown"})).unwrap().remove(0)
}

/// What each provider shows of a text, piece by piece. It panics if one would refuse a piece.
fn shown_by_all(text: &str, format: &str) -> [Vec<String>; 4] {
    fn shown<A: Api>(fields: &Value, read: Reader) -> Vec<String> {
        render::<A>(fields.clone())
            .unwrap()
            .iter()
            .map(|body| read(body).unwrap_or_else(|why| panic!("{why}")))
            .collect()
    }
    let fields = json!({"text": text, "format": format});
    [
        shown::<telegram::Telegram>(&fields, telegram::shown),
        shown::<slack::Slack>(&fields, slack::shown),
        shown::<discord::Discord>(&fields, discord::shown),
        shown::<matrix::Matrix>(&fields, matrix::shown),
    ]
}

const ANSWER: &str = "# Plan\n\nUse *a_b* & [`x<y>`](https://e.example/?a&b), ~~not~~ <!here>.\n\n\
                      - one\n  - two\n\n> said\n> so\n\n```rust\nif a < b {}\n```\nSee https://e.example/a_b.";

#[test]
fn an_answer_in_telegrams_html() {
    let body = markdown::<telegram::Telegram>(ANSWER);
    let html = "<b>Plan</b>\n\nUse <i>a_b</i> &amp; <a href=\"https://e.example/?a&amp;b\">x&lt;y&gt;</a>, <s>not</s> \
                &lt;!here&gt;.\n\n• one\n   • two\n\n<blockquote>said\nso</blockquote>\n\n\
                <pre><code class=\"language-rust\">if a &lt; b {}</code></pre>\n\nSee https://e.example/a_b.";
    assert_eq!((&body["text"], &body["parse_mode"]), (&json!(html), &json!("HTML")));
}

#[test]
fn an_answer_in_slacks_mrkdwn_and_blocks() {
    let body = markdown::<slack::Slack>(ANSWER);
    let mrkdwn = "*Plan*\n\nUse _a_b_ &amp; <https://e.example/?a&amp;b|`x&lt;y&gt;`>, ~not~ &lt;!here&gt;.\n\n\
                  • one\n   • two\n\n> said\n> so\n\n```\nif a &lt; b {}\n```\n\nSee <https://e.example/a_b>.";
    assert_eq!(body["text"], mrkdwn);
    let blocks = body["blocks"][0]["elements"].as_array().unwrap();
    let types: Vec<_> = blocks.iter().map(|block| block["type"].as_str().unwrap()).collect();
    assert_eq!(types, ["rich_text_section", "rich_text_quote", "rich_text_preformatted", "rich_text_section"]);
    assert_eq!(blocks[0]["elements"][0], json!({"type": "text", "text": "Plan", "style": {"bold": true}}));
    let link = json!({"type": "link", "text": "x<y>", "url": "https://e.example/?a&b", "style": {"code": true}});
    assert_eq!(blocks[0]["elements"][4], link);
}

#[test]
fn an_answer_in_discords_markdown() {
    let content = "**Plan**\n\nUse *a\\_b* & [`x<y>`](<https://e.example/?a&b>), ~~not~~ \\<!here>.\n\n\
                   • one\n   • two\n\n> said\n> so\n\n```rust\nif a < b {}\n```\n\nSee <https://e.example/a_b>.";
    assert_eq!(markdown::<discord::Discord>(ANSWER)["content"], content);
    for (source, content) in [
        ("````\n```\n````", "```\n`\u{200b}`\u{200b}`\u{200b}\n```"),
        ("`` `a` `` **`**kwargs`**", "`` `a` `` `**kwargs`"),
        ("**a**_b_", "**a**\u{200b}*b*"),
        ("> ```\n> a\n> ```", "> ```\n> a\n> ```"),
    ] {
        assert_eq!(markdown::<discord::Discord>(source)["content"], content);
    }
    let plain =
        render::<discord::Discord>(json!({"text": "# a-b\n 1. *c* https://e.example/a_b, `https://e.example`"}))
            .unwrap();
    assert_eq!(plain[0]["content"], "\\# a-b\n 1\\. \\*c\\* https://e.example/a_b, \\`<https://e.example>\\`");
}

#[test]
fn an_answer_in_matrixs_two_bodies() {
    let body = markdown::<matrix::Matrix>(ANSWER);
    let html = "<strong>Plan</strong><br><br>Use <em>a_b</em> &amp; <a href=\"https://e.example/?a&amp;b\"><code>\
                x&lt;y&gt;</code></a>, <del>not</del> &lt;!here&gt;.<br><br>• one<br>\u{a0}\u{a0}\u{a0}• two\
                <blockquote>said<br>so</blockquote><pre><code class=\"language-rust\">if a &lt; b {}</code></pre>\
                See <a href=\"https://e.example/a_b\">https://e.example/a_b</a>.";
    assert_eq!(body["formatted_body"], html);
    assert!(body["body"].as_str().unwrap().starts_with("Plan\n\nUse a_b & x<y> (https://e.example/?a&b), not"));
}

#[test]
fn each_limit_is_used_in_full_and_in_its_own_unit() {
    let first_pieces = |unit: &str| shown_by_all(&unit.repeat(70_000), "plain").map(|pieces| pieces[0].chars().count());
    assert_eq!(first_pieces("a"), [4096, 4000, 2000, 59_954]);
    assert_eq!(first_pieces("😀"), [4096, 2000, 1000, 14_988]);
    assert_eq!(first_pieces("<"), [4096, 1000, 1000, 59_954]);
    assert_eq!(first_pieces("\""), [4096, 4000, 2000, 29_977]);
}

#[test]
fn many_marks_and_long_addresses_still_fit() {
    let link = |length: usize| format!("[a](https://e.example/{}) ", "&".repeat(length));
    for text in ["**a** ".repeat(900), link(730).repeat(30), link(5000), format!("> {}", "a\n".repeat(3000))] {
        for pieces in shown_by_all(&text, "markdown") {
            let words = pieces.concat().replace("https://e.example", "");
            assert_eq!(words.matches('a').count(), text.replace("https://e.example", "").matches('a').count());
        }
    }
}

#[test]
fn every_piece_is_in_the_thread_and_only_the_first_is_a_reply() {
    let fields = |thread: Value, reply_to: Value| json!({"text": "word ".repeat(13_000), "thread": thread, "reply_to": reply_to});
    let pieces = render::<telegram::Telegram>(fields(json!("7"), json!(8))).unwrap();
    assert_eq!(pieces[0]["reply_parameters"], json!({"message_id": 8, "allow_sending_without_reply": true}));
    assert_eq!((&pieces[1]["message_thread_id"], &pieces[1]["reply_parameters"]), (&json!(7), &Value::Null));

    let pieces = render::<slack::Slack>(fields(Value::Null, json!("1.20"))).unwrap();
    assert!(pieces.iter().all(|piece| piece["thread_ts"] == "1.20"));

    let pieces = render::<discord::Discord>(fields(json!(7), json!(8))).unwrap();
    assert_eq!(pieces[0]["message_reference"], json!({"message_id": "8", "fail_if_not_exists": false}));
    assert_eq!(pieces[1]["message_reference"], Value::Null);

    let pieces = render::<matrix::Matrix>(fields(json!("$root"), json!("$last"))).unwrap();
    let relation = |to: &str, falling_back: bool| json!({"rel_type": "m.thread", "event_id": "$root", "is_falling_back": falling_back, "m.in_reply_to": {"event_id": to}});
    assert_eq!(
        [&pieces[0]["m.relates_to"], &pieces[1]["m.relates_to"]],
        [&relation("$last", false), &relation("$root", true)]
    );
}

#[test]
fn an_id_that_the_provider_cannot_take_is_refused_by_name() {
    assert!(render::<telegram::Telegram>(json!({"thread": "general"})).unwrap_err().contains("`thread`"));
    assert!(render::<discord::Discord>(json!({"to": "1/../../users/@me"})).unwrap_err().contains("`to`"));
    assert!(render::<matrix::Matrix>(json!({"to": "#general:chat.example"})).unwrap_err().contains("alias"));
}

fn soup() -> impl Strategy<Value = String> {
    const BITS: &[&str] = &[
        "word",
        " ",
        " ",
        "\n",
        "\n\n",
        "**",
        "*",
        "_",
        "~~",
        "`",
        "``",
        "\n```\n",
        "\n````rs\n",
        "\n> ",
        "\n- ",
        "\n1. ",
        "\n# ",
        "[",
        "](https://e.io/x)",
        "](x)",
        " https://e.io/a_b ",
        "<b>",
        "&lt;",
        "&",
        "\\",
        "|",
        "\n|-|\n",
        "👨‍👩‍👧",
        "日本語。",
        "<!channel>",
        "<@1>",
        "\"",
        "@everyone",
    ];
    let bit = prop_oneof![
        30 => prop::sample::select(BITS).prop_map(String::from),
        1 => (prop::sample::select(BITS), 1..400usize).prop_map(|(bit, times)| format!("{bit}a").repeat(times)),
    ];
    prop::collection::vec(bit, 0..200).prop_map(|bits| bits.concat() + "end")
}

fn ink(pieces: &[String]) -> String {
    pieces.concat().split_whitespace().collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn plain_text_is_shown_as_it_was_written(text in soup()) {
        for pieces in shown_by_all(&text, "plain") {
            prop_assert_eq!(pieces.concat().trim_start().to_owned(), text.trim_start());
        }
    }

    #[test]
    fn every_provider_shows_the_same_characters_of_a_markdown_text(text in soup()) {
        let message = message(&json!({"to": 1, "text": text, "format": "markdown"}));
        let unmarked = payloads(Chat::read(&message).unwrap().render(|piece| Some(piece.text.into())).unwrap());
        for pieces in shown_by_all(&text, "markdown") {
            prop_assert_eq!(ink(&pieces), ink(&unmarked));
        }
    }
}
