//! Postgres as users really have it: published, read-only, in another encoding, or refusing a statement or a row.

use crate::rig::*;

async fn install() -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::new(&hook.destination("crm", "0s")).await, hook)
}

#[tokio::test]
async fn every_table_can_be_changed_under_a_publication_of_all_tables() {
    let (rig, hook) = install().await;
    rig.superuser().await.sql("create publication everything for all tables").await;
    for table in rig.sql("select tablename from pg_tables where schemaname = 'sendonce'").await.lines() {
        rig.sql(&format!("delete from sendonce.{table} where false")).await;
    }
    hook.script([Reply::status(422)]);
    let _sendonce = rig.spawn("run");
    let keys = rig.enqueue_many(2, effect("crm", json!(1)).with("lane", "ana")).await;
    rig.until_state(&keys[0], "failed").await;
    rig.until_state(&keys[1], "sent").await;
    rig.run("erase --tenant acme").await.ok();
    rig.run("doctor").await.ok();
}

#[tokio::test]
async fn a_database_that_is_not_in_utf8_is_refused_by_name() {
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    let (mut admin, name) = (Session::open(&rig.servers.postgres).await, &rig.name);
    admin.sql(&format!("drop database {name}")).await;
    admin
        .sql(&format!("create database {name} owner {name}_owner encoding LATIN1 locale 'C' template template0"))
        .await;
    rig.run("migrate").await.fails_with("LATIN1");
    assert_eq!(rig.sql("select to_regnamespace('sendonce')").await, "");
}

#[tokio::test]
async fn a_url_may_name_its_python_driver() {
    let (rig, _) = install().await;
    for scheme in ["postgresql+psycopg", "postgresql+asyncpg", "postgresql"] {
        let url = rig.url("owner").replacen("postgres", scheme, 1);
        rig.command("status").env("SENDONCE_DATABASE_URL", url).output().await.ok();
    }
    let mysql = rig.command("status").env("SENDONCE_DATABASE_URL", "mysql+pymysql://a@127.0.0.1/b");
    mysql.output().await.fails_with("begins with postgres://");
}

#[tokio::test]
async fn neon_is_given_a_new_roles_password_itself() {
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    let (owner, mut admin) = (rig.role("owner"), rig.superuser().await);
    // Postgres stores a verifier as it is, and makes an MD5 hash only of a password.
    admin
        .sql(&format!(
            "alter role {owner} createrole; alter role {owner} set password_encryption = md5;
             alter role {owner} set neon.timeline_id = 'main'"
        ))
        .await;
    let url = rig.url("new").replacen('@', ":hush%20hush@", 1);
    rig.command("migrate").env("SENDONCE_APP_DATABASE_URL", url).output().await.ok();
    let stored = "select rolpassword = 'md5' || md5('hush hush' || rolname) from pg_authid where rolname =";
    assert_eq!(admin.sql(&format!("{stored} '{}'", rig.role("new"))).await, "t");
}

#[tokio::test]
async fn a_statement_that_keeps_failing_fails_the_health_checks_until_it_works() {
    let (rig, _hook) = install().await;
    let server = Served::start(rig.command("run")).await;
    for (check, good, damage) in [
        ("relay", "active", "table sendonce.endings"),
        ("relay", "active", "function sendonce.erase_old"),
        ("worker_database", "ok", "function sendonce.record"),
    ] {
        server.until_check(200, check, good).await;
        let (sort, name) = damage.split_once(" sendonce.").unwrap();
        rig.sql(&format!("alter {damage} rename to gone")).await;
        let key = rig.enqueue(effect("crm", json!(1)).with("report_to", "crm")).await;
        server.until_check(503, check, "failing").await;
        until("doctor to name it", async || {
            let doctor = rig.run("doctor").await;
            doctor.code == Some(1)
                && doctor.stdout.lines().any(|line| line.contains("keeps failing") && line.contains(name))
        })
        .await;
        rig.sql(&format!("alter {sort} sendonce.gone rename to {name}")).await;
        rig.until_state(&key, "sent").await;
    }
    until("doctor to pass", async || rig.run("doctor").await.code == Some(0)).await;
}

