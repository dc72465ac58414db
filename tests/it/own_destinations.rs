//! Tenants' own destinations. The guard on private addresses is tried only on this test's own loopback servers.

use crate::rig::*;

const LOOPBACK: &str = "allow_private = ['127.0.0.1/32']\n";
const MANAGER: &str = "--tenant acme --scope send,read,resolve,manage";
const CRM: &str = "/v1/destinations/crm";

fn webhook(url: &str) -> Value {
    json!({"kind": "webhook", "url": url, "secret": WEBHOOK_SECRET, "dedupe_window": "0s"})
}

fn keyed(rig: &Rig, words: &str) -> Command {
    rig.command(words).env("SENDONCE_SECRET_KEY", SECRET_KEY)
}

async fn set(rig: &Rig, url: &str) -> Output {
    keyed(rig, "destination set crm --tenant acme --file -").stdin(webhook(url).to_string()).output().await
}

async fn send(rig: &Rig, tenant: &str) -> String {
    let key = rig.enqueue(effect("crm", json!({})).with("tenant", tenant)).await;
    rig.until_state(&key, "sent").await;
    key
}

#[tokio::test]
async fn an_own_destination_hides_the_shared_one_and_changes_without_a_restart() {
    let (shared, first, second) = (Receiver::start().await, Receiver::start().await, Receiver::start().await);
    let rig = Rig::new(&format!("{LOOPBACK}{}overridable = true", shared.destination("crm", "0s"))).await;
    let server = Served::start(keyed(&rig, "run")).await;
    let api = server.client(&rig, MANAGER).await;

    assert_eq!(api.put(CRM, webhook(&first.url)).await.ok()["own"], true);
    assert_eq!(first.count(&send(&rig, "acme").await), 1);
    assert_eq!(shared.count(&send(&rig, "globex").await), 1);
    set(&rig, &second.url).await.ok();
    assert_eq!(second.count(&send(&rig, "acme").await), 1);

    let globex = server.client(&rig, "--tenant globex --scope read,manage").await;
    assert_eq!(globex.get(CRM).await.ok()["own"], false);
    globex.delete(CRM).await.refused(404, "of its own");
    api.delete(CRM).await.ok();
    assert_eq!(shared.count(&send(&rig, "acme").await), 1);
    assert_eq!([shared, first, second].map(|hook| hook.requests().len()), [2, 1, 1]);
}

#[tokio::test]
async fn secrets_cannot_be_read_back_and_shared_destinations_tell_nothing_of_others() {
    let hook = Receiver::start().await;
    let shared = format!("{}{}tenants = ['globex']", hook.destination("open", "0s"), hook.destination("closed", "0s"));
    let rig = Rig::new(&format!("{LOOPBACK}{shared}")).await;
    let server = Served::start(keyed(&rig, "serve")).await;
    let api = server.client(&rig, MANAGER).await;
    let mut seen = api.put(CRM, webhook(&format!("{}/hooks?key=hush-hush", hook.url))).await.ok().to_string();
    rig.sql("update sendonce.destinations set error = 'no mailbox bob@globex' where tenant is null").await;

    let listed = api.get("/v1/destinations").await.ok();
    assert_eq!(
        listed["destinations"].as_array().unwrap().iter().map(|one| &one["name"]).collect::<Vec<_>>(),
        ["crm", "open"]
    );
    assert!(!listed.to_string().contains("globex"));
    seen += &(listed.to_string() + &rig.run("destination list --json").await.ok() + &server.process.log());
    seen += &Command::new("pg_dump").args([rig.url("owner")]).output().await.ok();
    seen += &rig.sql("select encode(sealed, 'escape') from sendonce.sealed_settings").await;
    assert!(!seen.contains("hush-hush") && !seen.contains(&WEBHOOK_SECRET[6..]));

    let mut app = rig.session("app").await;
    for sql in [
        "table sendonce.sealed_settings",
        "table sendonce.destinations",
        "select sendonce.remove_destination_for('acme', 'crm')",
    ] {
        assert!(app.error(sql).await.contains("permission denied"), "{sql}");
    }
    let without_token = "select sendonce.set_tenant('acme'); select sendonce.remove_destination('', 'crm')";
    assert!(app.error(without_token).await.contains("scope manage"));
}

