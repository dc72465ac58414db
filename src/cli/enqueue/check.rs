//! Finds the messages that a worker would fail, while the command can still refuse them.

use std::collections::HashMap;

use sqlx::{Connection, PgConnection};

use crate::Engine;
use crate::client::{self, Effect, Enqueued, Error, Outcome};
use crate::db::destinations::{self, Usable};
use crate::kinds::{self, Destination};

pub struct Checker {
    shared: Vec<Destination>,
    /// By the tenant that effects name, for the tenants met so far.
    usable: HashMap<Option<String>, Vec<Usable>>,
}

impl Checker {
    /// An app's machine need not have the destinations' secrets. Without them, only a message's form is checked.
    pub fn new(engine: &Engine) -> Self {
        Self { shared: engine.destinations().unwrap_or_default(), usable: HashMap::new() }
    }

    /// Enqueues, and fails at the first new effect whose message is bad. A replay is no error, whatever it says.
    pub async fn enqueue(&mut self, db: &mut PgConnection, effects: &[Effect]) -> client::Result<Vec<Enqueued>> {
        let answers = client::enqueue_all(&mut *db, effects).await?;
        for (index, effect) in effects.iter().enumerate().filter(|(at, _)| answers[*at].outcome == Outcome::Created) {
            if !self.usable.contains_key(&effect.tenant) {
                self.usable.insert(effect.tenant.clone(), usable(db, effect.tenant.as_deref()).await?);
            }
            if let Some(reason) = self.fault(effect) {
                return Err(Error::Invalid { reason, index: Some(index) });
            }
        }
        Ok(answers)
    }

    fn fault(&self, effect: &Effect) -> Option<String> {
        let destination = self.usable[&effect.tenant].iter().find(|usable| usable.name == effect.destination)?;
        let kind = kinds::BUILT_IN.iter().find(|kind| kind.name == destination.kind)?;
        let shared = self.shared.iter().find(|shared| !destination.own && shared.name == effect.destination);
        kinds::check(shared.filter(|shared| shared.kind.name == kind.name), kind.family, effect.message.get()).err()
    }
}

/// Sets the tenant only within a savepoint, since a file may hold several tenants' effects.
async fn usable(db: &mut PgConnection, tenant: Option<&str>) -> client::Result<Vec<Usable>> {
    let mut savepoint = db.begin().await?;
    if let Some(tenant) = tenant {
        client::set_tenant(&mut savepoint, tenant).await?;
    }
    let usable = destinations::usable(&mut *savepoint).await?;
    savepoint.rollback().await?;
    Ok(usable)
}
