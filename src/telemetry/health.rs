//! Whether each role can do its work. The loops that do the work say so themselves, so asking costs no query.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde::Serialize;

/// A loop that should speak every second is taken for stalled after this.
const SILENCE: Duration = Duration::from_secs(5);

pub static RELAY: Check = Check::new("relay", Some(SILENCE));
pub static WORKER_DATABASE: Check = Check::new("worker_database", Some(SILENCE));
/// The connection's own heartbeat watches this one.
pub static WORKER_BROKER: Check = Check::new("worker_broker", None);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Ok,
    Active,
    Standby,
    NoDatabase,
    NoBroker,
    BrokerBlocked,
    /// Waits for a server that neither answers nor hangs up.
    Stalled,
    /// Postgres answers, but keeps refusing a statement.
    Failing,
    ReadOnly,
    /// The schema is not the one that this program was built for.
    Outdated,
}

impl Standing {
    /// Its name, if the broker is at fault.
    pub fn broker_fault(self) -> Option<&'static str> {
        match self {
            Self::NoBroker => Some("no_broker"),
            Self::BrokerBlocked => Some("broker_blocked"),
            _ => None,
        }
    }

    pub fn is_ready(self) -> bool {
        matches!(self, Self::Ok | Self::Active | Self::Standby)
    }
}

pub struct Check {
    name: &'static str,
    lasts: Option<Duration>,
    last: Mutex<Option<(Standing, Instant)>>,
    fault: Mutex<Option<Standing>>,
}

impl Check {
    const fn new(name: &'static str, lasts: Option<Duration>) -> Self {
        Self { name, lasts, last: Mutex::new(None), fault: Mutex::new(None) }
    }

    pub fn set(&self, standing: Standing) {
        *self.last.lock().unwrap() = Some((standing, Instant::now()));
    }

    /// Sets or clears a fault, which outranks whatever the role's main loop says.
    pub fn set_fault(&self, fault: Option<Standing>) {
        *self.fault.lock().unwrap() = fault;
    }

    /// `None` if this process does not have the role.
    pub fn get(&self) -> Option<Standing> {
        let (standing, at) = (*self.last.lock().unwrap())?;
        let is_stale = standing.is_ready() && self.lasts.is_some_and(|lasts| at.elapsed() > lasts);
        Some(self.fault.lock().unwrap().unwrap_or(if is_stale { Standing::Stalled } else { standing }))
    }
}

/// The checks of the roles that this process has.
pub fn checks() -> impl Iterator<Item = (&'static str, Standing)> {
    [&RELAY, &WORKER_DATABASE, &WORKER_BROKER].into_iter().filter_map(|check| Some((check.name, check.get()?)))
}
