//! `sendonce.enqueue_many`, which must do what `enqueue` would for each effect in turn.

use crate::library::UNSENT;
use crate::rig::*;

const MAIL: &str = "\ndestinations.mail = { kind = 'smtp', url = 'smtp://127.0.0.1:1', from = 'a@acme.example' }";

fn many(effects: &Value, more: &str) -> String {
    format!("select * from sendonce.enqueue_many({}{more})", quote(effects))
}

fn hook(slot: &str) -> Value {
    json!({"turn": "t", "slot": slot, "destination": "crm", "message": 1})
}

fn with(mut effect: Value, name: &str, value: Value) -> Value {
    effect[name] = value;
    effect
}

/// An effect with any arguments, of which a few are wrong. Slots repeat, and then mostly with the same message.
fn any_effect(random: &mut fastrand::Rng) -> Value {
    let slot = random.usize(..150);
    let to = [json!("ana@example.com"), json!(["Bo <bo@example.com>", "cy@example.com"]), json!(7)][slot % 3].clone();
    let message = if slot == 0 { json!(null) } else { json!({"to": to, "text": slot + random.usize(..60) / 59}) };
    let destination = ["crm", "bot", "mail"][slot / 3 % 3];
    let mut effect = json!({"turn": "t", "slot": slot.to_string(), "destination": destination, "message": message});
    effect["tenant"] = json!(random.choice(["acme", "zeta"]));
    for (name, right, wrong) in [
        ("lane", "ana", ""),
        ("priority", "bulk", "urgent"),
        ("send_at", "2100-01-01T00:00:00Z", "infinity"),
        ("send_at", "2000-01-01T00:00:00Z", "-infinity"),
        ("expires_at", "2200-01-01T00:00:00Z", "infinity"),
        ("needs_approval", "true", "false"),
        ("keep_for", "1 month", "-1s"),
        ("report_to", "crm", "bot"),
        ("traceparent", "00-trace", &"x".repeat(256)),
    ] {
        if random.usize(..4) == 0 {
            effect[name] = json!(if random.usize(..60) == 0 { wrong } else { right });
        }
    }
    effect
}

fn as_call(given: &Value) -> String {
    let argument = |(name, value): (&String, &Value)| match value.as_str().filter(|_| name != "message") {
        Some(text) => format!("{name} => {}", quote(text)),
        None => format!("{name} => {}", quote(value)),
    };
    let arguments: Vec<_> = given.as_object().unwrap().iter().map(argument).collect();
    format!("select * from sendonce.enqueue({});", arguments.join(", "))
}

#[tokio::test]
async fn a_batch_leaves_the_same_rows_and_answers_as_one_call_for_each() {
    // Ids differ, since both ways use up some. Their order must not.
    const ROWS: &str = "
        select to_jsonb(l) - '{id, created_at}'::text[], to_jsonb(q) - '{id, version, txid, place}'::text[],
               q.txid is null, q.place = q.id
        from sendonce.ledger l join sendonce.queue q using (id) order by id;
        select key, event from sendonce.events order by at";
    let settings = format!("{UNSENT}{MAIL}");
    let (batched, single) = tokio::join!(Rig::new(&settings), Rig::new(&settings));
    let (mut at_once, mut in_turn) = (batched.session("app").await, single.session("app").await);
    let mut random = fastrand::Rng::with_seed(1);
    let mut seen = String::new();
    for _ in 0..80 {
        let effects: Vec<_> = (0..random.usize(..12)).map(|_| any_effect(&mut random)).collect();
        let calls: String = effects.iter().map(as_call).collect();
        let text = |answer: sqlx::Result<String>| {
            answer.unwrap_or_else(|error| {
                let message = error.as_database_error().unwrap().message();
                format!("refused: {}", message.rsplit(": ").next().unwrap())
            })
        };
        let answer = text(at_once.try_sql(&many(&json!(effects), "")).await);
        assert_eq!(answer, text(in_turn.try_sql(&calls).await), "{calls}");
        seen += &answer;
    }
    assert!(["created", "replayed", "differs", "refused", "awaiting_approval"].iter().all(|word| seen.contains(word)));
    assert_eq!(batched.sql(ROWS).await, single.sql(ROWS).await);
}

#[tokio::test]
async fn a_faulty_batch_is_refused_whole_and_the_error_names_the_effect() {
    let rig = Rig::new(&format!("{UNSENT}{MAIL}")).await;
    let mut app = rig.session("app").await;
    let crowd: Vec<_> = (0..101).map(|n| format!("{n}@example.com")).collect();
    for (bad, cause) in [
        (json!("text"), "an effect is an object"),
        (json!([]), "an effect is an object"),
        (with(hook("b"), "lame", json!("x")), "unknown field \"lame\""),
        (with(hook("b"), "tenant", json!("zeta")), "tenant \"zeta\" is not the batch's"),
        (with(hook("b"), "slot", json!(null)), "slot takes 1 to 255 bytes"),
        (with(hook("a"), "message", json!(2)), "slot \"a\" of turn \"t\" was given two different messages"),
        (with(with(hook("b"), "destination", json!("mail")), "message", json!({"to": crowd})), "a mail takes at most"),
        (json!({"turn": "t", "slot": "b", "destination": "crm"}), "message is null"),
    ] {
        let error = app.error(&many(&json!([hook("a"), bad, hook("c")]), ", 'acme'")).await;
        assert!(error.starts_with(&format!("sendonce: effects[1]: {cause}")), "{error}");
    }
    assert!(app.error(&many(&json!([hook("a")]), "")).await.contains("no tenant is set"));
    assert!(app.error(&many(&hook("a"), ", 'acme'")).await.contains("effects is an array"));
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "0");
}

#[tokio::test]
async fn a_role_that_is_bound_to_a_tenant_enqueues_for_no_other() {
    let rig = Rig::new(UNSENT).await;
    rig.run(&format!("grant {} --tenant acme", rig.create_role("bound").await)).await.ok();
    let mut bound = rig.session("bound").await;
    let for_zeta =
        [many(&json!([hook("a")]), ", 'zeta'"), many(&json!([with(hook("a"), "tenant", json!("zeta"))]), "")];
    for call in for_zeta {
        assert!(bound.error(&call).await.contains("is not the current tenant"));
    }
    bound.sql(&many(&json!([hook("a"), hook("b")]), "")).await;
    assert_eq!(rig.sql("select tenant, count(*) from sendonce.all_effects group by 1").await, "acme|2");
}

#[tokio::test]
async fn a_batch_wakes_the_relay_and_its_lane_keeps_its_order() {
    let receiver = Receiver::start().await;
    let rig = Rig::new(&receiver.destination("crm", "0s")).await;
    let sendonce = rig.spawn("run");
    sendonce.until_logged("relay is active").await;
    let step = |n: u32| with(with(hook(&n.to_string()), "message", json!(n)), "lane", json!("ana"));
    rig.session("app").await.sql(&many(&(0..20).map(step).collect(), ", 'acme'")).await;
    rig.until_drained().await;
    assert_eq!(receiver.requests().iter().map(Request::json).collect::<Vec<_>>(), (0..20).collect::<Vec<_>>());
}
