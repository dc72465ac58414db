//! The console in Chromium. This sets the scene, and the scripts in tests/browser do the clicking.

use std::io::ErrorKind;
use std::net::TcpListener;

use crate::rig::*;

#[tokio::test]
async fn four_people_do_their_jobs() {
    let (crm, billing, silent) = (Receiver::start().await, Receiver::start().await, Receiver::start().await);
    crm.answer(|request| Reply::status(request.json()["status"].as_u64().unwrap_or(200) as u16));
    billing.answer(|_| Reply::status(401));
    silent.answer(|_| Reply::hang_up());
    let mailpit = Mailpit::start().await;
    let destinations = [
        crm.destination("crm", "0s"),
        billing.destination("billing", "0s"),
        silent.destination("silent", "0s"),
        mailpit.destination("mail"),
        mailpit.destination("staging") + "\ndry_run = true\n",
        format!("[destinations.bot]\nkind = 'telegram'\ntoken = '1:a'\nurl = '{}'\n", silent.url),
    ];
    let rig =
        Rig::new(&format!("secret_key = '{SECRET_KEY}'\nallow_private = ['127.0.0.0/8']\n{}", destinations.concat()))
            .await;
    let server = Served::start(rig.command("run")).await;
    let mut tokens = serde_json::Map::new();
    for (name, rights) in [
        ("operator", "--operator --scope read,send,approve,resolve,manage"),
        ("approver", "--tenant initech --scope read,approve"),
        ("support", "--tenant initech --scope read,resolve"),
        ("engineer", "--tenant initech --scope read,manage"),
        ("app", "--tenant initech --scope read,send,resolve"),
    ] {
        tokens.insert(name.into(), server.client(&rig, &format!("{rights} --name {name}")).await.token.into());
    }

    // Whatever the mail gets the browser to do, it would do to this port.
    let elsewhere = TcpListener::bind("127.0.0.1:0").unwrap();
    elsewhere.set_nonblocking(true).unwrap();
    let at = format!("http://{}", elsewhere.local_addr().unwrap());
    let html = format!(
        r#"<meta http-equiv="refresh" content="0;{at}"><link rel="preconnect" href="{at}"><link rel="stylesheet" href="{at}">
        <style>@import "{at}"; h2 {{ background: url({at}) }}</style><h2>Thank you for your order</h2><img src="{at}">
        <a href="{at}">Track it</a><iframe src="{at}"></iframe><script>document.write("a script" + " ran"); alert(1)</script>"#
    );
    let mail = json!({"to": "ana@example.com", "subject": "<script>alert('subject')</script>", "html": html});
    let mail = rig.enqueue(effect("mail", mail).with("needs_approval", true)).await;
    rig.enqueue(effect("crm", json!({})).with("needs_approval", true)).await;
    let mut doubts = Vec::new();
    for (status, state) in [(502, "in_doubt"), (422, "failed"), (502, "in_doubt"), (422, "failed"), (502, "in_doubt")] {
        // A success in between keeps the destination from being taken for down.
        rig.until_state(&rig.enqueue(effect("crm", json!({}))).await, "sent").await;
        let key = rig.enqueue(effect("crm", json!({"status": status}))).await;
        rig.until_state(&key, state).await;
        doubts.extend((state == "in_doubt").then_some(key));
    }
    rig.enqueue(effect("billing", json!({})).with("tenant", "globex")).await;
    let payout = effect("crm", json!({})).with("message", r#"{"to": "acct_1", "amount": 12345678901234567890123.10}"#);
    rig.enqueue(payout.with("tenant", "initech").with("turn", "payout").with("needs_approval", true)).await;
    let paid = effect("crm", json!({})).with("tenant", "initech").with("turn", "payout").with("slot", "paid");
    rig.enqueue(paid.with("after", "reply")).await;
    for turn in ["answer-7", "answer-8"] {
        let begin =
            format!("sendonce.begin_turn('{turn}', '{{\"question\": \"Where is my parcel?\"}}', tenant => 'initech')");
        rig.sql(&format!("select {begin}; select sendonce.set_aside('initech', '{turn}', 'its lease ran out')")).await;
    }

    let script = Command::new("node").args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser/console.js")]);
    let script = script.env("CONSOLE_URL", &server.url).env("TOKENS", Value::from(tokens).to_string());
    let mut script = script.env("MAIL_KEY", mail).env("HOOK_URL", &crm.url).env("HOOK_SECRET", WEBHOOK_SECRET).spawn();
    // Each person has the rig's whole patience.
    for person in ["operator", "approver", "support", "engineer"] {
        until(person, async || script.log().contains(&format!("{person} is done")) || !script.is_running()).await;
    }
    script.exit().await.ok();

    for key in doubts {
        assert_eq!((rig.effect(&key).await["state"].as_str(), crm.count(&key)), (Some("sent"), 1));
    }
    // Each effect there went once, and one a second time for the one decision that was carried out.
    let (resent, others): (Vec<_>, Vec<_>) = silent.requests().into_iter().partition(|it| it.json()["resend"] == true);
    assert_eq!((resent.len(), others.len()), (2, 1));
    assert_eq!(elsewhere.accept().map(drop).map_err(|error| error.kind()), Err(ErrorKind::WouldBlock));
}
