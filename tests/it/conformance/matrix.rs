//! A homeserver, after the client-server specification. `chat::synapse` tries a real one.

use std::collections::HashSet;
use std::time::Duration;

use super::files::Upload;
use super::{Api, Inbox, Meaning, Recovery, answer, html};
use crate::rig::*;

pub struct Matrix {
    pub device: Option<&'static str>,
    pub uploads: Vec<Upload>,
    /// The transactions that edited a message.
    edits: HashSet<String>,
}

impl Default for Matrix {
    fn default() -> Self {
        Self { device: Some("PHONE"), uploads: Vec::new(), edits: HashSet::new() }
    }
}

fn error(status: u16, code: &str) -> Reply {
    answer(status, json!({"errcode": code, "error": format!("Not with {}", Matrix::SECRET)}))
}

impl Api for Matrix {
    const RECOVERY: Recovery = Recovery::Dedupe;
    const SECRET: &str = "syt_mock_matrix_token";

    fn settings() -> String {
        format!("kind = 'matrix'\ntoken = '{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": "!room/1:chat.example", "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        vec![
            (Meaning::Refused, error(403, "M_FORBIDDEN")),
            (Meaning::Refused, error(413, "M_TOO_LARGE")),
            (Meaning::Retry, error(429, "M_LIMIT_EXCEEDED")),
            (Meaning::Wait, error(429, "M_LIMIT_EXCEEDED").header("retry-after", "2")),
            (Meaning::Wait, answer(429, json!({"errcode": "M_LIMIT_EXCEEDED", "retry_after_ms": 2000}))),
            (Meaning::Broken, error(401, "M_UNKNOWN_TOKEN")),
            (Meaning::Broken, error(403, "M_RESOURCE_LIMIT_EXCEEDED")),
            (Meaning::Broken, error(404, "M_UNRECOGNIZED")),
            (Meaning::Unknown, error(500, "M_UNKNOWN")),
        ]
    }

    fn is_send(request: &Request) -> bool {
        request.method == "PUT"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        if request.header("authorization") != format!("Bearer {}", Self::SECRET) {
            return error(401, "M_UNKNOWN_TOKEN");
        }
        if request.method == "POST" && request.uri.path() == "/_matrix/media/v3/upload" {
            let name = url::form_urlencoded::parse(request.uri.query().unwrap().as_bytes()).next().unwrap().1.into();
            self.uploads.push(Upload { name, content: request.body.to_vec() });
            return answer(200, json!({"content_uri": format!("mxc://chat.example/{}", self.uploads.len() - 1)}));
        }
        let path = request.uri.path().strip_prefix("/_matrix/client/v3/").unwrap_or("");
        match (request.method.as_str(), &path.split('/').collect::<Vec<_>>()[..]) {
            ("GET", ["account", "whoami"]) => {
                answer(200, json!({"user_id": "@bot:chat.example", "device_id": self.device}))
            }
            ("PUT", ["rooms", _, "redact", event, _]) => {
                inbox.delete(number(&event.replace("%24", "$")));
                answer(200, json!({"event_id": "$redaction"}))
            }
            ("PUT", ["rooms", _, "send", "m.room.message", _]) if request.json()["m.new_content"].is_object() => {
                let edit = request.json();
                let (Ok(_), Ok(text)) = (shown(&edit), shown(&edit["m.new_content"])) else {
                    return error(400, "M_BAD_JSON");
                };
                if edit["m.relates_to"]["rel_type"] == "m.replace" && self.edits.insert(path.into()) {
                    inbox.edit(number(edit["m.relates_to"]["event_id"].as_str().unwrap()), request, text);
                }
                answer(200, json!({"event_id": "$edit"}))
            }
            ("PUT", ["rooms", _, "send", "m.room.message", _]) => match self.shown(&request.json()) {
                Ok(text) => {
                    let key = format!("{:?} {path}", self.device);
                    let number = inbox.accept_once(request, text, key, Duration::from_secs(24 * 3600));
                    answer(200, json!({"event_id": format!("${number}")}))
                }
                Err(why) => answer(400, json!({"errcode": "M_BAD_JSON", "error": why})),
            },
            _ => error(404, "M_UNRECOGNIZED"),
        }
    }
}

impl Matrix {
    fn shown(&self, content: &Value) -> Result<String, String> {
        let Some(id) = content["url"].as_str().and_then(|url| url.strip_prefix("mxc://chat.example/")) else {
            return shown(content);
        };
        let file = &self.uploads[id.parse::<usize>().unwrap()];
        let is_right = content["msgtype"] == "m.file"
            && content["body"] == *file.name
            && content["info"]["size"] == file.content.len();
        is_right.then(|| file.text()).ok_or("the event does not describe its file".into())
    }
}

/// The inbox's number for an event, or 0 if it is no message.
fn number(event: &str) -> usize {
    event.trim_start_matches('$').parse().unwrap_or(0)
}

/// What the recipient reads, or what is wrong with the event.
pub fn shown(content: &Value) -> Result<String, String> {
    // Some 4 KiB of the event's 65,536 bytes may go to the homeserver's own fields.
    if content.to_string().len() > 61_440 || content["msgtype"] != "m.text" || !content["m.mentions"].is_object() {
        return Err("too large, no text message, or open to mentions".into());
    }
    match content["formatted_body"].as_str().filter(|_| content["format"] == "org.matrix.custom.html") {
        Some(body) => Ok(html::read(body, &["strong", "em", "del", "a", "code", "pre", "blockquote", "br"])?.0),
        None => Ok(content["body"].as_str().ok_or("no body")?.into()),
    }
}
