//! Buttons under a message.

use serde::Deserialize;
use url::Url;

use super::{bad, within};

/// As many as Slack and Discord take.
const BUTTONS_LIMIT: usize = 25;
const FIELD_LIMIT: usize = 3000;

/// It has one of `url` and `data`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `text`, and `url` or `data`")]
pub struct Button {
    pub text: String,
    /// The page that it opens.
    pub url: Option<String>,
    /// What the provider gives the app when somebody presses it.
    pub data: Option<String>,
}

/// What a provider takes, in UTF-16 units.
pub struct ButtonLimits {
    pub text: usize,
    pub url: usize,
    pub data: usize,
}

impl ButtonLimits {
    /// Refuses here what the provider would refuse only after the pieces before the buttons have gone.
    pub fn check(&self, buttons: &[Button]) -> Result<(), String> {
        for (place, button) in buttons.iter().enumerate() {
            let fields = [
                ("text", Some(&button.text), self.text),
                ("url", button.url.as_ref(), self.url),
                ("data", button.data.as_ref(), self.data),
            ];
            for (name, value, limit) in fields {
                if value.is_some_and(|value| value.trim().is_empty() || !within(value, limit)) {
                    return Err(bad(format!("buttons[{place}]: `{name}` takes 1 to {limit} characters here")));
                }
            }
        }
        Ok(())
    }
}

pub(super) fn check(buttons: &[Button]) -> Result<(), String> {
    if buttons.len() > BUTTONS_LIMIT {
        return Err(bad(format!("more than {BUTTONS_LIMIT} `buttons`")));
    }
    let is_web = |url: &str| {
        !url.contains(char::is_whitespace) && Url::parse(url).is_ok_and(|url| matches!(url.scheme(), "http" | "https"))
    };
    for (place, button) in buttons.iter().enumerate() {
        let why = match (&button.url, &button.data) {
            (Some(url), None) if !is_web(url) => "`url` must be an http or https address",
            (None, Some(_)) if buttons[..place].iter().any(|earlier| earlier.data == button.data) => {
                "an earlier button has the same `data`"
            }
            (Some(_), Some(_)) | (None, None) => "a button has either `url` or `data`",
            _ => continue,
        };
        return Err(bad(format!("buttons[{place}]: {why}")));
    }
    ButtonLimits { text: FIELD_LIMIT, url: FIELD_LIMIT, data: FIELD_LIMIT }.check(buttons)
}
