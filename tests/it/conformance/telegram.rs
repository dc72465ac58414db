//! The methods of Telegram that sendonce calls, after the Bot API's reference.

use super::files::read_form;
use super::{Api, Inbox, Meaning, Recovery, answer, html};
use crate::rig::*;

#[derive(Default)]
pub struct Telegram;

pub fn error(code: u16, description: &str, parameters: Value) -> Reply {
    answer(code, json!({"ok": false, "error_code": code, "description": description, "parameters": parameters}))
}

impl Api for Telegram {
    const RECOVERY: Recovery = Recovery::None;
    const SECRET: &str = "mock-telegram_token";

    fn settings() -> String {
        format!("kind = 'telegram'\ntoken = '1234:{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": -1001234567890_i64, "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        let plain = |code, description: &str| error(code, description, json!({}));
        vec![
            (Meaning::Refused, plain(400, "Bad Request: chat not found \0")),
            (Meaning::Refused, plain(403, "Forbidden: bot was blocked by the user")),
            (Meaning::Retry, error(400, "Bad Request: group chat was upgraded", json!({"migrate_to_chat_id": -100}))),
            (Meaning::Wait, error(429, "Too Many Requests: retry after 2", json!({"retry_after": 2}))),
            (Meaning::Broken, plain(401, "Unauthorized")),
            (Meaning::Broken, plain(400, "Logged out")),
            (Meaning::Broken, plain(404, &format!("Not Found: /bot1234%3A{}/sendMessage", Self::SECRET))),
            (Meaning::Unknown, plain(500, "Internal Server Error: sent message was immediately deleted")),
        ]
    }

    fn is_send(request: &Request) -> bool {
        !request.uri.path().ends_with("/getMe")
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        let Some(method) = request.uri.path().strip_prefix(&format!("/bot1234:{}/", Self::SECRET)) else {
            return error(401, "Unauthorized", json!({}));
        };
        match call(method, request, inbox) {
            Ok(result) => answer(200, json!({"ok": true, "result": result})),
            Err(why) => error(400, &format!("Bad Request: {why}"), json!({})),
        }
    }
}

fn call(method: &str, request: &Request, inbox: &mut Inbox) -> Result<Value, String> {
    if method == "getMe" {
        return Ok(json!({"id": 1234, "is_bot": true, "first_name": "Mock"}));
    }
    if method == "sendDocument" {
        let (fields, file) = read_form(request, "document").ok_or("there is no document in the request")?;
        let chat: i64 = fields["chat_id"].as_str().and_then(|id| id.parse().ok()).ok_or("chat not found")?;
        return Ok(json!({"message_id": inbox.accept(request, file.text()), "chat": {"id": chat}}));
    }
    let body = request.json();
    if body["message_thread_id"] == 1 {
        return Err("message thread not found".into());
    }
    let mut number = body["message_id"].as_u64().unwrap_or(0) as usize;
    match method {
        "sendMessage" => number = inbox.accept(request, shown(&body)?),
        "editMessageText" => {
            let message = inbox.find(number).ok_or("message to edit not found")?;
            let before = message.edits.last().unwrap_or(&message.request).json();
            if ["text", "reply_markup"].iter().all(|field| before[field] == body[field]) {
                return Err("message is not modified: specified new message content and reply markup are exactly \
                            the same as a current content and reply markup of the message"
                    .into());
            }
            inbox.edit(number, request, shown(&body)?);
        }
        "deleteMessage" if inbox.delete(number) => return Ok(json!(true)),
        "deleteMessage" => return Err("message to delete not found".into()),
        _ => return Err("method not found".into()),
    }
    Ok(json!({"message_id": number, "chat": {"id": body["chat_id"]}}))
}

/// What the recipient reads, or why Telegram would not show all of it.
pub fn shown(body: &Value) -> Result<String, String> {
    let raw = body["text"].as_str().ok_or("message text is empty")?;
    let (text, tags) = match body["parse_mode"].as_str() {
        None => (raw.into(), Vec::new()),
        Some("HTML") => html::read(raw, &["b", "i", "s", "a", "code", "pre", "blockquote"])?,
        Some(_) => return Err("unsupported parse_mode".into()),
    };
    let entities = tags.iter().filter(|tag| !tag.starts_with("code class"));
    match text.trim().chars().count() {
        0 => Err("message text is empty".into()),
        length if length > 4096 || raw.len() > 32_768 => Err("message is too long".into()),
        _ if entities.count() > 100 || tags.concat().len() > 9500 => Err("ENTITIES_TOO_LONG".into()),
        _ => Ok(text),
    }
}
