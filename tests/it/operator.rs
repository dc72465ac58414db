//! Looking at effects and acting on them, with the command.

use sendonce::effect::piece_key;

use crate::rig::*;

const NOBODY: &str = "00000000-0000-8000-8000-000000000000";

async fn install() -> (Receiver, Rig) {
    let hook = Receiver::start().await;
    let rig = Rig::new(&(hook.destination("crm", "0s") + "\n" + &hook.destination("erp", "0s"))).await;
    (hook, rig)
}

fn crm() -> Effect {
    effect("crm", json!({"secret": "plans"}))
}

async fn listed(rig: &Rig, options: &str) -> Vec<String> {
    let rows = rig.run(&format!("list --json {options}")).await.json();
    rows.as_array().unwrap().iter().map(|row| row["key"].as_str().unwrap().into()).collect()
}

/// Ends a waiting effect as if these had become its parts.
async fn end_with(rig: &Rig, key: &str, parts: Value) {
    let change = quote(json!({"parts": parts, "error": "ana@example.com is private"}));
    rig.sql(&format!(
        "select sendonce.settle(jsonb_populate_record(q, {change})) from sendonce.queue q where key = '{key}'"
    ))
    .await;
}

async fn ended(rig: &Rig, effect: Effect, part_state: &str) -> String {
    let key = rig.enqueue(effect).await;
    end_with(rig, &key, json!([{"name": "message", "state": part_state}])).await;
    key
}

#[tokio::test]
async fn every_filter_lists_what_the_view_holds() {
    let (_hook, rig) = install().await;
    for (tenant, destination) in [("acme", "crm"), ("acme", "erp"), ("globex", "crm")] {
        let one = |slot: &str| {
            effect(destination, json!(1)).with("tenant", tenant).with("turn", destination).with("slot", slot)
        };
        for state in ["sent", "failed", "unknown"] {
            ended(&rig, one(state), state).await;
        }
        // So that a destination's effects lie in several blocks of the index, and some beyond it.
        rig.sql("select setval('sendonce.ids', nextval('sendonce.ids') + 5000)").await;
        rig.until_sql("select sendonce.fill_indexes()", "f").await;
        rig.enqueue_all([one("due"), one("held").with("needs_approval", true), one("claimed")]).await;
    }
    rig.sql(
        "update sendonce.queue set claim = 1 where key in (select key from sendonce.ledger where slot = 'claimed')",
    )
    .await;
    let middle = rig.sql("select to_json(created_at) #>> '{}' from sendonce.ledger order by id offset 6 limit 1").await;
    let before = rig.sql("select id from sendonce.ledger order by id offset 16 limit 1").await;
    assert_eq!(rig.sql("select count(distinct block) from sendonce.destination_index").await, "2");

    let (mut owner, mut app) = (rig.session("owner").await, rig.session("app").await);
    app.sql("set sendonce.tenant = acme").await;
    let states = ["", "pending", "sending", "awaiting_approval", "sent", "failed", "in_doubt", "expired"];
    for combination in 0..states.len() * 32 {
        let pick = |bit: usize, value: &str| if combination >> bit & 1 == 1 { quote(value) } else { "null".into() };
        let state = format!("nullif('{}', '')", states[combination / 32]);
        let [tenant, destination, turn, since, until] =
            [pick(0, "acme"), pick(1, "crm"), pick(2, "erp"), pick(3, &middle), pick(4, &middle)];
        let arguments = format!("{tenant}, {state}, {destination}, {turn}, null, {since}, {until}, {before}, 5");
        let holds = format!(
            "false is distinct from (id < {before} and tenant = {tenant} and state = {state}
                 and destination = {destination} and turn = {turn} and created_at >= {since} and created_at < {until})
             order by id desc limit 5"
        );
        for (session, find, view) in [(&mut owner, "find_for", "all_effects"), (&mut app, "find", "effects")] {
            let found = session.sql(&format!("select id from sendonce.{find}({arguments})")).await;
            assert_eq!(
                found,
                session.sql(&format!("select id from sendonce.{view} where {holds}")).await,
                "{find}({arguments})"
            );
        }
    }
    assert_eq!(
        app.sql("select id from sendonce.find('globex', null, null, null, null, null, null, null, 9)").await,
        ""
    );
    assert_eq!(listed(&rig, "--state failed --tenant acme --since 1h").await.len(), 2);
    assert_eq!(listed(&rig, "--until 1h").await.len(), 0);
    assert!(rig.run("list -L 3").await.stderr.contains("newest 3"));
    rig.run("list --since yesterday").await.fails_with("a duration such as 2h");
    rig.run("list --state lost").await.fails_with("in_doubt");
}

