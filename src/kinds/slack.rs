//! Slack's Web API. It does not dedupe, but each message carries its key, so an unanswered send can be looked up.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use chrono::{DateTime, Utc};
use serde::Deserialize;
use serde_json::{Value, json};
use url::form_urlencoded;

use super::chat::markup::slack::{mrkdwn, rich_text, unescape};
use super::chat::{Chat, bad, body_of, id_in, receipt, within};
use super::http::{Client, Method, Reply, Token, wait};
use super::net::Net;
use super::{Action, Family, Kind, Message, Parcel, Prepared, Recovery, Rendered, Sender};
use crate::config::Settings;
use crate::effect::{Outcome, Receipt, Scope};

pub const KIND: Kind = Kind {
    name: "slack",
    family: Family::Chat,
    defaults: &[("url", "https://slack.com"), ("rate", "300/min"), ("rate_per_recipient", "1/s")],
    open,
};

/// Slack may turn a longer text into several messages.
const TEXT_LIMIT: usize = 4000;
/// Slack bounds the size of a message's blocks without saying where, so they stay small.
const MARKS_LIMIT: usize = 100;
/// With a dot in it, Slack would drop the metadata.
const EVENT_TYPE: &str = "sendonce_message";
/// A lookup reads this many seconds before an attempt, as clocks differ, and after it.
const SEARCHED: (i64, i64) = (60, 900);
const PAGES_LIMIT: usize = 20;

struct Slack {
    client: Client,
    token: Token,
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
    #[serde(default)]
    messages: Vec<Value>,
    #[serde(default)]
    response_metadata: Value,
}

fn open(settings: &mut Settings, net: &Net) -> Result<Box<dyn Sender>> {
    let (client, token) = (Client::open(settings, net)?.below("/api"), Token::take(settings)?);
    let client = client.authorized("Bearer", &token)?.with("content-type", "application/json; charset=utf-8")?;
    Ok(Box::new(Slack { client, token }))
}

#[async_trait]
impl Sender for Slack {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        let chat = Chat::read(message)?;
        chat.render(|piece| {
            let text =
                Some(mrkdwn(piece)).filter(|text| piece.spans.len() <= MARKS_LIMIT && within(text, TEXT_LIMIT))?;
            let mut body = json!({
                "channel": chat.to,
                "text": text,
                "mrkdwn": !piece.spans.is_empty(),
                "parse": "none",
                "unfurl_links": false,
                "unfurl_media": false,
                "metadata": {"event_type": EVENT_TYPE, "event_payload": {"id": chat.key(piece)}},
            });
            if !piece.spans.is_empty() {
                body["blocks"] = json!([{"type": "rich_text", "elements": rich_text(piece)}]);
            }
            // In Slack, a reply is a message in a thread.
            if let Some(parent) = chat.thread.as_deref().or(chat.reply_to.as_deref()) {
                body["thread_ts"] = timestamp(parent).into();
            }
            serde_json::to_string(&body).ok()
        })
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        let (method, body) = match call(parcel) {
            Ok(call) => call,
            Err(reason) => return Prepared::Stopped(Outcome::Refused(reason)),
        };
        let (request, bytes) = (self.client.request(Method::POST, method), body.to_string().into());
        let read = move |reply| match (self.read(&reply), &parcel.action) {
            (Ok(Answer { ts: Some(ts), channel, .. }), Action::Post) => {
                Outcome::Sent(receipt(json!({"id": ts, "channel": channel}), &body["thread_ts"]))
            }
            (Ok(_), Action::Post) => reply.unreadable(),
            (Ok(_), Action::Edit(receipt) | Action::Delete { receipt, .. }) => Outcome::Sent(receipt.clone()),
            (Err(Outcome::Refused(error)), Action::Delete { receipt, .. }) if error == "message_not_found" => {
                Outcome::Sent(receipt.clone())
            }
            // Each method has a rate limit of its own, so new messages need not wait.
            (Err(Outcome::Wait { reason, wait, .. }), Action::Edit(_) | Action::Delete { .. }) => {
                Outcome::Wait { reason, wait, scope: Scope::Effect }
            }
            (Err(outcome), _) => outcome,
        };
        self.client.prepare(request, bytes, read).await
    }

    fn edits(&self) -> bool {
        true
    }

    fn recovery(&self) -> Recovery {
        Recovery::Lookup
    }

    async fn look_up(&self, parcel: &Parcel, since: DateTime<Utc>) -> Result<Option<Receipt>, Outcome> {
        let closed = |reason: &str| {
            tracing::warn!(key = %parcel.key, reason, "cannot search Slack for an unanswered message");
            Ok(None)
        };
        match self.search(parcel, since.timestamp()).await {
            // Waiting will not open a conversation that the app may not read, and posting there still works.
            Err(Outcome::Refused(reason)) => closed(&reason),
            Err(Outcome::Broken(reason)) if reason == "missing_scope" => closed(&reason),
            // Each method has a rate limit of its own.
            Err(Outcome::Wait { reason, wait, .. }) => Err(Outcome::Wait { reason, wait, scope: Scope::Effect }),
            Err(Outcome::Unknown(reason)) => Err(Outcome::Retry(reason)),
            other => other,
        }
    }

    async fn check(&self) -> Result<(), String> {
        self.call(Method::POST, "/auth.test").await.map(drop).map_err(Outcome::into_reason)
    }
}

impl Slack {
    async fn call(&self, method: Method, path: &str) -> Result<Answer, Outcome> {
        self.read(&self.client.fetch(self.client.request(method, path)).await?)
    }

