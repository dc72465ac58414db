//! What a list is narrowed to.

use serde::Deserialize;
use uuid::Uuid;

use crate::db::effects::Filter;
use crate::http::Problem;

pub const PAGE: u32 = 50;

/// A form's fields, which are empty rather than absent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    pub state: String,
    pub destination: String,
    pub turn: String,
    pub key: String,
    /// The key of the last row on the page before. Ids count all tenants' effects, so they stay out of addresses.
    pub after: Option<Uuid>,
}

impl Search {
    pub fn filter(&self) -> Result<Filter, Problem> {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let key = given(self.key.trim()).map(|key| key.parse()).transpose();
        Ok(Filter {
            state: given(&self.state).map(|state| state.parse()).transpose().map_err(Problem::invalid)?,
            key: key.map_err(|_| Problem::invalid("a key is a UUID, such as 4908b0be-a592-8478-94be-01268e3291bd"))?,
            destination: given(&self.destination),
            turn: given(&self.turn),
            ..Filter::default()
        })
    }
}
