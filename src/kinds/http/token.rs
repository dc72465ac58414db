//! A provider's token: sent with each request, and kept out of everything that is logged or stored.

use anyhow::Result;
use secrecy::{ExposeSecret, SecretString};

use crate::config::Settings;

/// A provider's words past this many characters say nothing more.
const QUOTE_LIMIT: usize = 300;

pub struct Token(SecretString);

impl Token {
    /// Takes the setting `token`.
    pub fn take(settings: &mut Settings) -> Result<Self> {
        let token = settings.secret("token")?;
        // A token read from a file often brings its line end along.
        let token = token.expose_secret().trim();
        if token.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(settings.invalid("token", "expected the token alone, in ASCII and without spaces"));
        }
        Ok(Self(token.into()))
    }

    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }

    /// A provider's words, made fit to keep: short, on one line, and without the token, which a proxy may echo.
    pub fn quote(&self, words: &str) -> String {
        // An echoed address has its punctuation escaped, so the token's longer stretches are looked for too.
        let stretches = self.expose().split(|c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '_');
        let secrets = std::iter::once(self.expose()).chain(stretches.filter(|stretch| stretch.len() >= 12));
        let words = secrets.fold(words.to_owned(), |words, secret| words.replace(secret, "[token]"));
        words.chars().take(QUOTE_LIMIT).map(|c| if c.is_control() { ' ' } else { c }).collect()
    }
}
