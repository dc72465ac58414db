//! Effects and turns over HTTP.

use reqwest::Method;

use crate::rig::*;

const ALL: &str = "--tenant acme --scope send,read,approve,resolve";

fn effects(list: &[(&str, &str, Value)]) -> Value {
    let one = |(slot, destination, message): &(_, _, _)| json!({"slot": slot, "destination": destination, "message": message});
    json!({"effects": list.iter().map(one).collect::<Vec<_>>()})
}

fn column(rows: &Value, name: &str) -> Vec<String> {
    rows.as_array().unwrap().iter().map(|row| row[name].as_str().unwrap().into()).collect()
}

#[tokio::test]
async fn an_effect_is_sent_once_however_often_it_is_posted() {
    const KEY: &str = "4908b0be-a592-8478-94be-01268e3291bd";
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let server = Served::start(rig.command("run")).await;
    let (api, path) = (server.client(&rig, "--tenant acme").await, "/v1/turns/turn-42/effects");
    let batch = |order| effects(&[("reply", "crm", json!({"order": order}))]);

    let traced = api.request(Method::POST, path).header("traceparent", format!("00-{TRACE}-00f067aa0ba902b7-01"));
    let first = Answer::to(traced.json(&batch(7))).await.ok();
    assert_eq!(first, json!({"effects": [{"key": KEY, "outcome": "created", "state": "pending"}]}));
    let row = rig.until_state(KEY, "sent").await;
    assert_eq!(
        api.post(path, batch(7)).await.ok()["effects"][0],
        json!({"key": KEY, "outcome": "replayed", "state": "sent"})
    );
    assert_eq!(api.post(path, batch(8)).await.ok()["effects"][0]["outcome"], "differs");

    let shown = api.get(&format!("/v1/effects/{KEY}")).await.ok();
    for name in ["key", "tenant", "turn", "slot", "destination", "message", "state", "attempts", "receipt"] {
        assert_eq!(shown[name], row[name], "{name}");
    }
    assert_eq!(hook.count(KEY), 1);
    assert!(hook.requests()[0].header("traceparent").contains(TRACE));
}

#[tokio::test]
async fn one_bad_effect_refuses_its_batch_by_name_but_a_replay_is_no_error() {
    let url = format!("127.0.0.1:{}", free_port());
    let mail = format!("[destinations.mail]\nkind = 'smtp'\nurl = 'smtp://{url}'\nfrom = 'a@acme.example'");
    let rig = Rig::new(&format!("secret_key = '{SECRET_KEY}'\nallow_private = ['127.0.0.1/32']\n{mail}")).await;
    rig.run(&format!("destination set bot --tenant acme kind=telegram token=1:a url=http://{url}")).await.ok();
    rig.run(&format!("destination set own --tenant acme kind=smtp from=b@acme.example url=smtp://{url}")).await.ok();
    let server = Served::start(rig.command("serve")).await;
    let (api, path) = (server.client(&rig, "--tenant acme").await, "/v1/turns/a%2Fb/effects");
    let good = ("first", "own", json!({"to": "ana@example.com", "from": "b@acme.example", "text": "Hi"}));

    for (destination, message, cause) in [
        ("mail", json!({"to": "ana", "text": "Hi"}), "effects[1].message: `to`"),
        ("mail", json!({"to": "ana@example.com", "from": "x@example.com", "text": "Hi"}), "allow_from"),
        ("own", json!({"to": "ana@example.com", "subjekt": "Hi"}), "subjekt"),
        ("bot", json!({"to": 1, "text": "Hi", "format": "html"}), "format"),
        ("nowhere", json!({}), "effects[1]: unknown destination"),
    ] {
        api.post(path, effects(&[good.clone(), ("second", destination, message)])).await.refused(422, cause);
    }
    for (field, value) in [("send_at", "soon"), ("tenant", "globex"), ("colour", "red"), ("lane", "")] {
        let mut batch = effects(std::slice::from_ref(&good));
        batch["effects"][0][field] = value.into();
        api.post(path, batch).await.refused(422, field);
    }
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "0");

    api.post(path, effects(std::slice::from_ref(&good))).await.ok();
    let replay = effects(&[("first", "mail", json!({"to": "ana"})), ("second", "own", good.2)]);
    assert_eq!(column(&api.post(path, replay).await.ok()["effects"], "outcome"), ["differs", "created"]);
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects where turn = 'a/b'").await, "2");
}

