//! PgBouncer: apps work through it in transaction mode, and everything does in session mode.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use futures_util::future::join_all;
use sendonce::{Mail, Turn};
use sqlx::postgres::PgConnectOptions;

use crate::examples::{install, sign_up_twice};
use crate::rig::*;

pub struct Pooler {
    port: u16,
    _process: Process,
}

impl Pooler {
    /// Two server connections for each role, taken in turn, so that a client seldom gets the same one twice.
    pub async fn start(rig: &Rig, more_settings: &str) -> Self {
        let (port, server) = (free_port(), rig.superuser_url());
        let users = ["app", "owner", "app.project", "owner.project"]
            .map(|role| format!("\"{}\" \"\"\n", rig.role(role)))
            .concat();
        let users = rig.file("users.txt", users);
        // It refuses to run as root, and reads its files before it changes user.
        let user = if users.metadata().unwrap().uid() == 0 { "user = nobody" } else { "" };
        let settings = format!(
            "[databases]\n* = host={} port={}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\n\
             unix_socket_dir =\nauth_type = trust\nauth_file = {}\npool_mode = transaction\ndefault_pool_size = 2\n\
             server_round_robin = 1\n{user}\n{more_settings}\n",
            server.host_str().unwrap(),
            server.port().unwrap(),
            users.display()
        );
        let process = Command::new("pgbouncer").args([rig.file("pgbouncer.ini", settings)]).spawn();
        process.until_logged("process up").await;
        Self { port, _process: process }
    }

    pub fn url(&self, rig: &Rig, role: &str) -> String {
        format!("postgres://{}@127.0.0.1:{}/{}", rig.role(role), self.port, rig.name)
    }
}

#[tokio::test]
async fn the_node_example_works_through_it() {
    let (rig, mailpit, _sendonce) = install().await;
    let pooler = Pooler::start(&rig, "").await;
    sign_up_twice(&rig, &mailpit, &pooler.url(&rig, "app")).await;
}

#[tokio::test]
async fn the_library_and_the_command_work_through_it_and_leave_no_tenant_behind() {
    let (rig, _mailpit, _sendonce) = install().await;
    let pooler = Pooler::start(&rig, "").await;
    let url = pooler.url(&rig, "app");
    let options = url.parse::<PgConnectOptions>().unwrap().extra_float_digits(None).statement_cache_capacity(0);
    let pool = sqlx::PgPool::connect_with(options).await.unwrap();

    let whole_turn = async |tenant: u32| {
        let turn = Turn::begin(&pool, &tenant.to_string(), "t", (), Duration::from_secs(60)).await?.unwrap();
        assert_eq!(turn.remember("plan", tenant).await?, tenant);
        let mut transaction = turn.transaction().await?;
        let effects = ["a", "b"].map(|slot| turn.effect(slot, "mail", Mail::new(slot).to("ana@example.com")));
        sendonce::enqueue_all(&mut *transaction, &effects).await?;
        let seen: i64 =
            sqlx::query_scalar("select count(*) from sendonce.effects").fetch_one(&mut *transaction).await?;
        turn.finish(transaction).await.map(|()| seen)
    };
    for seen in join_all((0..8).map(whole_turn)).await {
        assert_eq!(seen.unwrap(), 2);
    }

    let mut connection = pool.acquire().await.unwrap();
    for turn in 0..4 {
        let message = r#"{"to":"ana@example.com","subject":"Hi"}"#;
        let words = format!("enqueue --tenant acme --turn {turn} --slot s --destination mail --message {message}");
        rig.command(&words).env("SENDONCE_APP_DATABASE_URL", &url).output().await.ok();
        let leaked = sqlx::raw_sql("select from sendonce.effects").fetch_all(&mut *connection).await.unwrap();
        assert_eq!(leaked.len(), 0);
    }
    rig.until_sql("select state, count(*) from sendonce.all_effects group by 1", "sent|20").await;
}

#[tokio::test]
async fn relay_worker_and_migrate_refuse_it_by_name() {
    let rig = Rig::new("").await;
    for settings in ["", "server_round_robin = 0"] {
        let pooler = Pooler::start(&rig, settings).await;
        for words in ["relay", "worker", "migrate"] {
            let command = rig.command(words).env("SENDONCE_DATABASE_URL", pooler.url(&rig, "owner"));
            let output = command.env("SENDONCE_APP_DATABASE_URL", pooler.url(&rig, "app")).output().await;
            output.fails_with("SENDONCE_DATABASE_URL must be a direct connection to Postgres, not to a pooler");
        }
    }
}

/// Supabase's pooler drops start-up options, and names each user `role.project`.
#[tokio::test]
async fn everything_works_through_it_in_session_mode() {
    let hook = Receiver::start().await;
    let rig = Rig::unmigrated(Servers::shared(), &hook.destination("crm", "0s")).await;
    let (name, port) = (&rig.name, rig.superuser_url().port().unwrap());
    let route = |role| format!("{role} = host=127.0.0.1 port={port} dbname={name} user={name}_{role}\n");
    let settings = "pool_mode = session\ndefault_pool_size = 30\nignore_startup_parameters = options\n[databases]\n";
    let pooler = Pooler::start(&rig, &[settings, &route("owner"), &route("app")].concat()).await;
    let url = |role| format!("postgres://{name}_{role}.project@127.0.0.1:{}/{role}", pooler.port);
    let pooled = |words| {
        rig.command(words).env("SENDONCE_DATABASE_URL", url("owner")).env("SENDONCE_APP_DATABASE_URL", url("app"))
    };

    pooled("migrate").output().await.ok();
    assert_eq!(rig.sql("select name from sendonce.roles").await, rig.role("app"));
    let mut first = Served::start(pooled("run")).await;
    first.until_check(200, "relay", "active").await;
    let second = Served::start(pooled("run")).await;
    second.until_check(200, "relay", "standby").await;
    rig.send_one("crm").await;
    pooled("doctor").output().await.ok();
    pooled("restored").output().await.fails_with("stop them all first");
    first.process.terminate().await.ok();
    rig.send_one("crm").await;
}
