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
    moved.run("doctor").await.fails_with("2 effects and 1 turns are held");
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
    let _new = new.spawn("run");
    let fresh = new.enqueue(crm()).await;
    new.until_state(&fresh, "sent").await;
    assert_eq!(hook.count(due), 1);
    new.run("status --check").await.fails_with("1 in doubt");
    new.run(&format!("resolve {due} --resend")).await.ok();
    new.until_state(due, "sent").await;
}

#[tokio::test]
async fn a_copy_that_nobody_declares_holds_the_old_and_sends_the_new() {
    let hook = Receiver::start().await;
    let config = hook.destination("crm", "0s");
    let original = Rig::new(&config).await;
    let crm = || effect("crm", json!(1)).with("lane", "ana");
    let mut old = original.enqueue_many(50, crm().with_sql("expires_at", "now() + '1 hour'")).await;
    old.push(original.enqueue(crm().with("send_at", "2200-01-01Z")).await);
    let begin = |turn| format!("select status from sendonce.begin_turn('{turn}', lease => '1 ms', tenant => 'acme')");
    original.sql(&begin("old")).await;

    for options in [None, Some(""), Some("--single-transaction")] {
        let copy = Rig::unmigrated(Servers::shared(), &config).await;
        if let Some(options) = options {
            let pipe = format!("pg_dump -Fc \"$0\" | pg_restore --no-owner --no-acl {options} -d \"$1\"");
            Command::new("sh").args(["-c", &pipe, &original.url("owner"), &copy.url("owner")]).output().await.ok();
        } else {
            let (mut admin, name) = (Session::open(&copy.servers.postgres).await, &copy.name);
            admin.sql(&format!("drop database {name}")).await;
            admin.sql(&format!("create database {name} template {}", original.name)).await;
            admin.sql(&format!("grant {} to {}", original.role("owner"), copy.role("owner"))).await;
        }
        // An app gets there first.
        let early = copy.sql(&format!("select key from {}", crm())).await;
        copy.sql(&begin("new")).await;
        assert_eq!(copy.sql("select turn from sendonce.recover_turns()").await, "new");
        copy.run("status --check").await.fails_with("sendonce restored");

        let _sendonce = copy.command("run --listen 127.0.0.1:0").unset("SENDONCE_APP_DATABASE_URL").spawn();
        copy.until_state(&early, "sent").await;
        copy.run("status --check").await.fails_with("effects 51, turns 1");
        assert_eq!(copy.sql(&begin("old")).await, "running");
        assert!(copy.run("restored").await.ok().contains("Put 50 effects in doubt and set 1 turn aside"));
        assert_eq!(copy.effect(&old[50]).await["next_attempt_at"], "2200-01-01T00:00:00+00:00");
        copy.until_state(&copy.sql(&format!("select key from {}", crm())).await, "sent").await;
    }
    assert!(old.iter().all(|key| hook.count(key) == 0));
}

#[tokio::test]
async fn a_process_that_lives_through_a_restore_sends_nothing_twice() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let (url, dump) = (rig.url("owner"), rig.file("backup", "").display().to_string());
    let restore = async |options: &[&str]| {
        Command::new("pg_restore").args(["-d", &url, &dump]).args(options).output().await.ok();
    };
    let sendonce = rig.spawn("run");
    for is_in_place in [false, true] {
        rig.send_one("crm").await;
        rig.run("pause crm").await.ok();
        let keys = rig.enqueue_many(5, effect("crm", json!(1))).await;
        Command::new("pg_dump").args(["-Fc", "-f", &dump, &url]).output().await.ok();
        rig.run("resume crm").await.ok();
        rig.until_drained().await;

        if is_in_place {
            // Every id stays the same, and no connection breaks.
            let rows = Command::new("pg_restore").args(["--data-only", "-f", "-", &dump]).output().await.ok();
            let empty = "select string_agg(format('delete from sendonce.%I;', tablename), '') from pg_tables
                         where schemaname = 'sendonce'";
            let script = format!("set session_replication_role = replica; {}\n{rows}", rig.sql(empty).await);
            let psql = || Command::new("psql").args(["-X1", "--set=ON_ERROR_STOP=1", rig.superuser_url().as_str()]);
            until("the rows to be put back", async || psql().stdin(&script).output().await.code == Some(0)).await;
        } else {
            let mut owner = rig.session("owner").await;
            until("the schema to go", async || owner.try_sql("drop schema sendonce cascade").await.is_ok()).await;
            restore(&["--section=pre-data"]).await;
            sendonce.until_logged("a dump is still being loaded").await;
            restore(&["--section=data", "--section=post-data"]).await;
        }
        rig.until_sql("select count(*) from sendonce.holds", "5").await;
        rig.run("resume crm").await.ok();
        rig.send_one("crm").await;
        assert_eq!(rig.call("cancel", &keys[0]).await, "pending");
        rig.run("restored").await.ok();
        assert!(keys.iter().all(|key| hook.count(key) == 1));
    }
}

#[tokio::test]
async fn what_waits_for_a_scheduled_effect_is_not_put_in_doubt() {
    let rig = Rig::new(&Receiver::start().await.destination("crm", "0s")).await;
    let slot = |slot| effect("crm", json!(1)).with("turn", "t").with("slot", slot);
    let later = |effect: Effect| effect.with("send_at", "2200-01-01Z");
    let after = |name, other| slot(name).with("after", other);
    rig.enqueue_all([later(slot("a")), after("b", "a"), slot("c"), after("d", "c"), later(after("e", "c"))]).await;
    rig.run("restored").await.ok();
    assert_eq!(rig.sql("select slot from sendonce.all_effects where state = 'in_doubt' order by 1").await, "c\nd");
}

#[tokio::test]
async fn a_move_by_logical_replication_keeps_the_backlog_and_the_keys() {
    let hook = Receiver::start().await;
    let (config, server) = (hook.destination("crm", "0s"), Server::new("postgres").await);
    Session::open(&server.servers.postgres).await.sql("alter system set wal_level = logical").await;
    server.stack("stop").await;
    server.stack("start").await;
    let old = Rig::on(server.servers.clone(), &config).await;
    old.superuser().await.sql("create publication everything for all tables").await;
    let mut keys = old.enqueue_many(5, effect("crm", json!(1)).with("turn", "t")).await;

    let new = Rig::unmigrated(Servers::shared(), &config).await;
    new.sql(&new.run("schema").await.ok()).await;
    let mut admin = new.superuser().await;
    admin
        .sql(&format!("create subscription {} connection '{}' publication everything", new.name, old.superuser_url()))
        .await;
    keys.push(old.enqueue(effect("crm", json!(1))).await);
    let copied = "select count(*) from sendonce.all_effects where not exists (select from pg_subscription_rel where srsubstate <> 'r')";
    new.until_sql(copied, "6").await;
    admin.sql(&format!("drop subscription {}", new.name)).await;

    new.run("migrate").await.ok();
    new.run("restored --nothing-lost").await.ok();
    new.run("token create --tenant acme").await.ok();
    keys.extend(new.enqueue_many(6, effect("crm", json!(1)).with("turn", "t")).await);
    let _sendonce = new.spawn("run");
    new.until_drained().await;
    assert!(hook.requests().len() == 7 && keys.iter().all(|key| hook.count(key) == 1));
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
