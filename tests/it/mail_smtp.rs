//! The SMTP dialogue against real servers, one attempt at a time, through the library.

use std::path::Path;

use sendonce::config::Settings;
use sendonce::effect::Outcome;
use sendonce::kinds::net::Net;
use sendonce::kinds::{BUILT_IN, Destination, Message, Parcel, Prepared, Rendered};
use tempfile::TempDir;

use crate::rig::*;

const PASSWORD: &str = "p@ss/w0rd";
const NO_STRANGERS: &str = "smtpd_recipient_restrictions = check_recipient_access \
    inline:{ {bad.example = 550 5.1.1 no such user}, {busy.example = 450 4.2.0 try later} }\n";

pub fn open(url: &str, mut settings: Value) -> anyhow::Result<Destination> {
    for (key, value) in [("kind", "smtp"), ("url", url), ("from", "no-reply@acme.example")] {
        settings[key] = value.into();
    }
    Destination::open("mail", Settings::new("mail", serde_json::from_value(settings)?), BUILT_IN, &Net::default())
}

fn plain(port: u16) -> Destination {
    open(&format!("smtp://127.0.0.1:{port}"), json!({})).unwrap()
}

fn parcel(destination: &Destination, message: Value) -> Parcel {
    let message =
        Message { key: uuid::Uuid::new_v4(), created_at: chrono::Utc::now(), json: message.to_string().into() };
    match destination.sender.render(&message).unwrap() {
        Rendered::Recipients { from, addresses, payload } => {
            Parcel { key: message.key, payload, from, recipients: addresses, ..Parcel::default() }
        }
        other => panic!("{other:?}"),
    }
}

pub fn to(addresses: &[&str]) -> Value {
    json!({"to": addresses, "text": "Hi"})
}

/// Each recipient's outcome, as `Debug` prints it.
pub async fn attempt(destination: &Destination, message: Value) -> Vec<String> {
    let parcel = parcel(destination, message);
    let (declined, ready) = match within("the dialogue", destination.sender.prepare(&parcel)).await {
        Prepared::Stopped(outcome) => return vec![format!("{outcome:?}"); parcel.recipients.len()],
        Prepared::Ready(ready) => (Vec::new(), Some(ready)),
        Prepared::Partly { declined, ready } => (declined, ready),
    };
    let mut outcomes: Vec<Option<Outcome>> = match ready {
        Some(ready) => vec![Some(within("the reply", ready.send()).await); parcel.recipients.len()],
        None => vec![None; parcel.recipients.len()],
    };
    for (place, outcome) in declined {
        outcomes[place] = Some(outcome);
    }
    outcomes.into_iter().map(|outcome| format!("{:?}", outcome.expect("an outcome for each recipient"))).collect()
}