#[tokio::test]
async fn actions_say_what_they_did_and_what_they_skipped() {
    let (hook, rig) = install().await;
    let (failed, doubt) = (ended(&rig, crm(), "failed").await, ended(&rig, crm(), "unknown").await);
    let held = rig.enqueue(crm().with("needs_approval", true)).await;
    let theirs =
        rig.enqueue_all([crm(), crm().with("needs_approval", true)].map(|it| it.with("tenant", "globex"))).await;

    let output = rig.run(&format!("retry {failed} {doubt} {NOBODY}")).await;
    output.fails_with(&format!("skipped {doubt}: it is in_doubt"));
    output.fails_with("there is no such effect");
    output.fails_with("Retrying 1 effect.");
    rig.run("cancel --yes").await.fails_with("give keys, or a filter");
    rig.run(&format!("cancel {held} --tenant globex")).await.fails_with("cannot be used with");
    rig.run("cancel --tenant globex").await.fails_with("this would cancel 2 effects: add --yes");
    rig.run("cancel --tenant globex --yes").await.ok();
    let approved = rig.run(&format!("approve {held} --by ana --json")).await.json();
    assert_eq!(approved, json!({"done": [{"key": held, "state": "pending"}], "skipped": []}));
    rig.run(&format!("resolve {doubt}")).await.fails_with("--resend");
    rig.run(&format!("resolve {doubt} --dismiss")).await.ok();

    let _sendonce = rig.spawn("run");
    rig.until_drained().await;
    assert_eq!([&failed, &held, &doubt, &theirs[0], &theirs[1]].map(|key| hook.count(key)), [1, 1, 0, 0, 0]);
    let shown = rig.run(&format!("show {held} --json")).await.json();
    assert_eq!((&shown["message"]["secret"], &shown["timeline"][0]["actor"]), (&json!("plans"), &json!("ana")));
    rig.run(&format!("show {NOBODY}")).await.fails_with("there is no effect");

    let counts = json!({"awaiting_approval": 0, "pending": 0, "sending": 0, "sent": 2, "in_doubt": 0, "failed": 0,
                        "cancelled": 2, "expired": 0, "dismissed": 1});
    assert_eq!(rig.run("status --check --json").await.json()["counts"], counts);
    rig.sql("select sendonce.tally('0')").await;
    let status = rig.run("status --json").await.json();
    assert_eq!(status["counts"], counts);
    assert_eq!(status["throughput"].as_array().unwrap().iter().map(|it| it["sent"].as_i64().unwrap()).sum::<i64>(), 2);
}

#[tokio::test]
async fn status_says_why_a_destination_waits() {
    let (hook, rig) = install().await;
    let why = async || rig.run("status --json").await.json()["destinations"][0]["why"].clone();
    rig.enqueue(crm().with_sql("send_at", "now() + interval '1 day'")).await;
    assert_eq!(why().await, "scheduled");
    let key = rig.enqueue(crm()).await;
    rig.run("status --check").await.fails_with("problem: no relay is running");

    rig.sql("insert into sendonce.processes (id, role, name, seen_at) values (1, 'relay', '', now() + '1 hour')").await;
    assert_eq!(why().await, "no_worker");
    rig.sql("insert into sendonce.processes (id, role, name, seen_at) values (2, 'worker', '', now() + '1 hour')")
        .await;
    rig.sql("update sendonce.ledger set created_at = created_at - interval '10 minutes'").await;
    rig.run("status --check").await.fails_with("nothing has moved for 10m");
    rig.run("status --check --tenant globex").await.ok();
    rig.sql("delete from sendonce.processes").await;

    hook.answer(|_| Reply::status(401));
    let _sendonce = rig.spawn("run");
    until_eq("the destination to be down", "down", why).await;
    rig.run("status --check").await.fails_with("HTTP 401");
    rig.run("pause crm --tenant acme").await.fails_with("of its own");
    rig.run("pause crm").await.ok();
    assert_eq!(why().await, "paused");
    rig.until_sql("select count(claim) from sendonce.queue", "0").await;
    hook.answer(|_| Reply::status(200));
    rig.run("resume crm").await.ok();
    rig.until_state(&key, "sent").await;
    assert_eq!(rig.sql("select paused_for > '0', strikes from sendonce.destinations where name = 'crm'").await, "t|0");
    rig.run("status --check").await.ok();
}

