//! How a chat message names a chat, a person or another message.

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use crate::effect::Receipt;

/// A provider's id. A number keeps its digits: as a float, a Slack timestamp or a Discord id would lose some.
pub(super) struct Id(pub String);

impl Id {
    fn read(json: &str) -> Option<Self> {
        let is_number = json.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        let id = if is_number { Some(json.to_owned()) } else { serde_json::from_str(json).ok() };
        id.filter(|id| (1..=255).contains(&id.len())).map(Self)
    }
}

impl<'de> Deserialize<'de> for Id {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::read(<&RawValue>::deserialize(deserializer)?.get())
            .ok_or_else(|| Error::custom("expected an id: a number, or a string of 1 to 255 bytes"))
    }
}

/// The value of `reply_to`, `thread`, `edit` or `delete`.
pub(super) enum Target {
    Id(String),
    /// Another effect. The worker puts that effect's receipt in its place before it renders the message.
    Slot,
    /// The id is missing if the provider never gave it.
    Receipt {
        id: Option<String>,
        thread: Option<String>,
    },
}

impl<'de> Deserialize<'de> for Target {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = <&RawValue>::deserialize(deserializer)?.get();
        let target = Id::read(json).map(|id| Self::Id(id.0)).or_else(|| {
            let object: Receipt = serde_json::from_str(json).ok()?;
            match (object.get("slot"), object.get("id")) {
                (Some(_), _) => Some(Self::Slot),
                (_, Some(_)) => Some(Self::Receipt { id: id_in(&object, "id"), thread: id_in(&object, "thread") }),
                _ => None,
            }
        });
        target.ok_or_else(|| Error::custom(r#"expected an id, or a reference such as {"slot": "first"}"#))
    }
}

/// An id in a receipt, as text.
pub(in crate::kinds) fn id_in(receipt: &Receipt, field: &str) -> Option<String> {
    Id::read(&receipt[field].to_string()).map(|id| id.0)
}
