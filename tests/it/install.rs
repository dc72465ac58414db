//! `migrate`, the connections' roles, settings, and backups.

use crate::rig::*;

const ENQUEUE: &str = "enqueue --tenant acme --turn t --slot s --destination crm --message {}";

async fn unmigrated() -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::unmigrated(Servers::shared(), &hook.destination("crm", "0s")).await, hook)
}

#[tokio::test]
async fn the_install_keeps_to_its_schema_and_needs_no_superuser_extension_or_broker() {
    let (rig, _) = unmigrated().await;
    rig.sql("create table _sqlx_migrations (mine int); insert into _sqlx_migrations values (7)").await;
    let outside = "select (select count(*) from pg_extension), (select count(*) from pg_proc where pronamespace = 'public'::regnamespace), \
                   (select count(*) from pg_class where relnamespace = 'public'::regnamespace), (table _sqlx_migrations)";
    let before = rig.sql(outside).await;
    rig.command("migrate").unset("SENDONCE_AMQP_URL").output().await.ok();
    assert_eq!(rig.sql(outside).await, before);
    rig.enqueue(effect("crm", json!({}))).await;
}

#[tokio::test]
async fn migrate_may_run_again_and_several_at_once() {
    let (rig, _) = unmigrated().await;
    for _ in 0..2 {
        for mut migrate in [(); 3].map(|()| rig.spawn("migrate")) {
            migrate.exit().await.ok();
        }
        rig.enqueue(effect("crm", json!({}))).await;
    }
    assert_eq!(rig.sql("select count(*) from sendonce.all_effects").await, "2");
}

#[tokio::test]
async fn migrate_creates_a_missing_restricted_role_if_it_may() {
    let (rig, _) = unmigrated().await;
    let url = rig.url("new").replace('@', ":it%27s%20secret@");
    let migrate = async || rig.command("migrate").env("SENDONCE_APP_DATABASE_URL", &url).output().await;
    let refused = migrate().await;
    refused.fails_with(&rig.role("new"));
    assert!(!refused.text().contains("secret"), "{refused:?}");

    let mut superuser = rig.superuser().await;
    superuser.sql(&format!("alter role {} createrole", rig.role("owner"))).await;
    migrate().await.ok();
    assert_eq!(
        rig.session("new").await.sql(&format!("select outcome from {}", effect("crm", json!({})))).await,
        "created"
    );
    let role =
        format!("select rolpassword is not null, rolbypassrls from pg_authid where rolname = '{}'", rig.role("new"));
    assert_eq!(superuser.sql(&role).await, "t|f");
}

#[tokio::test]
async fn no_other_command_migrates() {
    let (rig, _) = unmigrated().await;
    for words in ["relay", "worker", "run --listen 127.0.0.1:0", ENQUEUE] {
        rig.run(words).await.fails_with("sendonce migrate");
    }
    assert_eq!(rig.sql("select to_regnamespace('sendonce')").await, "");
}

#[tokio::test]
async fn a_restricted_url_whose_role_skips_policies_is_refused() {
    let (rig, _) = unmigrated().await;
    rig.run("migrate").await.ok();
    let (bypass, member) = (rig.create_role("bypass").await, rig.create_role("member").await);
    rig.run(&format!("grant {bypass}")).await.ok();
    rig.superuser().await.sql(&format!("alter role {bypass} bypassrls; grant {} to {member}", rig.role("owner"))).await;
    for url in [rig.url("owner"), rig.url("bypass"), rig.url("member"), rig.superuser_url().into()] {
        for words in ["migrate", ENQUEUE] {
            rig.command(words).env("SENDONCE_APP_DATABASE_URL", &url).output().await.fails_with("row-level security");
        }
    }
}

#[tokio::test]
async fn the_owners_url_alone_works_and_says_that_policies_are_idle() {
    let (rig, hook) = unmigrated().await;
    let alone = |words| rig.command(words).unset("SENDONCE_APP_DATABASE_URL");
    alone("migrate").output().await.ok();
    alone(ENQUEUE).output().await.ok();
    let sendonce = alone("run --listen 127.0.0.1:0").spawn();
    hook.until_requests(1).await;
    sendonce.until_logged("idle").await;
}

