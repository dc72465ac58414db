//! `sendonce follow`, on the log of a real Postfix.

use std::fs;

use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::*;

fn follow(rig: &Rig, log: impl AsRef<std::ffi::OsStr>) -> Process {
    rig.command("follow mail --log").args([log]).spawn()
}

/// Hands Postfix a mail under an effect's id, as a worker would that then died. With no `dot`, it is cut off.
async fn hand_over(postfix: &Postfix, key: &str, dot: &str) {
    let mut stream = TcpStream::connect(("127.0.0.1", postfix.port)).await.unwrap();
    let text = "A line of a long report.\r\n".repeat(9000);
    let mail = format!(
        "EHLO a.example\r\nMAIL FROM:<no-reply@acme.example>\r\nRCPT TO:<ana@example.com>\r\nDATA\r\n\
         Message-ID: <{key}@acme.example>\r\n\r\n{text}{dot}"
    );
    stream.write_all(mail.as_bytes()).await.unwrap();
    stream.shutdown().await.unwrap();
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.unwrap();
}

#[tokio::test]
async fn only_a_mail_that_reached_the_queue_counts_and_only_for_its_own_destination() {
    let postfix = Postfix::start().await;
    let (rig, key) = in_doubt(mail_to("ana@example.com"), &postfix.destination("other")).await;
    let pipe = async |words| rig.command(words).stdin(postfix.log().trim_end()).output().await.ok();

    hand_over(&postfix, &key, "").await;
    postfix.until_logged(&format!("message-id=<{key}@")).await;
    pipe("follow mail --log -").await;
    assert_eq!(rig.effect(&key).await["state"], "in_doubt");

    hand_over(&postfix, &key, ".\r\n").await;
    postfix.until_logged("status=sent").await;
    pipe("follow other --log -").await;
    assert_eq!(rig.effect(&key).await["state"], "in_doubt");
    pipe("follow mail --log -").await;
    assert_eq!(rig.effect(&key).await["state"], "sent");
    assert_eq!(rig.sql(&deliveries_of(&key)).await, "ana@example.com accepted, ana@example.com delivered");

    rig.run("follow mail --log missing.log").await.fails_with("cannot read missing.log");
    rig.run("follow post --log -").await.fails_with("no shared destination");
}

#[tokio::test]
async fn each_recipients_fate_is_taken_and_only_a_dead_address_is_suppressed() {
    let fates = "transport_maps = inline:{ {gone@example.com = error:5.1.1 no such user}, \
                 {strict@example.com = error:5.7.1 not today}, {slow@example.com = retry:4.4.1 later} }";
    let postfix = Postfix::with(&format!("{fates}\nsmtpd_reject_unlisted_recipient = no")).await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let (_sendonce, mut follow) = (rig.spawn("run"), follow(&rig, postfix.log_file()));
    let to = ["Ana@bücher.example", "gone@example.com", "slow@example.com", "strict@example.com"];
    let key = rig.enqueue(mail_to(to.as_slice())).await;

    let fates = ["delivered", "bounced", "deferred", "bounced"];
    let expected = to.iter().zip(fates).map(|(to, fate)| format!("{to} accepted, {to} {fate}").to_lowercase());
    rig.until_sql(&deliveries_of(&key), &expected.collect::<Vec<_>>().join(", ")).await;
    assert_eq!(as_acme(&rig, "select address from sendonce.suppressions").await, "gone@example.com");
    assert_eq!(rig.until_state(&key, "sent").await["attempts"], 1);
    follow.terminate().await.ok();
}

#[tokio::test]
async fn no_line_is_lost_through_rotation_or_while_follow_is_down() {
    let postfix = Postfix::start().await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let _sendonce = rig.spawn("run");
    // Each mail's real lines, in two halves that end in mid-line.
    let mut halves = Vec::new();
    for nth in 1..=4 {
        let before = postfix.log().len();
        rig.enqueue(mail_to("ana@example.com")).await;
        until("the mail", async || postfix.log().matches(": removed\n").count() == nth).await;
        let lines = postfix.log()[before..].to_owned();
        let middle = lines.find("(queue active)\n").unwrap() + 15;
        halves.push((lines[..middle].to_owned(), lines[middle..].to_owned()));
    }
    let log = rig.file("mail.log", "");
    let append = |text: &str| {
        let mut file = fs::File::options().create(true).append(true).open(&log).unwrap();
        std::io::Write::write_all(&mut file, text.as_bytes()).unwrap();
    };
    let until_taken = async |count: usize| {
        rig.until_sql("select count(*) from sendonce.all_deliveries", &count.to_string()).await;
    };

    let mut follower = follow(&rig, &log);
    let (begun, ended) = halves[0].1.split_at(20);
    append(&format!("{}{begun}", halves[0].0));
    until_taken(1).await;
    append(&format!("{ended}{}", halves[1].0));
    fs::rename(&log, log.with_extension("log.3")).unwrap();
    append(&halves[1].1);
    until_taken(4).await;

    follower.signal("STOP");
    append(&halves[2].0);
    fs::copy(&log, log.with_extension("log.2")).unwrap();
    fs::write(&log, &halves[2].1).unwrap();
    follower.signal("CONT");
    until_taken(6).await;

    append(&halves[3].0);
    until_taken(7).await;
    follower.kill();
    Command::new("sh")
        .args(["-ec", "mv mail.log mail.log.1; gzip mail.log.1"])
        .folder(log.parent().unwrap())
        .output()
        .await
        .ok();
    append(&halves[3].1);
    rig.sql("delete from sendonce.delivery_log where key in (select key from sendonce.ledger order by id limit 1)")
        .await;
    let mut follower = follow(&rig, &log);
    // The first mail's lie before the bookmark, and are not taken again.
    rig.until_sql("select count(distinct key), count(*) from sendonce.all_deliveries", "3|6").await;
    follower.terminate().await.ok();
}
