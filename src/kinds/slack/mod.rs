//! Slack's Web API. It does not dedupe, but each message carries its key, so an unanswered send can be looked up.

mod lookup;
mod markup;
mod request;

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Value, json};
use url::{Url, form_urlencoded};

use super::chat::{self, File, receipt, unseen};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Receipt, Scope};
use lookup::Searches;

pub const KIND: Kind = Kind {
    name: "slack",
    family: Family::Chat,
    defaults: &[
        ("url", "https://slack.com"),
        ("rate", "300/min"),
        ("rate_per_recipient", "1/s"),
        ("draft_rate", "25/min"),
    ],
    open,
};

struct Slack {
    client: Client,
    token: Token,
    searches: Searches,
}

/// What sendonce reads of any method's answer.
#[derive(Deserialize)]
struct Answer {
    ok: bool,
    error: Option<String>,
    ts: Option<String>,
    channel: Option<String>,
    user_id: Option<String>,
    bot_id: Option<String>,
    upload_url: Option<Url>,
    file_id: Option<String>,
    #[serde(default)]
    messages: Vec<Value>,
    #[serde(default)]
    response_metadata: Value,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token) = (Client::open(settings, net)?.below("/api"), Token::take(settings)?);
    let client = client.authorized("Bearer", &token)?.with("content-type", "application/json; charset=utf-8")?;
    Ok(Box::new(Slack { client, token, searches: Searches::default() }))
}

#[async_trait]
impl Sender for Slack {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        request::render(message)
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        self.line_up(parcel).await.unwrap_or_else(Prepared::Stopped)
    }

    fn edits(&self) -> bool {
        true
    }

    fn recovery(&self) -> Recovery {
        Recovery::Lookup
    }

    async fn look_up(&self, parcel: &Parcel, since: DateTime<Utc>) -> Result<Option<Receipt>, Outcome> {
        self.find(parcel, since).await
    }

    async fn probe(&self) -> Result<(), String> {
        chat::probe(&self.client, self.client.request(Method::POST, "/auth.test")).await
    }

    async fn check(&self) -> Result<(), String> {
        self.ask(Method::POST, "/auth.test").await.map(drop).map_err(Outcome::into_reason)
    }
}

impl Slack {
    async fn line_up<'a>(&'a self, parcel: &'a Parcel) -> Result<Prepared<'a>, Outcome> {
        let file = match File::of(parcel).await.map_err(Outcome::Undeliverable)? {
            Some(file) => Some((self.upload(&file).await.map_err(|outcome| unseen(aside(outcome)))?, file.name)),
            None => None,
        };
        let (method, body) = match &file {
            Some((id, name)) => request::share(parcel, id, name),
            None => request::call(parcel).map_err(Outcome::Undeliverable)?,
        };
        let (request, bytes) = (self.client.request(Method::POST, method), body.to_string().into());
        let read = move |reply| match (self.read(&reply), &parcel.action, file) {
            (Ok(_), Action::Post, Some((id, name))) => {
                let shared = json!({"id": null, "channel": body["channel_id"], "file_id": id});
                Outcome::Sent(receipt(shared, &body["thread_ts"], Some(&name)))
            }
            (Ok(Answer { ts: Some(ts), channel, .. }), Action::Post, None) => {
                Outcome::Sent(receipt(json!({"id": ts, "channel": channel}), &body["thread_ts"], None))
            }
            (Ok(_), Action::Post, None) => reply.unreadable(),
            (Ok(_), Action::Edit(receipt) | Action::Delete { receipt, .. }, _) => Outcome::Sent(receipt.clone()),
            (Err(Outcome::Undeliverable(error)), Action::Delete { receipt, .. }, _) if is_in(GONE, &error) => {
                Outcome::Sent(receipt.clone())
            }
            (Err(outcome), Action::Post, None) => outcome,
            (Err(outcome), ..) => aside(outcome),
        };
        Ok(self.client.prepare(request, bytes, read).await)
    }

