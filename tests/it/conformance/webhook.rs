//! A receiver that follows Standard Webhooks, and remembers each `webhook-id` for a day.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};

use super::{Api, Inbox, Meaning, Recovery};
use crate::rig::*;

#[derive(Default)]
pub struct Webhook;

impl Api for Webhook {
    const RECOVERY: Recovery = Recovery::Dedupe;
    const SECRET: &str = WEBHOOK_SECRET.split_at("whsec_".len()).1;
    const PROXY_ERRORS: bool = false;

    fn settings() -> String {
        format!("kind = 'webhook'\nsecret = '{WEBHOOK_SECRET}'\ndedupe_window = '24h'")
    }

    fn message(text: &str) -> Value {
        json!({"text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        let statuses = [
            (Meaning::Refused, &[400, 409, 413, 422][..]),
            (Meaning::Broken, &[401]),
            (Meaning::Retry, &[301, 403, 404, 429, 500]),
            (Meaning::Unknown, &[502, 503, 504, 520, 524]),
        ];
        let mut errors =
            Vec::from([429, 503].map(|status| (Meaning::Wait, Reply::status(status).header("retry-after", "2"))));
        for (meaning, statuses) in statuses {
            errors.extend(statuses.iter().map(|status| (meaning, Reply::status(*status).body(WEBHOOK_SECRET))));
        }
        errors
    }

    fn is_send(request: &Request) -> bool {
        request.method == "POST"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        let mut mac = Hmac::<sha2::Sha256>::new_from_slice(&BASE64_STANDARD.decode(Self::SECRET).unwrap()).unwrap();
        mac.update(format!("{}.{}.", request.key(), request.header("webhook-timestamp")).as_bytes());
        mac.update(&request.body);
        let signature = format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes()));
        if !request.header("webhook-signature").split(' ').any(|given| given == signature) {
            return Reply::status(401);
        }
        let text = request.json()["text"].as_str().unwrap().into();
        inbox.accept_once(request, text, request.key().into(), Duration::from_secs(24 * 3600));
        Reply::status(204)
    }
}
