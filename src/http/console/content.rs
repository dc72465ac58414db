//! What an effect's page links to: its HTML, its files and its whole message. None of it may run or load anything.

use std::collections::HashMap;

use axum::extract::Path;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_SECURITY_POLICY, CONTENT_TYPE};
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use uuid::Uuid;

use super::attachments::{self, File};
use super::response::{Refusal, aside, missing};
use super::session::Visit;
use super::{message, words};
use crate::db::effects::{self, Visibility};

/// `sandbox` holds even if the frame is opened by itself.
const POLICY: &str =
    "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:; form-action 'none'; frame-ancestors 'self'";
/// A mail may show one large picture any number of times. Past this size of page, the rest stay broken.
const LARGEST_PAGE: usize = 48 << 20;

pub async fn html(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    let json = read(&visit, key).await?;
    let page = aside(move || {
        let fields = message::fields(&json)?;
        Some(with_pictures(&disarm(&message::string(&fields, "html")?), &attachments::files(&fields)))
    });
    let page = page.await?.ok_or_else(|| missing("the message has no HTML"))?;
    Ok(([(CONTENT_SECURITY_POLICY, POLICY)], Html(page)).into_response())
}

/// Files are counted from 1.
pub async fn file(visit: Visit, Path((key, number)): Path<(Uuid, usize)>) -> Result<Response, Refusal> {
    let json = read(&visit, key).await?;
    let file = aside(move || {
        let files = attachments::files(&message::fields(&json)?);
        let file = files.get(number.checked_sub(1)?)?;
        Some(download(&file.name(), file.picture_type().unwrap_or("application/octet-stream"), file.bytes()?))
    });
    file.await?.ok_or_else(|| missing("the message has no such file, or its content is not base64"))
}

pub async fn whole(visit: Visit, Path(key): Path<Uuid>) -> Result<Response, Refusal> {
    Ok(download(&format!("{key}.json"), "application/json", read(&visit, key).await?.into_boxed_bytes().into()))
}

async fn read(visit: &Visit, key: Uuid) -> Result<Box<str>, Refusal> {
    let effect = effects::get(&mut *visit.begin().await?, Visibility::Tenant, key).await?;
    let message = effect.ok_or_else(|| missing("there is no effect with this key"))?.message;
    Ok(message.ok_or_else(|| missing("the message has been erased"))?.0.into())
}

fn download(name: &str, media_type: &str, bytes: Vec<u8>) -> Response {
    let name = name.replace(words::reorders_text, "_");
    let disposition = format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC));
    let headers = [(CONTENT_TYPE, media_type), (CONTENT_DISPOSITION, &disposition), (CONTENT_SECURITY_POLICY, POLICY)];
    (headers, bytes).into_response()
}

/// No policy stops a browser from connecting ahead of time for a `<link>` or a frame, which would tell the mail's
/// author that somebody is looking. HTML has no way to disguise a tag's name, so renaming them is enough.
///
/// The sandbox stops only a link that opens a new window, so each is made one: of two `target`s, the first counts.
/// SVG's `set` and `animate` could change that back.
fn disarm(html: &str) -> String {
    const RENAMED: [&str; 9] = ["link", "meta", "iframe", "frame", "object", "embed", "portal", "set", "animate"];
    let mut tags = html.split('<');
    let mut page = format!("<!doctype html>{}", tags.next().unwrap_or_default());
    for tag in tags {
        let end = tag.find(|letter: char| letter.is_ascii_whitespace() || "/>".contains(letter));
        let (name, rest) = tag.split_at(end.unwrap_or(tag.len()));
        let lower = name.to_ascii_lowercase();
        match RENAMED.into_iter().find(|start| lower.starts_with(start)) {
            Some(start) => page.extend(["<wbr", &tag[start.len()..]]),
            None if matches!(&*lower, "a" | "area") => page.extend(["<", name, " target=_blank ", rest]),
            None => page.extend(["<", tag]),
        }
    }
    page
}

/// Puts each file that the HTML names by a `cid:` address (RFC 2392) in that address's place.
fn with_pictures(html: &str, files: &[File]) -> String {
    let address = |file: &File| {
        let media_type = file.picture_type().unwrap_or("image/png");
        Some(format!("data:{media_type};base64,{}", BASE64_STANDARD.encode(file.bytes()?)))
    };
    let pictures: HashMap<_, _> = files.iter().filter_map(|file| Some((file.id()?, address(file)?))).collect();
    let mut page = String::new();
    // An address stands between two of these, in an attribute as in a style.
    let is_border = |letter: char| letter.is_ascii_whitespace() || "\"'()=<>".contains(letter);
    for word in html.split_inclusive(is_border) {
        let inner = word.trim_end_matches(is_border);
        let id = inner.split_at_checked(4).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("cid:")).map(|(_, id)| id);
        match id.and_then(|id| pictures.get(&*percent_decode_str(id).decode_utf8_lossy())) {
            Some(picture) if page.len() < LARGEST_PAGE => page.extend([picture, &word[inner.len()..]]),
            _ => page.push_str(word),
        }
    }
    page
}