    async fn search(&self, parcel: &Parcel, since: i64) -> Result<Option<Receipt>, Outcome> {
        let sent: Value = serde_json::from_slice(&parcel.payload).unwrap_or_default();
        let (channel, thread, key) = (sent["channel"].as_str(), sent["thread_ts"].as_str(), json!(parcel.key));
        let mut cursor = None;
        for _ in 0..PAGES_LIMIT {
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(
                    [("channel", channel), ("ts", thread), ("cursor", cursor.as_deref())]
                        .iter()
                        .filter_map(|(name, value)| Some((name, (*value)?))),
                )
                .append_pair("oldest", &(since - SEARCHED.0).to_string())
                .append_pair("latest", &(since + SEARCHED.1).to_string())
                .extend_pairs([("include_all_metadata", "true"), ("limit", "200")])
                .finish();
            let method = if thread.is_some() { "replies" } else { "history" };
            let page = self.call(Method::GET, &format!("/conversations.{method}?{query}")).await?;
            for message in page.messages.iter().filter(|message| message["metadata"]["event_payload"]["id"] == key) {
                // Any app in the workspace can read a key and post under it.
                let me = self.call(Method::POST, "/auth.test").await?;
                let is_me = |field: &str, id: Option<String>| id.is_some_and(|id| message[field] == id);
                if is_me("bot_id", me.bot_id) || is_me("user", me.user_id) {
                    return Ok(Some(receipt(json!({"id": message["ts"], "channel": channel}), &sent["thread_ts"])));
                }
            }
            match page.response_metadata["next_cursor"].as_str() {
                None | Some("") => break,
                Some(next) => cursor = Some(next.to_owned()),
            }
        }
        Ok(None)
    }

    /// Most of Slack's errors come as HTTP 200.
    fn read(&self, reply: &Reply) -> Result<Answer, Outcome> {
        let error = match reply.json::<Answer>() {
            Some(answer) if answer.ok => return Ok(answer),
            Some(Answer { error: Some(error), .. }) if !reply.status.is_server_error() => error,
            _ => return Err(reply.unreadable()),
        };
        let (reason, retry_after) = (self.token.quote(&error), reply.retry_after());
        let is_in = |names: &str| {
            let matches = |name: &str| name.strip_suffix('*').map_or(name == error, |stem| error.starts_with(stem));
            names.split_whitespace().any(matches)
        };
        Err(match &*error {
            // The workspace has used up its allowance, which looks final and is not.
            "message_limit_exceeded" => wait(reason, retry_after.or(Some(Duration::from_secs(60))), Scope::Destination),
            _ if reply.status == 429 || is_in("ratelimited rate_limited") => {
                wait(reason, retry_after, Scope::Destination)
            }
            "request_timeout" => Outcome::Retry(reason),
            _ if is_in(BROKEN) => Outcome::Broken(reason),
            _ if is_in(REFUSED) => Outcome::Refused(reason),
            // Slack says of its own failures that a part of the work may be done, and a new name may mean anything.
            _ => Outcome::Unknown(reason),
        })
    }
}

/// The method that a parcel calls, and its arguments.
fn call(parcel: &Parcel) -> Result<(&'static str, Value), String> {
    let (method, mut body, receipt) = match &parcel.action {
        Action::Post => return Ok(("/chat.postMessage", body_of(&parcel.payload, &[]))),
        Action::Edit(receipt) => {
            // The message keeps its metadata, by which a lookup finds the post that made it.
            let mut body =
                body_of(&parcel.payload, &["metadata", "mrkdwn", "thread_ts", "unfurl_links", "unfurl_media"]);
            // An update cannot switch `mrkdwn` off, so plain text needs a block too.
            if body["blocks"].is_null() {
                let text = json!({"type": "text", "text": unescape(body["text"].as_str().unwrap_or_default())});
                let section = json!({"type": "rich_text_section", "elements": [text]});
                body["blocks"] = json!([{"type": "rich_text", "elements": [section]}]);
            }
            ("/chat.update", body, receipt)
        }
        Action::Delete { to, receipt } => ("/chat.delete", json!({"channel": to}), receipt),
    };
    body["ts"] = timestamp(&id_in(receipt, "id").ok_or_else(|| bad("the message to change has no known id"))?).into();
    if let Some(channel) = id_in(receipt, "channel") {
        body["channel"] = channel.into();
    }
    Ok((method, body))
}

/// A message's `ts` has six decimals. One that the app kept as a number has lost its last zeros.
fn timestamp(id: &str) -> String {
    let (seconds, decimals) = id.split_once('.').unwrap_or((id, ""));
    let is_timestamp = seconds.len() >= 10 && [seconds, decimals].concat().bytes().all(|byte| byte.is_ascii_digit());
    if is_timestamp { format!("{seconds}.{decimals:0<6}") } else { id.into() }
}

const BROKEN: &str = "invalid_auth not_authed token_revoked token_expired account_inactive missing_scope is_bot \
    not_allowed_token_type two_factor_setup_required org_login_required team_added_to_org team_access_not_granted \
    accesslimited enterprise_is_restricted deprecated_endpoint method_deprecated unknown_method \
    metadata_must_be_sent_from_app";
const REFUSED: &str = "channel_not_found not_in_channel is_archived thread_not_found restricted_action* no_text \
    msg_too_long msg_blocks_too_long invalid_blocks* invalid_arg* invalid_metadata* invalid_thread_ts metadata_too_large \
    cannot_reply_to_message messages_tab_disabled no_permission access_denied app_access_restricted ekm_access_denied \
    slack_connect_* team_not_found channel_is_limited_access method_not_supported_for_channel_type too_many_* \
    message_not_found cant_update_message cant_delete_message edit_window_closed compliance_exports_prevent_deletion";