#[tokio::test]
async fn a_long_queue_is_counted_now_and_then_and_status_says_when() {
    let (_hook, rig) = install().await;
    rig.sql(
        "insert into sendonce.queue (id, key, destination, size, bulk, tenant, due_at)
         select -n, gen_random_uuid(), 1, 1, false, 'acme', 'infinity' from generate_series(1, 20001) n",
    )
    .await;
    assert!(rig.run("status").await.ok().contains("as counted"));
    assert_eq!(rig.run("status --json").await.json()["counts"]["awaiting_approval"], 20001);
    rig.sql("delete from sendonce.queue where id < -5").await;
    let status = rig.run("status --json").await.json();
    assert_eq!((&status["counts"]["awaiting_approval"], &status["counted_at"]), (&json!(5), &Value::Null));
}

#[tokio::test]
async fn a_restricted_role_learns_nothing_of_other_tenants_from_status() {
    let (_hook, rig) = install().await;
    rig.enqueue_all([crm(), crm().with("tenant", "globex"), crm().with("tenant", "globex")]).await;
    rig.sql("update sendonce.destinations set error = 'bob@globex.example is unknown'").await;
    let mut app = rig.session("app").await;
    for (call, pending) in [("status('public')", 3), ("status() from sendonce.set_tenant('acme')", 1)] {
        let text = app.sql(&format!("select sendonce.{call}")).await;
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap()["counts"]["pending"], pending);
        assert!(!text.contains("globex"), "{text}");
    }
    assert!(app.error("select sendonce.status('operator', 'guess')").await.contains("may not see"));
    let bound = rig.create_role("bound").await;
    rig.run(&format!("grant {bound} --tenant acme")).await.ok();
    assert!(rig.session("bound").await.error("select sendonce.status('public')").await.contains("may not see"));
}

#[tokio::test]
async fn a_log_settles_only_what_it_proves() {
    let (_hook, rig) = install().await;
    let [dashed, bare, absent, piece, early_piece, second_try] =
        rig.enqueue_all([(); 6].map(|()| crm())).await.try_into().unwrap();
    for key in [&dashed, &bare, &absent] {
        end_with(&rig, key, json!([{"name": "message", "state": "unknown"}])).await;
    }
    for (key, name) in [(&piece, "piece"), (&early_piece, "piece"), (&second_try, "recipient")] {
        let parts =
            json!([{"name": format!("{name} 1"), "state": "sent"}, {"name": format!("{name} 2"), "state": "unknown"}]);
        end_with(&rig, key, parts).await;
    }
    let log = format!(
        "message-id=<{dashed}@acme.example>\n{}id-{} {} {early_piece} {second_try} {}",
        "\0".repeat(65_470),
        bare.replace('-', "").to_uppercase(),
        piece_key(piece.parse().unwrap(), 1),
        &absent[..35],
    );
    rig.command("resolve --seen-in - --tenant globex").stdin(&log).output().await.ok();
    assert_eq!(listed(&rig, "--state in_doubt").await.len(), 6);
    rig.file("mail.log", &log);
    let said = rig.run("resolve --seen-in mail.log").await;
    assert!(said.code == Some(1) && said.stdout.contains("Marked 3 effects as sent"), "{}", said.stdout);
    assert_eq!(listed(&rig, "--state in_doubt").await, [second_try, early_piece, absent]);
    rig.command("resolve --seen-in -").stdin(b"\x1f\x8b\x08").output().await.fails_with("zcat");
    rig.run("resolve --seen-in missing.log").await.fails_with("missing.log");
}

