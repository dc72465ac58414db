//! The commands `enqueue`, `retry` and `resolve`.

use crate::rig::*;

const KEY: &str = "4908b0be-a592-8478-94be-01268e3291bd";
const ENQUEUE: &str = "enqueue --tenant acme --turn turn-42 --slot reply --destination crm --message";

async fn install() -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::new(&hook.destination("crm", "0s")).await, hook)
}

/// Has each tenant's effect answered with its status, and stops sendonce. From then on the receiver answers 200.
async fn ended<const N: usize>(effects: [(&str, u16); N]) -> (Rig, Receiver, [String; N]) {
    let (rig, hook) = install().await;
    hook.answer(|request| Reply::status(request.json().as_u64().unwrap() as u16));
    let keys =
        rig.enqueue_all(effects.map(|(tenant, status)| effect("crm", json!(status)).with("tenant", tenant))).await;
    let mut sendonce = rig.spawn("run");
    rig.until_drained().await;
    sendonce.terminate().await.ok();
    hook.script([]);
    (rig, hook, keys.try_into().unwrap())
}

async fn states(rig: &Rig, keys: &[String]) -> String {
    let keys = quote(format!("{{{}}}", keys.join(",")));
    rig.sql(&format!(
        "select string_agg(state, ' ' order by array_position({keys}::uuid[], key)) from sendonce.all_effects"
    ))
    .await
}

fn line(tenant: &str, turn: &str) -> String {
    format!("{}\n", json!({"tenant": tenant, "turn": turn, "slot": "reply", "destination": "crm", "message": {"n": 1}}))
}

#[tokio::test]
async fn enqueue_prints_the_key_and_outcome_and_needs_only_the_restricted_url() {
    let (rig, _hook) = install().await;
    for (message, outcome) in [("[1]", "created"), ("[1]", "replayed"), ("[2]", "differs")] {
        let command = rig.command(ENQUEUE).args([message]).unset("SENDONCE_DATABASE_URL").unset("SENDONCE_AMQP_URL");
        let printed = command.output().await.ok();
        assert!(printed.contains(KEY) && printed.contains(outcome), "{printed}");
    }
    assert_eq!(rig.effect(KEY).await["message"], json!([1]));
}

#[tokio::test]
async fn enqueue_names_what_is_wrong() {
    let (rig, _hook) = install().await;
    rig.run(&format!("{ENQUEUE} {{oops")).await.fails_with("--message");
    rig.run(&format!("{ENQUEUE} {{}}").replace("crm", "nowhere")).await.fails_with("unknown destination \"nowhere\"");
    rig.run("enqueue --tenant acme").await.fails_with("--turn");
    rig.run("enqueue --file missing.jsonl").await.fails_with("missing.jsonl");
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "0");
}

#[tokio::test]
async fn enqueue_reads_json_lines_and_may_be_repeated() {
    let (rig, _hook) = install().await;
    rig.file("effects.jsonl", [line("acme", "turn-42"), "\n".into(), line("globex", "it's")].concat());
    for outcome in ["created", "replayed"] {
        let output = rig.run("enqueue --file effects.jsonl").await;
        output.ok();
        assert!(output.text().contains(outcome), "{output:?}");
        assert_eq!(
            rig.sql("select tenant, turn from sendonce.all_effects order by 1").await,
            "acme|turn-42\nglobex|it's"
        );
    }
}

#[tokio::test]
async fn a_bad_line_is_named_by_its_number() {
    let (rig, _hook) = install().await;
    let good = line("acme", "second");
    for (bad, cause) in
        [("{oops".into(), "key"), (good.replace("slot", "slto"), "slto"), (good.replace("crm", "nowhere"), "nowhere")]
    {
        rig.file("effects.jsonl", [line("acme", "first"), "\n".into(), bad].concat());
        let output = rig.run("enqueue --file effects.jsonl").await;
        output.fails_with("line 3");
        output.fails_with(cause);
    }
}

#[tokio::test]
async fn retry_sends_only_what_failed_and_says_what_it_skipped() {
    let (rig, hook, keys) = ended([("acme", 422), ("acme", 502), ("acme", 200)]).await;
    let printed = rig.run(&format!("retry {}", keys.join(" "))).await.text();
    assert!(printed.contains("skipped") && printed.contains("in_doubt"), "{printed}");
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    assert_eq!(states(&rig, &keys).await, "sent in_doubt sent");
    assert_eq!(keys.map(|key| hook.count(&key)), [2, 1, 1]);
}

#[tokio::test]
async fn a_filter_acts_only_with_yes_and_only_on_its_matches() {
    let (rig, _hook, keys) = ended([("acme", 422), ("globex", 422), ("acme", 502), ("globex", 502)]).await;
    for words in ["retry --state failed --tenant acme", "resolve --dismiss --tenant globex"] {
        let before = states(&rig, &keys).await;
        assert!(rig.run(words).await.text().contains("--yes"));
        assert_eq!(states(&rig, &keys).await, before);
        rig.run(&format!("{words} --yes")).await.ok();
    }
    assert_eq!(states(&rig, &keys).await, "pending failed in_doubt dismissed");
}

#[tokio::test]
async fn resolve_settles_a_doubt_in_one_of_three_ways_and_is_logged() {
    let (rig, hook, keys) = ended([("acme", 502); 3]).await;
    for (key, way) in keys.iter().zip(["--sent", "--resend", "--dismiss"]) {
        rig.run(&format!("resolve {key} {way}")).await.ok();
    }
    assert_eq!(states(&rig, &keys).await, "sent pending dismissed");
    let log = "set sendonce.tenant = 'acme'; select event from sendonce.attempts where actor is not null order by at";
    assert_eq!(rig.sql(log).await, "resolve_sent\nresolve_resend\nresolve_dismiss");
    let _sendonce = rig.spawn("run");
    rig.until_state(&keys[1], "sent").await;
    assert_eq!(keys.map(|key| hook.count(&key)), [1, 2, 1]);
}

#[tokio::test]
async fn resolve_touches_nothing_that_is_not_in_doubt_unless_told_to_dismiss_a_failure() {
    let (rig, _hook, keys) = ended([("acme", 200), ("acme", 422), ("acme", 502)]).await;
    for way in ["--sent", "--resend"] {
        assert!(rig.run(&format!("resolve {} {} {way}", keys[0], keys[1])).await.text().contains("skipped"));
    }
    rig.run(&format!("resolve {}", keys[2])).await.fails_with("--resend");
    rig.run(&format!("resolve {} --sent --resend", keys[2])).await.fails_with("--resend");
    rig.run(&format!("resolve {KEY} --sent")).await.fails_with(KEY);
    assert_eq!(states(&rig, &keys).await, "sent failed in_doubt");

    rig.run("resolve --dismiss --tenant acme --yes").await.ok();
    assert_eq!(states(&rig, &keys).await, "sent failed dismissed");
    rig.run(&format!("resolve {} {} --dismiss", keys[0], keys[1])).await.fails_with("skipped");
    assert_eq!(states(&rig, &keys).await, "sent dismissed dismissed");
}

#[tokio::test]
async fn listen_takes_a_host_name() {
    let rig = Rig::new("").await;
    rig.spawn("serve --listen localhost:0").until_logged("listening on ").await;
    rig.run("serve --listen localhost").await.fails_with("--listen");
}
