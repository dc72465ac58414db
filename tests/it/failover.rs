//! Real standbys, and copies of a server's files.

use crate::rig::*;

struct Install {
    rig: Rig,
    hook: Receiver,
    primary: Server,
    /// The address that sendonce and the test use, which follows a failover.
    address: Proxy,
}

async fn install() -> Install {
    let (hook, primary) = (Receiver::start().await, Server::new("postgres").await);
    let address = Proxy::to(&primary.servers.postgres).await;
    let servers = Servers { postgres: address.url.clone(), ..primary.servers.clone() };
    Install { rig: Rig::on(servers, &hook.destination("crm", "0s")).await, hook, primary, address }
}

impl Install {
    /// A backlog of ten, which waits because its destination is paused.
    async fn backlog(&self) -> Vec<String> {
        self.rig.run("pause crm").await.ok();
        self.rig.enqueue_many(10, effect("crm", json!(1)).with("lane", "ana")).await
    }

    async fn fail_over_to(&self, standby: &Server) {
        self.primary.stack("kill").await;
        Session::open(&standby.servers.postgres).await.sql("select pg_promote()").await;
        self.address.retarget(&standby.servers.postgres);
    }

    /// The backlog went once before, and goes no second time, while a new effect of its lane does.
    async fn assert_held(&self, backlog: &[String], reason: &str) {
        self.rig.run("resume crm").await.ok();
        let new = self.rig.enqueue(effect("crm", json!(2)).with("lane", "ana")).await;
        self.rig.until_state(&new, "sent").await;
        let status = self.rig.run("status --check").await;
        status.fails_with(reason);
        status.fails_with("effects 10");
        assert!(self.rig.run("restored").await.ok().contains("Put 10 effects in doubt"));
        self.rig.send_one("crm").await;
        assert!(backlog.iter().all(|key| self.hook.count(key) == 1));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_that_lagged_sends_nothing_twice() {
    for worker_survives in [true, false] {
        let it = install().await;
        let mut sendonce = it.rig.spawn("run");
        it.rig.send_one("crm").await;
        let backlog = it.backlog().await;
        let replication = Proxy::to(&it.primary.servers.postgres).await;
        let standby = Server::copy_of(&replication.url, true).await;
        replication.cut();
        it.rig.run("resume crm").await.ok();
        it.rig.until_drained().await;

        if !worker_survives {
            sendonce.kill();
        }
        it.fail_over_to(&standby).await;
        let _restarted = (!worker_survives).then(|| it.rig.spawn("run"));
        it.assert_held(&backlog, if worker_survives { "had committed more" } else { "no surviving worker" }).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_synchronous_standby_and_a_restart_hold_nothing() {
    let it = install().await;
    let _processes = ["run", "worker"].map(|words| it.rig.spawn(words));
    it.rig.send_one("crm").await;
    let backlog = it.backlog().await;
    it.primary.stack("kill").await;
    it.primary.stack("start").await;

    let standby = Server::copy_of(&it.primary.servers.postgres, true).await;
    let mut admin = it.rig.superuser().await;
    admin.sql("alter system set synchronous_standby_names = '*'").await;
    admin.sql("select pg_reload_conf()").await;
    until_eq("the standby", "sync", async || admin.sql("select sync_state from pg_stat_replication").await).await;
    let workers = "select count(*) from sendonce.processes where role = 'worker' and not dead and seen_at > ";
    it.rig.until_sql(&format!("{workers} '{}'", admin.sql("select now()").await), "2").await;

    it.fail_over_to(&standby).await;
    it.rig.run("resume crm").await.ok();
    it.rig.until_drained().await;
    assert!(backlog.iter().all(|key| it.hook.count(key) == 1));
    assert_eq!(it.rig.run("status --check --json").await.json()["held"], Value::Null);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_notices_that_the_servers_files_were_put_back() {
    let it = install().await;
    let backlog = it.backlog().await;
    let copy = Server::copy_of(&it.primary.servers.postgres, false).await;
    // The copy has never heard of this worker.
    let _sendonce = it.rig.spawn("run");
    it.rig.run("resume crm").await.ok();
    it.rig.until_drained().await;

    it.primary.stack("kill").await;
    it.address.retarget(&copy.servers.postgres);
    it.rig.until_sql("select sendonce.held(null) ->> 'effects'", "10").await;
    it.assert_held(&backlog, "had committed more").await;
}
