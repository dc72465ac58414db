//! A tenant's own destinations, as the API and the console read and change them on the authority of a token.

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::{App, Problem};
use crate::db::destinations::{self, Manager, Usable};
use crate::db::request;
use crate::db::tokens::{Caller, Permission};

/// The destinations that the caller's tenant may use.
///
/// Many a webhook's path is its secret, so only a caller who could replace an address is shown it.
pub async fn usable(app: &App, caller: &Caller) -> Result<Vec<Usable>, Problem> {
    let tenant = tenant(caller)?;
    let mut transaction = request::begin(&app.pool, Some(tenant)).await?;
    let mut all = destinations::usable(&mut *transaction).await?;
    if caller.scopes.contains(&Permission::Manage) {
        for (name, sealed) in destinations::own_settings(&mut transaction, &caller.hash).await? {
            if let Some(one) = all.iter_mut().find(|one| one.name == name) {
                one.url = app.own.address(tenant, &name, &sealed);
            }
        }
    }
    Ok(all)
}

/// Creates or replaces a destination.
pub async fn set(app: &App, caller: &Caller, name: &str, settings: Map<String, Value>) -> Result<(), Problem> {
    let tenant = sealing_tenant(app, caller)?;
    let (destination, sealed) = app.own.accept(tenant, name, settings).await.map_err(Problem::invalid)?;
    let mut transaction = request::begin(&app.pool, Some(tenant)).await?;
    destinations::set(&mut transaction, Manager::Token(&caller.hash), &destination.registration(), &sealed).await?;
    Ok(transaction.commit().await?)
}

/// Changes some settings of a destination, and keeps the others.
pub async fn change(app: &App, caller: &Caller, name: &str, changes: Map<String, Value>) -> Result<(), Problem> {
    let (tenant, by) = (sealing_tenant(app, caller)?, Manager::Token(&caller.hash));
    let old = sealed(app, caller, name).await?;
    // Looking hosts up may take seconds, so it holds no connection to the database.
    let (destination, new) = app.own.accept_changes(tenant, name, &old, changes).await.map_err(Problem::invalid)?;
    let mut transaction = request::begin(&app.pool, Some(tenant)).await?;
    if destinations::lock_settings(&mut transaction, by, name).await? != Some(old) {
        return Err(Problem::new(StatusCode::CONFLICT, "somebody else has just changed the destination: try again"));
    }
    destinations::set(&mut transaction, by, &destination.registration(), &new).await?;
    Ok(transaction.commit().await?)
}

/// A destination's settings, as they are stored.
pub async fn sealed(app: &App, caller: &Caller, name: &str) -> Result<Vec<u8>, Problem> {
    let mut transaction = request::begin(&app.pool, Some(tenant(caller)?)).await?;
    let sealed = destinations::lock_settings(&mut transaction, Manager::Token(&caller.hash), name).await?;
    sealed.ok_or_else(|| Problem::missing("destination of its own"))
}

fn tenant(caller: &Caller) -> Result<&str, Problem> {
    caller.tenant.as_deref().ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, "this takes a tenant's token"))
}

fn sealing_tenant<'a>(app: &App, caller: &'a Caller) -> Result<&'a str, Problem> {
    let why = "tenants' own destinations are off until the operator sets SENDONCE_SECRET_KEY";
    if app.config.keys.can_seal() { tenant(caller) } else { Err(Problem::new(StatusCode::FORBIDDEN, why)) }
}
