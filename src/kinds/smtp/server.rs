//! Where the relay is, and the way from a closed socket to a login.

use anyhow::{Context, Result, anyhow, bail};
use lettre::transport::smtp::authentication::{Credentials, Mechanism};
use lettre::transport::smtp::client::{AsyncSmtpConnection, AsyncTokioStream, Certificate, TlsParameters};
use lettre::transport::smtp::commands::Ehlo;
use lettre::transport::smtp::extension::ClientId;
use percent_encoding::percent_decode_str;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};
use url::{Host, Url};

use super::connection::{Connection, Offer};
use super::reply::SmtpError;
use super::wire::{Cork, Wire};
use crate::config::Settings;
use crate::kinds::mail::excerpt;
use crate::kinds::net::{self, Net, Tls};

const MECHANISMS: &[Mechanism] = &[Mechanism::Plain, Mechanism::Login];

pub struct Server {
    host: Host,
    port: u16,
    security: Security,
    login: Option<Login>,
    hello: ClientId,
    net: Net,
}

struct Login {
    username: String,
    password: SecretString,
}

enum Security {
    None,
    StartTls(TlsParameters),
    Implicit(Tls),
}

impl Server {
    /// Takes the settings `url`, `tls`, `ca`, `username`, `password` and `hello`, whose default is `domain`.
    pub fn take(settings: &mut Settings, net: &Net, domain: &str) -> Result<Self> {
        let url: Url = settings.required("url")?;
        // A URL of this scheme leaves its host unread, even an IPv4 address.
        let host = url.host_str().and_then(|host| Host::parse(host).ok());
        let (Some(host), "smtp" | "smtps", "" | "/", None) = (host, url.scheme(), url.path(), url.query()) else {
            return Err(settings.invalid("url", "expected smtp://host:port or smtps://host:port, and nothing after it"));
        };
        settings.default_to("hello", domain);
        let hello: String = settings.required("hello")?;
        if hello.is_empty() || !hello.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(settings.invalid("hello", "expected a host name"));
        }
        let is_implicit = url.scheme() == "smtps";
        Ok(Self {
            port: url.port().unwrap_or(if is_implicit { 465 } else { 587 }),
            security: take_security(settings, net, &host, is_implicit)?,
            login: take_login(settings, &url)?,
            hello: ClientId::Domain(hello),
            net: net.clone(),
            host,
        })
    }

    /// Opens a new connection, or says why it cannot.
    pub async fn connect(&self) -> Result<Connection, String> {
        self.dial().await.map_err(|error| {
            format!("cannot connect to {}:{}: {}", self.host, self.port, self.quote(format!("{error:#}")))
        })
    }

    /// The start of the server's words, without the password. They may name the user, which at some relays is the same token.
    pub fn quote(&self, words: String) -> String {
        match self.login.as_ref().map(|login| login.password.expose_secret()) {
            // A short one may be part of any word, where hiding it would give it away.
            Some(password) if password.len() >= 8 => excerpt(&words.replace(password, "[password]")),
            _ => excerpt(&words),
        }
    }

    async fn dial(&self) -> Result<Connection> {
        let (stream, cork) = (self.net.connect(&self.host, self.port).await?, Cork::default());
        let peer = stream.peer_addr()?;
        let wire: Box<dyn AsyncTokioStream> = match &self.security {
            Security::Implicit(tls) => Box::new(Wire::new(tls.connect(&self.host, stream).await?, peer, cork.clone())),
            _ => Box::new(Wire::new(stream, peer, cork.clone())),
        };
        let mut smtp = AsyncSmtpConnection::connect_with_transport(wire, &self.hello).await.map_err(SmtpError::from)?;
        if let Security::StartTls(tls) = &self.security {
            if !smtp.can_starttls() {
                bail!("the server does not offer STARTTLS (tls = \"none\" sends in the clear)");
            }
            smtp.starttls(tls.clone(), &self.hello).await.map_err(SmtpError::from).context("STARTTLS failed")?;
        }
        // lettre keeps neither PIPELINING nor SIZE from its own EHLO.
        let offer = Offer::read(&smtp.command(Ehlo::new(self.hello.clone())).await.map_err(SmtpError::from)?);
        if let Some(Login { username, password }) = &self.login {
            if smtp.server_info().get_auth_mechanism(MECHANISMS).is_none() {
                bail!("the server offers neither AUTH PLAIN nor AUTH LOGIN");
            }
            let login =
                smtp.auth(MECHANISMS, &Credentials::new(username.clone(), password.expose_secret().into())).await;
            login.map_err(|error| anyhow!("authentication failed: {}", SmtpError::from(error).without_text()))?;
        }
        Ok(Connection { smtp, cork, offer })
    }
}

fn take_security(settings: &mut Settings, net: &Net, host: &Host, is_implicit: bool) -> Result<Security> {
    let ca = net.take_ca(settings)?;
    if is_implicit {
        return match settings.optional::<String>("tls")? {
            Some(_) => Err(settings.invalid("tls", "smtps:// always uses TLS")),
            None => Ok(Security::Implicit(Tls::new(ca)?)),
        };
    }
    let is_loopback = match host {
        Host::Domain(name) => name == "localhost",
        Host::Ipv4(address) => address.is_loopback(),
        Host::Ipv6(address) => address.is_loopback(),
    };
    settings.default_to("tls", if is_loopback && ca.is_empty() { "none" } else { "starttls" });
    match settings.choice("tls", &[("starttls", true), ("none", false)])? {
        true => starttls(host, ca).map(Security::StartTls).map_err(|error| settings.invalid("tls", error)),
        false => Ok(Security::None),
    }
}

fn starttls(host: &Host, ca: Vec<CertificateDer>) -> Result<TlsParameters> {
    let mut parameters = TlsParameters::builder(net::bare(host));
    for certificate in ca {
        parameters = parameters.add_root_certificate(Certificate::from_der(certificate.to_vec())?);
    }
    Ok(parameters.build_rustls()?)
}

/// Each may be a setting or a part of the URL, so that the password alone can come from a variable.
fn take_login(settings: &mut Settings, url: &Url) -> Result<Option<Login>> {
    let decode = |text: &str| (!text.is_empty()).then(|| percent_decode_str(text).decode_utf8_lossy().into_owned());
    let username = settings.optional("username")?.or_else(|| decode(url.username()));
    let password = settings.optional_secret("password")?;
    match (username, password.or_else(|| url.password().and_then(decode).map(SecretString::from))) {
        (Some(username), Some(password)) => Ok(Some(Login { username, password })),
        (Some(_), None) => Err(settings.invalid("password", "needed with a username")),
        (None, Some(_)) => Err(settings.invalid("username", "needed with a password")),
        (None, None) => Ok(None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn starttls_is_the_default_off_loopback() {
        let starts_tls = |url: &str| {
            let mut settings = Settings::new("mail", [("url".into(), url.into())].into_iter().collect());
            let server = Server::take(&mut settings, &Net::default(), "acme.example").unwrap();
            matches!(server.security, Security::StartTls(_))
        };
        assert!(
            ["smtp://relay.example", "smtp://192.0.2.1:25", "smtp://localhost.example"].into_iter().all(starts_tls)
        );
        assert!(!["smtp://localhost", "smtp://127.0.0.1:1025", "smtp://[::1]"].into_iter().any(starts_tls));
    }
}
