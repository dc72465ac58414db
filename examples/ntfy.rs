//! A kind of your own, for push notifications through an ntfy server, and a program that runs sendonce with it.
//!
//! ```toml
//! [destinations.push]
//! kind = "ntfy"
//! url = "https://ntfy.acme.example"
//! token = "tk_..."
//! ```

use anyhow::Result;
use async_trait::async_trait;
use sendonce::Engine;
use sendonce::config::{Config, Settings};
use sendonce::effect::Outcome;
use sendonce::kinds::chat::Chat;
use sendonce::kinds::http::{Client, Method, Reply, Token};
use sendonce::kinds::net::Net;
use sendonce::kinds::{Family, Kind, Message, Parcel, Prepared, Rendered, Sender};
use serde_json::{Value, json};

pub const KIND: Kind = Kind { name: "ntfy", family: Family::Chat, defaults: &[("rate", "1/5s")], open };

#[tokio::main]
async fn main() -> Result<()> {
    let engine = Engine::new(Config::load(None, None)?).kind(KIND);
    engine.migrate().await?;
    let stop = || async { tokio::signal::ctrl_c().await.expect("cannot listen for Ctrl-C") };
    tokio::try_join!(engine.relay(stop()), engine.worker(stop())).map(drop)
}

struct Ntfy {
    client: Client,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    Ok(Box::new(Ntfy { client: Client::open(settings, net)?.authorized("Bearer", &Token::take(settings)?)? }))
}

#[async_trait]
impl Sender for Ntfy {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?;
        // `None` asks for a shorter piece.
        chat.render(|piece| {
            let text = piece.plain();
            (text.len() < 4096).then(|| json!({"topic": chat.to, "message": text}).to_string())
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        self.client.prepare(self.client.request(Method::POST, "/"), parcel.payload.clone(), read).await
    }

    async fn check(&self) -> Result<(), String> {
        self.client.check().await
    }
}

fn read(reply: Reply) -> Outcome {
    match reply.json::<Value>() {
        Some(message) if reply.status.is_success() => Outcome::Sent(json!({"id": message["id"]})),
        // Judges by the status, and takes whatever it cannot be sure of as unknown.
        _ => reply.unreadable(),
    }
}
