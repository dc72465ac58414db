//! The options that choose effects.

use chrono::{DateTime, TimeDelta, Utc};
use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::db::effects::Filter;
use crate::{State, client};

#[derive(Args)]
#[command(next_help_heading = "Filter")]
pub struct Filters {
    /// In this state
    #[arg(long, value_parser = PossibleValuesParser::new(State::ALL.map(|state| state.to_string())).try_map(|name| name.parse::<State>()))]
    state: Option<State>,
    /// Of this tenant
    #[arg(long)]
    tenant: Option<String>,
    /// To this destination
    #[arg(long)]
    destination: Option<String>,
    /// Of this turn
    #[arg(long, value_name = "ID")]
    turn: Option<String>,
    /// To this address or chat, in `to`, `cc` or `bcc`
    #[arg(long, value_name = "ADDRESS", allow_negative_numbers = true)]
    to: Option<String>,
    /// Enqueued since this time (2030-01-31T09:00:00Z) or this long ago (2h)
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<DateTime<Utc>>,
    /// Enqueued before this time, or this long ago
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<DateTime<Utc>>,
}

impl From<Filters> for Filter {
    fn from(Filters { state, tenant, destination, turn, to, since, until }: Filters) -> Self {
        Self { state, tenant, destination, turn, to, since, until, key: None }
    }
}

fn time(text: &str) -> Result<DateTime<Utc>, String> {
    let ago = humantime::parse_duration(text).ok().and_then(|ago| TimeDelta::from_std(ago).ok());
    match ago.and_then(|ago| Utc::now().checked_sub_signed(ago)) {
        Some(time) => Ok(time),
        None => client::parse_time(text).map_err(|expected| format!("{expected}, or a duration such as 2h")),
    }
}
