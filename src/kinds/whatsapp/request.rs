//! What WhatsApp is asked: a message's pieces.

use serde_json::{Value, json};

use super::markup::marked;
use crate::kinds::chat::{Button, ButtonLimits, Chat, Content, File, Piece, bad, within};
use crate::kinds::{Message, Rendered};

const TEXT_LIMIT: usize = 4096;
const TEXT_WITH_BUTTONS_LIMIT: usize = 1024;
const BUTTONS_LIMIT: usize = 3;
const BUTTONS: ButtonLimits = ButtonLimits { text: 20, url: 0, data: 256 };
/// In bytes. A larger picture can go as a document.
const IMAGE_LIMIT: usize = 5_000_000;

pub fn render(message: &Message) -> Result<Rendered, String> {
    let (chat, template) = Chat::read_with_template(message)?;
    let mut chat = chat.without_threads()?;
    // Only buttons that send something can stand side by side.
    let (links, replies): (Vec<_>, Vec<_>) = chat.buttons.drain(..).partition(|button| button.url.is_some());
    BUTTONS.check(&replies)?;
    if replies.len() > BUTTONS_LIMIT {
        return Err(bad(format!("`buttons`: WhatsApp takes at most {BUTTONS_LIMIT} with `data`")));
    }
    let envelope = |number| {
        let mut body = json!({
            "messaging_product": "whatsapp",
            "recipient_type": "individual",
            "to": chat.to,
            "biz_opaque_callback_data": chat.reference(number),
        });
        if let Some(id) = chat.reply_to.as_ref().filter(|_| number == 0) {
            body["context"] = json!({"message_id": id});
        }
        body
    };
    if let Some(template) = template {
        let mut body = envelope(0);
        put(&mut body, "template", complete(template.into())?);
        return Ok(Rendered::Whole(body.to_string().into()));
    }
    let limit = if replies.is_empty() { TEXT_LIMIT } else { TEXT_WITH_BUTTONS_LIMIT };
    let fits = |piece: &Piece| within(&marked(piece), limit);
    chat.render_all((&links, &replies), fits, |number, content| {
        let mut body = envelope(number);
        match content {
            Content::Text(piece, []) => put(&mut body, "text", json!({"body": marked(piece), "preview_url": false})),
            Content::Text(piece, buttons) => put(&mut body, "interactive", interactive(piece, buttons)),
            Content::File => {}
        }
        body.to_string()
    })
}

/// A message's content stands under the name of its type.
fn put(body: &mut Value, name: &str, content: Value) {
    (body["type"], body[name]) = (name.into(), content);
}

/// A template's `language` may be just its code.
fn complete(mut template: Value) -> Result<Value, String> {
    if template["language"].is_string() {
        template["language"] = json!({"policy": "deterministic", "code": template["language"]});
    }
    match template["name"].is_string() && template["language"]["code"].is_string() {
        true => Ok(template),
        false => Err(bad("`template` needs a `name` and a `language`")),
    }
}

fn interactive(piece: &Piece, buttons: &[Button]) -> Value {
    let button = |button: &Button| json!({"type": "reply", "reply": {"id": button.data, "title": button.text}});
    let action = json!({"buttons": Vec::from_iter(buttons.iter().map(button))});
    json!({"type": "button", "body": {"text": marked(piece)}, "action": action})
}

/// Makes a message show the file that was uploaded as `id`.
pub fn attach(body: &mut Value, file: &File, id: &str) {
    match file.content_type.split_once('/') {
        Some(("image", "jpeg" | "png")) if file.content.len() <= IMAGE_LIMIT => put(body, "image", json!({"id": id})),
        Some((medium @ ("audio" | "video"), _)) => put(body, medium, json!({"id": id})),
        _ => put(body, "document", json!({"id": id, "filename": file.name})),
    }
}
