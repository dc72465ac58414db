//! Tokens for the API and the console. Only their hashes are stored.

use std::collections::HashMap;

use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use chrono::{DateTime, Utc};
use serde::Serialize;
use sha2::{Digest, Sha256};
use sqlx::{PgConnection, PgPool};
use uuid::Uuid;

use super::DbError;
use crate::effect::Family;

/// What a token may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, sqlx::Type, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[sqlx(type_name = "text", rename_all = "snake_case")]
pub enum Permission {
    /// Enqueue, cancel and run turns
    Send,
    /// Read effects, turns and the list of destinations
    Read,
    /// Approve effects
    Approve,
    /// Retry and resolve effects, and turns that were set aside
    Resolve,
    /// Set and remove the tenant's own destinations
    Manage,
}

impl std::fmt::Display for Permission {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(formatter)
    }
}

pub type Hash = [u8; 32];

/// A token is random, so a fast hash is enough.
pub fn hash(token: &str) -> Hash {
    Sha256::digest(token).into()
}

/// Stores a new token, and gives its id and its text. With no tenant, it is an operator's.
pub async fn create(
    db: &mut PgConnection,
    tenant: Option<&str>,
    name: Option<&str>,
    scopes: &[Permission],
) -> Result<(i32, String)> {
    let random = [Uuid::new_v4(), Uuid::new_v4()].map(Uuid::into_bytes).concat();
    let token = format!("so_{}", BASE64_URL_SAFE_NO_PAD.encode(random));
    let statement = "insert into sendonce.tokens (hash, tenant, name, scopes) values ($1, $2, $3, $4) returning id";
    let statement = sqlx::query_scalar(statement).bind(hash(&token)).bind(tenant).bind(name).bind(scopes);
    Ok((statement.fetch_one(db).await.map_err(DbError)?, token))
}

#[derive(Serialize, sqlx::FromRow)]
pub struct Listed {
    pub id: i32,
    pub tenant: Option<String>,
    pub name: Option<String>,
    pub scopes: Vec<Permission>,
    pub created_at: DateTime<Utc>,
    pub revoked_at: Option<DateTime<Utc>>,
}

pub async fn list(db: &mut PgConnection, tenant: Option<&str>) -> Result<Vec<Listed>> {
    let statement = "select id, tenant, name, scopes, created_at, revoked_at from sendonce.tokens
                     where $1::text is null or tenant = $1 order by id";
    Ok(sqlx::query_as(statement).bind(tenant).fetch_all(db).await.map_err(DbError)?)
}

/// Revokes a token, given by its id or by itself. Gives its id, or `None` if there is no such token.
pub async fn revoke(db: &mut PgConnection, id_or_token: &str) -> Result<Option<i32>> {
    let statement =
        "update sendonce.tokens set revoked_at = coalesce(revoked_at, now()) where id = $1 or hash = $2 returning id";
    let statement = sqlx::query_scalar(statement).bind(id_or_token.parse::<i32>().ok()).bind(hash(id_or_token));
    Ok(statement.fetch_optional(db).await.map_err(DbError)?)
}

/// The holder of a live token.
#[derive(sqlx::FromRow)]
pub struct Caller {
    pub hash: Hash,
    pub id: i32,
    pub name: Option<String>,
    /// `None` for an operator.
    pub tenant: Option<String>,
    pub scopes: Vec<Permission>,
    /// False if the connection's role is bound to another tenant.
    pub served: bool,
    /// The destinations that the tenant may use, by name: the family, and whether it is the tenant's own.
    #[sqlx(json)]
    pub destinations: HashMap<String, (Family, bool)>,
}

impl Caller {
    /// Who acted, as an effect's history tells it.
    pub fn actor(&self) -> String {
        self.name.as_ref().map_or_else(|| format!("token {}", self.id), |name| format!("token {} ({name})", self.id))
    }
}

pub async fn authenticate(db: &PgPool, hashes: &[Hash]) -> sqlx::Result<Vec<Caller>> {
    sqlx::query_as("select * from sendonce.authenticate($1)").bind(hashes).fetch_all(db).await
}

/// Whose effect this is. `None` unless `operator` is one.
pub async fn tenant_of(db: &PgPool, operator: &Caller, key: Uuid) -> sqlx::Result<Option<String>> {
    sqlx::query_scalar("select sendonce.tenant_of($1, $2)").bind(key).bind(operator.hash).fetch_one(db).await
}
