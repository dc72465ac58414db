//! The recipe in docs/operating.md for settling doubt from Postfix's log, run as it is written.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::rig::*;

/// Waits until Postfix has dealt with all it got, follows the recipe, and waits for what that resends.
async fn follow_recipe(rig: &Rig, postfix: &Postfix) {
    until("Postfix to finish", async || {
        let log = postfix.log();
        let lines = |text| log.matches(text).count();
        lines(": connect from") == lines(": disconnect from")
            && lines("(queue active)") == lines("status=sent")
            && ["incoming", "active"]
                .iter()
                .all(|queue| postfix.log_file().with_file_name(queue).read_dir().unwrap().count() == 0)
    })
    .await;
    let manual = include_str!("../../docs/operating.md");
    let recipe = manual.split("```sh\n").find(|block| block.starts_with("awk")).unwrap().split("```").next().unwrap();
    let mut lines = recipe.lines().partition::<Vec<_>, _>(|line| line.starts_with("sendonce "));
    let awk = lines.1.join("\n").replace("/var/log/mail.log", postfix.log_file().to_str().unwrap());
    Command::new("sh").args(["-ec", &awk]).folder(rig.file("accepted.log", "").parent().unwrap()).output().await.ok();
    for line in lines.0.drain(..) {
        eprint!("{}", rig.run(line["sendonce ".len()..].trim_end_matches(" &&")).await.ok());
    }
    let _worker = rig.spawn("worker");
    rig.until_sql("select count(*) from sendonce.all_effects where state <> 'sent'", "0").await;
}

/// Passes connections on to `port`, but cuts the first that has carried a megabyte.
async fn cutter(port: u16) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (own, has_cut) = (listener.local_addr().unwrap().port(), Arc::new(AtomicBool::new(false)));
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let has_cut = has_cut.clone();
            tokio::spawn(async move {
                let mut server = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
                let ((from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
                let mut from_client = from_client.take(if has_cut.load(Ordering::SeqCst) { u64::MAX } else { 1 << 20 });
                tokio::select! {
                    _ = tokio::io::copy(&mut from_client, &mut to_server) => {}
                    _ = tokio::io::copy(&mut from_server, &mut to_client) => {}
                }
                has_cut.fetch_or(from_client.limit() == 0, Ordering::SeqCst);
                to_server.shutdown().await.ok();
            });
        }
    });
    own
}

#[tokio::test]
async fn a_mail_that_was_cut_before_its_end_does_not_count_as_sent() {
    let postfix = Postfix::start().await;
    let config =
        postfix.destination("mail").replace(&postfix.port.to_string(), &cutter(postfix.port).await.to_string());
    let rig = Rig::new(&config).await;
    let (_relay, mut worker) = (rig.spawn("relay"), rig.spawn("worker"));
    let text = "A line of a long report.\n".repeat(44_000);
    let key = rig.enqueue(effect("mail", json!({"to": "ana@example.com", "subject": "Report", "text": text}))).await;
    rig.until_state(&key, "in_doubt").await;
    worker.terminate().await.ok();
    postfix.until_logged(&format!("message-id=<{key}@")).await;
    assert!(postfix.delivered().is_empty());

    follow_recipe(&rig, &postfix).await;
    until_eq("the mail", ["ana@example.com"], async || postfix.delivered()).await;
}

#[tokio::test]
async fn after_ten_kills_the_recipe_leaves_none_missing_and_none_twice() {
    let postfix = Postfix::start().await;
    let rig = Rig::new(&(postfix.destination("mail") + "concurrency = 8")).await;
    let _relay = rig.spawn("relay");
    let mut expected = Vec::new();
    for round in 0..10 {
        let addresses: Vec<_> = (0..40).map(|n| format!("user{round}{n:02}@example.com")).collect();
        rig.enqueue_all(addresses.iter().map(|to| effect("mail", json!({"to": to, "subject": "Hello", "text": "Hi"}))))
            .await;
        expected.extend(addresses);
        let mut owner = rig.session("owner").await;
        let claimants = "select count(distinct worker) from sendonce.queue where claimed_at > ";
        let claimants = format!("{claimants} '{}'", owner.sql("select now()").await);
        let (before, mut worker) = (postfix.delivered().len(), rig.spawn("worker"));
        until("a send", async || owner.sql(&claimants).await != "0" || postfix.delivered().len() > before + 20).await;
        worker.kill();
    }
    let mut worker = rig.spawn("worker");
    rig.until_drained().await;
    worker.terminate().await.ok();
    rig.run("status --check").await.fails_with("in doubt");

    follow_recipe(&rig, &postfix).await;
    until("every mail", async || postfix.delivered().len() >= expected.len()).await;
    assert_eq!(postfix.delivered(), expected);
}
