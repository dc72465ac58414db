//! Effects as the lists show them.

use sqlx::PgConnection;

use crate::db::console::effects::{self, Summary};
use crate::db::effects::Row;
use crate::http::Problem;

pub struct Line {
    pub row: Row,
    pub summary: Summary,
}

/// Adds to each effect whom it is for and what it is about.
pub async fn describe(db: &mut PgConnection, rows: Vec<Row>) -> Result<Vec<Line>, Problem> {
    let ids: Vec<_> = rows.iter().map(|row| row.id).collect();
    let mut summaries = effects::summaries(db, &ids).await?;
    Ok(rows.into_iter().map(|row| Line { summary: summaries.remove(&row.id).unwrap_or_default(), row }).collect())
}
