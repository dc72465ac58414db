//! What the first release stored opens whole.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tokio_util::sync::CancellationToken;

use super::{assert_same_as_a_new_install, psql};
use crate::rig::*;

/// Made by [`fill`] with the released program. Run the slow test with `WRITE_DUMP=1` to make it again.
const DUMP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/schema-1.sql.gz");
/// Stands for the rig's name in the dump's role names.
const NAME: &str = "name_of_rig";

/// All that users could see, in the columns that the release had.
const STORED: &str = "
    select (key, tenant, turn, slot, destination, lane, priority, message, state, parts, attempts, receipt, error,
            created_at, send_at, expires_at, next_attempt_at, finished_at)::text from sendonce.all_effects
    union all select (key, tenant, at, event, part, detail, receipt, actor)::text from sendonce.all_attempts
    union all select (tenant, turn, state, input, attempt, error, started_at, lease_ends_at, finished_at)::text
        from sendonce.all_turns
    order by 1";

/// The app's own objects, which Postgres binds to ours.
const APPS_OWN: &str = "
    create table kept (name text, value text);
    create view outbox as select key, state from sendonce.effects;
    create function notify(turn text) returns text language sql
    begin atomic select outcome from sendonce.enqueue(turn, 'notice', 'crm', '{}', tenant => 'acme'); end";

fn config(hook: &Receiver, bot: &Receiver) -> String {
    let bot = format!("[destinations.bot]\nkind = 'telegram'\ntoken = '1:a'\nurl = '{}'\n", bot.url);
    format!("keep_for = '90y'\nsecret_key = '{SECRET_KEY}'\n{}{bot}", hook.destination("crm", "0s"))
}

fn telegram_ok() -> Reply {
    Reply::status(200).body(json!({"ok": true, "result": {"message_id": 1, "chat": {"id": 7}}}))
}

fn in_slot(slot: &str) -> Effect {
    effect("crm", json!(slot)).with("turn", "t").with("slot", slot)
}

fn released(rig: &Rig, words: &str) -> Command {
    let program = std::env::var_os("FIRST_RELEASE").expect("scripts/test --slow builds the first release");
    rig.command_of(program, words)
}

/// Leaves an effect in every state, a half-sent text, a sealed destination, a token, a grant and a running turn.
async fn fill(rig: &Rig, hook: &Receiver, bot: &Receiver) {
    let run = async |words: &str| released(rig, words).output().await.ok();
    run("migrate").await;
    rig.sql(APPS_OWN).await;
    run(&format!("grant {} --tenant acme", rig.role("bound"))).await;
    let token = run("token create --tenant acme").await;
    let own = released(rig, "destination set own --tenant acme kind=telegram token=2:b url=http://127.0.0.1:1");
    own.env("SENDONCE_ALLOW_PRIVATE", "127.0.0.1/32").output().await.ok();
    rig.sql(&format!(
        "insert into kept values ('token', '{}');
         insert into kept select 'turn', token from sendonce.begin_turn('running', '1', '30 days', tenant => 'acme');
         select sendonce.remember('running', 'plan', '2', 'acme')",
        token.trim_end()
    ))
    .await;

    hook.answer(|request| match request.json().as_str().unwrap() {
        "failed" => Reply::status(422),
        "in_doubt" | "dismissed" => Reply::hang_up(),
        "sending" => Reply::status(200).held(),
        _ => Reply::status(200),
    });
    let wait = json!({"ok": false, "error_code": 429, "description": "wait", "parameters": {"retry_after": 3}});
    let mut first = Some(telegram_ok());
    bot.answer(move |_| first.take().unwrap_or_else(|| Reply::status(429).body(&wait)));
    let mut sendonce = released(rig, "run --listen 127.0.0.1:0").spawn();
    for (slot, state) in [
        ("sent", "sent"),
        ("failed", "failed"),
        ("in_doubt", "in_doubt"),
        ("dismissed", "in_doubt"),
        ("sending", "sending"),
    ] {
        let key = rig.enqueue(in_slot(slot)).await;
        rig.until_state(&key, state).await;
        if slot == "dismissed" {
            run(&format!("resolve {key} --dismiss")).await;
        }
    }
    rig.until_state(&rig.enqueue(in_slot("expired").with("expires_at", "2020-01-01Z")).await, "expired").await;
    rig.call("cancel", &rig.enqueue(in_slot("cancelled").with("send_at", "2200-01-01Z")).await).await;
    rig.enqueue_all([
        in_slot("awaiting_approval").with("needs_approval", true),
        in_slot("later").with("send_at", "2200-01-01Z"),
    ])
    .await;
    let text = format!("{}\n\n{}", "first ".repeat(600), "second ".repeat(500));
    rig.enqueue(effect("bot", json!({"to": "7", "text": text})).with("slot", "half")).await;
    rig.until_sql("select state, error is not null from sendonce.all_effects where slot = 'half'", "pending|t").await;
    sendonce.kill();
    rig.enqueue(in_slot("pending").with("lane", "ana")).await;
}

