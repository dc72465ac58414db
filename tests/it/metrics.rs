//! `/metrics`, `/healthz` and `/readyz`, and the rules and dashboard that read them.

use std::collections::BTreeMap;

use crate::rig::*;

const ALERTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/config/prometheus-alerts.yml");
const CRM: &str = r#"destination="crm",kind="webhook""#;

async fn get(server: &Served, path: &str) -> reqwest::Response {
    http_client().get(format!("{}{path}", server.url)).send().await.unwrap()
}

/// The samples, by name and labels.
async fn scrape(server: &Served) -> BTreeMap<String, f64> {
    let text = get(server, "/metrics").await.error_for_status().unwrap().text().await.unwrap();
    let samples = text.lines().filter(|line| !line.starts_with('#')).map(|line| line.rsplit_once(' ').unwrap());
    samples.map(|(series, value)| (series.into(), value.parse().unwrap())).collect()
}

async fn until_metric(server: &Served, series: &str, value: f64) {
    until_eq(series, Some(value), async || scrape(server).await.get(&format!("sendonce_{series}")).copied()).await;
}

/// Waits until `/readyz` has this status and says this of one check. `/healthz` stays 200 whatever happens.
#[tokio::test]
async fn the_metrics_tell_what_happened_and_name_no_tenant() {
    let (crm, broken) = (Receiver::start().await, Receiver::start().await);
    crm.answer(|request| Reply::status(request.json()["status"].as_u64().unwrap() as u16));
    broken.answer(|_| Reply::status(401));
    let rig = Rig::new(&(crm.destination("crm", "0s") + &broken.destination("broken", "0s"))).await;
    let mut long_transaction = rig.session("app").await;
    long_transaction.sql("begin isolation level repeatable read; select 1").await;
    let server = Served::start(rig.command("run")).await;
    for (status, state) in [(200, "sent"), (422, "failed"), (200, "sent"), (502, "in_doubt"), (200, "sent")] {
        rig.until_state(&rig.enqueue(effect("crm", json!({"status": status}))).await, state).await;
    }
    rig.enqueue_all((0..4).map(|_| effect("broken", json!({})))).await;

    for (series, value) in [
        (format!(r#"outcomes_total{{outcome="sent",{CRM}}}"#).as_str(), 3.0),
        (&format!(r#"outcomes_total{{outcome="refused",{CRM}}}"#), 1.0),
        (&format!(r#"outcomes_total{{outcome="unknown",{CRM}}}"#), 1.0),
        (&format!("send_duration_seconds_count{{{CRM}}}"), 5.0),
        (&format!("delivery_latency_seconds_count{{{CRM}}}"), 3.0),
        (r#"effects{state="in_doubt"}"#, 1.0),
        (r#"effects{state="failed"}"#, 1.0),
        (r#"backlog{destination="broken",kind="webhook"}"#, 4.0),
        (r#"destination_up{destination="broken",kind="webhook"}"#, 0.0),
        (&format!("destination_up{{{CRM}}}"), 1.0),
        (&format!("oldest_due_age_seconds{{{CRM}}}"), 0.0),
        (r#"processes{role="relay"}"#, 1.0),
        (r#"processes{role="worker"}"#, 1.0),
        ("relay_active", 1.0),
    ] {
        until_metric(&server, series, value).await;
    }
    for age in [
        r#"sendonce_oldest_due_age_seconds{destination="broken",kind="webhook"}"#,
        "sendonce_oldest_snapshot_age_seconds",
    ] {
        until(age, async || scrape(&server).await[age] > 1.0).await;
    }

    let samples = scrape(&server).await;
    assert!(!format!("{samples:?}").contains("acme"));
    let dashboard: Value = serde_json::from_str(include_str!("../../config/grafana-dashboard.json")).unwrap();
    let manual = include_str!("../../docs/monitoring.md");
    let readers = format!("{dashboard} {} {manual}", std::fs::read_to_string(ALERTS).unwrap());
    let words = readers.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for name in words.filter(|word| word.starts_with("sendonce_")) {
        assert!(
            samples
                .keys()
                .any(|series| series.split('{').next() == Some(name) || series.starts_with(&format!("{name}_sum"))),
            "no metric {name}"
        );
    }

    // As rules, so that promtool reads the dashboard's queries too.
    let targets = dashboard["panels"].as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let rule = |(nth, target): (usize, &Value)| json!({"record": format!("panel_{nth}"), "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "1m")});
    let queries =
        json!({"groups": [{"name": "dashboard", "rules": targets.enumerate().map(rule).collect::<Vec<_>>()}]});
    let queries = rig.file("dashboard.yml", queries.to_string());
    Command::new("promtool").args(["check", "rules", ALERTS]).args([queries]).output().await.ok();
}

#[tokio::test]
async fn tenants_own_destinations_are_one_series_for_each_kind() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&format!("secret_key = '{SECRET_KEY}'\nallow_private = ['127.0.0.1/32']")).await;
    let server = Served::start(rig.command("run")).await;
    for tenant in ["acme", "globex"] {
        let settings = json!({"kind": "webhook", "url": hook.url, "secret": WEBHOOK_SECRET, "dedupe_window": "0s"});
        let api = server.client(&rig, &format!("--tenant {tenant} --scope manage")).await;
        api.put(&format!("/v1/destinations/{tenant}-hook"), settings).await.ok();
        let effect = || effect(&format!("{tenant}-hook"), json!({})).with("tenant", tenant);
        rig.enqueue(effect()).await;
    }
    until_metric(&server, r#"outcomes_total{outcome="sent",destination="(own)",kind="webhook"}"#, 2.0).await;
    until_metric(&server, r#"destination_up{destination="(own)",kind="webhook"}"#, 1.0).await;
    let samples = format!("{:?}", scrape(&server).await);
    assert!(!samples.contains("acme") && !samples.contains("globex"), "{samples}");
}

#[tokio::test]
async fn a_flood_of_scrapes_and_probes_is_two_queries_at_a_time() {
    let rig = Rig::new("").await;
    let server = Served::start(rig.command("serve")).await;
    let http = http_client();
    let ask = |path| http.get(format!("{}{path}", server.url)).send();
    for reply in futures_util::future::join_all(["/metrics", "/readyz"].repeat(100).into_iter().map(ask)).await {
        assert_eq!(reply.unwrap().status(), 200);
    }
    // The pool would have grown to its 16 for queries that overlapped. One more connection is the check at start-up.
    let sessions = "select count(*) <= 3 from pg_stat_activity where datname = current_database() and application_name = 'sendonce serve'";
    assert_eq!(rig.sql(sessions).await, "t");
}

#[tokio::test]
async fn each_role_is_ready_while_it_reaches_its_servers() {
    let rig = Rig::new("").await;
    let (owner, app) = (Proxy::to(&rig.url("owner")).await, Proxy::to(&rig.url("app")).await);
    let broker = Proxy::to(&rig.servers.amqp).await;
    let start = |role| {
        let command = rig.command(role).env("SENDONCE_DATABASE_URL", &owner.url).env("SENDONCE_AMQP_URL", &broker.url);
        Served::start(command.env("SENDONCE_APP_DATABASE_URL", &app.url))
    };
    let relay = start("relay").await;
    relay.until_check(200, "relay", "active").await;
    let (standby, worker, serve) = (start("relay").await, start("worker").await, start("serve").await);
    standby.until_check(200, "relay", "standby").await;
    until_metric(&standby, "relay_active", 0.0).await;
    worker.until_check(200, "worker_broker", "ok").await;
    drop(standby);

    broker.cut();
    relay.until_check(503, "relay", "no_broker").await;
    worker.until_check(503, "worker_broker", "no_broker").await;
    serve.until_check(200, "serve", "ok").await;
    broker.mend();
    worker.until_check(200, "worker_broker", "ok").await;

    [&owner, &app].into_iter().for_each(Proxy::cut);
    relay.until_check(503, "relay", "no_database").await;
    worker.until_check(503, "worker_database", "no_database").await;
    serve.until_check(503, "serve", "no_database").await;
    until_metric(&serve, r#"ready{check="serve"}"#, 0.0).await;
    until("old figures to go", async || !scrape(&serve).await.contains_key(r#"sendonce_effects{state="in_doubt"}"#))
        .await;
    [&owner, &app].into_iter().for_each(Proxy::mend);
    relay.until_check(200, "relay", "active").await;
    worker.until_check(200, "worker_database", "ok").await;
    serve.until_check(200, "serve", "ok").await;

    [&owner, &app].into_iter().for_each(Proxy::stall);
    for server in [&serve, &worker, &relay] {
        until_eq("a silent database to show", 503, async || get(server, "/readyz").await.status()).await;
    }
}

#[tokio::test]
async fn a_blocked_broker_makes_the_relay_unready() {
    let alarm = ("advanced.config", "[{rabbit, [{vm_memory_high_watermark, {absolute, 1}}]}].");
    let (rabbitmq, hook) = (Server::with_files("rabbitmq", &[alarm]).await, Receiver::start().await);
    let rig = Rig::on(rabbitmq.servers.clone(), &hook.destination("crm", "0s")).await;
    let server = Served::start(rig.command("run")).await;
    rig.enqueue(effect("crm", json!({}))).await;
    server.until_check(503, "relay", "broker_blocked").await;
    until_metric(&server, "broker_blocked", 1.0).await;
    assert!(rig.run("doctor").await.stdout.contains("broker: RabbitMQ is blocked"));
}
