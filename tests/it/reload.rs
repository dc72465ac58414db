//! SIGHUP.

use crate::rig::*;

#[tokio::test]
async fn a_reload_takes_the_new_settings_at_once_and_lets_a_slow_send_finish() {
    let (old, new) = (Receiver::start().await, Receiver::start().await);
    let rig = Rig::new(&format!("shutdown_timeout = '1ms'\n{}", old.destination("crm", "0s"))).await;
    let mut server = Served::start(rig.command("run")).await;
    let api = server.client(&rig, "--tenant acme").await;
    old.answer(|_| Reply::status(200).held());
    let slow = rig.enqueue(effect("crm", json!({}))).await;
    old.until_requests(1).await;

    rig.configure(&format!("log.format = 'json'\n{}{}", new.destination("crm", "0s"), new.destination("added", "0s")));
    server.process.signal("HUP");
    server.process.until_logged(r#""message":"reloaded the configuration""#).await;
    rig.until_sql("select count(*) from sendonce.destinations", "2").await;
    for destination in ["crm", "added"] {
        let key = rig.enqueue(effect(destination, json!({}))).await;
        rig.until_state(&key, "sent").await;
        assert_eq!(new.count(&key), 1);
    }
    assert_eq!(api.get(&format!("/v1/effects/{slow}")).await.ok()["state"], "sending");

    old.release();
    rig.until_state(&slow, "sent").await;
    assert_eq!((old.requests().len(), new.count(&slow)), (1, 0));
    server.process.terminate().await.ok();
}

#[tokio::test]
async fn a_bad_configuration_is_named_and_the_old_one_stays() {
    let hook = Receiver::start().await;
    let good = hook.destination("crm", "0s");
    let rig = Rig::new(&good).await;
    let broker = |password: &str| {
        let mut url = url::Url::parse(&rig.servers.amqp).unwrap();
        url.set_password(Some(password)).unwrap();
        rig.file("sendonce.env", format!("SENDONCE_AMQP_URL={url}"));
    };
    rig.file("sendonce.env", format!("SENDONCE_AMQP_URL={}", rig.servers.amqp));
    let mut server = Served::start(rig.command("run --env-file sendonce.env").unset("SENDONCE_AMQP_URL")).await;
    rig.enqueue(effect("crm", json!({})).with("needs_approval", true)).await;

    let other_kind = "[destinations.crm]\nkind = 'telegram'\ntoken = '1:a'\nurl = 'http://127.0.0.1:1'";
    for (config, cause) in [(&*format!("{good}\nrat = 1"), "rat"), (other_kind, "has a backlog"), (&good, "RabbitMQ")] {
        if cause == "RabbitMQ" {
            broker("wrong");
        }
        rig.configure(config);
        server.process.signal("HUP");
        let is_refusal =
            |line: &str| line.split_once("kept the old configuration").is_some_and(|it| it.1.contains(cause));
        until(cause, async || server.process.log().lines().any(is_refusal)).await;
        rig.until_state(&rig.enqueue(effect("crm", json!({}))).await, "sent").await;
    }
    server.process.terminate().await.ok();
}
