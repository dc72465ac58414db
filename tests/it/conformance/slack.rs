//! The methods of Slack that sendonce calls, after its method reference.

use std::collections::HashMap;

use super::files::Upload;
use super::{Api, Inbox, Meaning, Recovery, answer, html};
use crate::rig::*;

/// Small, so that a lookup has to turn pages.
const PAGE: usize = 2;

#[derive(Default)]
pub struct Slack {
    /// Every message in the workspace, oldest first.
    pub messages: Vec<Value>,
    /// Answers for the next reads of a conversation, the last one first.
    pub read_errors: Vec<Reply>,
    /// How many more pages may be read before the rate limit.
    pub pages_left: Option<usize>,
    pub uploads: Vec<Upload>,
    /// The inbox's number for each `ts` and each file of this bot.
    numbers: HashMap<String, usize>,
}

pub fn error(name: &str) -> Reply {
    answer(200, json!({"ok": false, "error": name}))
}

pub fn rate_limited() -> Reply {
    answer(429, json!({"ok": false, "error": "ratelimited"})).header("retry-after", "2")
}

impl Api for Slack {
    const RECOVERY: Recovery = Recovery::Lookup;
    const SECRET: &str = "mock-slack-token";

    fn settings() -> String {
        format!("kind = 'slack'\ntoken = '{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": "C0123", "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        vec![
            (Meaning::Refused, error("channel_not_found")),
            (Meaning::Refused, error("restricted_action_read_only_channel")),
            (Meaning::Retry, error("request_timeout")),
            (Meaning::Retry, error("rate_limited")),
            (Meaning::Wait, rate_limited()),
            (Meaning::Wait, error("message_limit_exceeded").header("retry-after", "2")),
            (Meaning::Broken, error("invalid_auth")),
            (Meaning::Broken, error("missing_scope")),
            (Meaning::Unknown, error("fatal_error")),
            (Meaning::Unknown, error(&format!("a_new_error_about_{}", Self::SECRET))),
        ]
    }

    fn is_send(request: &Request) -> bool {
        ["/api/chat.", "/api/files.complete", "/api/files.delete"]
            .iter()
            .any(|start| request.uri.path().starts_with(start))
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        if let Some(place) = request.uri.path().strip_prefix("/upload/F") {
            assert_eq!(request.header("authorization"), "", "the store is another server");
            let upload = &mut self.uploads[place.parse::<usize>().unwrap()];
            assert_eq!(upload.content.len(), request.body.len());
            upload.content = request.body.to_vec();
            return Reply::status(200).body("OK");
        }
        if request.header("authorization") != format!("Bearer {}", Self::SECRET) {
            return error("invalid_auth");
        }
        match request.uri.path() {
            "/api/auth.test" => answer(200, json!({"ok": true, "user_id": "U1", "bot_id": "B1"})),
            "/api/chat.postMessage" => match shown(&request.json()) {
                Ok(text) => {
                    let ts = self.post("B1", request.json());
                    self.numbers.insert(ts.clone(), inbox.accept(request, text));
                    answer(200, json!({"ok": true, "channel": request.json()["channel"], "ts": ts}))
                }
                Err(name) => error(&name),
            },
            "/api/chat.update" | "/api/chat.delete" => match self.change(request, inbox) {
                Ok(()) => {
                    answer(200, json!({"ok": true, "channel": request.json()["channel"], "ts": request.json()["ts"]}))
                }
                Err(name) => error(&name),
            },
            "/api/files.getUploadURLExternal" => {
                let form: HashMap<_, _> = url::form_urlencoded::parse(&request.body).collect();
                let id = format!("F{}", self.uploads.len());
                let content = vec![0; form["length"].parse().unwrap()];
                self.uploads.push(Upload { name: form["filename"].to_string(), content });
                let url = format!("http://{}/upload/{id}", request.header("host"));
                answer(200, json!({"ok": true, "upload_url": url, "file_id": id}))
            }
            "/api/files.completeUploadExternal" => {
                let mut body = request.json();
                let id = body["files"][0]["id"].as_str().unwrap().to_owned();
                let number = inbox.accept(request, self.uploads[id[1..].parse::<usize>().unwrap()].text());
                body["channel"] = body["channel_id"].take();
                let ts = self.post("B1", body);
                self.numbers.extend([(ts, number), (id, number)]);
                answer(200, json!({"ok": true, "files": request.json()["files"]}))
            }
            "/api/files.delete" => match self.numbers.get(request.json()["file"].as_str().unwrap()) {
                Some(number) if inbox.delete(*number) => answer(200, json!({"ok": true})),
                _ => error("file_deleted"),
            },
            "/api/conversations.history" if self.pages_left == Some(0) => rate_limited(),
            "/api/conversations.history" | "/api/conversations.replies" => {
                self.pages_left = self.pages_left.map(|left| left - 1);
                self.read_errors.pop().unwrap_or_else(|| self.read(request))
            }
            _ => error("unknown_method"),
        }
    }
}

