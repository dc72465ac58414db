//! Streamed replies against a real homeserver, while the app and sendonce are killed and the broker forgets.

use std::collections::BTreeMap;

use super::synapse::Synapse;
use crate::rig::*;

/// How many replies the app writes at a time.
const AT_ONCE: usize = 10;

/// An app that streams the replies from `first` on, in the words of this `life`. Every fifth ends with a file.
fn app(rig: &Rig, room: &str, first: usize, replies: usize, life: usize) -> Process {
    let mut script = String::new();
    for from in (first..replies).step_by(AT_ONCE) {
        let each = format!("generate_series({from}, {}) n", from + AT_ONCE - 1);
        let message = |text: &str| format!("jsonb_build_object('to', '{room}', 'text', format('%s: {text}', n))");
        for words in 1..=8 {
            let draft = message(&format!("life {life} says{}", " more".repeat(words)));
            script +=
                &format!("select from {each}, sendonce.stream(n::text, 'reply', 'out', {draft}, 'acme', n::text);");
            script += "select pg_sleep(0.15);\n";
        }
        let file = r#"jsonb_build_object('attachments', jsonb_build_array(jsonb_build_object(
            'filename', n || '.txt', 'content_type', 'text/plain', 'content', 'SGk=')))"#;
        let last =
            format!("{} || case n % 5 when 0 then {file} else '{{}}' end", message(&format!("done in life {life}")));
        script += &format!("select from {each}, sendonce.enqueue(n::text, 'reply', 'out', {last}, 'acme', n::text);\n");
    }
    Command::new("psql").args(["-X", "-v", "ON_ERROR_STOP=1", &rig.url("app")]).stdin(script).spawn()
}

async fn stream_through_kills(replies: usize, kills: usize) {
    let synapse = Synapse::start().await;
    let rig = Rig::new(&synapse.destination(&synapse.url)).await;
    let mut owner = rig.session("owner").await;
    let mut number = async |sql: &str| owner.sql(sql).await.parse::<usize>().unwrap();
    let finished = "select count(*) from sendonce.all_effects where not draft";

    // However slow Synapse is, one draft has been shown before its final text comes.
    let mut sendonce = rig.spawn("run");
    let draft = quote(json!({"to": synapse.room, "text": "Thinking"}));
    rig.sql(&format!("select sendonce.stream('0', 'reply', 'out', {draft}, 'acme', '0')")).await;
    rig.until_sql("select resting from sendonce.streams", "t").await;
    sendonce.terminate().await.ok();

    let mut cut_short = 0;
    for life in 0..kills {
        let mut sendonce = rig.spawn("run");
        // Each life begins again with turns that an earlier one finished.
        let first = number(finished).await.saturating_sub(AT_ONCE);
        let mut app = app(&rig, &synapse.room, first, replies, life);
        let goal = (life + 1) * (replies - AT_ONCE) / kills / AT_ONCE * AT_ONCE;
        let sending = "select count(*) from sendonce.queue where claimed_at > now() - interval '200 ms'";
        until("sends to be under way", async || {
            number(finished).await >= goal && number(sending).await > 0 || !app.is_running()
        })
        .await;
        app.kill();
        sendonce.kill();
        rig.broker.purge("matrix").await;
        cut_short += number(sending).await;
    }
    let _sendonce = rig.spawn("run");
    let first = number(finished).await.saturating_sub(AT_ONCE);
    app(&rig, &synapse.room, first, replies, kills).exit().await.ok();
    rig.until_drained().await;
    assert_eq!(rig.sql("select state, count(*) from sendonce.all_effects group by 1").await, format!("sent|{replies}"));

    // What a client shows: each message with its latest edit.
    let (mut texts, mut files, mut edits) = (BTreeMap::new(), Vec::new(), 0);
    for event in synapse.events().await {
        let content = &event["content"];
        let (id, body) = match &content["m.new_content"] {
            Value::Null => (&event["event_id"], &content["body"]),
            new => (&content["m.relates_to"]["event_id"], &new["body"]),
        };
        match content["msgtype"].as_str() {
            Some("m.text") => {
                edits += usize::from(texts.insert(id.to_string(), body.as_str().unwrap().to_owned()).is_some())
            }
            _ => files.push(body.as_str().unwrap().to_owned()),
        }
    }
    let sorted = |mut lines: Vec<String>| {
        lines.sort();
        lines
    };
    let finals = rig.sql("select message ->> 'text' from sendonce.all_effects").await;
    assert_eq!(sorted(texts.into_values().collect()), sorted(finals.lines().map(String::from).collect()));
    assert_eq!(sorted(files), sorted((0..replies).step_by(5).map(|n| format!("{n}.txt")).collect()));
    assert!(edits > 0, "no draft was shown");
    println!("{replies} replies, {edits} edits, {kills} kills of app and sendonce, {cut_short} sends cut short");
}

#[tokio::test]
async fn streamed_replies_survive_a_kill_of_app_and_worker() {
    stream_through_kills(20, 1).await;
}

#[tokio::test]
#[ignore = "slow: scripts/test --slow"]
async fn two_hundred_streamed_replies_survive_ten_kills_of_app_and_worker() {
    stream_through_kills(200, 10).await;
}
