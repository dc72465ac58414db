//! The operator's HTTP proxy: when it applies, and the way through it.

use std::env;
use std::future::ready;
use std::io;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures_util::FutureExt;
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tower::{ServiceExt, service_fn};
use url::{Host, Url};

use super::{Net, Stream, Tls, Trust, is_loopback};
use crate::config::Settings;

const EXPECTED: &str = "expected http://HOST:PORT or https://HOST:PORT, with any user and password percent-encoded";

/// Which proxy a destination's addresses go through.
#[derive(Clone, Default)]
pub enum Proxies {
    #[default]
    FromEnvironment,
    One(Arc<Matcher>),
    None,
}

impl Proxies {
    /// Takes the setting `proxy`.
    pub fn take(settings: &mut Settings, net: &Net) -> Result<Self> {
        match settings.optional::<String>("proxy")?.as_deref().map(str::trim) {
            None | Some("") => Ok(Self::FromEnvironment),
            Some(_) if net.is_for_tenants() => Err(settings.invalid("proxy", "only a shared destination takes it")),
            Some("none") => Ok(Self::None),
            Some(url) => Ok(Self::One(matcher(url, "").ok_or_else(|| settings.invalid("proxy", EXPECTED))?.into())),
        }
    }

    /// The proxy for an `http` or `https` address, if it has one.
    pub fn choose(&self, scheme: &str, host: &Host, net: &Net, trust: &Trust) -> Result<Option<Proxy>> {
        let matcher = match self {
            Self::One(matcher) => matcher.clone(),
            Self::FromEnvironment if !is_loopback(host) => {
                let name = format!("{}_PROXY", scheme.to_uppercase());
                let matcher = matcher(&variable(&name), &variable("NO_PROXY"));
                matcher.with_context(|| format!("bad value for {name}: {EXPECTED}"))?.into()
            }
            _ => return Ok(None),
        };
        let Some(found) = matcher.intercept(&format!("{scheme}://{host}").parse()?) else { return Ok(None) };
        let url = Url::parse(&found.uri().to_string()).map_err(|_| anyhow!("bad proxy: {EXPECTED}"))?;
        let (Some(host), Some(port)) = (url.host(), url.port_or_known_default()) else {
            bail!("bad proxy: {EXPECTED}")
        };
        ensure!(matches!(url.scheme(), "http" | "https"), "bad proxy: {EXPECTED}");
        // A tenant must not be able to vouch for the operator's proxy.
        let ca = || if net.is_for_tenants() { Vec::new() } else { trust.ca.clone() };
        let tls = (url.scheme() == "https").then(|| Tls::new(ca())).transpose()?;
        Ok(Some(Proxy { host: host.to_owned(), port, tls, login: found.basic_auth().cloned() }))
    }
}

fn variable(name: &str) -> String {
    [name, &name.to_lowercase()].into_iter().flat_map(env::var).find(|value| !value.is_empty()).unwrap_or_default()
}

fn matcher(proxy: &str, exceptions: &str) -> Option<Matcher> {
    // The matcher takes SOCKS too. It also takes an unencoded `/` in a password for the end of a host's name.
    let after_scheme = proxy.split_once("://").map_or(proxy, |(_, rest)| rest);
    if proxy.starts_with("socks") || after_scheme.trim_end_matches('/').contains(['/', '?', '#']) {
        return None;
    }
    Matcher::builder().all(proxy.trim()).no(exceptions).build_strict().ok()
}

pub struct Proxy {
    host: Host,
    port: u16,
    tls: Option<Tls>,
    /// The value of `Proxy-Authorization`.
    pub login: Option<HeaderValue>,
}

impl Proxy {
    /// Connects to the proxy itself, which the operator chose, and so may be at a private address.
    pub async fn connect(&self) -> Result<Box<dyn Stream>> {
        let connect = async {
            let stream = Net::default().connect(&self.host, self.port).await?;
            io::Result::<Box<dyn Stream>>::Ok(match &self.tls {
                Some(tls) => Box::new(tls.connect(&self.host, stream).await?),
                None => Box::new(stream),
            })
        };
        connect.await.context("cannot reach the proxy")
    }

    /// Opens a tunnel. A tenant's host is looked up and judged here, and the proxy is given the address, not the name.
    pub async fn tunnel(&self, net: &Net, host: &Host, port: u16) -> Result<Box<dyn Stream>> {
        if !net.is_for_tenants() {
            return self.tunnel_to(format!("{host}:{port}")).await;
        }
        let mut tunnel = Err(anyhow!("the host has no address"));
        for address in net.resolve(host, port).await? {
            tunnel = self.tunnel_to(address.to_string()).await;
            if tunnel.is_ok() {
                break;
            }
        }
        tunnel
    }

    async fn tunnel_to(&self, authority: String) -> Result<Box<dyn Stream>> {
        let mut stream = Some(TokioIo::new(self.connect().await?));
        let mut tunnel = Tunnel::new(Uri::default(), service_fn(move |_| ready(stream.take().ok_or("used twice"))));
        if let Some(login) = &self.login {
            tunnel = tunnel.with_auth(login.clone());
        }
        Ok(tunnel.oneshot(authority.parse()?).boxed().await.context("the proxy opened no tunnel")?.into_inner())
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
    use tokio::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_tenants_tunnel_goes_only_to_an_address_that_was_judged() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, name) = (listener.local_addr().unwrap().port(), Host::Domain("localhost".into()));
        let proxy = Proxy { host: Host::parse("127.0.0.1").unwrap(), port, tls: None, login: None };
        let refusal = proxy.tunnel(&Net::for_tenants(&[]), &name, port).await.err().unwrap();
        assert!(refusal.to_string().contains("private address"));

        let allowed = Net::for_tenants(&["127.0.0.1/32".parse().unwrap()]);
        for (net, host) in [(allowed, "127.0.0.1"), (Net::default(), "localhost")] {
            let serve = async {
                let mut lines = BufReader::new(listener.accept().await.unwrap().0).lines();
                let first = lines.next_line().await.unwrap();
                lines.get_mut().write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                first
            };
            let (tunnel, asked) = tokio::join!(proxy.tunnel(&net, &name, port), serve);
            assert_eq!((tunnel.is_ok(), asked), (true, Some(format!("CONNECT {host}:{port} HTTP/1.1"))));
        }
    }

    #[test]
    fn no_proxy_names_domains_and_ranges() {
        let matcher = matcher("proxy.example:3128", ".corp.example, 10.0.0.0/8").unwrap();
        let is_proxied = |url: &str| matcher.intercept(&url.parse().unwrap()).is_some();
        assert_eq!(
            ["https://a.example", "https://a.corp.example", "http://10.1.2.3"].map(is_proxied),
            [true, false, false]
        );
    }
}
