//! What a list is narrowed to.

use chrono::{DateTime, Days, NaiveDate, NaiveTime, Utc};
use serde::Deserialize;
use uuid::Uuid;

use crate::db::effects::Filter;
use crate::effect::State;
use crate::http::Problem;

pub const PAGE: u32 = 50;
/// Stands for `pending` and `sending` together, as in the overview's counts.
pub const WAITING: &str = "waiting";

/// A form's fields, which are empty rather than absent.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    pub state: String,
    /// A mail address or a chat's id.
    pub to: String,
    pub destination: String,
    pub turn: String,
    pub key: String,
    /// The first and the last day, in UTC.
    pub since: String,
    pub until: String,
    /// The key of the last row on the page before. Ids count all tenants' effects, so they stay out of addresses.
    pub after: Option<Uuid>,
}

impl Search {
    /// An effect matches if it passes any of these.
    pub fn filters(&self) -> Result<Vec<Filter>, Problem> {
        let key = given(self.key.trim()).map(|key| key.parse()).transpose();
        let filter = Filter {
            key: key.map_err(|_| Problem::invalid("a key is a UUID, such as 4908b0be-a592-8478-94be-01268e3291bd"))?,
            to: given(self.to.trim()),
            destination: given(&self.destination),
            turn: given(&self.turn),
            since: midnight(&self.since, Days::new(0))?,
            until: midnight(&self.until, Days::new(1))?,
            ..Filter::default()
        };
        let states = match self.state.as_str() {
            "" => vec![None],
            WAITING => vec![Some(State::Pending), Some(State::Sending)],
            state => vec![Some(state.parse().map_err(Problem::invalid)?)],
        };
        Ok(states.into_iter().map(|state| Filter { state, ..filter.clone() }).collect())
    }

    /// The same search as a link's query, from its first page.
    pub fn query(&self) -> Vec<(&'static str, &str)> {
        let Self { state, to, destination, turn, key, since, until, after: _ } = self;
        vec![
            ("state", state),
            ("to", to),
            ("destination", destination),
            ("turn", turn),
            ("key", key),
            ("since", since),
            ("until", until),
        ]
    }
}

pub fn given(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.to_owned())
}

fn midnight(date: &str, later: Days) -> Result<Option<DateTime<Utc>>, Problem> {
    let read = |date: String| date.parse::<NaiveDate>().ok()?.checked_add_days(later);
    let day = given(date.trim()).map(|date| read(date).ok_or_else(|| Problem::invalid("a date is written 2026-12-31")));
    Ok(day.transpose()?.map(|day| day.and_time(NaiveTime::MIN).and_utc()))
}
