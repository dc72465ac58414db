//! Connections to providers. Every kind dials through here.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, crypto};
use rustls_platform_verifier::Verifier;
use tokio::net::{TcpStream, lookup_host};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use url::Host;

use super::private;
use crate::config::{Ca, Settings};

/// The network as a destination may see it.
#[derive(Clone, Default)]
pub struct Net {
    /// For a tenant's own destination: the private ranges that it may reach.
    guard: Option<Arc<[IpNet]>>,
}

impl Net {
    /// The public internet and `allowed`, and no files.
    pub(crate) fn for_tenants(allowed: &[IpNet]) -> Self {
        Self { guard: Some(allowed.into()) }
    }

    /// Refuses a host that is known to be private. One that does not resolve now is judged when it is dialled.
    pub(crate) async fn vet(&self, host: &Host) -> io::Result<()> {
        match tokio::time::timeout(Duration::from_secs(3), self.resolve(host, 0)).await {
            Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        }
    }

    async fn resolve(&self, host: &Host, port: u16) -> io::Result<Vec<SocketAddr>> {
        let mut addresses: Vec<_> = lookup_host((bare(host), port)).await?.collect();
        if let Some(allowed) = &self.guard {
            addresses.retain(|address| private::permits(allowed, address.ip()));
            if addresses.is_empty() {
                let why = "the host is at a private address, which the operator has not allowed (`allow_private`)";
                return Err(io::Error::new(io::ErrorKind::PermissionDenied, why));
            }
        }
        Ok(addresses)
    }

    /// Dials the very addresses that it has judged, so a name cannot change its meaning in between.
    pub async fn connect(&self, host: &Host, port: u16) -> io::Result<TcpStream> {
        let stream = dial(&self.resolve(host, port).await?).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Takes the setting `ca`: more certificates to trust, as PEM or as the path of a PEM file.
    pub fn take_ca(&self, settings: &mut Settings) -> Result<Vec<CertificateDer<'static>>> {
        Ok(Ca::take(settings, self.guard.is_none())?.map(|ca| ca.certificates).unwrap_or_default())
    }
}

/// Tries each address in turn. One that is silent, as unrouted IPv6 is, must leave time for the others.
async fn dial(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let (last, others) = addresses.split_last().ok_or(io::ErrorKind::NotFound)?;
    for address in others {
        if let Ok(Ok(stream)) = tokio::time::timeout(Duration::from_secs(3), TcpStream::connect(address)).await {
            return Ok(stream);
        }
    }
    TcpStream::connect(last).await
}

/// TLS that trusts the system's certificates and a destination's own.
#[derive(Clone)]
pub struct Tls(TlsConnector);

impl Tls {
    pub fn new(ca: Vec<CertificateDer<'static>>) -> Result<Self> {
        // Reading the system's certificates takes milliseconds, and there may be thousands of destinations.
        static SYSTEM: OnceLock<Tls> = OnceLock::new();
        let is_system = ca.is_empty();
        if let Some(tls) = SYSTEM.get().filter(|_| is_system) {
            return Ok(tls.clone());
        }
        let provider = Arc::new(crypto::aws_lc_rs::default_provider());
        let config = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier::new_with_extra_roots(ca, provider)?))
            .with_no_client_auth();
        let tls = Self(Arc::new(config).into());
        Ok(if is_system { SYSTEM.get_or_init(|| tls).clone() } else { tls })
    }

    pub async fn connect(&self, host: &Host, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        self.0.connect(ServerName::try_from(bare(host)).map_err(io::Error::other)?, stream).await
    }
}

/// A host without the brackets that a URL puts around IPv6.
pub fn bare(host: &Host) -> String {
    match host {
        Host::Ipv6(address) => address.to_string(),
        other => other.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::{TcpListener, TcpSocket};

    use super::*;

    #[tokio::test]
    async fn a_silent_address_is_passed_over() {
        // Linux does not answer for a listener whose queue is full.
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let (silent, open) = (socket.listen(0).unwrap(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let addresses = [silent.local_addr().unwrap(), open.local_addr().unwrap()];
        let _filler = TcpStream::connect(addresses[0]).await.unwrap();
        assert_eq!(dial(&addresses).await.unwrap().peer_addr().unwrap(), addresses[1]);
    }
}
