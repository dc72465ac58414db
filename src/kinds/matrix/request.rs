//! What a homeserver is asked: a message's pieces, and the request that each parcel makes.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};

use super::markup::html;
use crate::kinds::chat::{Chat, Content, File, Piece, addressed, bad, body_of, id_in, path_and_body};
use crate::kinds::{Action, Message, Parcel, Rendered};

/// Bytes of JSON. An event has 65,536, and the homeserver adds ids, hashes and signatures.
const CONTENT_LIMIT: usize = 60_000;
/// An edit also carries its text for clients that know no edits. This much of it fits beside the longest content.
const FALLBACK_LIMIT: usize = 150;

pub fn render(message: &Message) -> Result<Rendered, String> {
    let chat = Chat::read(message)?;
    let path = format!("{}/send/m.room.message/", room(&chat.to)?);
    if !chat.mentions.iter().all(|id| id.starts_with('@') && id.contains(':')) {
        return Err(bad("`mentions` must be Matrix's ids of users, such as @ana:example.org"));
    }
    let fits = |piece: &Piece| event(&chat, piece.number, Content::Text(piece, &[])).len() <= CONTENT_LIMIT;
    chat.render_all((chat.links()?, &[]), fits, |number, content| addressed(&path, &event(&chat, number, content)))
}

fn event(chat: &Chat, number: usize, content: Content) -> String {
    // With `m.mentions` present, `@room` and names in the text notify nobody.
    let mut event = json!({"m.mentions": {}});
    if let Content::Text(piece, _) = content {
        (event["msgtype"], event["body"]) = ("m.text".into(), piece.plain().into());
        if !piece.spans.is_empty() {
            (event["format"], event["formatted_body"]) = ("org.matrix.custom.html".into(), html(piece).into());
        }
        if !piece.mentions().is_empty() {
            event["m.mentions"]["user_ids"] = json!(piece.mentions());
        }
    }
    if let Some(relation) = relation(chat, number) {
        event["m.relates_to"] = relation;
    }
    serde_json::to_string(&event).expect("only text is used as a key")
}

/// Every piece is in the thread, and only the first is a reply.
fn relation(chat: &Chat, number: usize) -> Option<Value> {
    let reply_to = chat.reply_to.as_ref().filter(|_| number == 0);
    let mut relation = json!({"m.in_reply_to": {"event_id": reply_to.or(chat.thread.as_ref())?}});
    if let Some(root) = &chat.thread {
        relation["rel_type"] = "m.thread".into();
        relation["event_id"] = root.as_str().into();
        relation["is_falling_back"] = reply_to.is_none().into();
    }
    Some(relation)
}

/// The path of a parcel's request, up to its transaction id, and the body.
pub fn call(parcel: &Parcel) -> Result<(String, Value), String> {
    let path = path_and_body(&parcel.payload).0.into_owned();
    let original = |receipt| {
        let id = id_in(receipt, "id").filter(|id| id.starts_with('$'));
        id.ok_or_else(|| bad("the message to change needs an event's id, which begins with `$`"))
    };
    Ok(match &parcel.action {
        Action::Post => (path, body_of(&parcel.payload, &[])),
        Action::Edit(receipt) => {
            let content = body_of(&parcel.payload, &["m.relates_to"]);
            let text = content["body"].as_str().unwrap_or_default();
            let (shown, rest) = text.split_at(text.floor_char_boundary(FALLBACK_LIMIT));
            let edit = json!({
                "msgtype": "m.text",
                "body": format!("* {shown}{}", if rest.is_empty() { "" } else { "…" }),
                "m.mentions": {},
                "m.new_content": content,
                "m.relates_to": {"rel_type": "m.replace", "event_id": original(receipt)?},
            });
            (path, edit)
        }
        Action::Delete { to, receipt } => (format!("{}/redact/{}/", room(to)?, encode(&original(receipt)?)), json!({})),
    })
}

/// Makes an event show the file that was uploaded to `uri`.
pub fn attach(event: &mut Value, file: &File, uri: &str) {
    let msgtype = match file.content_type.split('/').next() {
        Some(medium @ ("image" | "audio" | "video")) => format!("m.{medium}"),
        _ => "m.file".into(),
    };
    (event["msgtype"], event["url"]) = (msgtype.into(), uri.into());
    (event["body"], event["filename"]) = (file.name.as_str().into(), file.name.as_str().into());
    event["info"] = json!({"mimetype": file.content_type, "size": file.content.len()});
}

fn room(id: &str) -> Result<String, String> {
    match id.starts_with('!') {
        true => Ok(format!("/rooms/{}", encode(id))),
        false => Err(bad("`to` must be a room's id, which begins with `!`, and not an alias")),
    }
}

pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}
