//! The matrix kind against a real homeserver.

use reqwest::Method;
use tempfile::TempDir;

use super::references::slot;
use crate::conformance::files::attachment;
use crate::rig::*;

/// A private Synapse with one user in one room. It listens on loopback, and talks to no other server.
pub struct Synapse {
    process: Process,
    folder: TempDir,
    pub url: String,
    token: String,
    pub room: String,
}

impl Synapse {
    pub async fn start() -> Self {
        let (folder, port) = (TempDir::new().unwrap(), free_port());
        // YAML takes JSON.
        let config = json!({
            "server_name": "chat.example",
            "listeners": [{"port": port, "bind_addresses": ["127.0.0.1"], "type": "http", "resources": [{"names": ["client"]}]}],
            "database": {"name": "sqlite3", "args": {"database": "synapse.db"}},
            "signing_key": "ed25519 a_test AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA",
            "macaroon_secret_key": "only for tests",
            "trusted_key_servers": [],
            "federation_domain_whitelist": [],
            "report_stats": false,
            "enable_registration": true,
            "enable_registration_without_verification": true,
            "bcrypt_rounds": 4,
            "rc_message": {"per_second": 10_000, "burst_count": 10_000},
        });
        std::fs::write(folder.path().join("synapse.yaml"), config.to_string()).unwrap();
        let url = format!("http://127.0.0.1:{port}");
        let process = launch(&folder, &url).await;
        let mut synapse = Self { process, folder, url, token: String::new(), room: String::new() };
        let user = json!({"username": "bot", "password": "secret", "auth": {"type": "m.login.dummy"}});
        synapse.token = synapse.call(Method::POST, "register", user).await["access_token"].as_str().unwrap().into();
        synapse.room = synapse.call(Method::POST, "createRoom", json!({})).await["room_id"].as_str().unwrap().into();
        synapse
    }

    async fn call(&self, method: Method, path: &str, body: Value) -> Value {
        let mut request = http_client().request(method, format!("{}/_matrix/client/v3/{path}", self.url));
        if !self.token.is_empty() {
            request = request.bearer_auth(&self.token);
        }
        request.json(&body).send().await.unwrap().error_for_status().unwrap().json().await.unwrap()
    }

    /// The room's messages, oldest first.
    pub async fn events(&self) -> Vec<Value> {
        let (mut events, mut from) = (Vec::new(), String::new());
        loop {
            let path = format!("rooms/{}/messages?dir=f&limit=1000{from}", self.room);
            let page = self.call(Method::GET, &path, json!({})).await;
            events.extend(page["chunk"].as_array().unwrap().iter().filter(|e| e["type"] == "m.room.message").cloned());
            let Some(end) = page["end"].as_str() else { return events };
            from = format!("&from={end}");
        }
    }

    pub fn destination(&self, url: &str) -> String {
        format!("[destinations.out]\nkind = 'matrix'\nurl = '{url}'\ntoken = '{}'\nrate = 'none'\n", self.token)
    }

    fn say(&self, text: &str) -> Effect {
        effect("out", json!({"to": self.room, "text": text}))
    }
}

async fn launch(folder: &TempDir, url: &str) -> Process {
    let mut process = Command::new("synapse_homeserver").args(["--config-path", "synapse.yaml"]).folder(folder).spawn();
    until("Synapse to listen", async || {
        assert!(process.is_running());
        http_client().get(format!("{url}/health")).send().await.is_ok()
    })
    .await;
    process
}