#[tokio::test]
async fn a_tenant_reads_its_address_and_its_receivers_words_and_changes_one_setting() {
    let (shared, first, second) = (Receiver::start().await, Receiver::start().await, Receiver::start().await);
    let rig = Rig::new(&format!("{LOOPBACK}{}", shared.destination("all", "0s"))).await;
    let server = Served::start(keyed(&rig, "run")).await;
    let (api, reader) = (server.client(&rig, MANAGER).await, server.client(&rig, "--tenant acme").await);
    let mut settings = webhook(&format!("{}/hooks?key=hush-query", first.url));
    settings["headers"] = json!({"X-Key": "hush-header"});
    assert_eq!(api.put(CRM, settings).await.ok()["url"], format!("{}/hooks", first.url));
    assert_eq!(reader.get(CRM).await.ok()["url"], json!(null));
    let listed = "select sendonce.set_tenant('acme'); select name, kind, own from sendonce.list_destinations()";
    assert!(rig.session("app").await.sql(listed).await.ends_with("all|webhook|f\ncrm|webhook|t"));

    let page = format!("No\n  `amount`: hush-query hush-header {WEBHOOK_SECRET} {}", "x".repeat(4 << 20));
    let quoted = "HTTP 400 Bad Request: No `amount`: [token] [token] whsec_[token] xxx";
    for (hook, name, start, length) in [(&first, "crm", quoted, 322), (&shared, "all", "HTTP 400 Bad Request", 20)] {
        hook.script([Reply::status(400).body(&page)]);
        let row = rig.until_state(&rig.enqueue(effect(name, json!({}))).await, "failed").await;
        assert!(row["error"].as_str().is_some_and(|error| error.starts_with(start) && error.len() == length), "{row}");
    }

    api.patch(CRM, json!({"url": format!("{}/moved", first.url), "headers": {"X-More": "1"}})).await.ok();
    keyed(&rig, "destination change crm --tenant acme headers.X-More= rate=50/s").output().await.ok();
    send(&rig, "acme").await;
    let last = first.requests().pop().unwrap();
    assert_eq!([last.uri.path(), last.header("x-key"), last.header("x-more")], ["/moved", "hush-header", ""]);
    assert!(keyed(&rig, "destination list").output().await.ok().contains(&format!("{}/moved", first.url)));

    api.patch(CRM, json!({"url": second.url})).await.refused(422, "give `headers.X-Key` again");
    api.patch(CRM, json!({"rate": "fast"})).await.refused(422, "`rate`");
    api.patch("/v1/destinations/all", json!({"rate": "1/s"})).await.refused(404, "of its own");
    reader.patch(CRM, json!({"rate": "1/s"})).await.refused(403, "manage");
    api.patch(CRM, json!({"url": second.url, "headers": null})).await.ok();
    assert_eq!(second.count(&send(&rig, "acme").await), 1);
    assert_eq!(second.requests()[0].header("x-key"), "");
}

#[tokio::test]
async fn a_mailbox_that_moves_needs_its_password_again() {
    let (first, second, rig) = (Receiver::start().await, Receiver::start().await, Rig::new(LOOPBACK).await);
    let [smtp, imap] = ["smtp://", "imap://ana@"].map(|start| first.url.replace("http://", start));
    let set = format!("destination set mail --tenant acme kind=smtp url={smtp} from=a@acme.example imap_url={imap}");
    keyed(&rig, &format!("{set} imap_password=hush")).output().await.ok();
    let change =
        format!("destination change mail --tenant acme imap_url={}", second.url.replace("http://", "imap://ana@"));
    keyed(&rig, &change).output().await.fails_with("give `imap_password` again");
    keyed(&rig, &format!("{change} imap_password=other")).output().await.ok();
}

