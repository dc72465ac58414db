//! The Rust library: enqueueing, typed messages, and the engine inside an app.

use std::time::Duration;

use chrono::{TimeZone, Utc};
use sendonce::{Attachment, Chat, Config, Effect, Engine, Error, Mail, Outcome, State};
use sqlx::PgPool;

use crate::conformance::answer;
use crate::rig::*;
use crate::turns_races::until_blocked;

/// A webhook `crm` and a chat `bot`, for tests that send nothing.
pub const UNSENT: &str = "
    destinations.crm = { kind = 'webhook', url = 'http://127.0.0.1:1', secret = 'whsec_c2VuZG9uY2UtdGVzdHMtc2lnbmluZy1rZXk=', dedupe_window = '0s' }
    destinations.bot = { kind = 'telegram', url = 'http://127.0.0.1:1', token = '1:test' }";

pub async fn pool(rig: &Rig) -> PgPool {
    PgPool::connect(&rig.url("app")).await.unwrap()
}

fn hook(slot: &str) -> Effect {
    Effect::new("t", slot, "crm", json!({"slot": slot})).tenant("acme")
}

#[tokio::test]
async fn an_effect_follows_the_callers_transaction_and_tenant() {
    let rig = Rig::new(UNSENT).await;
    let pool = pool(&rig).await;
    let reply = |text: &str| Effect::new("turn-42", "reply", "crm", json!(text)).needs_approval();
    let mut transaction = sendonce::begin(&pool, "acme").await.unwrap();
    sendonce::enqueue(&mut *transaction, &reply("rolled back")).await.unwrap();
    transaction.rollback().await.unwrap();

    let key = "4908b0be-a592-8478-94be-01268e3291bd".parse().unwrap();
    for (text, outcome) in [("one", Outcome::Created), ("one", Outcome::Replayed), ("two", Outcome::Differs)] {
        let mut transaction = sendonce::begin(&pool, "acme").await.unwrap();
        let answer = sendonce::enqueue(&mut *transaction, &reply(text)).await.unwrap();
        assert_eq!((answer.key, answer.outcome, answer.state), (key, outcome, State::AwaitingApproval));
        transaction.commit().await.unwrap();
    }
    let no_tenant = sendonce::enqueue(&pool, &reply("one")).await.unwrap_err();
    assert!(matches!(no_tenant, Error::Invalid { reason, .. } if reason == "no tenant is set"));

    let mut transaction = sendonce::begin(&pool, "zeta").await.unwrap();
    assert_eq!(sendonce::cancel(&mut *transaction, key).await.unwrap(), None);
    assert_eq!(sendonce::state(&mut *transaction, key).await.unwrap(), None);
    sendonce::set_tenant(&mut transaction, "acme").await.unwrap();
    assert_eq!(sendonce::approve(&mut *transaction, key, "ana").await.unwrap(), Some(State::Pending));
    assert_eq!(sendonce::cancel(&mut *transaction, key).await.unwrap(), Some(State::Cancelled));
    assert_eq!(sendonce::state(&mut *transaction, key).await.unwrap(), Some(State::Cancelled));
}

#[tokio::test]
async fn every_option_reaches_the_ledger_alone_and_in_a_batch() {
    let rig = Rig::new(UNSENT).await;
    let pool = pool(&rig).await;
    let year = |year| Utc.with_ymd_and_hms(year, 1, 1, 0, 0, 0).unwrap();
    let full = |slot| {
        let effect = hook(slot).lane("ana").bulk().send_at(year(2100)).expires_at(year(2200)).needs_approval();
        effect.keep_for(Duration::from_secs(90)).report_to("crm").traceparent("00-trace")
    };
    sendonce::enqueue(&pool, &full("alone")).await.unwrap();
    let answers = sendonce::enqueue_all(&pool, &[full("z"), hook("plain")]).await.unwrap();
    assert_eq!([answers[0].state, answers[1].state], [State::AwaitingApproval, State::Pending]);
    assert!(sendonce::enqueue_all(&pool, &[]).await.unwrap().is_empty());

    let stored =
        "select slot, lane, bulk, extract(year from send_at + '1 day'), extract(year from expires_at + '1 day'),
                  keep_for, report_to = destination_id, traceparent from sendonce.ledger order by slot";
    let options = "ana|t|2100|2200|00:01:30|t|00-trace";
    assert_eq!(rig.sql(stored).await, format!("alone|{options}\nplain||f|||||\nz|{options}"));
}

#[tokio::test]
async fn a_batch_is_refused_whole_and_names_the_effect_at_fault() {
    let rig = Rig::new(UNSENT).await;
    let pool = pool(&rig).await;
    let odd = |destination, message| Effect::new("t", "b", destination, message).tenant("acme");
    for (bad, cause) in [
        (odd("nowhere", json!(1)), "unknown destination"),
        (odd("crm", json!("\0")), "\\u0000, which Postgres cannot store"),
        (hook("b\0"), "slot cannot hold NUL"),
        (hook(""), "slot takes 1 to 255 bytes"),
        (hook("b").keep_for(Duration::MAX), "over 1000 years"),
        (hook("b").send_at(chrono::DateTime::<Utc>::MIN_UTC), "send_at is out of range"),
        (hook("b").expires_at(chrono::DateTime::<Utc>::MAX_UTC), "expires_at is out of range"),
        (Effect::new("t", "z", "crm", json!(2)).tenant("acme"), "two different messages"),
    ] {
        let error = sendonce::enqueue_all(&pool, &[hook("z"), hook("y"), bad, hook("a")]).await.unwrap_err();
        assert!(matches!(&error, Error::Invalid { reason, index: Some(2) } if reason.contains(cause)), "{error:?}");
    }
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "0");
}

