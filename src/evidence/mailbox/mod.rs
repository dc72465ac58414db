//! The mailbox to which bounces and complaints come back, and in which some servers keep a copy of what they send.
//!
//! Anybody can write to it. So each mail carries a token, and a report counts only if it quotes that.

mod imap;
mod report;

use std::sync::OnceLock;

use anyhow::Result;
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use uuid::Uuid;

use super::Reference;
use crate::config::Settings;
use crate::kinds::net::Net;
use crate::kinds::smtp::Server;
use imap::Account;
pub(crate) use imap::Reader;

pub(crate) const HEADER: &str = "X-Sendonce-Id";
const TOKEN_BYTES: usize = 12;

/// An `smtp` destination's `imap_url`.
pub struct Mailbox {
    account: Account,
    /// The database makes the key, so that it owes nothing to a password and all workers have the same.
    signer: OnceLock<Hmac<Sha256>>,
}

impl Mailbox {
    /// Takes `imap_url` and its login.
    pub(crate) fn take(settings: &mut Settings, net: &Net, smtp: &Server) -> Result<Option<Self>> {
        Ok(Account::take(settings, net, smtp)?.map(|account| Self { account, signer: OnceLock::new() }))
    }

    pub(crate) fn set_token_key(&self, key: Uuid) {
        self.signer.get_or_init(|| Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length"));
    }

    /// `KEY.SIGNATURE`. There is none in a process that only checks messages.
    pub(crate) fn token(&self, key: Uuid) -> Option<String> {
        let signature = self.signer.get()?.clone().chain_update(key).finalize().into_bytes();
        Some(format!("{key}.{}", hex::encode(&signature[..TOKEN_BYTES])))
    }

    fn verify(&self, token: &str) -> Option<Reference> {
        let key = token.split_once('.')?.0.parse().ok()?;
        super::is_same(token, &self.token(key)?).then(|| key.into())
    }

    /// Logs in.
    pub(crate) async fn connect(&self) -> Result<Reader<'_>> {
        Reader::open(self).await
    }
}
