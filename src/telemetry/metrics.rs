//! What this process has counted since it started.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus_client::encoding::EncodeLabelSet;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;
use strum::VariantArray;

use crate::db::attempts::{PartResult, Verdict};

const SEND_BUCKETS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0];
const DELIVERY_BUCKETS: [f64; 14] =
    [0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0, 1800.0, 21_600.0];

/// A destination's labels. The configuration bounds them: tenants' own destinations are one for each kind.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, EncodeLabelSet)]
pub struct Place {
    destination: String,
    kind: String,
}

impl Place {
    pub fn new(shared_name: Option<&str>, kind: &str) -> Self {
        Self { destination: shared_name.unwrap_or("(own)").into(), kind: kind.into() }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Ending {
    outcome: String,
    #[prometheus(flatten)]
    place: Place,
}

struct Families {
    outcomes: Family<Ending, Counter>,
    send: Family<Place, Histogram>,
    delivery: Family<Place, Histogram>,
}

static FAMILIES: LazyLock<Families> = LazyLock::new(|| Families {
    outcomes: Family::default(),
    send: Family::new_with_constructor(|| Histogram::new(SEND_BUCKETS)),
    delivery: Family::new_with_constructor(|| Histogram::new(DELIVERY_BUCKETS)),
});

pub fn register(registry: &mut Registry) {
    let Families { outcomes, send, delivery } = &*FAMILIES;
    registry.register("outcomes", "How attempts ended, counted for each part", outcomes.clone());
    registry.register("send_duration_seconds", "Time that an attempt took, with its claim", send.clone());
    registry.register("delivery_latency_seconds", "Time from enqueue, or send_at, to a receipt", delivery.clone());
}

/// One destination's series, looked up once so that counting an attempt hashes nothing.
pub struct Meter {
    outcomes: Vec<Counter>,
    send: Histogram,
    delivery: Histogram,
}

impl Meter {
    pub fn new(place: &Place) -> Self {
        let counter = |outcome: &Verdict| {
            FAMILIES.outcomes.get_or_create_owned(&Ending { outcome: outcome.to_string(), place: place.clone() })
        };
        Self {
            outcomes: Verdict::VARIANTS.iter().map(counter).collect(),
            send: FAMILIES.send.get_or_create_owned(place),
            delivery: FAMILIES.delivery.get_or_create_owned(place),
        }
    }

    /// `waited` is how long the effect had been due when the attempt began.
    pub fn count(&self, results: &[PartResult], waited: Duration, took: Duration) {
        for result in results {
            self.outcomes[result.outcome as usize].inc();
        }
        self.send.observe(took.as_secs_f64());
        if results.iter().any(|result| result.receipt.is_some()) {
            self.delivery.observe((waited + took).as_secs_f64());
        }
    }
}
