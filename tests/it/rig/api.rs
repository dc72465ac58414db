//! Calling the HTTP API.

use reqwest::{Method, RequestBuilder};
use serde_json::Value;

use super::{Command, Process, Rig, http_client, json, until_eq, within};

pub const SECRET_KEY: &str = "a key for tests, and long enough to be one";

/// A process that serves the API on a port of its own.
pub struct Served {
    pub url: String,
    pub process: Process,
}

impl Served {
    /// Takes the command `serve` or `run`, without `--listen`.
    pub async fn start(command: Command) -> Self {
        let process = command.args(["--listen", "127.0.0.1:0"]).spawn();
        process.until_logged("listening on ").await;
        let log = process.log();
        let url = log.split("listening on ").nth(1).and_then(|rest| rest.split_whitespace().next()).unwrap();
        Self { url: url.into(), process }
    }

    /// A client with a new token, made with these arguments of `token create`.
    pub async fn client(&self, rig: &Rig, arguments: &str) -> Api {
        self.with_token(rig.run(&format!("token create {arguments}")).await.ok().trim_end())
    }

    /// Waits until `/readyz` answers with `status`, and gives `standing` for `check`.
    pub async fn until_check(&self, status: u16, check: &str, standing: &str) {
        until_eq(check, (status, json!(standing)), async || {
            let answer = Answer::to(http_client().get(format!("{}/readyz", self.url))).await;
            (answer.status, answer.body["checks"][check].clone())
        })
        .await;
    }

    pub fn with_token(&self, token: &str) -> Api {
        Api { url: self.url.clone(), token: token.into(), http: http_client() }
    }
}

pub struct Api {
    url: String,
    pub token: String,
    http: reqwest::Client,
}

impl Api {
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).bearer_auth(&self.token)
    }

    pub async fn get(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: Value) -> Answer {
        Answer::to(self.request(Method::POST, path).json(&body)).await
    }

    pub async fn put(&self, path: &str, body: Value) -> Answer {
        Answer::to(self.request(Method::PUT, path).json(&body)).await
    }

    pub async fn patch(&self, path: &str, body: Value) -> Answer {
        Answer::to(self.request(Method::PATCH, path).json(&body)).await
    }

    pub async fn delete(&self, path: &str) -> Answer {
        Answer::to(self.request(Method::DELETE, path)).await
    }
}

#[derive(Debug)]
#[must_use = "check the answer"]
pub struct Answer {
    pub status: u16,
    pub headers: reqwest::header::HeaderMap,
    pub body: Value,
}

impl Answer {
    pub async fn to(request: RequestBuilder) -> Self {
        let response = within("an answer", request.send()).await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: response.json().await.unwrap_or_default() }
    }

    /// Requires success, and gives the body.
    #[track_caller]
    pub fn ok(self) -> Value {
        assert!(matches!(self.status, 200 | 204), "{self:?}");
        self.body
    }

    /// Requires a problem with this status, whose detail holds `cause`.
    #[track_caller]
    pub fn refused(&self, status: u16, cause: &str) {
        assert_eq!((self.status, &self.body["status"]), (status, &status.into()), "{self:?}");
        assert_eq!(self.headers["content-type"], "application/problem+json");
        assert!(self.body["detail"].as_str().unwrap().contains(cause), "expected {cause:?} in {self:?}");
    }
}