#[tokio::test]
async fn a_statement_that_keeps_timing_out_fails_the_health_checks() {
    let (rig, _hook) = install().await;
    rig.sql(
        "create function hang() returns trigger language plpgsql as $$ begin perform pg_sleep(30); return new; end $$;
         create trigger hang before insert on sendonce.outcomes for each row execute function hang()",
    )
    .await;
    let server = Served::start(rig.command("run")).await;
    rig.enqueue(effect("crm", json!(1))).await;
    server.until_check(503, "worker_database", "failing").await;
}

#[tokio::test]
async fn a_read_only_database_fails_the_health_checks() {
    let (rig, _hook) = install().await;
    let server = Served::start(rig.command("run")).await;
    server.until_check(200, "relay", "active").await;
    let mut admin = rig.superuser().await;
    let mut set = async |value: &str| {
        admin.sql(&format!("alter database {} set default_transaction_read_only = {value}", rig.name)).await;
        admin
            .sql(&format!("select pg_terminate_backend(pid) from pg_stat_activity where usename ^@ '{}'", rig.name))
            .await;
    };
    set("on").await;
    for (check, standing) in [("serve", "read_only"), ("relay", "failing"), ("worker_database", "failing")] {
        server.until_check(503, check, standing).await;
    }
    rig.run("doctor").await.fails_with("the database is read-only");
    set("off").await;
    server.until_check(200, "relay", "active").await;
    rig.send_one("crm").await;
}

/// Has Postgres reject each `operation` on a row of `table` for which `condition` holds.
async fn reject(rig: &Rig, operation: &str, table: &str, condition: &str) {
    rig.sql(&format!(
        "create or replace function reject() returns trigger language plpgsql as $$ begin raise 'poisoned'; end $$;
         create trigger reject before {operation} on sendonce.{table} for each row when ({condition}) execute function reject()"
    ))
    .await;
}

#[tokio::test]
async fn a_row_that_cannot_be_loaded_or_claimed_backs_off_alone() {
    let (rig, hook) = install().await;
    let keys = rig.enqueue_many(40, effect("crm", json!(1))).await;
    reject(&rig, "update", "queue", &format!("new.claim is not null and new.key = '{}'", keys[7])).await;
    rig.sql(&format!(
        r#"update sendonce.queue set parts = '[{{"name": 1, "state": "pending"}}]' where key = '{}'"#,
        keys[9]
    ))
    .await;

    let _sendonce = rig.spawn("run");
    rig.until_sql("select count(*) from sendonce.all_effects where state = 'sent'", "38").await;
    let errors =
        "select error ~ 'poisoned', error ~ 'decoding' from sendonce.all_effects where state = 'pending' order by id";
    rig.until_sql(errors, "t|f\nf|t").await;
    rig.sql("drop trigger reject on sendonce.queue").await;
    rig.until_state(&keys[7], "sent").await;
    assert_eq!(hook.requests().len(), 39);
}

#[tokio::test]
async fn a_receipt_that_cannot_be_stored_still_ends_its_effect() {
    let (rig, hook) = install().await;
    reject(&rig, "insert", "outcomes", "new.receipt ->> 'status' = '201'").await;
    hook.script([Reply::status(201)]);
    rig.enqueue_many(20, effect("crm", json!(1))).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql(
        "select count(*), count(receipt -> 'status') from sendonce.all_effects where state = 'sent'",
        "20|19",
    )
    .await;
}

#[tokio::test]
async fn a_row_that_cannot_be_ended_stops_neither_expiry_nor_takeovers() {
    let (rig, _hook) = install().await;
    let expiring = rig.enqueue_many(2, effect("crm", json!(1)).with("expires_at", "2020-01-01Z")).await;
    let claimed = rig.enqueue_many(2, effect("crm", json!(1))).await;
    rig.sql(
        "insert into sendonce.processes (id, role, name, seen_at) values (1, 'worker', '', '2020-01-01Z');
         update sendonce.queue set worker = 1, claim = 1 where deadline is null",
    )
    .await;
    reject(&rig, "delete", "queue", &format!("old.key in ('{}', '{}')", expiring[0], claimed[0])).await;
    let _relay = rig.spawn("relay");
    rig.until_state(&expiring[1], "expired").await;
    rig.until_state(&claimed[1], "in_doubt").await;
}
