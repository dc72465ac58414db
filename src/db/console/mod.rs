//! The statements that only the console runs.

pub mod decisions;
pub mod destinations;
pub mod effects;
pub mod find;
pub mod sessions;
