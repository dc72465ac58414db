//! Workers are killed in mid-send, and with nobody's help only what never arrived stays in doubt.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};

use super::*;

/// `arrived` gives the recipient of each mail that the other side has.
async fn ten_kills(rig: &Rig, mails: usize, arrived: impl Fn() -> Vec<String>) {
    let _relay = rig.spawn("relay");
    let mut owner = rig.session("owner").await;
    for round in 0..10 {
        rig.enqueue_all((0..mails / 10).map(|n| mail_to(format!("user{round}-{n}@example.com")))).await;
        let (before, mut worker) = (arrived().len(), rig.spawn("worker"));
        until("some sends", async || arrived().len() > before + mails / 40).await;
        worker.kill();
    }
    let (killed_at, mut worker) = (Instant::now(), rig.spawn("worker"));
    rig.until_drained().await;
    worker.terminate().await.ok();

    let sent = r#"select message ->> 'to' collate "C" from sendonce.all_effects where state = 'sent' order by 1"#;
    until("every mail that arrived, once, to be sent", async || {
        let mut arrived = arrived();
        arrived.sort();
        owner.sql(sent).await == arrived.join("\n")
    })
    .await;
    let doubts = owner.sql("select count(*) from sendonce.all_effects where state = 'in_doubt'").await;
    assert_eq!(doubts, (mails - arrived().len()).to_string());
    let helped = owner.sql("select count(distinct key) from sendonce.all_attempts where event = 'unknown'").await;
    assert!(helped.parse::<usize>().unwrap() > doubts.parse().unwrap(), "no kill left a doubt to settle");
    eprintln!(
        "{helped} of {mails} lost their worker; {doubts} stay in doubt, {:.0?} after the last kill",
        killed_at.elapsed()
    );
}

async fn with_postfix(mails: usize) {
    let postfix = Postfix::start().await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let _follow = rig.command("follow mail --log").args([postfix.log_file()]).spawn();
    ten_kills(&rig, mails, || postfix.delivered()).await;
}

async fn with_callbacks(mails: usize) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let rig = Rig::new(&format!(
        "[destinations.mail]\nkind = 'smtp'\nurl = 'smtp://{}'\nfrom = 'no-reply@acme.example'\n\
         callbacks = 'postmark'\ncallback_secret = 'secret'",
        listener.local_addr().unwrap()
    ))
    .await;
    let served = Served::start(rig.command("serve")).await;
    let provider =
        Postmark { url: format!("{}/callbacks/mail", served.url), http: http_client(), arrived: Arc::default() };
    let arrived = provider.arrived.clone();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(provider.clone().serve(stream));
        }
    });
    ten_kills(&rig, mails, || arrived.lock().unwrap().clone()).await;
}

/// Takes mail by SMTP, and calls back for each.
#[derive(Clone)]
struct Postmark {
    url: String,
    http: reqwest::Client,
    arrived: Arc<Mutex<Vec<String>>>,
}

impl Postmark {
    async fn serve(self, stream: TcpStream) -> std::io::Result<()> {
        let mut lines = BufReader::new(stream).lines();
        lines.get_mut().write_all(b"220 ready\r\n").await?;
        let (mut to, mut id, mut is_content) = (String::new(), String::new(), false);
        while let Some(line) = lines.next_line().await? {
            if let Some(address) = line.strip_prefix("RCPT TO:<") {
                to = address.trim_end_matches('>').into();
            } else if let Some(value) = line.strip_prefix("X-PM-Metadata-sendonce: ") {
                id = value.into();
            } else if line == "." {
                self.arrived.lock().unwrap().push(to.clone());
                let event = json!({"RecordType": "Delivery", "Recipient": to, "Metadata": {"sendonce": id}});
                tokio::spawn(self.http.post(&self.url).basic_auth("postmark", Some("secret")).json(&event).send());
            }
            if !is_content || line == "." {
                is_content = line == "DATA";
                lines.get_mut().write_all(if is_content { b"354 go\r\n" } else { b"250 ok\r\n" }).await?;
            }
        }
        Ok(())
    }
}

#[tokio::test]
async fn postfixs_log_settles_what_arrived() {
    with_postfix(400).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn postfixs_log_settles_what_arrived_of_4000() {
    with_postfix(4000).await;
}

#[tokio::test]
#[ignore = "slow"]
async fn callbacks_settle_what_arrived_of_4000() {
    with_callbacks(4000).await;
}
