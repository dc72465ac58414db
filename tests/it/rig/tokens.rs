//! An OAuth 2 token server, as RFC 6749 has it. It replaces a refresh token with each use.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Receiver, Reply, Request, Value, json};

pub const CLIENT_SECRET: &str = "client-secret-0123456789";

pub struct TokenServer {
    pub receiver: Receiver,
    pub tokens: Tokens,
}

/// What a server that takes the tokens knows of them.
#[derive(Clone, Default)]
pub struct Tokens(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    issued: usize,
    revoked: usize,
}

impl TokenServer {
    /// Its tokens come with this `expires_in`. The first refresh token is `refresh-token-0`.
    pub async fn start(expires_in: Value) -> Self {
        let server = Self { receiver: Receiver::start().await, tokens: Tokens::default() };
        let tokens = server.tokens.clone();
        server.receiver.answer(move |request| tokens.grant(request, &expires_in));
        server
    }

    /// A destination's setting `oauth`.
    pub fn settings(&self) -> Value {
        json!({"token_url": format!("{}/token", self.receiver.url), "client_id": "app", "client_secret": CLIENT_SECRET})
    }
}

impl Tokens {
    pub fn issued(&self) -> usize {
        self.0.lock().unwrap().issued
    }

    pub fn revoke_all(&self) {
        let mut counts = self.0.lock().unwrap();
        counts.revoked = counts.issued;
    }

    pub fn is_valid(&self, token: &str) -> bool {
        let counts = self.0.lock().unwrap();
        (counts.revoked + 1..=counts.issued).any(|number| token == format!("access-token-{number}"))
    }

    fn grant(&self, request: &Request, expires_in: &Value) -> Reply {
        let form: HashMap<_, _> = url::form_urlencoded::parse(&request.body).collect();
        let field = |name| form.get(name).map_or("", |value| value.as_ref());
        let basic = BASE64_STANDARD.decode(request.header("authorization").trim_start_matches("Basic ")).unwrap();
        let client = match &basic[..] {
            [] => format!("{}:{}", field("client_id"), field("client_secret")),
            login => String::from_utf8_lossy(login).into(),
        };
        let mut counts = self.0.lock().unwrap();
        let error = match field("grant_type") {
            _ if request.header("content-type") != "application/x-www-form-urlencoded" => "invalid_request",
            _ if client != format!("app:{CLIENT_SECRET}") => "invalid_client",
            "refresh_token" if field("refresh_token") != format!("refresh-token-{}", counts.issued) => "invalid_grant",
            "refresh_token" | "client_credentials" => "",
            _ => "unsupported_grant_type",
        };
        if !error.is_empty() {
            return Reply::status(400).body(json!({"error": error, "error_description": format!("you sent {client}")}));
        }
        counts.issued += 1;
        Reply::status(200).header("content-type", "application/json").body(json!({
            "access_token": format!("access-token-{}", counts.issued), "token_type": "Bearer", "expires_in": expires_in,
            "refresh_token": format!("refresh-token-{}", counts.issued),
        }))
    }
}
