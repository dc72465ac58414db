//! The messages and media of WhatsApp's Cloud API, after Meta's OpenAPI specification.

use super::files::{Upload, read_form};
use super::{Api, Inbox, Meaning, Recovery, answer};
use crate::rig::*;

#[derive(Default)]
pub struct WhatsApp {
    pub uploads: Vec<Upload>,
}

pub fn error(status: u16, code: u32) -> Reply {
    let details = json!({"messaging_product": "whatsapp", "details": format!("Not with {}", WhatsApp::SECRET)});
    answer(
        status,
        json!({"error": {"message": "Sorry", "type": "OAuthException", "code": code, "error_data": details}}),
    )
}

impl Api for WhatsApp {
    const RECOVERY: Recovery = Recovery::None;
    const SECRET: &str = "EAAmockwhatsapptoken";

    fn settings() -> String {
        format!("kind = 'whatsapp'\nphone_number_id = 1065\ntoken = '{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": "+15551230000", "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        vec![
            (Meaning::Refused, error(400, 131047)),
            (Meaning::Refused, error(404, 132001)),
            (Meaning::Wait, error(400, 130429).header("retry-after", "2")),
            (Meaning::Wait, error(429, 131056).header("retry-after", "2")),
            (Meaning::Broken, error(401, 190)),
            (Meaning::Broken, error(400, 131042)),
            (Meaning::Unknown, error(400, 131000)),
            (Meaning::Unknown, error(500, 139999)),
        ]
    }

    fn is_send(request: &Request) -> bool {
        request.uri.path().ends_with("/messages")
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        if request.header("authorization") != format!("Bearer {}", Self::SECRET) {
            return error(401, 190);
        }
        match (request.method.as_str(), request.uri.path()) {
            ("GET", "/v23.0/1065") => answer(200, json!({"id": "1065", "verified_name": "Mock"})),
            ("POST", "/v23.0/1065/media") => match read_form(request, "file") {
                Some((fields, file)) if fields["messaging_product"] == "whatsapp" => {
                    self.uploads.push(file);
                    answer(200, json!({"id": (self.uploads.len() - 1).to_string()}))
                }
                _ => error(400, 100),
            },
            ("POST", "/v23.0/1065/messages") => match self.shown(&request.json()) {
                Some(text) => {
                    let id = format!("wamid.{}", inbox.accept(request, text));
                    answer(200, json!({"messaging_product": "whatsapp", "messages": [{"id": id}]}))
                }
                None => error(400, 100),
            },
            _ => error(400, 100),
        }
    }
}

impl WhatsApp {
    /// What the recipient reads, with WhatsApp's signs still in it.
    fn shown(&self, body: &Value) -> Option<String> {
        let within = |text: &Value, limit| Some(text.as_str()?.to_owned()).filter(|text| text.chars().count() <= limit);
        let content = &body[body["type"].as_str()?];
        let text = match body["type"].as_str()? {
            "text" => within(&content["body"], 4096),
            "interactive" if content["action"]["buttons"].as_array()?.len() <= 3 => {
                within(&content["body"]["text"], 1024)
            }
            "template" if content["language"]["code"].is_string() => within(&content["name"], 512),
            "document" | "image" => Some(self.uploads.get(content["id"].as_str()?.parse::<usize>().ok()?)?.text()),
            _ => None,
        };
        text.filter(|_| body["messaging_product"] == "whatsapp" && body["to"].is_string())
    }
}
