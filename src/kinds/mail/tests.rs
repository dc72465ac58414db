use base64::prelude::{BASE64_STANDARD, Engine};
use chrono::DateTime;
use mail_parser::{MessageParser, MimeHeaders};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use uuid::Uuid;

use super::{Mail, Senders, mime, one_line};
use crate::config::Settings;
use crate::kinds::Message;

fn senders(allow_from: Value) -> anyhow::Result<Senders> {
    let settings = json!({"from": "Acme <no-reply@acme.example>", "allow_from": allow_from});
    Senders::take(&mut Settings::new("mail", serde_json::from_value(settings)?))
}

/// The recipients and the MIME of a small mail with `fields` laid over it.
fn render(mut fields: Value) -> Result<(Vec<String>, String), String> {
    for (name, value) in [("to", "ana@example.com"), ("text", "Hi")] {
        fields.as_object_mut().unwrap().entry(name).or_insert(value.into());
    }
    let message = Message { key: Uuid::max(), created_at: DateTime::UNIX_EPOCH, json: fields.to_string().into() };
    let senders = senders(json!(["billing@acme.example", "@help.acme.example"])).unwrap();
    let mail = Mail::read(&message.json, &senders)?;
    Ok((
        mail.recipients().map(|mailbox| mailbox.email.to_string()).collect(),
        mime::write(&mail, &message, message.created_at),
    ))
}

#[test]
fn a_small_mail_has_only_the_headers_that_it_needs() {
    let expected = "Message-ID: <ffffffff-ffff-ffff-ffff-ffffffffffff@acme.example>\n\
        Date: Thu, 1 Jan 1970 00:00:00 +0000\nFrom: Acme <no-reply@acme.example>\nTo: ana@example.com\nSubject: Hello\n\
        MIME-Version: 1.0\nContent-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: 7bit\n\nHi";
    assert_eq!(render(json!({"subject": "Hello", "cc": null})).unwrap().1, expected.replace('\n', "\r\n"));
}

#[test]
fn an_address_listed_twice_is_one_recipient_and_a_blind_copy_is_in_no_header() {
    let (recipients, mime) = render(json!({
        "to": ["ana@example.com", "Ana <ANA@example.com>", "bo@bücher.example"],
        "cc": "bo@xn--bcher-kva.example",
        "bcc": ["ana@example.com", "hidden@example.com"],
    }))
    .unwrap();
    assert_eq!(recipients, ["ana@example.com", "bo@xn--bcher-kva.example", "hidden@example.com"]);
    assert!(!mime.contains("hidden") && !mime.contains("Cc:"), "{mime}");
}

#[test]
fn an_address_is_read_as_people_write_it() {
    for (to, name, address) in [
        ("Jane @ Acme <jane@example.com>", Some("Jane @ Acme"), "jane@example.com"),
        ("Doe, Jane @acme, PhD <jane@example.com>", Some("Doe, Jane @acme, PhD"), "jane@example.com"),
        ("jane@example.com <jane@example.com>", Some("jane@example.com"), "jane@example.com"),
        ("\"Jane <3\" <jane@example.com>", Some("Jane <3"), "jane@example.com"),
        ("a..b@example.com", None, "\"a..b\"@example.com"),
        ("\"Aki\" <aki.@example.com>", Some("Aki"), "\"aki.\"@example.com"),
    ] {
        let (recipients, mime) = render(json!({"to": to})).unwrap();
        assert_eq!(recipients, [address]);
        let read = MessageParser::default().parse(&mime).unwrap();
        assert_eq!(read.to().unwrap().first().unwrap().name().filter(|_| name.is_some()), name, "{mime}");
    }
}

#[test]
fn a_files_name_is_also_where_outlook_looks() {
    for (filename, name) in [("résumé.pdf", "=?utf-8?b?csOpc3Vtw6kucGRm?="), ("a b.pdf", "a b.pdf")] {
        let mime = render(json!({"attachments": [{"filename": filename, "content": ""}]})).unwrap().1;
        assert!(mime.contains(&format!("application/octet-stream;\r\n name=\"{name}\"\r\n")), "{mime}");
    }
}

#[test]
fn a_hundred_recipients_are_the_limit() {
    let many = |count| (0..count).map(|n| format!("user{n}@example.com")).collect::<Vec<_>>();
    assert_eq!(render(json!({"to": many(100), "cc": many(100)})).unwrap().0.len(), 100);
    assert_eq!(render(json!({"bcc": many(100)})).unwrap_err(), "a mail takes at most 100 recipients, not 101");
}

#[test]
fn from_stays_within_allow_from() {
    for from in ["Other <no-reply@acme.example>", "BILLING@acme.example", "anyone@Help.acme.example"] {
        assert!(render(json!({"from": from})).unwrap().1.contains(from), "{from}");
    }
    for from in [
        "ceo@acme.example",
        "a@sub.help.acme.example",
        "a@help.acme.example.example.com",
        "\"billing@acme.example\" <a@example.com>",
        "\"a@help.acme.example\"@example.com",
    ] {
        assert!(render(json!({"from": from})).unwrap_err().contains("`allow_from`"), "{from}");
    }
    for rule in ["acme.example", "@acme.example", "*@acme.example"] {
        assert!(senders(json!([rule])).unwrap().allow("ceo@acme.example").is_ok(), "{rule}");
    }
    for rule in ["*", "*.acme.example", "@", "a b"] {
        assert!(senders(json!([rule])).is_err_and(|error| error.to_string().contains("mail.allow_from")), "{rule}");
    }
}