impl Slack {
    /// Adds a bot's message, and gives its `ts`.
    pub fn post(&mut self, bot: &str, mut message: Value) -> String {
        let ts = format!("{}.{:06}", chrono::Utc::now().timestamp(), self.messages.len());
        (message["bot_id"], message["ts"]) = (bot.into(), ts.as_str().into());
        if message["metadata"]["event_type"].as_str().is_none_or(|name| name.contains('.')) {
            message["metadata"].take();
        }
        self.messages.push(message);
        ts
    }

    fn change(&mut self, request: &Request, inbox: &mut Inbox) -> Result<(), String> {
        let body = request.json();
        let is_named = |message: &Value| message["ts"] == body["ts"] && message["channel"] == body["channel"];
        let place = self.messages.iter().position(is_named).ok_or("message_not_found")?;
        let number = *self.numbers.get(body["ts"].as_str().unwrap()).ok_or("cant_update_message")?;
        if request.uri.path().ends_with("delete") {
            inbox.delete(number);
            self.messages[place]["channel"].take();
        } else if body["mrkdwn"].is_null() {
            inbox.edit(number, request, shown(&body)?);
            if !body["metadata"].is_null() {
                self.messages[place]["metadata"] = body["metadata"].clone();
            }
        } else {
            return Err("invalid_arguments".into());
        }
        Ok(())
    }

    fn read(&self, request: &Request) -> Reply {
        let query: HashMap<_, _> = url::form_urlencoded::parse(request.uri.query().unwrap().as_bytes()).collect();
        let text = |name: &str| query.get(name).map(|value| &**value);
        let number = |name, default: f64| text(name).map_or(default, |value| value.parse().unwrap());
        // The history leaves out replies, and begins with the newest message.
        let thread = text("ts").filter(|_| request.uri.path().ends_with("replies"));
        let is_asked_for = |message: &&Value| {
            let ts: f64 = message["ts"].as_str().unwrap().parse().unwrap();
            (message["channel"].as_str(), message["thread_ts"].as_str()) == (text("channel"), thread)
                && (number("oldest", 0.0)..number("latest", f64::MAX)).contains(&ts)
        };
        let mut found: Vec<_> = self.messages.iter().filter(is_asked_for).cloned().collect();
        if thread.is_none() {
            found.reverse();
        }
        if text("include_all_metadata") != Some("true") {
            found.iter_mut().for_each(|message| drop(message["metadata"].take()));
        }
        let start = text("cursor").map_or(0, |cursor| cursor.strip_suffix("+=").unwrap().parse().unwrap());
        let next = if start + PAGE < found.len() { format!("{}+=", start + PAGE) } else { String::new() };
        let page: Vec<_> = found.into_iter().skip(start).take(PAGE).collect();
        answer(200, json!({"ok": true, "messages": page, "response_metadata": {"next_cursor": next}}))
    }
}

/// What the recipient reads, or why Slack would not show it as one message that pings nobody.
pub fn shown(body: &Value) -> Result<String, String> {
    let text = body["text"].as_str().filter(|text| !text.trim().is_empty()).ok_or("no_text")?;
    if text.encode_utf16().count() > 4000 {
        return Err("msg_too_long".into());
    }
    if body["parse"] != "none"
        || text.split('<').skip(1).any(|after| !after.starts_with("http") && !after.starts_with("@U"))
    {
        return Err("invalid_arguments".into());
    }
    let Some(blocks) = body["blocks"][0]["elements"].as_array() else {
        return if body["mrkdwn"] == false { html::unescape(text) } else { Err("invalid_arguments".into()) };
    };
    let line = |block: &Value| {
        let elements = block["elements"].as_array().filter(|elements| !elements.is_empty())?;
        let is_whole = |element: &Value| element["type"] == if element["url"].is_string() { "link" } else { "text" };
        let texts = elements.iter().map(|element| match element["type"] == "user" {
            true => element["user_id"].as_str(),
            false => element["text"].as_str().filter(|text| is_whole(element) && !text.is_empty()),
        });
        texts.collect::<Option<String>>()
    };
    Ok(blocks.iter().map(line).collect::<Option<Vec<_>>>().ok_or("invalid_blocks")?.join("\n"))
}