#[tokio::test]
async fn batches_in_opposite_orders_do_not_deadlock() {
    let rig = Rig::new(UNSENT).await;
    let pool = pool(&rig).await;
    let to_ana = |slot: &str| Effect::new("mail", slot, "crm", Mail::new(slot).to("ana@example.com").text("Hi"));
    let chat = |slot: &str| Effect::new("chat", slot, "bot", Chat::plain(slot, "Hi"));
    let laned = |slot: &str| hook(slot).lane(slot);
    for make in [&to_ana as &dyn Fn(&str) -> Effect, &chat, &laned] {
        let batch = |slots: [&str; 3]| slots.map(|slot| make(slot).tenant("acme"));
        let (forward, backward) = (batch(["a", "b", "c"]), batch(["c", "b", "a"]));
        // Holding the middle key lets each batch take its first before either goes on.
        let mut gate = pool.begin().await.unwrap();
        sendonce::enqueue(&mut *gate, &forward[1]).await.unwrap();
        let (forward, backward, ()) =
            tokio::join!(sendonce::enqueue_all(&pool, &forward), sendonce::enqueue_all(&pool, &backward), async {
                until_blocked(&rig, 2).await;
                gate.rollback().await.unwrap();
            });
        let (forward, backward) = (forward.unwrap(), backward.unwrap());
        for (one, other) in forward.iter().zip(backward.iter().rev()) {
            assert!(one.key == other.key && one.outcome != other.outcome);
        }
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_embedded_engine_sends_typed_messages_in_lane_order() {
    let (mailpit, telegram) = (Mailpit::start().await, Receiver::start().await);
    telegram.answer(|_| answer(200, json!({"ok": true, "result": {"message_id": 1}})));
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    let settings = format!(
        "amqp.prefix = '{}'\n{}allow_from = ['@acme.example']\n\
         [destinations.bot]\nkind = 'telegram'\nurl = '{}'\ntoken = '1:test'\nrate_per_recipient = 'none'",
        rig.name,
        mailpit.destination("mail"),
        telegram.url
    );
    let config = Config::from_toml(&settings).unwrap().with_database_url(rig.url("owner"));
    let engine = Engine::new(config.with_app_database_url(rig.url("app")).with_amqp_url(&rig.servers.amqp));
    let unmigrated = within("a refusal", engine.run(std::future::pending())).await.unwrap_err();
    assert!(unmigrated.to_string().contains("sendonce migrate"), "{unmigrated:#}");
    engine.migrate().await.unwrap();

    let mail = (Mail::new("Hello").to("ana@example.com").cc("bo@example.com").bcc("cy@example.com"))
        .from("shop@acme.example")
        .reply_to("help@acme.example")
        .header("X-Order", "7")
        .text("Hi")
        .html("<img src='cid:logo'>")
        .attach(Attachment::new("logo.png", "image/png", [0, 255, 7]).content_id("logo"))
        .attach(Attachment::new("receipt.txt", "text/plain", "paid"));
    let effects = [
        Effect::new("t", "z", "bot", Chat::markdown(7, "**first**").thread(3).reply_to(5)),
        Effect::new("t", "mail", "mail", mail),
        Effect::new("t", "y", "bot", json!({"to": 7, "text": "second"})),
        Effect::new("t", "x", "bot", Chat::plain("8", "third")).lane("bot:7"),
        Effect::new("t", "w", "bot", Chat::plain("7", "**last**")),
    ];
    sendonce::enqueue_all(&pool(&rig).await, &effects.map(|effect| effect.tenant("acme"))).await.unwrap();

    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let sending = tokio::spawn(async move { engine.run(async { drop(stopped.await) }).await });
    rig.until_sql("select state, count(*) from sendonce.all_effects group by 1", "sent|5").await;
    drop(stop);
    within("a clean stop", sending).await.unwrap().unwrap();

    let chats: Vec<_> = telegram.requests().iter().map(Request::json).collect();
    assert_eq!(
        chats.iter().map(|chat| &chat["text"]).collect::<Vec<_>>(),
        ["<b>first</b>", "second", "third", "**last**"]
    );
    assert!(!chats[0]["message_thread_id"].is_null() && !chats[0]["reply_parameters"].is_null(), "{}", chats[0]);
    let got = mailpit.get("message/latest").await;
    let addresses = ["/From", "/To/0", "/Cc/0", "/Bcc/0", "/ReplyTo/0"].map(|at| &got.pointer(at).unwrap()["Address"]);
    assert_eq!(
        addresses,
        ["shop@acme.example", "ana@example.com", "bo@example.com", "cy@example.com", "help@acme.example"]
    );
    assert_eq!((&got["Inline"][0]["Size"], &got["Attachments"][0]["FileName"]), (&json!(3), &json!("receipt.txt")));
    assert_eq!(mailpit.get("message/latest/headers").await["X-Order"][0], "7");
}
