//! Installing the schema in other ways, and upgrading it under running apps and workers.

mod first_release;

use crate::rig::*;

/// Every table, column, index, routine, view, trigger and policy, without what an upgrade keeps for apps' sake.
const CATALOG: &str = "
    with relations as (select * from pg_class where relnamespace = 'sendonce'::regnamespace)
    select format('%s %s %s %s', relname, reloptions, relrowsecurity, relreplident) from relations
    union all select format('%s.%s %s %s %s', relname, attname, atttypid::regtype, attnotnull, pg_get_expr(adbin, adrelid))
        from relations r join pg_attribute on attrelid = r.oid and attnum > 0 and not attisdropped
        left join pg_attrdef on (adrelid, adnum) = (attrelid, attnum)
    union all select pg_get_indexdef(oid) from relations where relkind = 'i'
    union all select oid::regprocedure || md5(pg_get_functiondef(oid)) from pg_proc
        where pronamespace = 'sendonce'::regnamespace and not starts_with(proname, 'retired_')
    union all select pg_get_triggerdef(t.oid) from pg_trigger t join relations r on r.oid = tgrelid and not tgisinternal
    union all select format('%s %s', tablename, qual) from pg_policies where schemaname = 'sendonce'";

async fn assert_same_as_a_new_install(rig: &Rig) {
    let (found, new) = (rig.sql(CATALOG).await, Rig::new("").await.sql(CATALOG).await);
    let only_in = |one: &str, other: &str| -> Vec<String> {
        one.lines().filter(|line| !other.lines().any(|it| it == *line)).map(String::from).collect()
    };
    assert_eq!((only_in(&found, &new), only_in(&new, &found)), (vec![], vec![]), "left over, and missing");
}

async fn psql(rig: &Rig, script: impl AsRef<[u8]>) {
    let psql = Command::new("psql").args(["-Xq", "--set=ON_ERROR_STOP=1", &rig.url("owner")]);
    psql.stdin(script).output().await.ok();
}

/// Has the schema call itself `version`: to everybody, or only to the sessions of that name.
async fn pretend(rig: &Rig, version: &str, to: &str) {
    let real = rig.sql("select sendonce.schema_version()").await;
    rig.sql(&format!(
        "create or replace function sendonce.schema_version() returns text language sql stable security definer
         return case when current_setting('application_name') like '{to}' then '{version}' else '{real}' end"
    ))
    .await;
}

#[tokio::test]
async fn the_printed_schema_and_a_dump_of_the_schema_alone_are_adopted() {
    let hook = Receiver::start().await;
    let (config, installed) = (hook.destination("crm", "0s"), Rig::new("").await);
    let printed = Command::new(env!("CARGO_BIN_EXE_sendonce")).args(["schema"]).output().await.ok();
    let dump = Command::new("pg_dump").args(["--schema-only", "--no-owner", "--no-acl", "--no-comments"]);
    let dump = dump.args([installed.url("owner")]).output().await.ok();
    for script in [printed, dump] {
        let rig = Rig::unmigrated(Servers::shared(), &config).await;
        psql(&rig, script).await;
        rig.run("migrate").await.ok();
        assert_same_as_a_new_install(&rig).await;
        let _sendonce = rig.spawn("run");
        rig.send_one("crm").await;
        rig.run("doctor").await.ok();
        assert_eq!(rig.run("status --json").await.json()["counts"]["sent"], 1);
    }
}

#[tokio::test]
async fn changed_routines_are_applied_again_once_the_sends_in_flight_are_recorded() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    hook.script([Reply::status(200).held()]);
    let sendonce = rig.spawn("run");
    let in_flight = rig.enqueue(effect("crm", json!(1))).await;
    hook.until_requests(1).await;

    rig.sql("create or replace function sendonce.check_id(name text, id text) returns text language sql return null")
        .await;
    pretend(&rig, "0.1.9", "sendonce migrate").await;
    let mut migrate = rig.spawn("migrate");
    migrate.until_logged("waiting for workers").await;
    // Apps go on, and the worker is offered their effects, but claims none.
    let fence = "select max(fence) from sendonce.processes";
    let (later, before) = (rig.enqueue(effect("crm", json!(2))).await, rig.sql(fence).await);
    rig.until_sql(&format!("select ({fence}) > {before} + 2"), "t").await;
    assert!(migrate.is_running() && hook.requests().len() == 1, "{}", sendonce.log());

    hook.release();
    migrate.exit().await.ok();
    assert_eq!(rig.effect(&in_flight).await["state"], "sent");
    assert_same_as_a_new_install(&rig).await;
    rig.until_state(&later, "sent").await;
}

#[tokio::test]
async fn a_process_whose_schema_has_moved_on_sends_nothing_and_says_so() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let mut old = Served::start(rig.command("run")).await;
    rig.send_one("crm").await;

    pretend(&rig, "99.0.0", "%").await;
    let key = rig.enqueue(effect("crm", json!(1))).await;
    for check in ["relay", "worker_database", "serve"] {
        old.until_check(503, check, "outdated").await;
    }
    old.process.until_logged("the schema has been upgraded, so this process sends nothing more").await;
    // The lead is free for the new version.
    let leads = "select count(*) from pg_locks l join pg_database d on d.oid = l.database
                 where datname = current_database() and classid::bigint << 32 | objid::bigint = sendonce.lock_key('lead')";
    rig.until_sql(leads, "0").await;
    old.process.terminate().await.ok();
    assert_eq!((hook.count(&key), &rig.effect(&key).await["state"]), (0, &json!("pending")));

    for words in ["migrate", "worker", "relay", "serve --listen 127.0.0.1:0", "status"] {
        rig.run(words).await.fails_with("a later sendonce, 99.0.0");
    }
}

#[tokio::test]
async fn serve_refuses_a_schema_that_is_out_of_date() {
    let rig = Rig::new("").await;
    pretend(&rig, "0.1.9", "%").await;
    rig.run("serve --listen 127.0.0.1:0").await.fails_with("run `sendonce migrate`");
}

#[tokio::test]
async fn an_upgrade_gives_way_to_apps_whatever_order_they_lock_in() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    pretend(&rig, "0.1.9", "sendonce migrate").await;
    let mut app = rig.session("app").await;
    app.sql("begin; select sendonce.set_tenant('acme'); select from sendonce.turns").await;

    // `migrate` holds what `enqueue` needs, and waits for this transaction.
    let mut migrate = rig.spawn("migrate");
    let waits = "select count(*) from pg_stat_activity
                 where datname = current_database() and application_name = 'sendonce migrate' and wait_event = 'relation'";
    rig.until_sql(waits, "1").await;
    assert_eq!(app.sql(&format!("select outcome from {}", effect("crm", json!(1)))).await, "created");
    rig.enqueue(effect("crm", json!(2))).await;
    assert!(migrate.is_running());
    app.sql("commit").await;
    migrate.exit().await.ok();
}
