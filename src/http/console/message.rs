//! A message as a page shows it: small however large it is, and plain about what it leaves out.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::attachments::{self, Attachment};
use super::words::{cut, size};
use crate::effect::Family;

/// These are listed first, in this order.
const USUAL_FIELDS: [&str; 7] = ["from", "to", "cc", "bcc", "reply_to", "thread", "subject"];
const MOST_FIELDS: usize = 30;
const LONGEST_FIELD: usize = 8 << 10;
const LONGEST_TEXT: usize = 32 << 10;

/// A message's fields, each still as its JSON text, which keeps every digit of a number.
pub type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Default)]
pub struct Preview {
    pub size: String,
    pub json: String,
    /// Whether the reader has to download the message to see all of it.
    pub is_cut: bool,
    /// The rest is empty for a webhook, whose fields may mean anything.
    pub fields: Vec<(String, String)>,
    pub text: Option<String>,
    pub has_html: bool,
    pub attachments: Vec<Attachment>,
}

impl Preview {
    pub fn new(json: &str, family: Family) -> Self {
        let (indented, is_cut) = indent(json);
        let plain = Self { size: size(json.len()), json: indented, is_cut, ..Self::default() };
        let Some(mut fields) = fields(json).filter(|_| matches!(family, Family::Mail | Family::Chat)) else {
            return plain;
        };
        let attachments = attachments::list(&fields);
        let (text, has_html) = (string(&fields, "text"), string(&fields, "html").is_some());
        // Whatever has no place of its own on the page is listed, so that nothing is approved unseen.
        for (name, has_place) in
            [("text", text.is_some()), ("html", has_html), ("attachments", !attachments.is_empty())]
        {
            if has_place {
                fields.remove(name);
            }
        }
        let mut fields: Vec<_> = fields.into_iter().map(|(name, value)| (name, in_words(value))).collect();
        fields.sort_by_key(|(name, _)| USUAL_FIELDS.iter().position(|usual| usual == name).unwrap_or(usize::MAX));
        let shorten = |(name, value): &(String, String)| (cut(name, 40), cut(value, LONGEST_FIELD));
        Self {
            is_cut: fields.len() > MOST_FIELDS
                || fields.iter().any(|(_, value)| value.len() > LONGEST_FIELD)
                || text.as_ref().is_some_and(|text| text.len() > LONGEST_TEXT),
            fields: fields.iter().take(MOST_FIELDS).map(shorten).collect(),
            text: text.map(|text| cut(&text, LONGEST_TEXT)),
            has_html,
            attachments,
            ..plain
        }
    }

    pub fn is_only_json(&self) -> bool {
        self.fields.is_empty() && self.text.is_none() && !self.has_html && self.attachments.is_empty()
    }
}

pub fn fields(json: &str) -> Option<Fields<'_>> {
    serde_json::from_str(json).ok()
}

pub fn string(fields: &Fields, name: &str) -> Option<String> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

/// The words in a piece's payload, under the names that providers have for them. Failing that, the whole payload.
pub fn text_of_piece(payload: &str) -> String {
    let fields = fields(payload).unwrap_or_default();
    let named = ["text", "content", "body"].into_iter().find_map(|name| string(&fields, name));
    cut(named.as_deref().unwrap_or(payload), LONGEST_TEXT)
}

fn in_words(value: &RawValue) -> String {
    let list = || serde_json::from_str::<Vec<String>>(value.get()).map(|items| items.join(", "));
    serde_json::from_str(value.get()).or_else(|_| list()).unwrap_or_else(|_| value.get().into())
}

/// Lays out the start of valid JSON, and says whether there is more.
///
/// It copies the text rather than parse it: Postgres takes longer numbers and deeper nesting than serde_json does.
pub fn indent(json: &str) -> (String, bool) {
    let (mut out, mut depth, mut in_string) = (String::new(), 0_usize, false);
    let line = |depth: usize| format!("\n{}", "  ".repeat(depth.min(20)));
    let mut letters = json.chars().peekable();
    while out.len() < LONGEST_TEXT
        && let Some(letter) = letters.next()
    {
        in_string ^= letter == '"';
        match letter {
            '\\' => out.extend([letter].into_iter().chain(letters.next())),
            _ if in_string => out.push(letter),
            '{' | '[' if matches!(letters.peek(), Some('}' | ']')) => {
                out.extend([letter].into_iter().chain(letters.next()));
            }
            '{' | '[' | ',' => {
                depth += usize::from(letter != ',');
                out += &format!("{letter}{}", line(depth));
            }
            '}' | ']' => {
                depth = depth.saturating_sub(1);
                out += &format!("{}{letter}", line(depth));
            }
            ':' => out += ": ",
            ' ' => {}
            _ => out.push(letter),
        }
    }
    let is_cut = letters.next().is_some();
    (if is_cut { out + "…" } else { out }, is_cut)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_is_laid_out_as_serde_would_and_keeps_its_digits() {
        let value = serde_json::json!({"a": [1, {"b": "x, \"y\": {\\"}, [], {}], "c": null});
        assert_eq!(indent(&value.to_string()), (format!("{value:#}"), false));
        assert_eq!(indent("[12345678901234567890123.10]").0, "[\n  12345678901234567890123.10\n]");
        assert!(indent(&"[".repeat(100_000)).1);
    }
}