    /// Gives the file's id. Nobody sees the file yet, and Slack forgets it if it is never shared.
    async fn upload(&self, file: &File) -> Result<String, Outcome> {
        let arguments = [("filename", file.name.clone()), ("length", file.content.len().to_string())];
        let form = form_urlencoded::Serializer::new(String::new()).extend_pairs(arguments).finish();
        let request = self.client.request(Method::POST, "/files.getUploadURLExternal");
        let request = request.header("content-type", "application/x-www-form-urlencoded");
        let reply = self.client.fetch_with(request, form.into()).await?;
        let Answer { upload_url: Some(url), file_id: Some(id), .. } = self.read(&reply)? else {
            return Err(reply.unreadable());
        };
        // The store is another server, whose faults say nothing of the one that takes messages.
        let failed = |why: String| Outcome::Retry(format!("cannot upload the file: {why}"));
        let store = self.client.at(&url).map_err(|error| failed(error.to_string()))?;
        let request = store.request_to_url(Method::POST).header("content-type", "application/octet-stream");
        match store.fetch_with(request, file.content.clone()).await {
            Ok(reply) if reply.status.is_success() => Ok(id),
            Ok(reply) => Err(failed(format!("HTTP {}", reply.status))),
            Err(outcome) => Err(failed(outcome.into_reason())),
        }
    }

    async fn ask(&self, method: Method, path: &str) -> Result<Answer, Outcome> {
        self.read(&self.client.fetch(self.client.request(method, path)).await?)
    }

    /// Most of Slack's errors come as HTTP 200.
    fn read(&self, reply: &Reply) -> Result<Answer, Outcome> {
        let error = match reply.json::<Answer>() {
            Some(answer) if answer.ok => return Ok(answer),
            Some(Answer { error: Some(error), .. }) if !reply.status.is_server_error() => error,
            _ => return Err(reply.unreadable()),
        };
        let (reason, retry_after) = (self.token.quote(&error), reply.retry_after());
        Err(match &*error {
            // The workspace has used up its allowance, which looks final and is not.
            "message_limit_exceeded" => wait(reason, retry_after.or(Some(Duration::from_secs(60))), Scope::Destination),
            _ if reply.status == 429 || is_in("ratelimited rate_limited", &error) => {
                wait(reason, retry_after, Scope::Destination)
            }
            "request_timeout" => Outcome::Retry(reason),
            _ if is_in(BROKEN, &error) => Outcome::Broken(reason),
            _ if is_in(UNDELIVERABLE, &error) || is_in(GONE, &error) => Outcome::Undeliverable(reason),
            _ if is_in(REFUSED, &error) => Outcome::Refused(reason),
            // Slack says of its own failures that a part of the work may be done, and a new name may mean anything.
            _ => Outcome::Unknown(reason),
        })
    }
}

/// For a method other than `chat.postMessage`. Each has its own rate limit and scope, so new messages can go on.
fn aside(outcome: Outcome) -> Outcome {
    match outcome {
        Outcome::Wait { reason, wait, .. } => Outcome::Wait { reason, wait, scope: Scope::Effect },
        Outcome::Broken(reason) if reason == "missing_scope" => Outcome::Refused(reason),
        other => other,
    }
}

/// Whether an error is among some names, where a `*` stands for any ending.
fn is_in(names: &str, error: &str) -> bool {
    names.split_whitespace().any(|name| name.strip_suffix('*').map_or(name == error, |stem| error.starts_with(stem)))
}

const BROKEN: &str = "invalid_auth not_authed token_revoked token_expired account_inactive missing_scope is_bot \
    not_allowed_token_type two_factor_setup_required org_login_required team_added_to_org team_access_not_granted \
    accesslimited enterprise_is_restricted deprecated_endpoint method_deprecated unknown_method \
    metadata_must_be_sent_from_app";
/// These may be the app's or the workspace's fault.
const REFUSED: &str = "no_permission access_denied app_access_restricted ekm_access_denied team_not_found invalid_arg* \
    invalid_metadata* messages_tab_disabled restricted_action file_uploads_* storage_limit_reached missing_argument \
    file_deleting_disabled compliance_exports_prevent_deletion delete_not_allowed";
/// These blame the conversation or the message.
const UNDELIVERABLE: &str = "channel_not_found not_in_channel is_archived is_inactive invalid_channel thread_not_found \
    restricted_action_* no_text msg_too_long msg_blocks_too_long invalid_blocks* invalid_thread_ts metadata_too_large \
    cannot_reply_to_message slack_connect_* channel_is_limited_access method_not_supported_for_channel_type too_many_* \
    posting_to_channel_denied cant_update_message cant_delete_* edit_window_closed block_mismatch \
    file_upload_size_restricted file_type_not_allowed snippet_too_large";
const GONE: &str = "message_not_found file_not_found file_deleted";
