//! An API with Stripe's rules for `Idempotency-Key`, for the kind `http`.
//!
//! A login or a form that is wrong is refused before the key is looked at. Once a request has begun to run, its
//! answer is stored under the key, whatever it is.

use std::collections::HashMap;

use bytes::Bytes;

use super::{Api, Inbox, Meaning, Recovery, answer};
use crate::rig::*;

#[derive(Default)]
pub struct Stripe {
    /// By key: the request, and the answer to it.
    pub stored: HashMap<String, (Bytes, u16, Value)>,
}

pub fn error(status: u16, kind: &str, message: &str) -> Reply {
    answer(status, json!({"error": {"type": kind, "message": message}}))
}

impl Api for Stripe {
    const RECOVERY: Recovery = Recovery::Dedupe;
    const SECRET: &str = "sk_mock_0123456789abcdef";
    const PROXY_ERRORS: bool = false;

    fn settings() -> String {
        let key = "idempotency_header = 'Idempotency-Key'\ndedupe_window = '24h'";
        format!("kind = 'http'\nheaders = {{ Authorization = 'Bearer {}' }}\n{key}", Self::SECRET)
    }

    /// A charge. One that is described as `declined` is, and one described as `crash` is made and answered with 500.
    fn message(text: &str) -> Value {
        json!({"path": "/v1/charges", "form": {"amount": 700, "description": text}})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        let echo = format!("You sent {}", Self::SECRET);
        let mut errors = vec![(Meaning::Wait, error(429, "rate_limit_error", "").header("retry-after", "2"))];
        for (meaning, statuses) in [
            (Meaning::Refused, &[307, 400, 402, 403, 404][..]),
            (Meaning::Retry, &[401, 408, 429]),
            (Meaning::Unknown, &[409, 500, 503]),
        ] {
            errors.extend(statuses.iter().map(|status| (meaning, error(*status, "api_error", &echo))));
        }
        errors
    }

    fn is_send(request: &Request) -> bool {
        request.method == "POST"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        let form: HashMap<_, _> = url::form_urlencoded::parse(&request.body).into_owned().collect();
        if request.header("authorization") != format!("Bearer {}", Self::SECRET) {
            return error(401, "invalid_request_error", "Invalid API Key provided");
        } else if request.uri != "/v1/charges" {
            return error(404, "invalid_request_error", "Unrecognized request URL");
        } else if request.header("content-type") != "application/x-www-form-urlencoded" || !form.contains_key("amount")
        {
            return error(400, "invalid_request_error", "Missing required param: amount");
        }
        let key = request.header("idempotency-key");
        match self.stored.get(key) {
            Some((first, ..)) if *first != request.body => return error(400, "idempotency_error", "Other parameters"),
            Some((_, status, body)) => return answer(*status, body.clone()).header("idempotent-replayed", "true"),
            None => {}
        }
        let (status, body) = match &*form["description"] {
            "declined" => (402, json!({"error": {"type": "card_error", "code": "card_declined", "param": null}})),
            text => {
                let id = format!("ch_{}", inbox.accept(request, text.into()));
                if text == "crash" { (500, json!({"error": {}})) } else { (200, json!({"id": id, "refund": null})) }
            }
        };
        if !key.is_empty() {
            self.stored.insert(key.into(), (request.body.clone(), status, body.clone()));
        }
        answer(status, body)
    }
}
