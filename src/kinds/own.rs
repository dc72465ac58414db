//! Tenants' own destinations: the same settings as a shared one, from somebody who is not trusted.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value};
use url::{Host, Url};

use super::net::Net;
use super::{Destination, Kind};
use crate::config::{Config, Keys, Settings};

const MOST_BYTES: usize = 64 << 10;
const MOST_CONCURRENCY: usize = 64;
const LONGEST_TIMEOUT: Duration = Duration::from_secs(600);
const LONGEST_GIVE_UP: Duration = Duration::from_secs(30 * 86_400);

/// Checks, seals and opens tenants' settings.
pub struct Own {
    kinds: Vec<Kind>,
    keys: Keys,
    net: Net,
    dry_run: bool,
}

impl Own {
    pub fn new(config: &Config, kinds: &[Kind]) -> Self {
        Self {
            kinds: kinds.to_vec(),
            keys: config.keys.clone(),
            net: Net::for_tenants(&config.allow_private),
            dry_run: config.dry_run,
        }
    }

    /// Checks new settings, and gives them sealed too. It looks the host up, and connects to nothing.
    pub async fn accept(&self, tenant: &str, name: &str, values: Map<String, Value>) -> Result<(Destination, Vec<u8>)> {
        let plain = serde_json::to_vec(&values)?;
        ensure!(plain.len() <= MOST_BYTES, "a destination's settings take at most 64 KiB");
        let url = values.get("url").and_then(Value::as_str).and_then(|url| Url::parse(url).ok());
        let destination = self.read(name, values)?;
        if let Some(host) = url.and_then(|url| Host::parse(url.host_str()?).ok()) {
            self.net.vet(&host).await.map_err(|why| Settings::default().invalid("url", why))?;
        }
        Ok((destination, self.keys.seal(tenant, name, &plain)?))
    }

    pub fn open(&self, tenant: &str, name: &str, sealed: &[u8]) -> Result<Destination> {
        let plain = self.keys.open(tenant, name, sealed);
        let plain = plain.context("a worker's SENDONCE_SECRET_KEY does not open this destination's settings")?;
        self.read(name, serde_json::from_slice(&plain)?)
    }

    fn read(&self, name: &str, values: Map<String, Value>) -> Result<Destination> {
        let mut settings = Settings::new("", values);
        if self.dry_run {
            settings.set("dry_run", "true");
        }
        let destination = Destination::open(name, settings, &self.kinds, &self.net)?;
        let policy = &destination.policy;
        for (key, holds, why) in [
            ("tenants", policy.tenants.is_none(), "only a shared destination takes it"),
            ("concurrency", policy.concurrency <= MOST_CONCURRENCY, "a tenant's destination takes at most 64"),
            ("timeout", policy.timeout <= LONGEST_TIMEOUT, "a tenant's destination takes at most 10min"),
            ("give_up_after", policy.give_up_after <= LONGEST_GIVE_UP, "a tenant's destination takes at most 30d"),
        ] {
            ensure!(holds, Settings::default().invalid(key, why));
        }
        Ok(destination)
    }
}
