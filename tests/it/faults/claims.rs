//! Faults at the worst moment: while a claim is being made, or held.

use std::time::Duration;

use tokio::time::sleep;

use super::providers::{Mishap, Providers};
use super::{LEASE, STATES, assert_once, enqueue};
use crate::rig::*;

const DOUBTS: &str = "select count(*) from sendonce.all_attempts where event = 'unknown'";

async fn worker_behind_a_proxy(rig: &Rig) -> (Process, Proxy) {
    let link = Proxy::to(&rig.url("owner")).await;
    (rig.command("worker").env("SENDONCE_DATABASE_URL", &link.url).spawn(), link)
}

/// Enqueues an effect, and returns while its first claim is committing. That lasts until the session is dropped.
async fn catch_a_claim(rig: &Rig) -> (Vec<String>, Session) {
    let mut gate = rig.session("owner").await;
    gate.sql(
        "create function gate() returns trigger language plpgsql as $$ begin
             while not pg_try_advisory_xact_lock_shared(7) loop perform pg_sleep(0.01); end loop;
             return null;
         end $$;
         create constraint trigger gate after update on sendonce.queue initially deferred
         for each row when (new.claim is not null) execute function gate();
         select pg_advisory_lock(7)",
    )
    .await;
    let keys = enqueue(rig, 1).await;
    rig.until_sql(&activity("wait_event = 'PgSleep'"), "t").await;
    (keys, gate)
}

fn activity(condition: &str) -> String {
    format!("select exists (select from pg_stat_activity where datname = current_database() and {condition})")
}

#[tokio::test]
async fn a_long_outage_of_postgres_with_sends_in_flight_puts_nothing_in_doubt() {
    let (postgres, hook) = (Server::new("postgres").await, Receiver::start().await);
    hook.script(vec![Reply::status(200).held(); 8]);
    let rig = Rig::on(postgres.servers.clone(), &(hook.destination("crm", "0s") + "timeout = '2min'")).await;
    // A commit that does not insist is now lost in a crash.
    for setting in ["synchronous_commit = off", "wal_writer_delay = '10s'"] {
        rig.superuser().await.sql(&format!("alter system set {setting}; ")).await;
    }
    rig.superuser().await.sql("select pg_reload_conf()").await;
    let keys = enqueue(&rig, 8).await;
    let (_relay, (_worker, link)) = (rig.spawn("relay"), worker_behind_a_proxy(&rig).await);
    hook.until_requests(8).await;

    link.cut();
    postgres.stack("kill").await;
    hook.release();
    sleep(LEASE + Duration::from_secs(1)).await;
    postgres.stack("start").await;
    let relay_is_back = "select count(*) from sendonce.processes
                         where role = 'relay' and seen_at > pg_postmaster_start_time() + '3s'";
    rig.until_sql(relay_is_back, "1").await;
    assert_eq!(rig.sql(STATES).await, "sending|8");

    link.mend();
    rig.until_sql(STATES, "sent|8").await;
    assert_eq!(rig.sql(DOUBTS).await, "0");
    assert_once(&hook, &keys);
}

#[tokio::test]
async fn a_claim_whose_reply_is_lost_is_sent_once() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let (_relay, (_worker, link)) = (rig.spawn("relay"), worker_behind_a_proxy(&rig).await);
    let (keys, gate) = catch_a_claim(&rig).await;
    link.stall_replies();
    drop(gate);
    rig.until_sql(STATES, "sending|1").await;
    link.cut();
    link.mend();
    rig.until_sql(STATES, "sent|1").await;
    assert_once(&hook, &keys);
}

#[tokio::test]
async fn a_claim_that_commits_after_the_worker_gave_up_on_it_is_sent_once() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    let (_relay, worker) = (rig.spawn("relay"), rig.spawn("worker"));
    let (keys, gate) = catch_a_claim(&rig).await;
    worker.until_logged("did not answer").await;
    rig.until_sql(&activity("wait_event_type = 'Lock'"), "t").await;
    drop(gate);
    rig.until_sql(STATES, "sent|1").await;
    assert_once(&hook, &keys);
}

#[tokio::test]
async fn a_worker_that_thaws_after_its_lease_and_the_dedupe_window_writes_nothing() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&(hook.destination("crm", "8s") + "timeout = '3s'")).await;
    let (_relay, mut worker) = (rig.spawn("relay"), rig.spawn("worker"));
    let (keys, gate) = catch_a_claim(&rig).await;
    worker.signal("STOP");
    drop(gate);
    let mut heir = rig.spawn("worker");
    rig.until_sql(STATES, "in_doubt|1").await;
    heir.terminate().await.ok();

    worker.signal("CONT");
    worker.until_logged("lease has ended").await;
    enqueue(&rig, 1).await;
    rig.until_sql(STATES, "in_doubt|1\nsent|1").await;
    worker.terminate().await.ok();
    assert_eq!(hook.count(&keys[0]), 0);
}

#[tokio::test]
async fn a_receipt_between_a_resend_and_its_claim_makes_one_mail() {
    let providers = Providers::start();
    providers.inbox.lock().unwrap().mishaps.push(Mishap::AnswersTooLate);
    let rig = Rig::new(&providers.config.replace("timeout = '3s'", "timeout = '1min'")).await;
    let mail = |subject| effect("mail", json!({"to": "0@example.com", "subject": subject, "text": "Hi"}));
    let key = rig.enqueue(mail("0.0.0.1")).await;
    let (_relay, (_worker, link)) = (rig.spawn("relay"), worker_behind_a_proxy(&rig).await);
    until("the mail", async || providers.arrivals() == 1).await;
    link.cut();
    rig.until_state(&key, "in_doubt").await;

    rig.run("pause mail").await.ok();
    rig.run(&format!("resolve {key} --resend")).await.ok();
    assert_eq!(rig.sql(STATES).await, "pending|1");
    link.mend();
    assert_eq!(rig.until_state(&key, "sent").await["receipt"], json!({"reply": "250 queued"}));
    rig.run("resume mail").await.ok();
    rig.enqueue(mail("0.1.0.1")).await;
    rig.until_sql(STATES, "sent|2").await;
    assert_eq!(providers.arrivals(), 2);
}

/// Takes back every effect, as a crash does to commits that were not synchronous. Their ids are handed out again.
const FORGET: &str = "delete from sendonce.queue; delete from sendonce.ledger; select setval('sendonce.ids', 1, false)";

#[tokio::test]
async fn what_a_worker_holds_of_a_forgotten_effect_is_not_taken_for_the_next_with_its_id() {
    let hook = Receiver::start().await;
    hook.script([Reply::status(200).held()]);
    let rig = Rig::new(&(hook.destination("crm", "0s") + "concurrency = 1")).await;
    // The worker holds a receipt for one, and the message of the other.
    let forgotten = enqueue(&rig, 2).await;
    let _sendonce = rig.spawn("run");
    hook.until_requests(1).await;
    rig.until_sql(&activity("query like '%l.message%' and state = 'idle'"), "t").await;
    rig.sql(FORGET).await;
    let keys = enqueue(&rig, 2).await;
    hook.release();
    rig.until_sql(STATES, "sent|2").await;
    assert_once(&hook, &keys);
    assert_eq!(hook.count(&forgotten[0]) + hook.count(&forgotten[1]), 1);
}