#[tokio::test]
async fn a_token_server_at_a_private_address_is_refused_too() {
    let (hook, oauth) = (Receiver::start().await, TokenServer::start(json!(60)).await);
    let rig = Rig::new("").await;
    let mut settings = webhook(&hook.url);
    settings["oauth"] = oauth.settings();
    let set = keyed(&rig, "destination set crm --tenant acme --file -").stdin(settings.to_string());
    set.output().await.fails_with("`oauth.token_url`: the host is at a private address");
}

#[tokio::test]
async fn a_tenant_cannot_take_what_only_the_operator_may() {
    let hook = Receiver::start().await;
    let rig = Rig::new(LOOPBACK).await;
    let server = Served::start(keyed(&rig, "serve")).await;
    let api = server.client(&rig, MANAGER).await;
    let file = rig.file("ca.pem", "");
    for (key, value) in [
        ("ca", json!(file)),
        ("client_cert", json!(file)),
        ("proxy", json!(hook.url)),
        ("concurrency", json!(65)),
        ("timeout", json!("11min")),
        ("give_up_after", json!("31d")),
        ("tenants", json!(["globex"])),
        ("colour", json!("red")),
    ] {
        let mut settings = webhook(&hook.url);
        settings[key] = value;
        api.put(CRM, settings).await.refused(422, if key == "ca" { "may not name a file" } else { key });
    }

    for name in 0..100 {
        api.put(&format!("/v1/destinations/{name}"), webhook(&hook.url)).await.ok();
    }
    api.put(CRM, webhook(&hook.url)).await.refused(422, "at most 100");
    api.put("/v1/destinations/0", webhook(&hook.url)).await.ok();
    let bot = json!({"kind": "telegram", "token": "1:a", "url": hook.url});
    api.put("/v1/destinations/0", bot).await.refused(422, "remove it first");

    let keyless = Served::start(rig.command("serve")).await;
    keyless.with_token(&api.token).put(CRM, webhook(&hook.url)).await.refused(403, "SENDONCE_SECRET_KEY");
}

#[tokio::test]
async fn a_private_address_is_refused_when_it_is_set_and_when_it_is_dialled() {
    let hook = Receiver::start().await;
    let port = hook.url.rsplit(':').next().unwrap();
    let rig = Rig::new("").await;
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        set(&rig, &format!("http://{host}:{port}")).await.fails_with("private address");
        let smtp = format!("destination set mail --tenant acme kind=smtp from=a@acme.example url=smtp://{host}:{port}");
        keyed(&rig, &smtp).output().await.fails_with("private address");
    }

    rig.configure(LOOPBACK);
    set(&rig, &format!("http://localhost:{port}")).await.ok();
    rig.configure("");
    let server = Served::start(keyed(&rig, "run")).await;
    let api = server.client(&rig, MANAGER).await;
    rig.enqueue(effect("crm", json!({}))).await;
    until("the refusal", async || api.get(CRM).await.ok()["error"].to_string().contains("private address")).await;
    assert!(hook.requests().is_empty());
}

