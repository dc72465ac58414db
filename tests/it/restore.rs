//! A real `pg_dump`, restored into another cluster.

use crate::rig::*;

async fn restore(from: &Rig, dump: &str, config: &str, server: &Server) -> Rig {
    let rig = Rig::unmigrated(server.servers.clone(), config).await;
    Command::new("pg_restore").args(["--no-owner", "--no-acl", "-d", &rig.url("owner"), dump]).output().await.ok();
    rig.run("migrate").await.ok();
    assert_ne!(from.servers.postgres, rig.servers.postgres);
    rig
}

#[tokio::test]
async fn a_restored_backup_sends_nothing_twice_and_a_move_loses_nothing() {
    let hook = Receiver::start().await;
    let config = hook.destination("crm", "0s");
    let (old, server) = tokio::join!(Rig::new(&config), Server::new("postgres"));
    // More transactions than the new cluster will have seen.
    old.sql("do $$ begin for i in 1..20000 loop perform pg_current_xact_id(); commit; end loop; end $$").await;
    let crm = || effect("crm", json!(1));
    let keys = old
        .enqueue_all([crm(), crm().with("needs_approval", true), crm().with_sql("send_at", "now() + interval '1 day'")])
        .await;
    let due = &keys[0];
    old.sql("select sendonce.begin_turn('t', tenant => 'acme'); insert into sendonce.processes (id, role, name) values (1, 'worker', '')").await;
    let dump = old.file("backup", "").display().to_string();
    Command::new("pg_dump").args(["-Fc", "-f", &dump, &old.url("owner")]).output().await.ok();

    let moved = restore(&old, &dump, &config, &server).await;
    moved.run("doctor").await.fails_with("another cluster");
    assert!(moved.run("restored --nothing-lost").await.ok().contains("Put 0 effects in doubt and set 0 turns aside"));
    let _moved = moved.spawn("run");
    moved.until_state(due, "sent").await;
    moved.run("restored").await.fails_with("stop them all first");

    // The backup does not know of that send.
    let new = restore(&old, &dump, &config, &server).await;
    assert!(new.run("restored").await.ok().contains("Put 1 effect in doubt and set 1 turn aside"));
    new.run("doctor").await.ok();
    assert_eq!(
        new.sql("select state from sendonce.all_effects order by id").await,
        "in_doubt\nawaiting_approval\npending"
    );
    assert_eq!(new.sql("select count(*) from sendonce.processes").await, "0");
    let _new = new.spawn("run");
    let fresh = new.enqueue(crm()).await;
    new.until_state(&fresh, "sent").await;
    assert_eq!(hook.count(due), 1);
    new.run("status --check").await.fails_with("1 in doubt");
    new.run(&format!("resolve {due} --resend")).await.ok();
    new.until_state(due, "sent").await;
}

const BOT_AND_MAIL: &str = "
    [destinations.bot]
    kind = 'telegram'
    token = '1:a'
    url = 'http://127.0.0.1:1'
    [destinations.mail]
    kind = 'smtp'
    url = 'smtp://127.0.0.1:1'
    from = 'a@acme.example'";

fn text() -> Effect {
    effect("bot", json!({"to": "1", "text": "ab"}))
}

/// A text of two pieces, as a backup has it while the first is being sent.
async fn claimed_text(rig: &Rig) -> String {
    let key = rig.enqueue(text()).await;
    let attempt = json!({"names": ["piece 1", "piece 2"], "pieces": ["a", "b"], "parts": [0]});
    rig.sql(&format!("update sendonce.queue set worker = 1, claim = 1, attempt = '{attempt}' where key = '{key}'"))
        .await;
    key
}

#[tokio::test]
async fn a_move_keeps_the_tail_of_a_text_that_was_being_sent() {
    let rig = Rig::new(BOT_AND_MAIL).await;
    let key = claimed_text(&rig).await;
    rig.run("restored --nothing-lost").await.ok();
    rig.command("resolve --seen-in -").stdin(&key).output().await.ok();
    let parts = "select state, parts -> 0 ->> 'state', parts -> 1 ->> 'state' from sendonce.all_effects";
    assert_eq!(rig.sql(parts).await, "pending|sent|pending");
}

#[tokio::test]
async fn after_a_restore_a_log_settles_only_what_it_shows_whole() {
    let rig = Rig::new(BOT_AND_MAIL).await;
    let mail = |to| effect("mail", json!({"to": to, "subject": "Hello", "text": "Hi"}));
    let split = claimed_text(&rig).await;
    let keys =
        rig.enqueue_all([text(), mail(json!("a@example.com, b@example.com")), mail(json!("a@example.com"))]).await;
    assert!(rig.run("restored").await.ok().contains("Tokens revoked"));
    let said = rig.command("resolve --seen-in -").stdin(format!("{split} {}", keys.join(" "))).output().await;
    assert_eq!((said.code, said.stdout.matches("settle it by hand").count()), (Some(1), 3), "{}", said.stdout);
    assert_eq!(rig.sql("select key from sendonce.all_effects where state <> 'in_doubt'").await, keys[2]);

    // A worker must be free to split it.
    rig.run(&format!("resolve {} --resend", keys[0])).await.ok();
    assert_eq!(rig.effect(&keys[0]).await["parts"], Value::Null);
}
