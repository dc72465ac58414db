//! What can go wrong, sorted by what the caller would do about it.

use sqlx::postgres::PgDatabaseError;

/// The result of a call to sendonce.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Roll the transaction back after any of these.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call was wrong, and would be wrong again: an empty id, an unknown destination, input past a limit.
    #[error("{reason}")]
    Invalid {
        /// The cause, in words.
        reason: String,
        /// Which effect of a batch is at fault, from 0.
        index: Option<usize>,
    },
    /// The token no longer holds its turn: the turn was taken over, set aside or finished.
    #[error("{0}")]
    Stale(String),
    /// Anything else from Postgres, such as a lost connection or a serialization failure.
    #[error(transparent)]
    Database(sqlx::Error),
}

impl Error {
    pub(super) fn invalid(reason: impl ToString) -> Self {
        Self::Invalid { reason: reason.to_string(), index: None }
    }

    pub(super) fn at(self, index: Option<usize>) -> Self {
        match self {
            Self::Invalid { reason, .. } => Self::Invalid { reason, index },
            other => other,
        }
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let Some(raised) = error.as_database_error().and_then(|error| error.try_downcast_ref::<PgDatabaseError>())
        else {
            return Self::Database(error);
        };
        match (raised.code(), raised.message().strip_prefix("sendonce: ")) {
            ("SO001", Some(reason)) => Self::Stale(reason.into()),
            (_, Some(reason)) => match in_batch(reason) {
                Some((index, reason)) => Self::invalid(reason).at(Some(index)),
                None => Self::invalid(reason),
            },
            // Data that Postgres itself refuses: NUL, a lone surrogate, JSON that is nested too deeply.
            (code, None) if code.starts_with("22") || code.starts_with("54") => match raised.detail() {
                Some(detail) => Self::invalid(format!("{}: {detail}", raised.message())),
                None => Self::invalid(raised.message()),
            },
            _ => Self::Database(error),
        }
    }
}

/// `enqueue_many` begins a reason with `effects[INDEX]: `.
fn in_batch(reason: &str) -> Option<(usize, &str)> {
    let (index, reason) = reason.strip_prefix("effects[")?.split_once("]: ")?;
    Some((index.parse().ok()?, reason))
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self::invalid(error)
    }
}
