//! A file is a part like any other, so each chat kind passes the whole suite again with one.

use base64::prelude::{BASE64_STANDARD, Engine};
use mail_parser::{MessageParser, MimeHeaders};

use super::{Api, Inbox, Meaning, Recovery};
use crate::rig::*;

/// A file as a provider got it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Upload {
    pub name: String,
    pub content: Vec<u8>,
}

impl Upload {
    /// What stands for it in an inbox.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.content).into()
    }
}

pub fn attachment(name: &str, content: &[u8]) -> Value {
    json!({"filename": name, "content_type": "application/pdf", "content": BASE64_STANDARD.encode(content)})
}

/// The text fields of a `multipart/form-data` request, and the file in the field `name`.
pub fn read_form(request: &Request, name: &str) -> Option<(Value, Upload)> {
    let content_type = Some(request.header("content-type")).filter(|kind| kind.starts_with("multipart/form-data"))?;
    let whole = [format!("Content-Type: {content_type}\r\n\r\n").as_bytes(), &request.body].concat();
    let (mut fields, mut file) = (json!({}), None);
    for part in &MessageParser::default().parse(&whole)?.parts[1..] {
        match (part.content_disposition()?.attribute("name")?, part.attachment_name()) {
            (field, None) => fields[field] = part.text_contents()?.into(),
            (field, Some(filename)) if field == name => {
                file = Some(Upload { name: filename.into(), content: part.contents().into() });
            }
            _ => return None,
        }
    }
    Some((fields, file?))
}

/// The same provider, to which every text goes as a file.
#[derive(Default)]
pub struct AsFile<A>(A);

impl<A: Api> Api for AsFile<A> {
    const RECOVERY: Recovery = A::RECOVERY;
    const SECRET: &str = A::SECRET;

    fn settings() -> String {
        A::settings()
    }

    fn message(text: &str) -> Value {
        json!({"to": A::message(text)["to"], "attachments": [attachment("report.pdf", text.as_bytes())]})
    }

    /// One of each meaning: the texts have tried the rest.
    fn errors() -> Vec<(Meaning, Reply)> {
        let mut errors = A::errors();
        errors.dedup_by_key(|(meaning, _)| *meaning);
        errors
    }
    const PROXY_ERRORS: bool = false;

    fn is_send(request: &Request) -> bool {
        A::is_send(request)
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        self.0.serve(request, inbox)
    }
}