#[test]
fn a_mistake_is_named() {
    let file = |field: &str, value: &str| {
        let mut file = json!({"filename": "a.txt", "content": "aGk="});
        file[field] = value.into();
        json!({"attachments": [file]})
    };
    for (fields, cause) in [
        (json!({"body": "Hi"}), "unknown field `body`"),
        (json!({"to": []}), "needs a recipient"),
        (json!({"text": null}), "needs `subject`, `text`"),
        (json!({"text": 1}), "`text`: invalid type"),
        (json!({"cc": 1}), "`cc`: expected an address or a list"),
        (json!({"to": "ana"}), "`to`: \"ana\" is not an address"),
        (json!({"to": "a@example.com, b@example.com"}), "is not an address"),
        (json!({"to": "A <a@example.com>, B <b@example.com>"}), "is not an address"),
        (json!({"to": "a@example.com, B <b@example.com>"}), "is not an address"),
        (json!({"to": format!("{} <a@example.com>", "n".repeat(999))}), "is not an address"),
        (json!({"to": "a@example.com>\r\nRCPT TO:<b@example.com"}), "line break"),
        (json!({"reply_to": "A\nBcc: b <a@example.com>"}), "line break"),
        (json!({"subject": "s".repeat(70_000)}), "`subject`: longer than"),
        (json!({"headers": {"BCC": "b@example.com"}}), "`BCC` may not be set"),
        (json!({"headers": {"Resent-To": "b@example.com"}}), "`Resent-To` may not be set"),
        (json!({"headers": {"Content-Type": "text/html"}}), "`Content-Type` may not be set"),
        (json!({"headers": {"X: y\r\nBcc": "b@example.com"}}), "not a header's name"),
        (json!({"headers": {"X-Long": "x".repeat(999)}}), "`X-Long` runs for more than"),
        (file("path", "a.txt"), "`attachments`: unknown field `path`"),
        (file("filename", " "), "file 1: needs a `filename`"),
        (file("content", "not base64"), "not padded base64"),
        (file("content", &format!("{}aGk=aGk=", "A".repeat(4092))), "not padded base64"),
        (file("content_type", "text/plain\r\nBcc: b@example.com"), "`content_type`"),
        (file("content_id", "a>\r\nBcc: <b"), "`content_id`"),
    ] {
        let error = render(fields).unwrap_err();
        assert!(error.contains(cause) && !error.contains(['\r', '\n']), "{cause}: {error}");
    }
    let senders = senders(json!([])).unwrap();
    assert_eq!(Mail::read(b"[\"a@example.com\"]", &senders).err().unwrap(), "a mail must be a JSON object");
}

/// Text made of what is most likely to break a mail.
fn awkward(pieces: usize) -> impl Strategy<Value = String> {
    let known =
        ["\r\n", "\n", "\r", " ", "\t", ".", "\r\n.\r\n", "Bcc: b@example.com", "--=_sendonce_m", "=?utf-8?q?a?="];
    let piece = prop_oneof![
        6 => prop::sample::select(known.to_vec()).prop_map(String::from),
        6 => "[ -~]{1,8}",
        3 => "[é語😀\u{85}\u{1b}]{1,4}",
        1 => (60..1100_usize).prop_map(|length| "x".repeat(length)),
    ];
    prop::collection::vec(piece, 0..pieces).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn another_parser_reads_back_what_was_written(
        subject in awkward(12),
        note in awkward(6),
        text in awkward(30),
        html in awkward(30),
        name in "[a-zé語,;.()\\\\][ a-zé語,;:.()\\\\]{0,150}[a-z]",
        filename in "[a-z][ -~é語\r\n]{0,80}",
        content in prop::collection::vec(any::<u8>(), 0..4000),
    ) {
        let note = note.replace(&"x".repeat(60), "x").replace("=?", "");
        let mut base64 = BASE64_STANDARD.encode(&content);
        base64.insert(base64.len().min(76), '\n');
        let (recipients, mime) = render(json!({
            "to": [format!("{name} <ana@example.com>"), "bo@example.com"],
            "subject": format!("{subject}!"), "headers": {"Comments": format!("{note}!")}, "text": text, "html": html,
            "attachments": [{"filename": filename, "content": base64}],
        })).unwrap();

        prop_assert_eq!(recipients.len(), 2);
        prop_assert!(mime.is_ascii());
        prop_assert!(mime.split("\r\n").all(|line| line.len() <= 998 && !line.contains(['\r', '\n'])));
        let read = MessageParser::default().parse(&mime).unwrap();
        let names: Vec<_> = read.headers().iter().map(|header| header.name()).collect();
        prop_assert_eq!(names, ["Message-ID", "Date", "From", "To", "Subject", "Comments", "MIME-Version", "Content-Type"]);
        prop_assert_eq!(read.subject().unwrap(), one_line(&format!("{subject}!")));
        prop_assert_eq!(read.comments().as_text().unwrap(), one_line(&format!("{note}!")));
        let to: Vec<_> = read.to().unwrap().iter().map(|to| (to.name().map(one_line), to.address().unwrap())).collect();
        prop_assert_eq!(to, [(Some(one_line(&name)), "ana@example.com"), (None, "bo@example.com")]);
        let unbroken = |text: &str| text.replace('\r', "");
        prop_assert_eq!(unbroken(&read.body_text(0).unwrap()), unbroken(&text));
        prop_assert_eq!(unbroken(&read.body_html(0).unwrap()), unbroken(&html));
        prop_assert_eq!(read.attachment_count(), 1);
        let file = read.attachment(0).unwrap();
        prop_assert_eq!(file.attachment_name().unwrap(), one_line(&filename));
        prop_assert_eq!(file.content_type().unwrap().attribute("name").unwrap(), one_line(&filename));
        prop_assert_eq!(file.contents(), content);
    }
}