/// Uses all that [`fill`] left, with today's program.
async fn assert_whole(rig: &Rig, hook: &Receiver, bot: &Receiver) {
    assert_same_as_a_new_install(rig).await;
    let (hooked, botted) = (hook.requests().len(), bot.requests().len());
    bot.answer(|_| telegram_ok());
    let server = Served::start(rig.command("run")).await;
    let states =
        "select string_agg(slot || ':' || state, ' ' order by slot) from sendonce.all_effects where tenant = 'acme'";
    let expected = "awaiting_approval:awaiting_approval cancelled:cancelled dismissed:dismissed expired:expired \
                    failed:failed half:sent in_doubt:in_doubt later:pending pending:sent sending:in_doubt sent:sent";
    rig.until_sql(states, expected).await;
    let again: Vec<_> = hook.requests()[hooked..].iter().map(Request::json).filter(Value::is_string).collect();
    assert_eq!(again, ["pending"]);
    let rest = &bot.requests()[botted..];
    assert!(rest.len() == 1 && rest[0].json()["text"].as_str().unwrap().starts_with("second"));

    let kept = async |name| rig.sql(&format!("select value from kept where name = '{name}'")).await;
    let mut bound = rig.session("bound").await;
    assert_eq!(bound.sql(&format!("select outcome from {}", in_slot("sent"))).await, "replayed");
    assert_eq!(bound.sql("set sendonce.tenant = 'globex'; select distinct tenant from sendonce.effects").await, "acme");
    assert_eq!(bound.sql("select sendonce.recall('running', 'plan')").await, "2");
    bound.sql(&format!("select sendonce.finish_turn('running', '{}')", kept("turn").await)).await;
    assert_eq!(
        server.with_token(&kept("token").await).get("/v1/effects?state=failed").await.ok()["effects"][0]["slot"],
        "failed"
    );
    assert!(rig.run("destination reseal").await.ok().contains("resealed: 1"));
    assert_eq!(rig.sql("set sendonce.tenant = 'acme'; select count(*) from outbox").await, "11");
    assert_eq!(rig.sql("select notify('new')").await, "created");
}

/// The dump, loaded into a new database.
async fn restored(config: &str) -> Rig {
    let rig = Rig::unmigrated(Servers::shared(), config).await;
    rig.create_role("bound").await;
    psql(&rig, Command::new("gzip").args(["-dc", DUMP]).output().await.ok().replace(NAME, &rig.name)).await;
    rig
}

#[tokio::test]
async fn its_dump_upgrades_whole() {
    let (hook, bot) = (Receiver::start().await, Receiver::start().await);
    let rig = restored(&config(&hook, &bot)).await;
    rig.run("worker").await.fails_with("run `sendonce migrate`");
    // As if it were the very database that the release wrote, and no copy.
    rig.sql("update sendonce.queue set txid = sendonce.txid() where txid is not null").await;
    rig.sql("update sendonce.destinations set revision = revision").await;

    let before = rig.sql(STORED).await;
    rig.run("migrate").await.ok();
    assert_eq!(rig.sql(STORED).await, before);
    assert_whole(&rig, &hook, &bot).await;
}

#[tokio::test]
async fn its_dump_is_known_for_one_and_held() {
    let (hook, bot) = (Receiver::start().await, Receiver::start().await);
    let rig = restored(&config(&hook, &bot)).await;
    rig.run("migrate").await.ok();
    rig.run("status --check").await.fails_with("effects 4, turns 1");
    rig.run("restored --nothing-lost").await.ok();
    assert_whole(&rig, &hook, &bot).await;
}

#[tokio::test]
async fn a_dump_of_its_schema_alone_is_adopted() {
    let old = restored("").await;
    let dump = Command::new("pg_dump").args(["--schema-only", "--no-owner", "--no-acl", &old.url("owner")]);
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    psql(&rig, dump.output().await.ok()).await;
    rig.run("migrate").await.ok();
    assert_same_as_a_new_install(&rig).await;
}

