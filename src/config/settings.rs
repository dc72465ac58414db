//! A table of settings that is read key by key, so that every mistake is reported by name.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use secrecy::SecretString;
use serde_json::{Map, Value};

/// The keys of one section that nobody has read yet. Errors name the key and never repeat a secret.
#[derive(Clone, Default)]
pub struct Settings {
    path: String,
    values: Map<String, Value>,
}

impl Settings {
    /// `path` is the section's name in errors, such as `destinations.mail`.
    pub fn new(path: impl Into<String>, mut values: Map<String, Value>) -> Self {
        // A null leaves a setting out, and so at its default.
        values.retain(|_, value| !value.is_null());
        Self { path: path.into(), values }
    }

    /// Takes a value. Variables hold only text, so numbers and booleans are read from their text too.
    pub fn optional<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        let text = match self.values.remove(key) {
            None => return Ok(None),
            Some(Value::String(text)) => text,
            Some(Value::Array(_) | Value::Object(_)) => return Err(self.invalid(key, "expected a single value")),
            Some(other) => other.to_string(),
        };
        text.parse().map(Some).map_err(|error| self.invalid(key, error))
    }

    pub fn required<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<T> {
        self.optional(key)?.ok_or_else(|| self.missing(key))
    }

    pub fn optional_secret(&mut self, key: &str) -> Result<Option<SecretString>> {
        Ok(self.optional::<String>(key)?.filter(|secret| !secret.is_empty()).map(SecretString::from))
    }

    pub fn secret(&mut self, key: &str) -> Result<SecretString> {
        self.optional_secret(key)?.ok_or_else(|| self.missing(key))
    }

    /// Takes a length of time such as `30s` or `72h`.
    pub fn duration(&mut self, key: &str) -> Result<Duration> {
        const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        let duration = *self.required::<humantime::Duration>(key)?;
        if duration > CENTURY { Err(self.invalid(key, "longer than 100 years")) } else { Ok(duration) }
    }

    /// Takes one of a few words, and gives the value that goes with it.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        let word: String = self.required(key)?;
        choices.iter().find(|(name, _)| *name == word).map(|(_, value)| *value).ok_or_else(|| {
            let names: Vec<_> = choices.iter().map(|(name, _)| *name).collect();
            self.invalid(key, format!("expected one of {}, found `{word}`", names.join(", ")))
        })
    }

    /// Takes a list, which a variable writes with commas.
    pub fn list<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<Vec<T>>> {
        let items = match self.values.remove(key) {
            None => return Ok(None),
            Some(Value::Array(items)) => items,
            Some(Value::String(text)) if text.trim_start().starts_with('[') => {
                serde_json::from_str(&text).map_err(|error| self.invalid(key, error))?
            }
            Some(Value::String(text)) => {
                text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(Value::from).collect()
            }
            Some(other) => vec![other],
        };
        let parse = |item| Self::new(&self.path, Map::from_iter([(key.into(), item)])).required(key);
        items.into_iter().map(parse).collect::<Result<_>>().map(Some)
    }

    /// Takes a section, which is empty if absent.
    pub fn section(&mut self, key: &str) -> Result<Settings> {
        match self.values.remove(key) {
            None => Ok(Self::new(self.name(key), Map::new())),
            Some(Value::Object(values)) => Ok(Self::new(self.name(key), values)),
            Some(_) => Err(self.invalid(key, "expected a section")),
        }
    }

    /// Gives `key` a value unless it has one.
    pub fn default_to(&mut self, key: &str, value: &str) {
        self.values.entry(key).or_insert_with(|| value.into());
    }

    /// Gives `key` a value, whatever it had.
    pub(crate) fn set(&mut self, key: &str, value: &str) {
        self.values.insert(key.into(), value.into());
    }

    /// The keys not yet taken.
    pub fn keys(&self) -> Vec<String> {
        self.values.keys().cloned().collect()
    }

    /// Refuses whatever nobody took: it is most likely a typing mistake.
    pub fn finish(self) -> Result<()> {
        match self.values.keys().next() {
            Some(key) => bail!("unknown setting `{}`", self.name(key)),
            None => Ok(()),
        }
    }

    /// An error about the value of `key`.
    pub fn invalid(&self, key: &str, why: impl Display) -> anyhow::Error {
        anyhow!("bad value for `{}`: {why}", self.name(key))
    }

    fn missing(&self, key: &str) -> anyhow::Error {
        anyhow!("missing setting `{}`", self.name(key))
    }

    fn name(&self, key: &str) -> String {
        if self.path.is_empty() { key.into() } else { format!("{}.{key}", self.path) }
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Settings").field("path", &self.path).field("keys", &self.keys()).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_is_read_or_refused_by_name(text in r#"([0-9]{1,20}|[\[\]{}",.: -]|null|ns|s|y|\PC){0,8}"#) {
            for value in [Some(Value::from(text.as_str())), serde_json::from_str(&text).ok()].into_iter().flatten() {
                let settings = || Settings::new("a", Map::from_iter([("b".into(), value.clone())]));
                let errors = [
                    settings().duration("b").err(),
                    settings().required::<u16>("b").err(),
                    settings().list::<String>("b").err(),
                    settings().section("b").err(),
                ];
                prop_assert!(errors.iter().flatten().all(|error| error.to_string().contains("`a.b`")));
            }
        }

        #[test]
        fn a_list_is_the_same_however_it_is_written(items in prop::collection::vec("[a-zé0-9./]{1,8}", 0..5)) {
            let json = Value::from(items.clone());
            for value in [items.join(", ").into(), json.to_string().into(), json] {
                let mut settings = Settings::new("", Map::from_iter([("a".into(), value)]));
                prop_assert_eq!(&settings.list::<String>("a").unwrap().unwrap(), &items);
            }
        }
    }
}
