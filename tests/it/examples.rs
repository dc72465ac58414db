//! The programs in `examples/`, run as their own comments say. The gateways are run in [`crate::clients`].

#[expect(dead_code, reason = "the example's `main`")]
#[path = "../../examples/orders.rs"]
mod orders;

use crate::rig::*;

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

/// An install that sends mail, whose restricted role may recover turns and make tables of its own.
pub async fn install() -> (Rig, Mailpit, Process) {
    let mailpit = Mailpit::start().await;
    let rig = Rig::new(&mailpit.destination("mail")).await;
    rig.run(&format!("grant {} --recover", rig.role("app"))).await.ok();
    rig.sql(&format!("grant create on schema public to {}", rig.role("app"))).await;
    let sendonce = rig.spawn("run");
    (rig, mailpit, sendonce)
}

/// The text of each mail, oldest first, once all are sent.
async fn texts(rig: &Rig, mailpit: &Mailpit) -> Vec<Value> {
    rig.until_drained().await;
    mailpit.mails().await.iter().rev().map(|mail| mail["Snippet"].clone()).collect()
}

pub async fn sign_up_twice(rig: &Rig, mailpit: &Mailpit, url: &str) {
    for outcome in [" created ", " replayed "] {
        let node = Command::new("node").args(["node/enqueue.js", "acme", "ana@example.com"]).folder(EXAMPLES);
        assert!(node.env("DATABASE_URL", url).output().await.ok().contains(outcome));
    }
    assert_eq!(texts(rig, mailpit).await, ["Your account is ready."]);
}

#[tokio::test]
async fn the_node_example_welcomes_once() {
    let (rig, mailpit, _sendonce) = install().await;
    sign_up_twice(&rig, &mailpit, &rig.url("app")).await;
}

#[tokio::test]
async fn the_rust_example_sends_one_receipt() {
    let (rig, mailpit, _sendonce) = install().await;
    let pool = crate::library::pool(&rig).await;
    for outcome in [sendonce::Outcome::Created, sendonce::Outcome::Replayed] {
        assert_eq!(orders::place(&pool, "acme", "7", "ana@example.com").await.unwrap().outcome, outcome);
    }
    assert_eq!(texts(&rig, &mailpit).await, ["Thank you. Your receipt is attached."]);
    assert_eq!(mailpit.mails().await[0]["Attachments"], 1);
}