#[tokio::test]
async fn an_upgrade_that_is_refused_changes_nothing() {
    let rig = restored("").await;
    let state = "select md5(string_agg(oid || ' ' || xmin, ' ' order by oid)) from pg_proc
                 where pronamespace = 'sendonce'::regnamespace union all select max(version)::text from sendonce._migrations";
    let before = rig.sql(state).await;

    let worker = Session::open(&format!("{}?application_name=sendonce%20worker", rig.url("owner"))).await;
    rig.run("migrate").await.fails_with("sendonce 0.1 is connected");
    drop(worker);
    rig.until_sql("select count(*) from pg_stat_activity where datname = current_database() and application_name = 'sendonce worker'", "0").await;
    // This fails at the very last step.
    rig.command("migrate")
        .env("SENDONCE_APP_DATABASE_URL", rig.url("owner"))
        .output()
        .await
        .fails_with("row-level security");
    assert_eq!(rig.sql(state).await, before);
}

/// `EFFECTS` changes how many the database holds.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "slow: scripts/test --slow"]
async fn the_released_program_is_upgraded_with_ten_million_effects_while_apps_enqueue() {
    let (hook, bot) = (Receiver::start().await, Receiver::start().await);
    let rig = Rig::unmigrated(Servers::shared(), &config(&hook, &bot)).await;
    rig.create_role("bound").await;
    fill(&rig, &hook, &bot).await;
    if std::env::var_os("WRITE_DUMP").is_some() {
        let dump = Command::new("pg_dump").args(["--no-owner", &rig.url("owner")]).output().await.ok();
        let dump = dump.replace(&rig.name, NAME);
        let portable: String = dump.split_inclusive('\n').filter(|line| !line.contains("restrict ")).collect();
        Command::new("sh").args(["-c", "gzip -9n > \"$0\"", DUMP]).stdin(portable).output().await.ok();
    }
    let effects: u64 = std::env::var("EFFECTS").map_or(10_000_000, |effects| effects.parse().unwrap());
    rig.sql(&format!(
        "with entries as (
             insert into sendonce.ledger (id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message)
             select nextval('sendonce.ids'), lpad(to_hex(n), 32, '0')::uuid, gen_random_uuid(), d.id, false, 'history',
                    lpad(n::text, 9, '0'), 's', d.name, '{{}}'
             from sendonce.destinations d, generate_series(1, {effects}) n where d.name = 'crm' returning *
         ), scheduled as (
             insert into sendonce.queue (id, key, destination, size, bulk, tenant, due_at)
             select id, key, destination_id, 2, bulk, tenant, '2200-01-01Z' from entries where id % 10 = 0
         )
         insert into sendonce.outcomes (id, destination, version, attempts, logged, tenant, state)
         select id, destination_id, 1, 1, false, tenant, 'sent' from entries where id % 10 <> 0"
    ))
    .await;

    let mut old = released(&rig, "worker").spawn();
    old.until_logged("worker is ready").await;
    rig.run("migrate").await.fails_with("sendonce 0.1 is connected");
    old.terminate().await.ok();
    let workers = "select count(*) from pg_stat_activity where datname = current_database() and application_name = 'sendonce worker'";
    rig.until_sql(workers, "0").await;

    hook.answer(|_| Reply::status(200));
    let upgraded = CancellationToken::new();
    let app = async |app: u32| {
        let (mut session, mut count, mut longest) = (rig.session("app").await, 0, Duration::ZERO);
        while !upgraded.is_cancelled() {
            let began = Instant::now();
            let enqueue = "select outcome from sendonce.enqueue($1, $2, 'crm', '{}', tenant => 'globex')";
            let enqueue = sqlx::query_scalar(enqueue).bind(app.to_string()).bind(count.to_string());
            let outcome: String = enqueue.fetch_one(&mut session.0).await.unwrap();
            assert_eq!(outcome, "created");
            (count, longest) = (count + 1, longest.max(began.elapsed()));
        }
        (count, longest)
    };
    let upgrade = async {
        let count = "select count(*) > 100 from (select from sendonce.ledger where tenant = 'globex' limit 101) l";
        rig.until_sql(count, "t").await;
        let began = Instant::now();
        rig.run("migrate").await.ok();
        let took = began.elapsed();
        upgraded.cancel();
        took
    };
    let (apps, took) = tokio::join!(join_all((0..8).map(app)), upgrade);
    let (count, longest) = (apps.iter().map(|app| app.0).sum::<u32>(), apps.iter().map(|app| app.1).max().unwrap());
    println!("{effects} effects: migrate took {took:?}; the longest of {count} enqueues took {longest:?}");
    assert!(longest < Duration::from_secs(2));

    for words in ["worker", "status"] {
        released(&rig, words).output().await.fails_with("another version of sendonce");
    }
    assert_whole(&rig, &hook, &bot).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql(
        "select count(*) from sendonce.all_effects where tenant = 'globex' and state = 'sent'",
        &count.to_string(),
    )
    .await;
}