#[tokio::test]
async fn a_removed_destinations_backlog_fails_and_never_falls_back() {
    let (shared, own) = (Receiver::start().await, Receiver::start().await);
    let rig = Rig::new(&format!("{LOOPBACK}{}overridable = true", shared.destination("crm", "0s"))).await;
    let server = Served::start(keyed(&rig, "run")).await;
    let api = server.client(&rig, MANAGER).await;
    api.put(CRM, webhook(&own.url)).await.ok();

    own.script([Reply::status(500).held()]);
    let in_flight = rig.enqueue(effect("crm", json!({}))).await;
    own.until_requests(1).await;
    let waiting = rig.enqueue(effect("crm", json!({})).with("needs_approval", true)).await;
    let later = rig.enqueue(effect("crm", json!({})).with("send_at", "2999-01-01T00:00:00Z")).await;
    let mut app = rig.session("app").await;
    let uncommitted = app.sql(&format!("begin; select key from {}", effect("crm", json!({})))).await;
    assert_eq!(api.delete(CRM).await.ok()["ended"], 2);
    assert_eq!(rig.effect(&waiting).await["state"], "cancelled");
    own.release();
    app.sql("commit").await;
    for key in [&in_flight, &later, &uncommitted] {
        assert_eq!(rig.until_state(key, "failed").await["error"], "the destination \"crm\" was removed");
    }
    assert_eq!((own.requests().len(), shared.requests().len()), (1, 0));

    api.put(CRM, webhook(&own.url)).await.ok();
    api.post(&format!("/v1/effects/{uncommitted}/retry"), json!({})).await.ok();
    rig.until_state(&uncommitted, "sent").await;
    assert_eq!(own.count(&uncommitted), 1);
    api.post(&format!("/v1/effects/{later}/retry"), json!({})).await.ok();
    assert!(rig.effect(&later).await["next_attempt_at"].as_str().unwrap().starts_with("2999"));
}

#[tokio::test]
async fn without_a_tenant_a_name_means_the_shared_destination() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&format!("{LOOPBACK}{}overridable = true\n", hook.destination("crm", "0s"))).await;
    let shared = rig.enqueue(effect("crm", json!({}))).await;
    let server = Served::start(keyed(&rig, "serve")).await;
    server.client(&rig, MANAGER).await.put(CRM, webhook(&hook.url)).await.ok();
    let own = rig.enqueue(effect("crm", json!({}))).await;
    rig.run("cancel --destination crm --yes").await.ok();
    assert_eq!(rig.effect(&shared).await["state"], "cancelled");
    assert_eq!(rig.effect(&own).await["state"], "pending");
}

#[tokio::test]
async fn a_shared_destination_changes_its_kind_only_without_a_backlog() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let key = rig.enqueue(effect("crm", json!({}))).await;
    rig.configure("[destinations.crm]\nkind = 'telegram'\ntoken = '1:a'\nurl = 'http://127.0.0.1:1'");
    rig.run("migrate").await.fails_with("a backlog for another kind");
    rig.run(&format!("cancel {key}")).await.ok();
    rig.run("pause crm").await.ok();
    rig.run("migrate").await.ok();
    let kinds = "select kind, removed, paused_at is not null from sendonce.destinations order by id";
    assert_eq!(rig.sql(kinds).await, "webhook|t|f\ntelegram|f|t");

    // A worker that still has the old file must not send the new kind's messages its own way.
    let key = rig.enqueue(effect("crm", json!({"to": 1, "text": "Hi"}))).await;
    rig.run("resume crm").await.ok();
    let relay = rig.spawn("relay");
    relay.until_logged("relay is active").await;
    rig.configure(&hook.destination("crm", "0s"));
    let _worker = rig.spawn("worker");
    until("the refusal", async || rig.effect(&key).await["error"].to_string().contains("of kind telegram")).await;
    assert!(hook.requests().is_empty());
}

#[tokio::test]
async fn a_shared_destination_is_retired_once_it_has_left_the_configuration() {
    let rig = Rig::new(&Receiver::start().await.destination("crm", "0s")).await;
    let key = rig.enqueue(effect("crm", json!({}))).await;
    rig.run("destination remove crm").await.fails_with("still in the configuration");
    rig.configure("");
    rig.run("destination remove crm").await.ok();
    assert_eq!(rig.effect(&key).await["state"], "failed");
    let error = rig.session("app").await.error(&format!("select from {}", effect("crm", json!({})))).await;
    assert!(error.contains("unknown destination"));
    rig.run("destination remove crm").await.fails_with("no such destination");
}