#[tokio::test]
async fn an_aihummer_env_file_works_as_it_is() {
    let (rig, _) = unmigrated().await;
    let (owner, app) = (rig.url("owner"), rig.url("app"));
    let file = format!(
        "# gateway\nAIHUMMER_DATABASE_URL={owner}?sslmode=disable\nAIHUMMER_DB_APP_URL=\"{app}?sslmode=disable\"\n\n\
         AIHUMMER_MASTER_KEY=a$b#c\nAIHUMMER_GATEWAY_ADDR=:8765\n"
    );
    rig.file("gateway.env", file);
    for words in ["migrate", ENQUEUE] {
        let command = rig.command(words).args(["--env-file", "gateway.env"]);
        command.unset("SENDONCE_DATABASE_URL").unset("SENDONCE_APP_DATABASE_URL").output().await.ok();
    }
    let seen = rig.session("app").await.sql("set sendonce.tenant = 'acme'; select turn from sendonce.effects").await;
    assert_eq!(seen, "t");
}

#[tokio::test]
async fn a_wrong_setting_stops_start_up_and_is_named() {
    let (rig, _) = unmigrated().await;
    rig.command("migrate").env("SENDONCE_PORT", "tcp://127.0.0.1:8470").output().await.ok();
    for (variable, value, name) in [
        ("SENDONCE_AMQP__PREFX", "x", "amqp.prefx"),
        ("SENDONCE_SHUTDOWN_TIMEOUT", "soon", "shutdown_timeout"),
        ("SENDONCE_DESTINATIONS__CRM__KIND", "pigeon", "destinations.crm.kind"),
        ("SENDONCE_DESTINATIONS__CRM__SECRET", "hunter2!", "destinations.crm.secret"),
        ("SENDONCE_DATABASE_URL", "hunter2", "database_url"),
        ("SENDONCE_AMQP_URL", "hunter2", "amqp_url"),
    ] {
        for role in ["relay", "worker"] {
            let output = rig.command(role).env(variable, value).output().await;
            let text = output.text().to_lowercase();
            assert!(
                output.code == Some(1) && text.contains(name) && !text.contains("hunter2"),
                "{variable}: {output:?}"
            );
        }
    }
}

#[tokio::test]
async fn the_owners_plain_dump_restores_to_a_working_install_without_secrets() {
    let (old, hook) = unmigrated().await;
    old.run("migrate").await.ok();
    let effects = ["acme", "globex"].map(|tenant| effect("crm", json!({})).with("tenant", tenant));
    old.enqueue_all(effects.clone()).await;
    let dump = Command::new("pg_dump").args(["--no-owner", "--no-privileges", &old.url("owner")]).output().await.ok();
    assert!(!dump.contains(WEBHOOK_SECRET.trim_start_matches("whsec_")));

    let new = Rig::unmigrated(Servers::shared(), &hook.destination("crm", "0s")).await;
    Command::new("psql").args(["-X", "--set=ON_ERROR_STOP=1", &new.url("owner")]).stdin(dump).output().await.ok();
    new.run("migrate").await.ok();
    new.run("restored --nothing-lost").await.ok();
    for effect in effects {
        assert_eq!(new.session("app").await.sql(&format!("select outcome from {effect}")).await, "replayed");
    }
    let _sendonce = new.spawn("run");
    new.until_drained().await;
    assert_eq!(hook.requests().len(), 2);
}

#[tokio::test]
async fn a_new_roles_password_is_never_sent_to_postgres() {
    let rig = Rig::unmigrated(Servers::shared(), "").await;
    let url = rig.url("new").replacen('@', ":hush-hush@", 1);
    let migrate = || rig.command("migrate").env("SENDONCE_APP_DATABASE_URL", &url).output();
    migrate().await.fails_with("the owner has no permission");

    // Given the password itself, Postgres would now store an MD5 hash.
    let (owner, mut admin) = (rig.role("owner"), rig.superuser().await);
    admin.sql(&format!("alter role {owner} createrole; alter role {owner} set password_encryption = md5")).await;
    migrate().await.ok();
    let stored = admin.sql(&format!("select rolpassword from pg_authid where rolname = '{}'", rig.role("new"))).await;
    assert!(stored.starts_with("SCRAM-SHA-256$"), "{stored}");
}
