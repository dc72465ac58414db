//! Twilio's Create Message and Fetch Account, after its OpenAPI specification.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Api, Inbox, Meaning, Recovery, answer};
use crate::rig::*;

#[derive(Default)]
pub struct Twilio;

pub fn error(status: u16, code: u32) -> Reply {
    answer(status, json!({"code": code, "message": format!("Not with {}", Twilio::SECRET), "status": status}))
}

pub fn form(request: &Request) -> BTreeMap<String, String> {
    url::form_urlencoded::parse(&request.body).into_owned().collect()
}

impl Api for Twilio {
    const RECOVERY: Recovery = Recovery::None;
    const SECRET: &str = "mock0twilio0token";

    fn settings() -> String {
        format!("kind = 'twilio'\naccount_sid = 'AC1'\nfrom = '+15550001111'\ntoken = '{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": "+15551230000", "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        vec![
            (Meaning::Refused, error(400, 21211)),
            (Meaning::Refused, error(400, 21606)),
            (Meaning::Wait, error(429, 20429).header("retry-after", "2")),
            (Meaning::Broken, error(401, 20003)),
            (Meaning::Unknown, error(500, 20500)),
            (Meaning::Unknown, error(503, 20503)),
        ]
    }

    fn is_send(request: &Request) -> bool {
        request.method == "POST"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        let login = BASE64_STANDARD.encode(format!("AC1:{}", Self::SECRET));
        if request.header("authorization") != format!("Basic {login}") {
            return error(401, 20003);
        }
        let form = form(request);
        let has = |name: &str| form.contains_key(name);
        match request.uri.path() {
            "/2010-04-01/Accounts/AC1.json" => answer(200, json!({"sid": "AC1", "status": "active"})),
            "/2010-04-01/Accounts/AC1/Messages.json" => match form.get("Body") {
                _ if request.header("content-type") != "application/x-www-form-urlencoded" => error(400, 21604),
                _ if !form.get("To").is_some_and(|to| to.starts_with('+')) => error(400, 21211),
                _ if !has("From") && !has("MessagingServiceSid") => error(400, 21603),
                Some(text) if text.encode_utf16().count() <= 1600 => answer(
                    201,
                    json!({"sid": format!("SM{}", inbox.accept(request, text.clone())), "status": "queued"}),
                ),
                _ => error(400, 21617),
            },
            _ => error(404, 20404),
        }
    }
}
