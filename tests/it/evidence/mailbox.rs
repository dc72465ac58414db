//! Bounces, complaints and Sent copies, from a real Postfix through a real Dovecot.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::*;

/// Puts a mail in a user's inbox, or with `USER+FOLDER` in another folder.
async fn deliver(dovecot: &Dovecot, to: &str, mail: &str) {
    let mut stream = TcpStream::connect(("127.0.0.1", dovecot.lmtp)).await.unwrap();
    let mail = mail.lines().collect::<Vec<_>>().join("\r\n");
    let dialogue = format!("LHLO a\r\nMAIL FROM:<>\r\nRCPT TO:<{to}@acme.example>\r\nDATA\r\n{mail}\r\n.\r\nQUIT\r\n");
    stream.write_all(dialogue.as_bytes()).await.unwrap();
    let mut replies = String::new();
    stream.read_to_string(&mut replies).await.unwrap();
    assert!(replies.contains("Saved"), "{replies}");
}

fn report(kind: &str, fields: &str, original: &str) -> String {
    format!(
        "Content-Type: multipart/report; report-type={kind}; boundary=b\n\n--b\n\nSorry.\n\
         --b\nContent-Type: message/{kind}\n\n{fields}\n\n--b\nContent-Type: message/rfc822\n\n{original}\n--b--"
    )
}

#[tokio::test]
async fn postfixs_own_bounce_is_read_and_left_where_it_is() {
    let dovecot = Dovecot::start().await;
    let postfix = Postfix::with(&format!(
        "smtpd_reject_unlisted_recipient = no\ntransport_maps = inline:{{ {{gone@example.com = error:5.1.1 no such user}}, \
         {{full@example.com = error:5.2.2 mailbox full}}, {{acme.example = lmtp:inet:[127.0.0.1]:{}}} }}\n\
         lmtp_host_lookup = native",
        dovecot.lmtp
    ))
    .await;
    let mailbox =
        format!("tls = 'none'\nca = '{}'\nimap_url = 'imaps://bounces@localhost:{}'", dovecot.ca(), dovecot.imaps);
    let config =
        format!("{}bounce_to = 'bounces@acme.example'\n{mailbox}\nimap_password = ", postfix.destination("mail"));
    let rig = Rig::new(&format!("{config}'a guess'")).await;
    rig.run("doctor").await.fails_with("the login was refused");
    rig.configure(&format!("{config}'secret'"));

    let _sendonce = rig.spawn("run");
    let key = rig.enqueue(mail_to(json!(["ana@example.com", "full@example.com", "gone@example.com"]))).await;
    rig.until_sql(&deliveries_of(&key), "full@example.com bounced, gone@example.com bounced").await;
    let suppressed =
        "select address, detail from sendonce.suppressions join sendonce.deliveries on address = recipient";
    assert_eq!(as_acme(&rig, suppressed).await, "gone@example.com|5.1.1 no such user");
    let inbox = dovecot.inbox("bounces");
    assert!(inbox.len() == 1 && inbox[0].contains("/new/"), "{inbox:?}");
}

#[tokio::test]
async fn only_a_report_or_a_sent_copy_with_the_mails_token_counts() {
    let (dovecot, sink) = (Dovecot::start().await, Sink::with(&["-q", "."]).await);
    let mailbox = format!("imap_url = 'imap://me:secret@127.0.0.1:{}'", dovecot.imap);
    let rig = Rig::new(&(sink.destination("mail") + &mailbox)).await;
    let mut sendonce = rig.spawn("run");
    let mut mails = Vec::new();
    for to in ["ana@example.com", "bo@example.com"] {
        let key = rig.enqueue(mail_to(to)).await;
        rig.until_state(&key, "in_doubt").await;
        mails.push((sink.mails().into_iter().find(|mail| mail.contains(&key)).unwrap(), key));
    }
    let [(to_ana, ana), (to_bo, bo)] = &mails[..] else { unreachable!() };

    let failure =
        |to| format!("Reporting-MTA: dns; mx\n\nFinal-Recipient: rfc822; {to}\nAction: failed\nStatus: 5.1.1");
    for mail in [
        report("delivery-status", &failure("ana@example.com"), &format!("Message-ID: <{ana}@acme.example>\n\nHi")),
        report("delivery-status", &failure("ana@example.com"), &to_bo.replace(bo, ana)),
        report("delivery-status", &failure("stranger@example.com"), to_ana),
        report("disposition-notification", "Disposition: automatic-action/MDN-sent-automatically; deleted", to_ana),
        report("feedback-report", "Feedback-Type: not-spam", to_ana),
        format!("Auto-Submitted: auto-replied\nSubject: Away\n\nAction: failed\nStatus: 5.1.1\n\n{to_ana}"),
        to_ana.clone(),
        report("feedback-report", "Feedback-Type: abuse\nOriginal-Rcpt-To: redacted@example.com", to_bo),
    ] {
        deliver(&dovecot, "me", &mail).await;
    }
    rig.until_sql(&deliveries_of(bo), "bo@example.com complained").await;
    assert_eq!(rig.effect(ana).await["state"], "in_doubt");

    sendonce.terminate().await.ok();
    deliver(&dovecot, "me+Enviados", to_ana).await;
    let _sendonce = rig.spawn("run");
    rig.until_state(ana, "sent").await;
    assert_eq!(rig.sql(&deliveries_of(ana)).await, "ana@example.com accepted");
    assert_eq!(as_acme(&rig, "select address, bulk_only from sendonce.suppressions").await, "bo@example.com|t");
    assert_eq!(dovecot.inbox("me").len(), 8);
}

#[tokio::test]
async fn whoever_got_a_mail_cannot_speak_for_a_recipient_to_whom_it_has_not_gone() {
    let postfix =
        Postfix::with("smtpd_recipient_restrictions = check_recipient_access inline:{bo@example.com=DEFER}").await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let mut sendonce = rig.spawn("run");
    let key = rig.enqueue(mail_to(json!(["ana@example.com", "bo@example.com"]))).await;
    rig.until_sql("select parts #>> '{0,state}' from sendonce.queue", "sent").await;
    sendonce.terminate().await.ok();

    let bounces = ["ana@example.com", "bo@example.com"]
        .map(|to| json!({"key": key, "recipient": [to], "status": "bounced", "hard": true}));
    let bounces = quote(json!(bounces));
    rig.sql(&format!("select sendonce.take_deliveries(null, 'mail', {bounces}, trusted => false, nonce => null)"))
        .await;
    assert_eq!(part_states(&rig, &key).await, ["sent", "pending"]);
    assert_eq!(as_acme(&rig, "select address from sendonce.suppressions").await, "ana@example.com");
}