#[tokio::test]
async fn erase_keeps_keys_and_says_what_it_left() {
    let (_hook, rig) = install().await;
    let first = crm().with("lane", "ana@example.com");
    let key = ended(&rig, first.clone(), "failed").await;
    let kept = [
        ended(&rig, crm(), "unknown").await,
        rig.enqueue(crm()).await,
        ended(&rig, crm().with("tenant", "globex"), "failed").await,
    ];
    rig.sql("select sendonce.begin_turn('t', '\"private\"', tenant => 'acme')").await;
    rig.sql("select sendonce.enqueue('t', n::text, 'erp', '1', tenant => 'acme') from generate_series(1, 1100) n")
        .await;
    rig.run("cancel --destination erp --yes").await.ok();

    let said = rig.run("erase --tenant acme").await.ok();
    for words in ["Erased 1101 effects and 1 turn", "Left 1 in doubt", "Left 1 unfinished"] {
        assert!(said.contains(words), "{said}");
    }
    let shown = rig.run(&format!("show {key} --json")).await.ok();
    assert!(!shown.contains("plans") && !shown.contains("ana@"), "{shown}");
    for key in kept {
        assert_eq!(rig.effect(&key).await["message"]["secret"], "plans");
    }
    assert_eq!(rig.sql(&format!("select outcome from {first}")).await, "replayed");
    rig.run(&format!("retry {key}")).await.fails_with("erased");
}

#[tokio::test]
async fn output_is_harmless_in_a_terminal_and_in_a_closed_pipe() {
    let (_hook, rig) = install().await;
    let nasty = "a\u{1b}[2J\u{9b}\r\u{202e}b";
    let key = rig.enqueue(effect("crm", json!(nasty)).with("turn", nasty).with("tenant", nasty)).await;
    for words in ["list", "list --json", "status --json", &format!("show {key}"), &format!("show {key} --json")] {
        let text = rig.run(words).await.ok();
        assert!(text.contains("[2J") && !text.contains(['\u{1b}', '\u{9b}', '\r', '\u{202e}']), "{words}: {text:?}");
    }
    assert_eq!(rig.run("list --json").await.json()[0]["turn"], nasty);

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut completions = std::process::Command::new(env!("CARGO_BIN_EXE_sendonce"));
    assert!(completions.args(["completions", "bash"]).stdout(writer).status().unwrap().success());
    assert!(rig.run("completions zsh --config missing.toml").await.ok().contains("--seen-in"));
}

#[tokio::test]
async fn what_cannot_be_sent_again_is_left_as_it_is() {
    let (hook, rig) = install().await;
    let mut cases = Vec::new();
    for (command, part, state) in [("retry", "failed", "failed"), ("resolve --resend", "unknown", "in_doubt")] {
        let expired = ended(&rig, crm().with_sql("expires_at", "now()"), part).await;
        let removed = ended(&rig, effect("erp", json!(1)), part).await;
        cases.extend([(command, expired, "it has expired", state), (command, removed, "was removed", state)]);
    }
    rig.configure(&hook.destination("crm", "0s"));
    rig.run("destination remove erp").await.ok();
    for (command, key, reason, state) in cases {
        rig.run(&format!("{command} {key}")).await.fails_with(reason);
        assert_eq!(rig.effect(&key).await["state"], state);
    }
}

#[tokio::test]
async fn a_retrying_effect_excuses_only_its_own_lane_from_moving() {
    let (_hook, rig) = install().await;
    let keys = rig.enqueue_all([crm().with("lane", "a"), crm().with("lane", "a")]).await;
    let age = "update sendonce.ledger set created_at = now() - interval '10 minutes'";
    rig.sql(&format!(
        "{age}; update sendonce.queue set attempts = 1, txid = null, due_at = now() + '1 hour' where key = '{}';
         insert into sendonce.processes (id, role, name, seen_at)
         values (1, 'relay', '', now() + '1 hour'), (2, 'worker', '', now() + '1 hour')",
        keys[0]
    ))
    .await;
    rig.enqueue(crm().with("lane", "b")).await;
    rig.run("status --check").await.ok();
    rig.sql(age).await;
    rig.run("status --check").await.fails_with("nothing has moved for 10m");
    rig.run("status --check --tenant globex").await.ok();
}
