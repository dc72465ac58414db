//! Where the last poll for changes ended.

use anyhow::{Context, Result};

/// The transactions that a poll could not see: those from `xmax` on, and those `running`.
#[derive(Default)]
pub struct Snapshot {
    pub xmax: i64,
    pub running: Vec<i64>,
}

impl Snapshot {
    /// Reads `xmin:xmax:running,running`.
    pub fn parse(text: &str) -> Result<Self> {
        let mut numbers = text.split([':', ',']).filter(|number| !number.is_empty()).skip(1).map(str::parse);
        Ok(Self { xmax: numbers.next().context("an empty snapshot")??, running: numbers.collect::<Result<_, _>>()? })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_snapshot_is_read_as_postgres_writes_it(
            xmax in 0..i64::MAX, running in prop::collection::vec(0..i64::MAX, 0..9)
        ) {
            let list = running.iter().map(i64::to_string).collect::<Vec<_>>().join(",");
            let snapshot = Snapshot::parse(&format!("3:{xmax}:{list}")).unwrap();
            prop_assert_eq!((snapshot.xmax, snapshot.running), (xmax, running));
        }

        #[test]
        fn a_snapshot_with_a_stray_word_is_refused(before in "[0-9:,]{0,25}", stray in r"\pL", after in r"\PC{0,9}") {
            let text = format!("3:{before}{stray}{after}");
            prop_assert!(Snapshot::parse(&text).is_err());
        }
    }
}
