//! Lengths of time, as the command, the console and the explanations show them.

use std::time::Duration;

/// A duration in its largest unit: `42s`, `5m`, `3h`, `12d`.
pub fn brief(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}
