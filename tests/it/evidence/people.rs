//! Search and erasure by person, and what retention leaves.

use super::*;

const INDEXED: &str = "select count(*) from sendonce.recipient_index";

async fn found(rig: &Rig, filter: &str) -> Vec<String> {
    let effects = rig.run(&format!("list --json {filter}")).await.json();
    effects.as_array().unwrap().iter().rev().map(|effect| effect["key"].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn a_person_is_found_before_and_after_the_index_has_reached_their_messages() {
    let hook = Receiver::start().await;
    let chat = "[destinations.chat]\nkind = 'telegram'\ntoken = '1:a'\nurl = 'http://127.0.0.1:1'\n";
    let rig =
        Rig::new(&format!("{}{chat}{}", Sink::with(&[]).await.destination("mail"), hook.destination("crm", "0s")))
            .await;
    let large = json!({"cc": "\"a\\\"], \" <bo@example.com>", "to": ["ana@example.com"], "text": "x".repeat(99_999)});
    let effects = [
        mail_to("Ana García <ANA@example.com>"),
        effect("mail", json!({"to": "cy@example.com", "bcc": ["ana@example.com", "Ana@example.com"]})),
        effect("mail", large),
        mail_to("bo@example.com, ana@example.com"),
        mail_to("ana@example.com").with("tenant", "globex"),
        effect("chat", json!({"to": -100_123, "text": "Hi"})),
        mail_to("\"ana@example.com\" <banana@example.com>"),
        effect("crm", json!({"to": "ana@example.com"})),
        effect("mail", json!(7)),
    ];
    let keys = rig.enqueue_all(effects.map(|effect| effect.with("needs_approval", true))).await;
    let mut relay = None;
    for indexed in ["0", "10"] {
        rig.until_sql(INDEXED, indexed).await;
        assert_eq!(found(&rig, "--to ana@Example.com --tenant acme").await, keys[..4]);
        assert_eq!(found(&rig, "--to ana@example.com --state awaiting_approval --destination mail").await, keys[..5]);
        assert_eq!(found(&rig, "--to ana@example.com --limit 2").await, keys[3..5]);
        assert_eq!(found(&rig, "--to -100123").await, keys[5..6]);
        assert_eq!(found(&rig, "--to ana@example.com --state sent").await, [""; 0]);
        relay.get_or_insert_with(|| rig.spawn("relay"));
    }
}

#[tokio::test]
async fn the_index_does_not_pass_an_effect_that_has_yet_to_commit() {
    let rig = Rig::new(&Sink::with(&[]).await.destination("mail")).await;
    let mut slow = rig.session("app").await;
    slow.sql(&format!("begin; select from {}", mail_to("ana@example.com"))).await;
    rig.enqueue(mail_to("ana@example.com")).await;
    for _ in 0..3 {
        rig.sql("select sendonce.fill_indexes()").await;
    }
    assert_eq!(rig.sql(INDEXED).await, "0");
    slow.sql("commit").await;
    rig.sql("select sendonce.fill_indexes()").await;
    assert_eq!(rig.sql(INDEXED).await, "2");
}

/// Ana's address gets into parts, an error, a lane, events, deliveries, a suppression and reports.
async fn with_traces_of_ana() -> (Rig, String, Process, (Postfix, Receiver)) {
    let refusal = "smtpd_recipient_restrictions = check_recipient_access inline:{ana@gone.example=REJECT}";
    let (postfix, hook) = (Postfix::with(refusal).await, Receiver::start().await);
    let rig = Rig::new(&(postfix.destination("mail") + &hook.destination("app", "1h"))).await;
    let sendonce = rig.spawn("run");
    let mail = mail_to(json!(["ana@example.com", "ana@gone.example"])).with("lane", "ana@example.com");
    let key = rig.enqueue(mail.with("report_to", "app").with("turn", "t")).await;
    rig.until_state(&key, "failed").await;
    record(&rig, &key, "ana@example.com", "bounced").await;
    rig.until_drained().await;
    rig.until_sql(INDEXED, "2").await;
    assert_eq!(tables_with(&rig, "ana@").await, "delivery_log events ledger outcomes suppressed");
    (rig, key, sendonce, (postfix, hook))
}

#[tokio::test]
async fn after_erasure_the_address_is_nowhere_and_still_suppressed() {
    let (rig, key, _sendonce, _servers) = with_traces_of_ana().await;
    as_acme(&rig, "select sendonce.remember('t', 'to', '\"ana@example.com\"')").await;
    let waiting = rig.enqueue(mail_to("ana@example.com").with("needs_approval", true)).await;
    let others = [mail_to("bo@example.com"), mail_to("ana@example.com").with("tenant", "globex")];
    rig.enqueue_all(others).await;
    rig.until_drained().await;

    let said = rig.run("erase --tenant acme --to ANA@example.com").await.ok();
    assert!(said.contains("Erased 1 effect.") && said.contains("Left 1 unfinished"), "{said}");
    rig.run(&format!("cancel {waiting}")).await.ok();
    rig.until_sql("select count(message) from sendonce.all_effects", "2").await;
    rig.run("erase --tenant globex --to ana@example.com").await.ok();
    assert_eq!(record(&rig, &key, "ana@example.com", "bounced").await, "f");
    assert_eq!(record(&rig, &key, "ana@example.com", "complained").await, "t");
    assert_eq!(tables_with(&rig, "ana@").await, "");
    rig.until_sql(INDEXED, "1").await;
    assert_eq!(as_acme(&rig, "select sendonce.unsuppress('ana@example.com')").await, "t");
}

#[tokio::test]
async fn retention_leaves_no_address() {
    let (rig, key, _sendonce, _servers) = with_traces_of_ana().await;
    rig.sql("update sendonce.outcomes set finished_at = now() - interval '31 days'").await;
    until_eq("the erasure", "", async || tables_with(&rig, "ana@").await).await;
    assert_eq!(rig.sql(&format!("{INDEXED}; {}", deliveries_of(&key))).await, "0\nbounced");
    assert_eq!(as_acme(&rig, "select reason from sendonce.suppressions").await, "bounced");
}

#[tokio::test]
async fn retention_takes_a_later_report_along_with_its_effect() {
    let (rig, _key, _sendonce, _servers) = with_traces_of_ana().await;
    rig.sql("update sendonce.outcomes set finished_at = now() - interval '31 days' where state = 'failed'").await;
    until_eq("the erasure", "", async || tables_with(&rig, "ana@").await).await;
}

#[tokio::test]
async fn retention_takes_the_last_errors_that_quote_the_address() {
    let postfix = Postfix::with("smtpd_recipient_restrictions = reject").await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let _sendonce = rig.spawn("run");
    let key = rig.enqueue(mail_to("Ana@example.com")).await;
    rig.until_state(&key, "failed").await;
    assert_eq!(tables_with(&rig, "ana@").await, "breakers destinations events ledger outcomes");
    rig.sql("update sendonce.outcomes set finished_at = now() - interval '31 days'").await;
    until_eq("the erasure", "", async || tables_with(&rig, "ana@").await).await;
}

#[tokio::test]
async fn a_stream_leaves_no_chat_id_though_its_final_text_is_cancelled() {
    let telegram = Receiver::start().await;
    telegram.answer(|_| {
        Reply::status(200).body(json!({"ok": true, "result": {"message_id": 7, "chat": {"id": 987_654_321}}}))
    });
    let rig =
        Rig::new(&format!("[destinations.chat]\nkind = 'telegram'\ntoken = '1:a'\nurl = '{}'", telegram.url)).await;
    let _sendonce = rig.spawn("run");
    let reply = r#"'t', 'reply', 'chat', '{"to": 987654321, "text": "Hi"}'"#;
    as_acme(&rig, &format!("select sendonce.stream({reply})")).await;
    rig.until_sql(&format!("select resting, ({INDEXED}) from sendonce.streams"), "t|1").await;
    as_acme(&rig, &format!("select sendonce.cancel(key) from sendonce.enqueue({reply})")).await;
    rig.until_sql("select count(*) from sendonce.streams", "0").await;

    let said = rig.run("erase --tenant acme --to 987654321").await.ok();
    assert!(said.contains("Erased 1 effect.") && !said.contains("Left"), "{said}");
    assert_eq!(tables_with(&rig, "987654321").await, "");
    assert_eq!(rig.sql(INDEXED).await, "0");
}

#[tokio::test]
async fn what_the_first_release_left_of_an_erased_chat_message_is_erased_too() {
    let rig = Rig::new("[destinations.chat]\nkind = 'telegram'\ntoken = '1:a'").await;
    let key = rig.enqueue(effect("chat", json!({"to": 987_654_321, "text": "Hi"}))).await;
    rig.run(&format!("cancel {key}")).await.ok();
    rig.sql(
        r#"update sendonce.ledger set message = null;
           update sendonce.outcomes set erased = true, logged = false, receipt = '{"id": 7, "chat": 987654321}'"#,
    )
    .await;
    assert_eq!(tables_with(&rig, "987654321").await, "ledger outcomes");
    rig.run("erase --tenant acme --to 987654321").await.ok();
    assert_eq!(tables_with(&rig, "987654321").await, "");
    assert_eq!(rig.effect(&key).await["receipt"], json!({"id": 7}));
}

#[tokio::test]
async fn a_phone_number_is_one_person_however_it_is_spelled() {
    let rig = Rig::new("[destinations.chat]\nkind = 'telegram'\ntoken = '1:a'\ndry_run = true").await;
    let spellings = [
        "+15550100199",
        "15550100199",
        "+1 (555) 010-0199",
        "001 555.010.0199",
        "\u{202a}+1\u{a0}555\u{2011}0100199\u{202c}",
    ];
    let to = |to: &str| effect("chat", json!({"to": to, "text": "Hi"}));
    let keys = rig.enqueue_all(spellings.into_iter().chain(["-15550100199", "+155501001990"]).map(to)).await;
    let mut sendonce = None;
    for indexed in ["0", "7"] {
        rig.until_sql(INDEXED, indexed).await;
        for spelling in [spellings[0], spellings[1], spellings[4].replace('\u{a0}', "").as_str()] {
            assert_eq!(found(&rig, &format!("--to {spelling}")).await, keys[..5]);
        }
        sendonce.get_or_insert_with(|| rig.spawn("run"));
    }
    rig.until_drained().await;

    record(&rig, &keys[0], "1 555 010 0199", "bounced").await;
    assert_eq!(rig.sql(&deliveries_of(&keys[0])).await, "+15550100199 bounced");
    let refused = rig.until_state(&rig.enqueue(to(spellings[2])).await, "failed").await;
    assert!(refused["error"].as_str().unwrap().contains("suppressed"), "{refused}");
    rig.sql("update sendonce.destinations set error = 'no route to +1 555 0100199'").await;

    assert!(rig.run("erase --tenant acme --to 1-555-010-0199").await.ok().contains("Erased 6 effects."));
    assert_eq!(rig.sql("select count(message) from sendonce.all_effects").await, "2");
    assert_eq!(tables_with(&rig, "+1 ").await, "");
    assert_eq!(as_acme(&rig, "select address is null from sendonce.suppressions").await, "t");
    assert_eq!(as_acme(&rig, "select sendonce.unsuppress('15550100199')").await, "t");
}

#[tokio::test]
async fn erasure_takes_both_spellings_of_a_domain_that_is_not_ascii() {
    let rig = Rig::new(&Sink::with(&[]).await.destination("mail")).await;
    let spellings = ["ana@bücher.example", "ana@xn--bcher-kva.example"];
    for spelling in spellings {
        rig.enqueue_all(spellings.map(mail_to)).await;
        rig.run("cancel --tenant acme --yes").await.ok();
        assert!(rig.run(&format!("erase --tenant acme --to {spelling}")).await.ok().contains("Erased 2 effects."));
        assert_eq!(tables_with(&rig, "ana@").await, "");
    }
}
