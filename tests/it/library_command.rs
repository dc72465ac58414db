//! `sendonce enqueue`.

use crate::library::UNSENT;
use crate::rig::*;

const ONE: &str = "enqueue --tenant acme --turn turn-42 --slot reply --destination crm";
const KEY: &str = "4908b0be-a592-8478-94be-01268e3291bd";
const COUNT: &str = "select count(*) from sendonce.all_effects";

fn line(turn: impl ToString) -> String {
    json!({"tenant": "acme", "turn": turn.to_string(), "slot": "s", "destination": "crm", "message": "Grüße"})
        .to_string()
}

#[tokio::test]
async fn one_effect_is_enqueued_with_its_options_and_only_once() {
    let rig = Rig::new(UNSENT).await;
    let options = "--lane ana --priority bulk --send-at 2100-01-01T01:00:00+01:00 --keep-for 7d --needs-approval";
    let first = rig.run(&format!("{ONE} --message 12345678901234567890.10 {options} --json")).await.json();
    assert_eq!(first, json!({"key": KEY, "outcome": "created", "state": "awaiting_approval"}));
    let stored = "select message, lane, bulk, send_at = '2100-01-01Z', keep_for from sendonce.ledger";
    assert_eq!(rig.sql(stored).await, "12345678901234567890.10|ana|t|t|168:00:00");

    let again = rig.command(&format!("{ONE} --message 2")).unset("SENDONCE_APP_DATABASE_URL").output().await;
    assert_eq!(again.ok(), format!("{KEY} differs awaiting_approval\n"));
    rig.command(&format!("{ONE} --message 2")).unset("SENDONCE_DATABASE_URL").output().await.ok();

    rig.run(&format!("{ONE} --message hello")).await.fails_with("--message is not JSON");
    rig.run(&format!("{ONE} --message 1 --send-at 2100-01-01T09:00:00")).await.fails_with("with its offset");
    rig.run("enqueue --turn t --slot s --destination crm --message 1").await.fails_with("give --tenant");
    let as_owner = rig.command(&format!("{ONE} --message 1")).env("SENDONCE_APP_DATABASE_URL", rig.url("owner"));
    as_owner.output().await.fails_with("skips row-level security");
}

#[tokio::test]
async fn a_file_is_read_as_editors_save_it() {
    let rig = Rig::new(UNSENT).await;
    let plain = format!("{}\n{}\n", line(1), line(2));
    rig.file("effects.jsonl", &plain);
    assert_eq!(rig.run("enqueue --file effects.jsonl").await.ok(), "2 created, 0 replayed, 0 differs\n");

    let windows = format!("\u{feff}{}\r\n\r\n  {} ", line(1), line(2));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let joined = format!("{}\n\u{feff}{}\n\n", line(1), line(2));
    let without_tenant = plain.replace(r#""tenant":"acme","#, "");
    for file in [windows.as_bytes(), &utf16, joined.as_bytes(), without_tenant.as_bytes()] {
        let counts = rig.command("enqueue --file - --tenant acme --json").stdin(file).output().await.json();
        assert_eq!(counts, json!({"created": 0, "replayed": 2, "differs": 0}));
    }
}

#[tokio::test]
async fn a_bad_line_is_named_and_nothing_is_enqueued() {
    let rig = Rig::new(UNSENT).await;
    let refusal = async |file: Vec<u8>| rig.command("enqueue --file -").stdin(file).output().await;
    let with = |field: &str| line("x").replacen('{', &format!("{{{field},"), 1);
    for (bad, cause) in [
        (with(r#""lame":"x""#), "lame: unknown field"),
        (with(r#""send_at":"01/02/2030""#), "send_at: expected a time"),
        (with(r#""priority":"high""#), "priority: unknown variant"),
        (line("x").replace(r#""slot":"s","#, ""), "missing field `slot`"),
        (line(""), "turn takes 1 to 255 bytes"),
        (line("a").replace("Grüße", "other"), "slot \"s\" of turn \"a\" was given two different messages"),
        (format!("[{}]", line("x")), "expected `{`"),
        (line("x") + ",", "more follows the object"),
        ("{".into(), "EOF while parsing"),
    ] {
        let file = format!("{}\n\n{bad}\n{}\n", line("a"), line("z"));
        refusal(file.into()).await.fails_with(&format!("nothing was enqueued: line 3: {cause}"));
    }
    refusal(b"{\"turn\": \"Gr\xfc\xdfe\"}".into()).await.fails_with("line 1: not UTF-8");
    refusal(vec![b' '; 65 << 20]).await.fails_with("line 1: longer than the limit of 64 MiB");
    let other_tenant = rig.command("enqueue --file - --tenant zeta").stdin(line(1)).output().await;
    other_tenant.fails_with("line 1: tenant \"acme\" is not the current tenant");
    assert!(rig.run("enqueue --file -").await.stderr.contains("the file has no effects"));
    rig.run("enqueue --file missing.jsonl").await.fails_with("cannot read missing.jsonl");

    let mut long: Vec<_> = (1..=2500).map(line).collect();
    long[2344] = long[2344].replace("crm", "nowhere");
    refusal(long.join("\n").into()).await.fails_with("line 2345: unknown destination \"nowhere\"");
    assert_eq!(rig.sql(COUNT).await, "0");
    long.remove(2344);
    rig.command("enqueue --file -").stdin(long.join("\n")).output().await.ok();
    assert_eq!(rig.sql(COUNT).await, "2499");
}

#[tokio::test]
async fn a_message_that_would_fail_is_refused_unless_it_is_a_replay() {
    let mail = "\ndestinations.mail = { kind = 'smtp', url = 'smtp://127.0.0.1:1', from = 'shop@acme.example' }";
    let rig = Rig::new(&format!("{UNSENT}{mail}")).await;
    let one = |message: Value| {
        rig.command("enqueue --tenant acme --turn t --slot s --destination mail --message").args([message.to_string()])
    };
    let mistyped = json!({"to": "ana@example.com", "subjcet": "Hi"});
    let forged = json!({"to": "ana@example.com", "subject": "Hi", "from": "boss@other.example"});
    one(mistyped.clone()).output().await.fails_with("subjcet");
    one(forged.clone()).output().await.fails_with("allow_from");

    let chat =
        json!({"tenant": "zeta", "turn": "t", "slot": "s", "destination": "bot", "message": {"to": 7, "txet": ""}});
    let file = rig.command("enqueue --file -").stdin(format!("{}\n{chat}", line(1))).output().await;
    file.fails_with("nothing was enqueued: line 2: ");
    file.fails_with("txet");
    assert_eq!(rig.sql(COUNT).await, "0");

    // As on an app's machine, which has none of the destinations' settings.
    rig.configure("");
    one(mistyped.clone()).output().await.fails_with("subjcet");
    one(forged).output().await.ok();
    assert!(one(mistyped).output().await.ok().contains("differs"));
}
