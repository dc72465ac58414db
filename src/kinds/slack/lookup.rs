//! Searches a conversation for a message whose send went unanswered.

use std::collections::HashMap;
use std::sync::Mutex;

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};
use url::form_urlencoded;
use uuid::Uuid;

use super::Slack;
use crate::effect::{Outcome, Receipt, Scope};
use crate::kinds::Parcel;
use crate::kinds::chat::{body_of, is_file, receipt};
use crate::kinds::http::Method;

/// A search reads this many seconds before an attempt, as clocks differ, and after it.
const SEARCHED: (i64, i64) = (60, 900);
const PAGES_LIMIT: usize = 20;
/// The channel's next messages wait for a search. So it gives up after this many failures with no page between,
/// and at any failure once the attempt is this old.
const FAILURES_LIMIT: usize = 5;
const PATIENCE: TimeDelta = TimeDelta::minutes(30);
const SEARCHES_LIMIT: usize = 10_000;

/// The searches that were interrupted, by their parcel's key and attempt. Some apps may read one page a minute.
#[derive(Default)]
pub struct Searches(Mutex<HashMap<(Uuid, DateTime<Utc>), Progress>>);

#[derive(Clone, Default)]
struct Progress {
    cursor: Option<String>,
    pages: usize,
    failures: usize,
}

impl Searches {
    fn note(&self, search: (Uuid, DateTime<Utc>), progress: &Progress) {
        let mut searches = self.0.lock().unwrap();
        if searches.len() >= SEARCHES_LIMIT {
            searches.clear();
        }
        searches.insert(search, progress.clone());
    }
}

impl Slack {
    pub(super) async fn find(&self, parcel: &Parcel, since: DateTime<Utc>) -> Result<Option<Receipt>, Outcome> {
        let search = (parcel.key, since);
        let mut progress = self.searches.0.lock().unwrap().get(&search).cloned().unwrap_or_default();
        let give_up = |reason: &str| {
            tracing::warn!(key = %parcel.key, reason, "cannot search Slack for an unanswered message");
            Ok(None)
        };
        let is_late = |wait| Utc::now() + wait > since + PATIENCE;
        // Counted beforehand, because a search that times out is dropped and never gets further.
        progress.failures += 1;
        self.searches.note(search, &progress);
        let found = match progress.failures > FAILURES_LIMIT {
            true => give_up("it failed too often"),
            false => match self.turn_pages(parcel, since, progress).await {
                // Waiting will not open a conversation that the app may not read, and posting there still works.
                Err(Outcome::Refused(reason) | Outcome::Undeliverable(reason)) => give_up(&reason),
                Err(Outcome::Broken(reason)) if reason == "missing_scope" => give_up(&reason),
                Err(Outcome::Wait { reason, wait, .. }) if is_late(wait) => give_up(&reason),
                // Each method has a rate limit of its own.
                Err(Outcome::Wait { reason, wait, .. }) => Err(Outcome::Wait { reason, wait, scope: Scope::Effect }),
                Err(Outcome::Unknown(reason) | Outcome::Retry(reason)) if is_late(Default::default()) => {
                    give_up(&reason)
                }
                Err(Outcome::Unknown(reason)) => Err(Outcome::Retry(reason)),
                other => other,
            },
        };
        // While the destination is down, the search holds nobody up.
        if matches!(found, Ok(_) | Err(Outcome::Broken(_))) {
            self.searches.0.lock().unwrap().remove(&search);
        }
        found
    }

    async fn turn_pages(
        &self,
        parcel: &Parcel,
        since: DateTime<Utc>,
        mut progress: Progress,
    ) -> Result<Option<Receipt>, Outcome> {
        let (sent, key) = (body_of(&parcel.payload, &[]), json!(parcel.key));
        let (channel, thread) = (sent["channel"].as_str(), sent["thread_ts"].as_str());
        let has_key = |message: &&Value| match is_file(&parcel.payload) {
            true => message["blocks"][0]["block_id"] == key,
            false => message["metadata"]["event_payload"]["id"] == key,
        };
        while progress.pages < PAGES_LIMIT {
            let given = [("channel", channel), ("ts", thread), ("cursor", progress.cursor.as_deref())];
            let query = form_urlencoded::Serializer::new(String::new())
                .extend_pairs(given.iter().filter_map(|(name, value)| Some((name, (*value)?))))
                .append_pair("oldest", &(since.timestamp() - SEARCHED.0).to_string())
                .append_pair("latest", &(since.timestamp() + SEARCHED.1).to_string())
                .extend_pairs([("include_all_metadata", "true"), ("limit", "200")])
                .finish();
            let method = if thread.is_some() { "replies" } else { "history" };
            let page = self.ask(Method::GET, &format!("/conversations.{method}?{query}")).await?;
            for message in page.messages.iter().filter(has_key) {
                // Any app in the workspace can read a key and post under it.
                let me = self.ask(Method::POST, "/auth.test").await?;
                let is_me = |field: &str, id: Option<String>| id.is_some_and(|id| message[field] == id);
                if is_me("bot_id", me.bot_id) || is_me("user", me.user_id) {
                    let file = is_file(&parcel.payload).then(|| message["files"][0]["title"].as_str().unwrap_or(""));
                    return Ok(Some(receipt(
                        json!({"id": message["ts"], "channel": channel}),
                        &sent["thread_ts"],
                        file,
                    )));
                }
            }
            let Some(next) = page.response_metadata["next_cursor"].as_str().filter(|next| !next.is_empty()) else {
                break;
            };
            progress = Progress { cursor: Some(next.into()), pages: progress.pages + 1, failures: 0 };
            self.searches.note((parcel.key, since), &progress);
        }
        Ok(None)
    }
}
