//! The connections of relay and worker: one for each loop, held for as long as it works.

use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{Decode, FromRow, PgConnection, Postgres, Row};

use super::Database;

pub(super) type Statement<'q> = Query<'q, Postgres, PgArguments>;

/// A connection that is made on first use, and again after any error.
pub struct Session {
    database: Database,
    timeout: Duration,
    connection: Option<PgConnection>,
}

impl Session {
    pub fn new(database: &Database, timeout: Duration) -> Self {
        Self { database: database.clone(), timeout, connection: None }
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub fn disconnect(&mut self) {
        self.connection = None;
    }

    /// After an error the statement may have committed, or may yet.
    pub(super) async fn rows<T: for<'r> FromRow<'r, PgRow>>(&mut self, statement: Statement<'_>) -> Result<Vec<T>> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => Box::pin(self.database.connect(self.timeout)).await?,
        };
        let rows = self.database.rows(&mut connection, self.timeout, statement).await;
        if rows.as_ref().err().is_none_or(super::is_about_a_row) {
            self.connection = Some(connection);
        }
        rows
    }

    pub(super) async fn row<T: for<'r> FromRow<'r, PgRow>>(&mut self, statement: Statement<'_>) -> Result<T> {
        self.rows(statement).await?.pop().context("Postgres gave no row")
    }
}

/// One field of each row, to be bound as an array.
pub(super) fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}

/// Reads a row's columns in order. For rows that come once for each effect: by name, reading costs as much as the query.
pub(super) struct Columns<'r>(&'r PgRow, std::ops::RangeFrom<usize>);

impl<'r> Columns<'r> {
    pub fn of(row: &'r PgRow) -> Self {
        Self(row, 0..)
    }

    pub fn next<T: Decode<'r, Postgres>>(&mut self) -> sqlx::Result<T> {
        self.0.try_get_unchecked(self.1.next().unwrap_or(usize::MAX))
    }
}
