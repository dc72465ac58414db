//! A mail as MIME, written straight into one buffer.
//!
//! lettre's builder would hold each attachment three more times, and give every attempt other boundaries.

use std::fmt::{Result, Write};

use chrono::{DateTime, Utc};
use email_encoding::body::{Encoding, base64, crlf};
use email_encoding::headers::writer::EmailWriter;
use email_encoding::headers::{quoted_string, rfc2047, rfc2231};
use lettre::message::Mailbox;

use super::{Attachment, Mail, WORD_BYTES_MAX};
use crate::kinds::Message;

/// Begins every boundary. Neither base64 nor quoted-printable can produce it.
const BOUNDARY: &str = "=_";
const LINE_BYTES_MAX: usize = 998;
const BASE64_LINE_BYTES: usize = 76;

/// A node of the tree that is a mail's body.
enum Entity<'a> {
    Text { subtype: &'static str, text: &'a str },
    File { attachment: &'a Attachment<'a>, disposition: &'static str },
    Multipart { subtype: &'static str, entities: Vec<Entity<'a>> },
}

/// The whole mail, in lines that end in CRLF and fit SMTP. Only an address can put anything but ASCII in it.
pub fn write(mail: &Mail, message: &Message, date: DateTime<Utc>) -> String {
    let mut out = String::with_capacity(message.json.len() + message.json.len() / 32 + 512);
    head(&mut out, mail, message, date).and_then(|()| body(mail).write(&mut out)).expect("a string takes every write");
    out
}

fn head(out: &mut String, mail: &Mail, message: &Message, date: DateTime<Utc>) -> Result {
    write!(out, "Message-ID: {}\r\nDate: {}\r\n", mail.message_id(message.key), date.to_rfc2822())?;
    mailboxes(out, "From", std::slice::from_ref(&mail.from))?;
    mailboxes(out, "To", &mail.to)?;
    mailboxes(out, "Cc", &mail.cc)?;
    mailboxes(out, "Reply-To", &mail.reply_to)?;
    if mail.to.is_empty() && mail.cc.is_empty() {
        // Some relays fill a missing `To` with the envelope's addresses, which here are all blind copies.
        out.push_str("To: undisclosed-recipients:;\r\n");
    }
    if let Some(subject) = &mail.subject {
        // What only looks encoded is encoded, so that it is shown as it was written.
        words(out, "Subject", subject, |word| !word.is_ascii() || word.len() > WORD_BYTES_MAX || word.contains("=?"))?;
    }
    for (name, value) in &mail.headers {
        words(out, name, value, |word| !word.is_ascii())?;
    }
    out.write_str("MIME-Version: 1.0\r\n")
}

/// mixed(alternative(text, related(html, images)), files), leaving out what is not needed.
fn body<'a>(mail: &'a Mail) -> Entity<'a> {
    let files = |disposition| {
        let shown = |file: &Attachment| file.content_id.is_some() && mail.html.is_some();
        (mail.attachments.iter().filter(move |file| shown(file) == (disposition == "inline")))
            .map(move |attachment| Entity::File { attachment, disposition })
    };
    let text = mail.text.as_deref().map(|text| Entity::Text { subtype: "plain", text });
    let html = mail.html.as_deref().map(|text| Entity::Text { subtype: "html", text });
    let html = html.map(|html| Entity::group("related; type=\"text/html\"", html, files("inline")));
    let mut versions = text.into_iter().chain(html);
    let first = versions.next().unwrap_or(Entity::Text { subtype: "plain", text: "" });
    Entity::group("mixed", Entity::group("alternative", first, versions), files("attachment"))
}

impl Entity<'_> {
    fn group(subtype: &'static str, first: Self, rest: impl Iterator<Item = Self>) -> Self {
        let mut entities: Vec<_> = rest.collect();
        if entities.is_empty() {
            return first;
        }
        entities.insert(0, first);
        Self::Multipart { subtype, entities }
    }

    fn write(&self, out: &mut String) -> Result {
        match self {
            Self::Text { subtype, text } => write_text(out, subtype, text),
            Self::File { attachment, disposition } => write_file(out, attachment, disposition),
            Self::Multipart { subtype, entities } => {
                // Each subtype appears once, and they differ in their first letter.
                let boundary = format!("{BOUNDARY}sendonce_{}", &subtype[..1]);
                write!(out, "Content-Type: multipart/{subtype}; boundary=\"{boundary}\"\r\n")?;
                for entity in entities {
                    write!(out, "\r\n--{boundary}\r\n")?;
                    entity.write(out)?;
                }
                write!(out, "\r\n--{boundary}--\r\n")
            }
        }
    }
}

