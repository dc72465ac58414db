//! Resend's `POST /emails`, after its OpenAPI specification and its pages on errors and idempotency keys.

use std::time::Duration;

use super::{Api, Inbox, Meaning, Recovery, answer};
use crate::rig::*;

const WINDOW: Duration = Duration::from_secs(24 * 3600);
const FIELDS: &[&str] =
    &["from", "to", "cc", "bcc", "reply_to", "subject", "text", "html", "headers", "attachments", "tags"];

#[derive(Default)]
pub struct Resend;

pub fn error(status: u16, name: &str, message: &str) -> Reply {
    answer(status, json!({"statusCode": status, "name": name, "message": message}))
}

impl Api for Resend {
    const RECOVERY: Recovery = Recovery::Dedupe;
    const SECRET: &str = "re_Mock_0123456789abcdef";

    fn settings() -> String {
        let senders = "from = 'Acme <no-reply@acme.example>'\nallow_from = ['unverified.example']";
        format!("kind = 'resend'\ntoken = '{}'\n{senders}", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": "ana@example.com", "subject": "Hello", "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        let too_fast = || error(429, "rate_limit_exceeded", "Too many requests");
        vec![
            (Meaning::Refused, error(400, "validation_error", "Invalid `to` field")),
            (Meaning::Refused, error(422, "invalid_attachment", "The attachment has no content")),
            (Meaning::Refused, error(451, "security_error", "The request looks unsafe")),
            (Meaning::Wait, too_fast().header("retry-after", "2")),
            (Meaning::Wait, too_fast().header("ratelimit-reset", "2")),
            (Meaning::Retry, too_fast()),
            (Meaning::Broken, error(429, "daily_quota_exceeded", "The quota is used up").header("retry-after", "1")),
            (Meaning::Broken, error(400, "validation_error", "API key is invalid")),
            (Meaning::Broken, error(401, "validation_error", &format!("{} is invalid", Self::SECRET))),
            (Meaning::Broken, error(403, "validation_error", "The acme.example domain is not verified")),
            (Meaning::Unknown, error(409, "concurrent_idempotent_requests", "The first request is in progress")),
            (Meaning::Unknown, error(500, "application_error", "Something went wrong")),
        ]
    }

    fn is_send(request: &Request) -> bool {
        request.method == "POST"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        if request.header("user-agent").is_empty() {
            return Reply::status(403).body("error code: 1010");
        }
        if request.header("authorization") != format!("Bearer {}", Self::SECRET) {
            return error(400, "validation_error", "API key is invalid");
        }
        if !Self::is_send(request) || request.uri != "/emails" {
            return error(401, "restricted_api_key", "This key may only send");
        }
        let (mail, key) = (request.json(), request.header("idempotency-key"));
        let is_known = |field: &String| FIELDS.contains(&field.as_str()) && !mail[field].is_null();
        let has_to = mail["to"].as_array().is_some_and(|to| (1..=50).contains(&to.len()));
        if !(mail.as_object().unwrap().keys().all(is_known) && has_to && mail["subject"].is_string()) {
            return error(422, "missing_required_field", "The body does not fit the schema");
        }
        if !mail["from"].as_str().unwrap().contains("@acme.example") {
            return error(403, "validation_error", "The domain is not verified");
        }
        let text = mail["text"].as_str().unwrap_or_default().into();
        let number = match key {
            "" => inbox.accept(request, text),
            key => inbox.accept_once(request, text, key.into(), WINDOW),
        };
        if inbox.0[number - 1].request.body != request.body {
            return error(409, "invalid_idempotent_request", "The key was used with another payload");
        }
        answer(200, json!({"id": format!("mail-{number}")}))
    }
}
