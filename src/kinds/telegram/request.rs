//! What Telegram is asked: a message's pieces, and the call that each parcel makes.

use serde_json::{Value, json};

use super::markup::{entities, html, usernames};
use crate::kinds::chat::{Button, Chat, Content, Piece, bad, body_of, id_in, is_file};
use crate::kinds::{Action, Message, Parcel, Rendered};

/// In code points, without the markup.
const TEXT_LIMIT: usize = 4096;
/// Telegram ignores any further marks, and so loses their links.
const MARKS_LIMIT: usize = 100;
/// Telegram refuses about 9,500 bytes of marks and their addresses.
const MARKUP_LIMIT: usize = 8000;
/// In bytes.
const BUTTON_DATA_LIMIT: usize = 64;
/// A forum's first topic, which Telegram refuses to have named.
const GENERAL_TOPIC: i64 = 1;

pub fn render(message: &Message) -> Result<Rendered, String> {
    let chat = Chat::read(message)?.without_threads_under_messages();
    let thread = chat.thread.as_ref().map(|id| number("`thread`", id)).transpose()?;
    let reply_to = chat.reply_to.as_ref().map(|id| number("`reply_to`", id)).transpose()?;
    let is_too_long = |button: &Button| button.data.as_ref().is_some_and(|data| data.len() > BUTTON_DATA_LIMIT);
    if let Some(place) = chat.buttons.iter().position(is_too_long) {
        return Err(bad(format!("buttons[{place}]: `data` takes at most {BUTTON_DATA_LIMIT} bytes here")));
    }
    chat.render_all((&[], &chat.buttons), fits, |number, content| {
        let mut body = match content {
            Content::Text(piece, buttons) => text(piece, buttons),
            Content::File => json!({}),
        };
        body["chat_id"] = chat_id(&chat.to);
        if let Some(thread) = thread.filter(|thread| *thread != GENERAL_TOPIC) {
            body["message_thread_id"] = thread.into();
        }
        if let Some(id) = reply_to.filter(|_| number == 0) {
            body["reply_parameters"] = json!({"message_id": id, "allow_sending_without_reply": true});
        }
        body.to_string()
    })
}

fn fits(piece: &Piece) -> bool {
    piece.spans.len() + usernames(piece.text).len() <= MARKS_LIMIT
        && piece.text.chars().count() <= TEXT_LIMIT
        && (piece.spans.is_empty() || html(piece).len() <= piece.text.len() + MARKUP_LIMIT)
}

fn text(piece: &Piece, buttons: &[Button]) -> Value {
    let mut body = json!({"link_preview_options": {"is_disabled": true}});
    if piece.spans.is_empty() {
        body["text"] = piece.text.into();
        if let entities @ [_, ..] = &entities(piece.text)[..] {
            body["entities"] = entities.into();
        }
    } else {
        (body["text"], body["parse_mode"]) = (html(piece).into(), "HTML".into());
    }
    // A row for each, since Telegram cuts off a label that shares its row.
    let row = |button: &Button| match &button.url {
        Some(url) => json!([{"text": button.text, "url": url}]),
        None => json!([{"text": button.text, "callback_data": button.data}]),
    };
    if !buttons.is_empty() {
        body["reply_markup"] = json!({"inline_keyboard": Vec::from_iter(buttons.iter().map(row))});
    }
    body
}

/// The method that a parcel calls, and its arguments.
pub fn call(parcel: &Parcel) -> Result<(&'static str, Value), String> {
    let (method, mut body, receipt) = match &parcel.action {
        // A photo would be compressed again, or refused for its shape.
        Action::Post if is_file(&parcel.payload) => return Ok(("sendDocument", body_of(&parcel.payload, &[]))),
        Action::Post => return Ok(("sendMessage", body_of(&parcel.payload, &[]))),
        Action::Edit(receipt) => {
            ("editMessageText", body_of(&parcel.payload, &["message_thread_id", "reply_parameters"]), receipt)
        }
        Action::Delete { to, receipt } => ("deleteMessage", json!({"chat_id": chat_id(to)}), receipt),
    };
    body["message_id"] = number("the id of the message to change", &id_in(receipt, "id").unwrap_or_default())?.into();
    if let Some(chat) = receipt["chat"].as_i64() {
        body["chat_id"] = chat.into();
    }
    Ok((method, body))
}

fn chat_id(to: &str) -> Value {
    to.parse::<i64>().map_or_else(|_| json!(to), Value::from)
}

fn number(name: &str, id: &str) -> Result<i64, String> {
    id.parse().map_err(|_| bad(format!("{name} must be a whole number")))
}