fn write_text(out: &mut String, subtype: &str, text: &str) -> Result {
    write!(out, "Content-Type: text/{subtype}; charset=utf-8\r\nContent-Transfer-Encoding: ")?;
    // Unlike `all`, a fold has no early exit, and so is vectorised.
    let oddities =
        |line: &str| line.bytes().fold(0_u8, |any, byte| any | u8::from(!matches!(byte, b'\t' | b' '..=b'~')));
    let is_plain = |line: &str| line.len() <= LINE_BYTES_MAX && oddities(line) == 0;
    if text.lines().all(is_plain) && !text.contains(BOUNDARY) {
        out.push_str("7bit\r\n\r\n");
        return crlf::encode(text, out);
    }
    if Encoding::choose(text, false) == Encoding::Base64 {
        let mut lines = String::with_capacity(crlf::encoded_len(text));
        crlf::encode(text, &mut lines)?;
        out.push_str("base64\r\n\r\n");
        out.reserve(base64::encoded_len(lines.len()));
        return base64::encode(lines.as_bytes(), out);
    }
    out.push_str("quoted-printable\r\n\r\n");
    // A line at a time, so that a long text is not held twice more.
    for (line, whole) in text.lines().zip(text.split_inclusive('\n')) {
        out.push_str(&quoted_printable::encode_to_str(line));
        out.push_str(if whole.ends_with('\n') { "\r\n" } else { "" });
    }
    Ok(())
}

fn write_file(out: &mut String, file: &Attachment, disposition: &str) -> Result {
    // MIME forbids base64 for the types that hold other parts, so such a file goes as mere bytes.
    let is_leaf = |kind: &&str| !["multipart/", "message/"].iter().any(|top| kind.to_lowercase().starts_with(top));
    let kind = file.content_type.as_deref().filter(is_leaf).unwrap_or("application/octet-stream");
    header(out, "Content-Type", |value| {
        value.write_str(kind)?;
        let name = file.filename.as_deref().filter(|_| !kind.to_lowercase().contains("name="));
        name.map_or(Ok(()), |name| write_name(value, name))
    })?;
    out.push_str("Content-Transfer-Encoding: base64\r\n");
    header(out, "Content-Disposition", |value| {
        value.write_str(disposition)?;
        let Some(filename) = &file.filename else { return Ok(()) };
        value.write_str("; ")?;
        rfc2231::encode("filename", filename, value)
    })?;
    if let Some(id) = &file.content_id {
        write!(out, "Content-ID: <{id}>\r\n")?;
    }
    out.push_str("\r\n");
    for start in (0..file.content.len()).step_by(BASE64_LINE_BYTES) {
        out.push_str(&file.content[start..file.content.len().min(start + BASE64_LINE_BYTES)]);
        out.push_str("\r\n");
    }
    Ok(())
}

/// Outlook cannot read the standard's `filename*`, and looks for encoded words in the older `name`.
fn write_name(value: &mut EmailWriter, name: &str) -> Result {
    value.write_char(';')?;
    value.new_line()?;
    value.write_str(" name=\"")?;
    match name.is_ascii() && !name.contains(['"', '\\']) && !name.contains("=?") {
        true => value.write_str(name)?,
        false => rfc2047::encode(name, value)?,
    }
    value.write_char('"')
}

fn header(out: &mut String, name: &str, value: impl FnOnce(&mut EmailWriter) -> Result) -> Result {
    out.push_str(name);
    out.push_str(": ");
    value(&mut EmailWriter::new(out, name.len() + 2, 0, false))?;
    out.write_str("\r\n")
}

fn mailboxes(out: &mut String, name: &str, mailboxes: &[Mailbox]) -> Result {
    if mailboxes.is_empty() {
        return Ok(());
    }
    header(out, name, |value| {
        for (index, Mailbox { name, email }) in mailboxes.iter().enumerate() {
            if index > 0 {
                value.write_char(',')?;
                value.new_line()?;
                value.space();
            }
            match name {
                Some(name) => quoted_string::encode(name, value).and_then(|()| write!(value, " <{email}>"))?,
                None => value.write_str(email.as_ref())?,
            }
        }
        Ok(())
    })
}

/// Encodes neighbouring words together, because a reader drops the space between two encoded words.
fn words(out: &mut String, name: &str, text: &str, needs_encoding: impl Fn(&str) -> bool) -> Result {
    let words: Vec<_> = text.split(' ').collect();
    header(out, name, |value| {
        for (index, run) in words.chunk_by(|left, right| needs_encoding(left) && needs_encoding(right)).enumerate() {
            if index > 0 {
                value.space();
            }
            match needs_encoding(run[0]) {
                true => rfc2047::encode(&run.join(" "), value)?,
                false => value.folding().write_str(run[0])?,
            }
        }
        Ok(())
    })
}
