//! Addresses: whom a mail may come from, and whom it goes to.

use std::collections::HashSet;

use anyhow::Result;
use lettre::Address;
use lettre::message::Mailbox;
use serde::Deserialize;
use url::Host;

use super::excerpt;
use crate::config::Settings;

/// RFC 5321's limit.
const ADDRESS_BYTES_MAX: usize = 254;
/// With its name, so that it fits a line however it is folded.
const MAILBOX_BYTES_MAX: usize = 700;

/// The addresses that a destination sends from.
pub struct Senders {
    usual: Mailbox,
    /// In lower case: whole addresses, and domains with their `@`.
    allowed: Vec<String>,
}

impl Senders {
    /// Takes the settings `from` and `allow_from`.
    pub fn take(settings: &mut Settings) -> Result<Self> {
        let usual = mailbox(&settings.required::<String>("from")?).map_err(|why| settings.invalid("from", why))?;
        let mut allowed = vec![folded(&usual.email)];
        for entry in settings.list::<String>("allow_from")?.unwrap_or_default() {
            let rule = match entry.split_once('@').unwrap_or(("", &entry)) {
                ("" | "*", domain) if !domain.contains(['*', '@']) => {
                    mailbox(&format!("x@{domain}")).map(|any| folded(&any.email)[1..].into())
                }
                _ => mailbox(&entry).map(|one| folded(&one.email)),
            };
            let why = || format!("expected an address or a domain, found {entry:?}");
            allowed.push(rule.map_err(|_| settings.invalid("allow_from", why()))?);
        }
        Ok(Self { usual, allowed })
    }

    /// Lets any sender pass, for checking a message whose destination's settings are not at hand.
    pub fn anybody() -> Self {
        Self { usual: mailbox("anybody@example.com").expect("an address"), allowed: Vec::new() }
    }

    /// The sender of a message that names none.
    pub fn usual(&self) -> &Mailbox {
        &self.usual
    }

    pub(super) fn allow(&self, from: &str) -> Result<Mailbox, String> {
        let from = mailbox(from)?;
        let (address, domain) = (folded(&from.email), format!("@{}", from.email.domain().to_lowercase()));
        match self.allowed.is_empty() || self.allowed.contains(&address) || self.allowed.contains(&domain) {
            true => Ok(from),
            false => Err(format!("{} is not within the destination's `allow_from`", from.email)),
        }
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected an address or a list of addresses")]
pub(super) enum Addresses {
    One(String),
    Many(Vec<String>),
}

impl Addresses {
    pub(super) fn mailboxes(self) -> Result<Vec<Mailbox>, String> {
        match self {
            Self::One(text) => Ok(vec![mailbox(&text)?]),
            Self::Many(texts) => texts.iter().map(|text| mailbox(text)).collect(),
        }
    }
}

/// Leaves each address only where it first appears, and counts them.
pub(super) fn keep_distinct(lists: [&mut Vec<Mailbox>; 3]) -> usize {
    let mut seen = HashSet::new();
    for list in lists {
        list.retain(|mailbox| seen.insert(folded(&mailbox.email)));
    }
    seen.len()
}

/// A server may tell `Ana` from `ana`, but none in use does, and a duplicate is the worse mistake.
fn folded(address: &Address) -> String {
    str::to_lowercase(address.as_ref())
}

/// Reads exactly one address, with or without a name: a comma in a user's input adds no recipient.
fn mailbox(text: &str) -> Result<Mailbox, String> {
    let text = text.trim_matches(' ');
    let read = || {
        if text.len() > MAILBOX_BYTES_MAX || text.contains(char::is_control) {
            return None;
        }
        let mut mailbox = match text.strip_suffix('>').and_then(|rest| rest.rsplit_once('<')) {
            Some((name, email)) => Mailbox::new(display_name(name.trim())?, address(email)?),
            None => Mailbox::new(None, address(text)?),
        };
        // In its ASCII form a domain needs nothing special of any server on the way.
        if !mailbox.email.domain().is_ascii() {
            let domain = Host::parse(mailbox.email.domain()).ok()?.to_string();
            mailbox.email = Address::new(mailbox.email.user(), domain).ok()?;
        }
        (str::len(mailbox.email.as_ref()) <= ADDRESS_BYTES_MAX).then_some(mailbox)
    };
    read().ok_or_else(|| match text.contains(['\r', '\n']) {
        true => format!("{:?} is not an address: it holds a line break", excerpt(text)),
        false => format!("{:?} is not an address such as ana@example.com or Ana <ana@example.com>", excerpt(text)),
    })
}

/// What stands before `<`, unless that is the start of a list of addresses.
fn display_name(text: &str) -> Option<Option<String>> {
    if text.contains('"') {
        return format!("{text} <a@example.com>").parse::<Mailbox>().ok().map(|mailbox| mailbox.name);
    }
    // Apps paste a name in as it is, with its commas, brackets and `@`.
    let ends_in_address =
        |item: &str| item.split_whitespace().last().is_some_and(|word| word.trim_matches('@').contains('@'));
    let is_list = text.contains('<') || text.rsplit([',', ';']).skip(1).any(ends_in_address);
    (!is_list).then(|| Some(text.to_owned()).filter(|name| !name.is_empty()))
}

/// Some carriers issue addresses with dots where the standard allows them only within quotes, as in `a..b@` or `a.@`.
fn address(text: &str) -> Option<Address> {
    text.parse().ok().or_else(|| {
        let (user, domain) = text.rsplit_once('@')?;
        Address::new(user.replace('.', ""), domain).ok()?;
        Address::new(format!("\"{user}\""), domain).ok()
    })
}
