//! `sendonce run` with nothing but Postgres.

use crate::rig::*;

async fn install() -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    (Rig::new(&hook.destination("crm", "0s")).await, hook)
}

fn without_broker(rig: &Rig, words: &str) -> Command {
    rig.command(words).unset("SENDONCE_AMQP_URL")
}

#[tokio::test]
async fn run_sends_a_backlog_once_and_says_that_it_has_no_broker() {
    let (rig, hook) = install().await;
    let keys = rig.enqueue_all((0..600).map(|n| effect("crm", json!(n)))).await;
    let mut sendonce = without_broker(&rig, "run --listen 127.0.0.1:0").spawn();
    rig.until_drained().await;
    assert!(keys.iter().all(|key| hook.count(key) == 1));
    assert!(sendonce.log().contains("no broker is set"), "{}", sendonce.log());
    sendonce.terminate().await.ok();
}

#[tokio::test]
async fn a_second_run_stands_by_and_takes_over() {
    let (rig, hook) = install().await;
    let mut first = without_broker(&rig, "run --listen 127.0.0.1:0").spawn();
    first.until_logged("relay is active").await;
    let second = without_broker(&rig, "run --listen 127.0.0.1:0").spawn();
    second.until_logged("relay is ready").await;
    rig.until_state(&rig.enqueue(effect("crm", json!(1))).await, "sent").await;
    first.kill();
    rig.until_state(&rig.enqueue(effect("crm", json!(2))).await, "sent").await;
    assert_eq!(hook.requests().len(), 2);
}

#[tokio::test]
async fn relay_and_worker_ask_for_rabbitmq_and_doctor_does_not() {
    let (rig, _hook) = install().await;
    for role in ["relay", "worker"] {
        without_broker(&rig, role).output().await.fails_with("only `sendonce run` works without RabbitMQ");
    }
    assert!(without_broker(&rig, "doctor").output().await.ok().contains("none is set"));
}