#[tokio::test]
async fn synapse_takes_threads_long_texts_and_a_repeat_after_its_restart() {
    let mut synapse = Synapse::start().await;
    let proxy = Proxy::to(&synapse.url).await;
    let rig = Rig::new(&synapse.destination(&proxy.url)).await;
    let _sendonce = rig.spawn("run");

    let root = rig.until_state(&rig.enqueue(synapse.say("root")).await, "sent").await["receipt"]["id"].clone();
    let long = "**\"bold\"** <😀> ".repeat(2500);
    let in_thread = json!({"to": synapse.room, "text": long, "format": "markdown", "thread": root});
    rig.until_state(&rig.enqueue(effect("out", in_thread)).await, "sent").await;
    let events = synapse.events().await;
    assert_eq!(events[0]["event_id"], root);
    assert!(events.len() > 2 && events[1..].iter().all(|event| event["content"]["m.relates_to"]["event_id"] == root));
    let html: String = events[1..].iter().map(|event| event["content"]["formatted_body"].as_str().unwrap()).collect();
    assert_eq!(html.matches("<strong>\"bold\"</strong>").count(), 2500);

    let elsewhere = rig.enqueue(effect("out", json!({"to": "!nowhere:chat.example", "text": "Hi"}))).await;
    let error = rig.until_state(&elsewhere, "failed").await["error"].to_string();
    assert!(error.contains("M_FORBIDDEN"), "{error}");

    // The answer is lost, and so is Synapse's memory: only its table can know the transaction id.
    proxy.stall_replies();
    let key = rig.enqueue(synapse.say("once")).await;
    until_eq("events", events.len() + 1, async || synapse.events().await.len()).await;
    synapse.process.kill();
    synapse.process = launch(&synapse.folder, &synapse.url).await;
    proxy.cut();
    proxy.mend();
    let receipt = rig.until_state(&key, "sent").await["receipt"].clone();
    let after: Vec<_> = synapse.events().await[events.len()..].iter().map(|event| event["event_id"].clone()).collect();
    assert_eq!(after, [receipt["id"].clone()]);
}

#[tokio::test]
async fn synapse_takes_a_file_a_mention_the_longest_edit_and_a_deletion() {
    let synapse = Synapse::start().await;
    let rig = Rig::new(&synapse.destination(&synapse.url)).await;
    let _sendonce = rig.spawn("run");
    let content: Vec<u8> = (0..=255).cycle().take(2_000_000).collect();
    let reply = json!({"to": synapse.room, "text": "For <@bot:chat.example>", "mentions": ["@bot:chat.example"],
                       "attachments": [attachment("résumé 1.pdf", &content)]});
    let edit = json!({"edit": {"slot": "reply"}, "text": "\"".repeat(29_977)});
    let keys = rig.enqueue_all([slot("reply", reply), slot("edit", edit)]).await;
    rig.until_state(&keys[1], "sent").await;

    let [text, file, edit] = &synapse.events().await[..] else { panic!("expected three events") };
    assert_eq!(text["content"]["m.mentions"]["user_ids"], json!(["@bot:chat.example"]));
    assert_eq!(text["unsigned"]["m.relations"]["m.replace"]["event_id"], edit["event_id"]);
    assert_eq!(file["content"]["body"], "résumé 1.pdf");
    let url = file["content"]["url"].as_str().unwrap().replace("mxc:/", "/_matrix/client/v1/media/download");
    let download = http_client().get(synapse.url.clone() + &url).bearer_auth(&synapse.token).send().await.unwrap();
    assert!(download.bytes().await.unwrap() == content);

    let twice = ["delete", "again"].map(|name| slot(name, json!({"delete": {"slot": "reply"}})));
    rig.until_state(&rig.enqueue_all(twice).await[1], "sent").await;
    assert!(synapse.events().await[..2].iter().all(|event| event["content"] == json!({})));
}

#[tokio::test]
#[ignore = "slow: scripts/test --slow"]
async fn ten_kills_during_a_backlog_to_synapse_leave_no_duplicate_gap_or_doubt() {
    const BACKLOG: usize = 600;
    let synapse = Synapse::start().await;
    let rig = Rig::new(&synapse.destination(&synapse.url)).await;
    let texts: Vec<_> = (0..BACKLOG).map(|number| format!("message {number:03}")).collect();
    // In lanes of their own, so that every kill meets many sends in flight.
    rig.enqueue_all(texts.iter().map(|text| synapse.say(text).with("lane", text))).await;

    let count = async |filter: &str| -> usize {
        rig.sql(&format!("select count(*) from sendonce.all_effects where {filter}")).await.parse().unwrap()
    };
    for _ in 0..10 {
        let (mut sendonce, before) = (rig.spawn("run"), count("state = 'sent'").await);
        until("more to be sent", async || count("state = 'sent'").await >= before + 20).await;
        sendonce.kill();
        assert!(count("state <> 'sent'").await > 0, "the backlog ended before the kills did");
    }
    let _sendonce = rig.spawn("run");
    rig.until_drained().await;

    let mut bodies: Vec<_> = synapse.events().await.iter().map(|event| event["content"]["body"].clone()).collect();
    bodies.sort_by_key(Value::to_string);
    assert_eq!(bodies, texts);
    assert_eq!(count("state = 'sent'").await, BACKLOG);
    let repeated = count("attempts > 1").await;
    assert!(repeated >= 10, "the kills should have cut sends short");
    println!("{repeated} of {BACKLOG} messages were offered to Synapse more than once");
}
