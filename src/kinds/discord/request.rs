//! What Discord is asked: a message's pieces, and the request that each parcel makes.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde_json::{Value, json};

use super::markup::markdown;
use crate::kinds::chat::{Button, ButtonLimits, Chat, Content, Piece};
use crate::kinds::chat::{addressed, bad, body_of, id_in, path_and_body, within};
use crate::kinds::http::Method;
use crate::kinds::{Action, Message, Parcel, Rendered};

const TEXT_LIMIT: usize = 2000;
const BUTTONS: ButtonLimits = ButtonLimits { text: 80, url: 512, data: 100 };
const BUTTONS_IN_A_ROW: usize = 5;
const SUPPRESS_EMBEDS: u8 = 4;

pub fn render(message: &Message) -> Result<Rendered, String> {
    let chat = Chat::read(message)?.without_threads_under_messages();
    let ids = [("`to`", Some(&chat.to)), ("`thread`", chat.thread.as_ref()), ("`reply_to`", chat.reply_to.as_ref())];
    for (name, id) in ids.into_iter().chain(chat.mentions.iter().map(|id| ("each of `mentions`", Some(id)))) {
        id.map(|id| snowflake(name, id)).transpose()?;
    }
    BUTTONS.check(&chat.buttons)?;
    // A thread is a channel of its own.
    let path = messages_in(chat.thread.as_ref().unwrap_or(&chat.to))?;
    let fits = |piece: &Piece| within(&markdown(piece), TEXT_LIMIT);
    chat.render_all((&[], &chat.buttons), fits, |number, content| {
        let mut body = json!({
            // A nonce has at most 25 characters.
            "nonce": BASE64_URL_SAFE_NO_PAD.encode(chat.key_of(number)),
            "enforce_nonce": true,
            "allowed_mentions": {"parse": []},
        });
        if let Content::Text(piece, buttons) = content {
            (body["content"], body["flags"]) = (markdown(piece).into(), SUPPRESS_EMBEDS.into());
            if !piece.mentions().is_empty() {
                body["allowed_mentions"]["users"] = json!(piece.mentions());
            }
            if !buttons.is_empty() {
                body["components"] = buttons.chunks(BUTTONS_IN_A_ROW).map(row).collect();
            }
        }
        if let Some(id) = chat.reply_to.as_ref().filter(|_| number == 0) {
            body["message_reference"] = json!({"message_id": id, "fail_if_not_exists": false});
        }
        // For the receipt. It is not sent.
        if let Some(thread) = &chat.thread {
            body["thread"] = thread.as_str().into();
        }
        addressed(&path, &body.to_string())
    })
}

fn row(buttons: &[Button]) -> Value {
    const ROW: u8 = 1;
    const BUTTON: u8 = 2;
    const GREY: u8 = 2;
    const LINK: u8 = 5;
    let button = |button: &Button| match &button.url {
        Some(url) => json!({"type": BUTTON, "style": LINK, "label": button.text, "url": url}),
        None => json!({"type": BUTTON, "style": GREY, "label": button.text, "custom_id": button.data}),
    };
    json!({"type": ROW, "components": Vec::from_iter(buttons.iter().map(button))})
}

/// The request that a parcel makes.
pub struct Call {
    pub method: Method,
    /// What Discord's rate limits count by: the method and the channel.
    pub route: String,
    pub path: String,
    pub body: Option<Value>,
}

impl Call {
    pub fn of(parcel: &Parcel) -> Result<Self, String> {
        let messages = path_and_body(&parcel.payload).0.into_owned();
        let (method, messages, body, receipt) = match &parcel.action {
            Action::Post => {
                let (route, body) = (format!("POST {messages}"), body_of(&parcel.payload, &["thread"]));
                return Ok(Self { method: Method::POST, route, path: messages, body: Some(body) });
            }
            Action::Edit(receipt) => {
                let mut body = body_of(&parcel.payload, &["thread", "nonce", "enforce_nonce", "message_reference"]);
                // Left out, the old buttons would stay.
                if body["components"].is_null() {
                    body["components"] = json!([]);
                }
                (Method::PATCH, messages, Some(body), receipt)
            }
            Action::Delete { to, receipt } => (Method::DELETE, messages_in(to)?, None, receipt),
        };
        let messages = id_in(receipt, "thread").map_or(Ok(messages), |thread| messages_in(&thread))?;
        let id = id_in(receipt, "id").unwrap_or_default();
        let path = format!("{messages}/{}", snowflake("the id of the message to change", &id)?);
        Ok(Self { route: format!("{method} {messages}"), method, path, body })
    }
}

fn messages_in(channel: &str) -> Result<String, String> {
    Ok(format!("/channels/{}/messages", snowflake("the channel", channel)?))
}

fn snowflake<'a>(name: &str, id: &'a str) -> Result<&'a str, String> {
    let is_snowflake = !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_digit());
    is_snowflake.then_some(id).ok_or_else(|| bad(format!("{name} must be a Discord id, which is all digits")))
}
