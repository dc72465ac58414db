//! The mail message, read and checked once for every kind that sends mail.

mod address;
mod attachment;
pub mod mime;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::collections::BTreeMap;

use lettre::message::Mailbox;
use lettre::message::header::HeaderName;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::explain;
use address::Addresses;
pub use address::Senders;
pub use attachment::{Attachment, check as check_attachments};

/// For any field that ends up in a header.
const FIELD_BYTES_MAX: usize = 64 << 10;
const RECIPIENTS_MAX: usize = 100;
/// A line takes 998 bytes, and a header can be folded only at a space.
const WORD_BYTES_MAX: usize = 920;

/// Headers that say who sends or gets a mail or how it is built, and those with which relays add recipients.
const RESERVED_HEADERS: &[&str] = &[
    "bcc",
    "cc",
    "date",
    "from",
    "message-id",
    "mime-version",
    "reply-to",
    "resend-idempotency-key",
    "return-path",
    "sender",
    "subject",
    "to",
    "x-mc-bccaddress",
    "x-smtpapi",
];

/// A mail that can be sent. No field but `text` and `html` holds a line break, and no recipient appears twice.
pub struct Mail<'a> {
    pub from: Cow<'a, Mailbox>,
    pub to: Vec<Mailbox>,
    pub cc: Vec<Mailbox>,
    pub bcc: Vec<Mailbox>,
    pub reply_to: Vec<Mailbox>,
    pub subject: Option<String>,
    pub headers: BTreeMap<String, String>,
    pub text: Option<Cow<'a, str>>,
    pub html: Option<Cow<'a, str>>,
    pub attachments: Vec<Attachment<'a>>,
}

/// Left unread at first, so that a mistake can be reported with its field's name.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields<'a> {
    #[serde(borrow)]
    to: Option<&'a RawValue>,
    cc: Option<&'a RawValue>,
    bcc: Option<&'a RawValue>,
    subject: Option<&'a RawValue>,
    text: Option<&'a RawValue>,
    html: Option<&'a RawValue>,
    reply_to: Option<&'a RawValue>,
    from: Option<&'a RawValue>,
    headers: Option<&'a RawValue>,
    attachments: Option<&'a RawValue>,
}

/// A string that stays in the message's buffer unless it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Mail<'a> {
    /// Reads a message, or says what is wrong with it.
    pub fn read(json: &'a [u8], senders: &'a Senders) -> Result<Self, String> {
        if !json.trim_ascii_start().starts_with(b"{") {
            return Err("a mail must be a JSON object".into());
        }
        let fields: Fields = serde_json::from_slice(json).map_err(explain)?;
        let mailboxes = |name, raw| short_field(name, raw, Addresses::mailboxes).map(Option::unwrap_or_default);
        let mut mail = Self {
            from: short_field("from", fields.from, |from: Text| senders.allow(&from.0))?
                .map_or(Cow::Borrowed(senders.usual()), Cow::Owned),
            to: mailboxes("to", fields.to)?,
            cc: mailboxes("cc", fields.cc)?,
            bcc: mailboxes("bcc", fields.bcc)?,
            reply_to: mailboxes("reply_to", fields.reply_to)?,
            subject: short_field("subject", fields.subject, |subject: Text| Ok(one_line(&subject.0)))?,
            headers: short_field("headers", fields.headers, headers)?.unwrap_or_default(),
            text: field("text", fields.text, |text: Text| Ok(text.0))?,
            html: field("html", fields.html, |html: Text| Ok(html.0))?,
            attachments: field("attachments", fields.attachments, attachment::check)?.unwrap_or_default(),
        };
        match address::keep_distinct([&mut mail.to, &mut mail.cc, &mut mail.bcc]) {
            0 => return Err("a mail needs a recipient in `to`, `cc` or `bcc`".into()),
            1..=RECIPIENTS_MAX => {}
            count => return Err(format!("a mail takes at most {RECIPIENTS_MAX} recipients, not {count}")),
        }
        if mail.subject.is_none() && mail.text.is_none() && mail.html.is_none() && mail.attachments.is_empty() {
            return Err("a mail needs `subject`, `text`, `html` or `attachments`".into());
        }
        Ok(mail)
    }

    pub fn recipients(&self) -> impl Iterator<Item = &Mailbox> {
        self.to.iter().chain(&self.cc).chain(&self.bcc)
    }

    /// The same on every attempt, so that a mail can be found in a relay's log by its key.
    pub fn message_id(&self, key: uuid::Uuid) -> String {
        format!("<{key}@{}>", self.from.email.domain())
    }
}

fn field<'a, T: Deserialize<'a>, U>(
    name: &str,
    raw: Option<&'a RawValue>,
    check: impl FnOnce(T) -> Result<U, String>,
) -> Result<Option<U>, String> {
    let read = |raw: &'a RawValue| serde_json::from_str(raw.get()).map_err(explain).and_then(check);
    raw.map(read).transpose().map_err(|why| format!("`{name}`: {why}"))
}

fn short_field<'a, T: Deserialize<'a>, U>(
    name: &str,
    raw: Option<&'a RawValue>,
    check: impl FnOnce(T) -> Result<U, String>,
) -> Result<Option<U>, String> {
    match raw {
        Some(raw) if raw.get().len() > FIELD_BYTES_MAX => Err(format!("`{name}`: longer than {FIELD_BYTES_MAX} bytes")),
        _ => field(name, raw, check),
    }
}

fn headers(mut headers: BTreeMap<String, String>) -> Result<BTreeMap<String, String>, String> {
    for (name, value) in &mut headers {
        if HeaderName::new_from_ascii(name.clone()).is_err() {
            return Err(format!("{:?} is not a header's name", excerpt(name)));
        }
        let lower = name.to_ascii_lowercase();
        let is_mime = lower.starts_with("content-") && lower != "content-language";
        if is_mime || lower.starts_with("resent-") || RESERVED_HEADERS.contains(&lower.as_str()) {
            return Err(format!("`{name}` may not be set"));
        }
        *value = one_line(value);
        if value.split(' ').any(|word| word.len() > WORD_BYTES_MAX && word.is_ascii()) {
            return Err(format!("`{name}` runs for more than {WORD_BYTES_MAX} bytes without a space"));
        }
    }
    Ok(headers)
}

/// Turns line breaks and other control characters into spaces, and each run of spaces into one.
fn one_line(text: &str) -> String {
    let is_space = |c: char| c == ' ' || c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    text.split(is_space).filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
}

/// Somebody else's words, made fit to log and store.
pub fn excerpt(text: &str) -> String {
    one_line(&text[..text.floor_char_boundary(300)])
}