/// `Sent`, `Retry` and so on, with spaces between.
pub async fn classes(destination: &Destination, message: Value) -> String {
    let outcomes = attempt(destination, message).await;
    outcomes.iter().map(|outcome| outcome.split('(').next().unwrap()).collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn each_way_to_fail_at_each_step_is_read_for_what_it_means() {
    // With -p the server offers no PIPELINING.
    for pipelining in [&[][..], &["-p"]] {
        for (option, step, expected, kept) in [
            ("-f", "VRFY", "Sent", 1),
            ("-q", "CONNECT", "Broken", 0),
            ("-f", "EHLO", "Broken", 0),
            ("-r", "MAIL", "Retry", 0),
            ("-f", "MAIL", "Broken", 0),
            ("-q", "MAIL", "Retry", 0),
            ("-r", "RCPT", "Retry", 0),
            ("-f", "RCPT", "Refused", 0),
            ("-q", "RCPT", "Retry", 0),
            ("-Q", "RCPT", "Retry", 0),
            ("-r", "DATA", "Retry", 0),
            ("-f", "DATA", "Refused", 0),
            ("-q", "DATA", "Retry", 0),
            ("-r", ".", "Retry", 1),
            ("-f", ".", "Refused", 1),
            ("-q", ".", "Unknown", 1),
        ] {
            let sink = Sink::with(&[pipelining, &[option, step]].concat()).await;
            let (destination, case) = (plain(sink.port), format!("{pipelining:?} {option} {step}"));
            // The second attempt meets whatever the first left in the pool.
            for _ in 0..2 {
                let found = classes(&destination, to(&["ana@example.com", "bo@example.com"])).await;
                assert_eq!(found, format!("{expected} {expected}"), "{case}");
            }
            until_eq(&case, 2 * kept, async || sink.mails().len()).await;
        }
    }
}

#[tokio::test]
async fn the_senders_quota_breaks_the_destination_and_fails_no_mail() {
    let sink = Sink::with(&["-f", "DATA", "-B", "550 5.4.5 Daily user sending limit exceeded"]).await;
    let outcomes = attempt(&plain(sink.port), to(&["ana@example.com"])).await;
    assert_eq!(outcomes, [r#"Broken("550 5.4.5 Daily user sending limit exceeded (at DATA)")"#]);
}

#[tokio::test]
async fn a_cut_in_the_middle_of_a_large_mail_leaves_no_doubt() {
    let sink = Sink::with(&["-A", "0"]).await;
    let message = json!({"to": "ana@example.com", "attachments": [{"filename": "a", "content": "A".repeat(16 << 20)}]});
    assert_eq!(classes(&plain(sink.port), message).await, "Retry");
}

#[tokio::test]
async fn each_recipient_has_its_own_result_on_one_reused_connection() {
    for more in ["", "smtpd_discard_ehlo_keywords = pipelining"] {
        let postfix = Postfix::with(&format!("{NO_STRANGERS}{more}")).await;
        let destination = plain(postfix.port);
        let mixed = to(&["a@bad.example", "ana@example.com", "a@busy.example", "josé@example.com"]);
        assert_eq!(classes(&destination, mixed).await, "Undeliverable Sent Retry Sent");
        assert_eq!(classes(&destination, to(&["a@bad.example", "a@busy.example"])).await, "Undeliverable Retry");
        assert!(attempt(&destination, to(&["bo@example.com"])).await[0].contains("250 2.0.0 Ok: queued as "));

        let expected = ["ana@example.com", "bo@example.com", "josé@example.com"];
        until_eq("deliveries", expected, async || postfix.delivered()).await;
        assert_eq!(postfix.log().matches(": connect from").count(), 1);
        drop(destination);
        postfix.until_logged(" quit=1 ").await;
    }
}

#[tokio::test]
async fn a_send_that_is_dropped_after_the_354_sends_nothing() {
    let postfix = Postfix::start().await;
    let destination = plain(postfix.port);
    let parcel = parcel(&destination, to(&["ana@example.com"]));
    assert!(matches!(destination.sender.prepare(&parcel).await, Prepared::Ready(_)));
    postfix.until_logged("lost connection after DATA (0 bytes)").await;

    assert_eq!(classes(&destination, to(&["bo@example.com"])).await, "Sent");
    until_eq("deliveries", ["bo@example.com"], async || postfix.delivered()).await;
}

#[tokio::test]
async fn a_large_mail_goes_before_the_claim_and_only_its_dot_after() {
    let postfix = Postfix::start().await;
    let destination = plain(postfix.port);
    let parcel = parcel(&destination, json!({"to": "ana@example.com", "text": "A line.\n".repeat(100_000)}));
    assert!(matches!(destination.sender.prepare(&parcel).await, Prepared::Ready(_)));
    postfix.until_logged(&format!("lost connection after DATA ({} bytes)", parcel.payload.len())).await;
    assert!(postfix.delivered().is_empty());
}

#[tokio::test]
async fn a_line_of_one_dot_arrives_as_it_was_written() {
    for text in [".\n..\nend\n.".to_owned(), ".\n".repeat(50_000)] {
        let sink = Sink::with(&[]).await;
        assert_eq!(classes(&plain(sink.port), json!({"to": "ana@example.com", "text": text})).await, "Sent");
        let body = async || sink.mails().concat().split_once("\n\n").map(|(_, body)| body.trim_end().to_owned());
        until("the text", async || body().await.as_deref() == Some(text.trim_end())).await;
    }
}

#[tokio::test]
async fn a_server_that_gives_up_during_the_claim_leaves_no_doubt() {
    let postfix = Postfix::with("smtpd_timeout = 1s").await;
    let destination = plain(postfix.port);
    let parcel = parcel(&destination, to(&["ana@example.com"]));
    let Prepared::Ready(ready) = destination.sender.prepare(&parcel).await else { panic!("not ready") };
    postfix.until_logged("disconnect from").await;
    tokio::task::yield_now().await;
    assert!(matches!(ready.send().await, Outcome::Retry(_)));
}

#[tokio::test]
async fn a_recipients_address_does_not_decide_how_a_reply_is_read() {
    let postfix = Postfix::with("smtpd_recipient_restrictions = reject").await;
    for user in ["\"Client host rejected\"", "\"Sender address rejected\"", "SubmissionQuotaExceeded"] {
        let outcome = &attempt(&plain(postfix.port), to(&[&format!("{user}@example.com")])).await[0];
        assert!(outcome.starts_with("Refused") && outcome.contains(user.trim_matches('"')), "{outcome}");
    }
}

#[tokio::test]
async fn a_server_that_will_not_relay_fails_no_mail() {
    let postfix = Postfix::with("smtpd_relay_restrictions = reject_unauth_destination").await;
    let outcomes = attempt(&plain(postfix.port), to(&["a@example.com"])).await;
    assert_eq!(outcomes, [r#"Retry("554 5.7.1 <a@example.com>: Relay access denied (at RCPT TO)")"#]);
}

#[tokio::test]
async fn unusual_addresses_are_offered_to_the_server() {
    let postfix = Postfix::start().await;
    let unusual = to(&["a..b@example.com", "Jane @ Acme <jane@example.com>"]);
    assert_eq!(classes(&plain(postfix.port), unusual).await, "Sent Sent");
    let delivered = async || postfix.delivered().join(" ").replace('"', "");
    until_eq("deliveries", "a..b@example.com jane@example.com", delivered).await;
}

#[tokio::test]
async fn a_mail_is_dated_when_it_goes() {
    let created_at = chrono::Utc::now() - chrono::Days::new(7);
    let message = Message { key: uuid::Uuid::new_v4(), created_at, json: to(&["a@example.com"]).to_string().into() };
    let Ok(Rendered::Recipients { payload, .. }) = plain(25).sender.render(&message) else { panic!("not a mail") };
    let date = mail_parser::MessageParser::default().parse(&payload).unwrap().date().unwrap().to_timestamp();
    assert!(chrono::Utc::now().timestamp() - date < 3600);
}

#[tokio::test]
async fn a_connection_that_the_server_has_closed_is_replaced_silently() {
    let postfix = Postfix::with("smtpd_timeout = 1s").await;
    let destination = plain(postfix.port);
    assert_eq!(classes(&destination, to(&["ana@example.com"])).await, "Sent");
    postfix.until_logged("timeout after END-OF-MESSAGE").await;
    assert_eq!(classes(&destination, to(&["bo@example.com"])).await, "Sent");
}

#[tokio::test]
async fn the_servers_limits_cost_only_what_they_must() {
    let limits =
        "smtpd_recipient_limit = 2\nsmtpd_hard_error_limit = 2\nmessage_size_limit = 5000\nsmtputf8_enable = no";
    let postfix = Postfix::with(&format!("{NO_STRANGERS}{limits}")).await;
    let destination = plain(postfix.port);
    assert_eq!(
        classes(&destination, to(&["a@example.com", "b@example.com", "c@example.com"])).await,
        "Sent Sent Retry"
    );
    // The server hangs up on so many errors, but its refusals stand, so the next attempt gets further.
    let strangers = to(&["a@example.com", "a@bad.example", "b@bad.example", "c@bad.example", "b@example.com"]);
    assert_eq!(classes(&destination, strangers).await, "Retry Undeliverable Undeliverable Retry Retry");

    let large = attempt(&destination, json!({"to": "a@example.com", "text": "x".repeat(6000)})).await;
    assert!(large[0].starts_with("Undeliverable") && large[0].contains("size limit is 5000"), "{large:?}");
    let foreign = attempt(&destination, to(&["josé@example.com"])).await;
    assert!(foreign[0].starts_with("Undeliverable") && foreign[0].contains("SMTPUTF8"), "{foreign:?}");
    assert_eq!(classes(&destination, to(&["ana@bücher.example"])).await, "Sent");
}

/// Writes `ca.pem`, a `cert.pem` and `key.pem` for 127.0.0.1, and `users`, and gives Mailpit with them.
async fn secure_mailpit(folder: &Path, mode: &str) -> Mailpit {
    let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
    let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE -CA ca.pem -CAkey ca.key";
    for words in [
        format!("{new} -subj /CN=authority -keyout ca.key -out ca.pem"),
        format!("{new} -subj /CN=relay -keyout key.pem -out cert.pem {leaf}"),
    ] {
        Command::new("openssl").args(words.split(' ')).folder(folder).output().await.ok();
    }
    std::fs::write(folder.join("users"), format!("ana:{PASSWORD}\n")).unwrap();
    let [cert, key, users] = ["cert.pem", "key.pem", "users"].map(|name| folder.join(name).display().to_string());
    Mailpit::with(&["--smtp-tls-cert", &cert, "--smtp-tls-key", &key, "--smtp-auth-file", &users, mode]).await
}

#[tokio::test]
async fn tls_and_the_login_are_checked_both_ways() {
    for (scheme, mode) in [("smtp", "--smtp-require-starttls"), ("smtps", "--smtp-require-tls")] {
        let folder = TempDir::new().unwrap();
        let mailpit = secure_mailpit(folder.path(), mode).await;
        let (ca, port) = (folder.path().join("ca.pem"), mailpit.smtp_port);
        let url = format!("{scheme}://127.0.0.1:{port}");

        let in_url = open(&format!("{scheme}://ana:p%40ss%2Fw0rd@127.0.0.1:{port}"), json!({"ca": ca})).unwrap();
        let pem = std::fs::read_to_string(&ca).unwrap();
        let in_keys = open(&url, json!({"ca": pem, "username": "ana", "password": PASSWORD})).unwrap();
        for destination in [&in_url, &in_keys] {
            destination.sender.check().await.unwrap();
            for text in ["Hi".into(), "A longer mail.\n".repeat(20_000)] {
                assert_eq!(classes(destination, json!({"to": "ana@example.com", "text": text})).await, "Sent");
            }
        }

        let tls = (scheme == "smtp").then_some("starttls");
        for (url, settings, cause) in [
            (&url, json!({"ca": ca, "username": "ana", "password": "mistaken"}), "authentication failed: 535"),
            (&url, json!({"ca": ca}), "530"),
            (&url, json!({"tls": tls}), "UnknownIssuer"),
            (&url.replace("127.0.0.1", "localhost"), json!({"ca": ca}), "not valid for name"),
        ] {
            let outcome = &attempt(&open(url, settings).unwrap(), to(&["ana@example.com"])).await[0];
            assert!(outcome.starts_with("Broken") && outcome.contains(cause), "{scheme} {cause}: {outcome}");
        }
        assert_eq!(mailpit.mails().await.len(), 4);
    }
}

#[tokio::test]
async fn a_server_without_starttls_gets_nothing_in_the_clear() {
    let sink = Sink::with(&[]).await;
    let destination = open(&format!("smtp://127.0.0.1:{}", sink.port), json!({"tls": "starttls"})).unwrap();
    assert!(attempt(&destination, to(&["ana@example.com"])).await[0].contains("does not offer STARTTLS"));
    assert!(sink.mails().is_empty());
}

#[tokio::test]
async fn a_server_that_repeats_the_password_is_not_quoted() {
    let sink = Sink::with(&["-f", "AUTH", "-B", &format!("535 5.7.8 {PASSWORD} is wrong")]).await;
    let login = json!({"username": "ana", "password": PASSWORD});
    let error = open(&format!("smtp://127.0.0.1:{}", sink.port), login).unwrap().sender.check().await.unwrap_err();
    assert!(error.ends_with("authentication failed: 535 5.7.8"), "{error}");
}

#[test]
fn a_bad_setting_is_named_and_the_password_is_not() {
    for (url, settings, key) in [
        ("http://ana:secret@127.0.0.1", json!({}), "mail.url"),
        ("smtp://ana:secret@127.0.0.1?tls=none", json!({}), "mail.url"),
        ("smtp://ana:secret@", json!({}), "mail.url"),
        ("smtp://ana@127.0.0.1", json!({}), "mail.password"),
        ("smtp://127.0.0.1", json!({"password": "secret"}), "mail.username"),
        ("smtp://127.0.0.1", json!({"tls": "maybe"}), "mail.tls"),
        ("smtps://127.0.0.1", json!({"tls": "none"}), "mail.tls"),
        ("smtp://127.0.0.1", json!({"hello": "a\r\nRSET"}), "mail.hello"),
    ] {
        let error = format!("{:#}", open(url, settings).err().unwrap());
        assert!(error.contains(key) && !error.contains("secret"), "{key}: {error}");
    }
}