#[tokio::test]
async fn the_key_can_be_changed_and_a_wrong_one_only_delays() {
    let hook = Receiver::start().await;
    let rig = Rig::new(LOOPBACK).await;
    set(&rig, &hook.url).await.ok();
    let renewed = |words| rig.command(words).env("SENDONCE_SECRET_KEY", "n".repeat(32));

    let mut early = Served::start(renewed("run")).await;
    let key = rig.enqueue(effect("crm", json!({}))).await;
    early.process.until_logged("does not open").await;
    early.process.terminate().await.ok();
    renewed("destination reseal").output().await.fails_with("no key opens \"crm\" of \"acme\"");

    renewed("destination reseal")
        .env("SENDONCE_OTHER_SECRET_KEYS", json!([SECRET_KEY]).to_string())
        .output()
        .await
        .ok();
    let _late = Served::start(renewed("run")).await;
    rig.until_state(&key, "sent").await;
    rig.command("destination list").env("SENDONCE_SECRET_KEY", "short").output().await.fails_with("secret_key");
}

#[tokio::test]
async fn a_hint_from_before_a_restore_does_not_pin_old_settings() {
    let (old, new) = (Receiver::start().await, Receiver::start().await);
    let rig = Rig::new(LOOPBACK).await;
    set(&rig, &old.url).await.ok();
    rig.enqueue(effect("crm", json!({}))).await;
    let worker = keyed(&rig, "worker").spawn();
    worker.until_logged("worker is ready").await;
    let hints = "select json_build_object('effects', json_agg(h))
                 from (select key, id, version, destination, 9 as revision, size from sendonce.queue) h";
    rig.broker.publish("webhook", &rig.sql(hints).await).await;
    rig.until_drained().await;

    set(&rig, &new.url).await.ok();
    let _relay = rig.spawn("relay");
    assert_eq!(new.count(&send(&rig, "acme").await), 1);
}

#[tokio::test]
async fn a_restore_does_not_hand_out_a_lost_destinations_id() {
    let rig = Rig::new(LOOPBACK).await;
    rig.run("restored").await.ok();
    set(&rig, &Receiver::start().await.url).await.ok();
    assert_eq!(rig.sql("select id > 1000000 from sendonce.destinations").await, "t");
}

#[tokio::test]
async fn a_removal_ends_the_whole_backlog_and_a_shared_destination_can_come_back() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let key = rig.enqueue(effect("crm", json!({}))).await;
    let held = effect("crm", json!({})).with("needs_approval", true).with_sql("slot", "n::text");
    rig.sql(&format!("select count(*) from generate_series(1, 5000) n, {held}")).await;
    rig.configure("");
    assert!(rig.run("destination remove crm").await.ok().contains("ended 5001"));

    rig.configure(&hook.destination("crm", "0s"));
    rig.run("migrate").await.ok();
    rig.run(&format!("retry {key}")).await.ok();
    let _sendonce = rig.spawn("run");
    rig.until_state(&key, "sent").await;
}

#[tokio::test]
async fn a_tenant_cannot_end_a_pause_by_setting_its_destination_anew() {
    let hook = Receiver::start().await;
    let rig = Rig::new(LOOPBACK).await;
    let server = Served::start(keyed(&rig, "serve")).await;
    let api = server.client(&rig, MANAGER).await;
    api.put(CRM, webhook(&hook.url)).await.ok();
    rig.run("pause crm --tenant acme").await.ok();
    for settings in [webhook(&hook.url), json!({"kind": "telegram", "token": "1:a", "url": hook.url})] {
        api.delete(CRM).await.ok();
        assert_eq!(api.put(CRM, settings).await.ok()["paused"], true);
    }
    rig.run("resume crm --tenant acme").await.ok();
    api.delete(CRM).await.ok();
    assert_eq!(api.put(CRM, webhook(&hook.url)).await.ok()["paused"], false);
}