#[tokio::test]
async fn lists_are_filtered_and_paged_and_hold_one_tenant_on_either_connection() {
    let rig = Rig::new(&Receiver::start().await.destination("crm", "0s")).await;
    let mut keys = rig.enqueue_all((0..5).map(|n| effect("crm", json!(n)).with("needs_approval", n == 0))).await;
    let other = rig.enqueue(effect("crm", json!({})).with("tenant", "globex").with("needs_approval", true)).await;
    keys.reverse();
    for command in [rig.command("serve"), rig.command("serve").unset("SENDONCE_APP_DATABASE_URL")] {
        let server = Served::start(command).await;
        let api = server.client(&rig, ALL).await;
        let first = api.get("/v1/effects?limit=3").await.ok();
        let second = api.get(&format!("/v1/effects?limit=3&cursor={}", first["next"].as_str().unwrap())).await.ok();
        assert_eq!([column(&first["effects"], "key"), column(&second["effects"], "key")].concat(), keys);
        assert_eq!(second["next"], Value::Null);
        assert_eq!(column(&api.get("/v1/effects?state=awaiting_approval").await.ok()["effects"], "key"), keys[4..]);
        assert_eq!(api.get("/v1/effects?destination=mail").await.ok()["effects"], json!([]));
        api.get("/v1/effects?state=lost").await.refused(400, "state");

        api.get(&format!("/v1/effects/{other}")).await.refused(404, "no such effect");
        api.get(&format!("/v1/effects/{other}/attempts")).await.refused(404, "no such effect");
        api.post(&format!("/v1/effects/{other}/cancel"), json!({})).await.refused(404, "no such effect");
    }
    assert_eq!(rig.effect(&other).await["state"], "awaiting_approval");
}

#[tokio::test]
async fn effects_are_approved_cancelled_retried_and_resolved() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let server = Served::start(rig.command("run")).await;
    let api = server.client(&rig, &format!("{ALL} --name ana")).await;
    let keys = rig.enqueue_all((0..2).map(|n| effect("crm", json!(n)).with("needs_approval", true))).await;
    let act = async |key: &str, action: &str, body| api.post(&format!("/v1/effects/{key}/{action}"), body).await;

    for _repeated in 0..2 {
        assert_eq!(act(&keys[1], "cancel", json!({})).await.ok()["state"], "cancelled");
    }
    act(&keys[1], "approve", json!({})).await.refused(409, "cancelled");

    hook.script([Reply::status(400), Reply::hang_up()]);
    act(&keys[0], "approve", json!({"by": "bob"})).await.ok();
    rig.until_state(&keys[0], "failed").await;
    act(&keys[0], "retry", json!({})).await.ok();
    rig.until_state(&keys[0], "in_doubt").await;
    act(&keys[0], "retry", json!({})).await.refused(409, "in_doubt");
    act(&keys[0], "resolve", json!({})).await.refused(422, "as");
    assert_eq!(act(&keys[0], "resolve", json!({"as": "sent"})).await.ok()["state"], "sent");

    let attempts = &api.get(&format!("/v1/effects/{}/attempts", keys[0])).await.ok()["attempts"];
    assert_eq!(column(attempts, "event"), ["approve", "refused", "retry", "unknown", "resolve_sent"]);
    assert_eq!(attempts[0]["actor"], "token 1 (ana) for bob");
    assert_eq!(hook.requests().len(), 2);
}

#[tokio::test]
async fn a_turn_is_recovered_and_its_superseded_run_enqueues_nothing() {
    let rig = Rig::new(&Receiver::start().await.destination("crm", "0s")).await;
    let server = Served::start(rig.command("serve")).await;
    let (api, globex) = (server.client(&rig, ALL).await, server.client(&rig, "--tenant globex").await);
    let first = api.post("/v1/turns/t/begin", json!({"input": {"ask": 1}, "lease": "1us"})).await.ok();
    assert_eq!(first["status"], "started");
    for offer in ["first", "second"] {
        assert_eq!(api.put("/v1/turns/t/memories/plan", json!({"value": offer})).await.ok()["value"], "first");
    }
    assert_eq!(api.get("/v1/turns/t/memories/plan").await.ok()["value"], "first");
    globex.get("/v1/turns/t/memories/plan").await.refused(404, "no such memory");
    assert_eq!(globex.post("/v1/turns/recover", json!({})).await.ok()["turns"], json!([]));

    let second = api.post("/v1/turns/recover", json!({})).await.ok()["turns"][0].take();
    assert_eq!((&second["input"], &second["attempt"]), (&json!({"ask": 1}), &json!(2)));
    let finish = |run: &Value| {
        let mut batch = effects(&[("reply", "crm", json!({}))]);
        batch["finish"] = run["token"].clone();
        api.post("/v1/turns/t/effects", batch)
    };
    finish(&first).await.refused(409, "taken over");
    api.post("/v1/turns/t/renew", json!({"token": second["token"]})).await.ok();
    assert_eq!(finish(&second).await.ok()["effects"][0]["outcome"], "created");
    assert_eq!(api.post("/v1/turns/t/begin", json!({})).await.ok()["status"], "finished");

    for turn in ["u", "v"] {
        api.post(&format!("/v1/turns/{turn}/begin"), json!({})).await.ok();
    }
    rig.sql("select sendonce.set_aside(tenant, turn, 'restored') from sendonce.runs where state = 'running'").await;
    assert_eq!(column(&api.get("/v1/turns?state=set_aside").await.ok()["turns"], "turn"), ["u", "v"]);
    api.post("/v1/turns/u/retry", json!({})).await.ok();
    api.post("/v1/turns/v/dismiss", json!({})).await.ok();
    api.post("/v1/turns/v/retry", json!({})).await.refused(404, "set aside");
    let again = api.post("/v1/turns/recover", json!({})).await.ok()["turns"][0].take();
    api.post("/v1/turns/u/finish", json!({"token": again["token"]})).await.ok();
    assert_eq!(column(&api.get("/v1/turns").await.ok()["turns"], "state"), ["finished"; 3]);
}
