//! What may be wrong with the database itself.

use sqlx::{FromRow, PgConnection};

use super::DbError;

#[derive(FromRow)]
pub struct Flaw {
    pub subject: String,
    /// Whether it breaks a promise, rather than being worth knowing.
    pub grave: bool,
    pub problem: String,
    pub fix: String,
}

/// What [`flaws`] looks at.
pub const SUBJECTS: [&str; 7] = ["writes", "statements", "restore", "roles", "policies", "durability", "vacuum"];

pub async fn flaws(db: &mut PgConnection) -> Result<Vec<Flaw>, DbError> {
    sqlx::query_as(include_str!("doctor.sql")).fetch_all(db).await.map_err(DbError)
}
