//! TLS to Postgres that trusts one authority alone.
//!
//! sqlx always trusts the system's authorities beside `sslrootcert`, and takes no TLS settings from outside. Under
//! `verify-ca` that lets any public certificate pass. So sqlx is given a socket of this process, and TLS begins there.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, BytesMut};
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UnixListener, UnixStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use uuid::Uuid;

/// Where a tunnel leads. Certificates and keys are PEM.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tunnel {
    pub host: String,
    /// What to dial in place of `host`.
    pub address: Option<String>,
    pub port: u16,
    pub authority: Vec<u8>,
    pub checks_name: bool,
    /// A certificate, and its key.
    pub client: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tunnel {
    /// Gives the folder of the socket, as sqlx wants it. A tunnel is opened once, and lasts as long as the process.
    pub fn open(self) -> Result<PathBuf> {
        static OPEN: Mutex<BTreeMap<Tunnel, PathBuf>> = Mutex::new(BTreeMap::new());
        let mut open = OPEN.lock().unwrap();
        if let Some(folder) = open.get(&self) {
            return Ok(folder.clone());
        }
        let (tls, folder) = (self.connector()?, socket_folder()?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let entered = runtime.enter();
        let listener = UnixListener::bind(folder.join(format!(".s.PGSQL.{}", self.port)))?;
        drop(entered);
        open.insert(self.clone(), folder.clone());
        std::thread::spawn(move || runtime.block_on(Arc::new(self).serve(listener, tls)));
        Ok(folder)
    }

    async fn serve(self: Arc<Self>, listener: UnixListener, tls: TlsConnector) {
        loop {
            match listener.accept().await {
                // No other process may borrow our client certificate.
                Ok((client, _))
                    if client.peer_cred().is_ok_and(|peer| peer.pid() == Some(std::process::id() as i32)) =>
                {
                    tokio::spawn(self.clone().forward(client, tls.clone()));
                }
                _ => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
            }
        }
    }

    async fn forward(self: Arc<Self>, mut client: UnixStream, tls: TlsConnector) -> io::Result<()> {
        match tokio::time::timeout(super::CONNECT_TIMEOUT, self.dial(tls)).await? {
            Ok(mut server) => tokio::io::copy_bidirectional(&mut client, &mut server).await.map(drop),
            Err(error) => {
                client.write_all(&refusal(&error)).await?;
                // Closing with sqlx's greeting unread would reset the connection, and lose the reason.
                tokio::io::copy(&mut client, &mut tokio::io::sink()).await.map(drop)
            }
        }
    }

    async fn dial(&self, tls: TlsConnector) -> io::Result<TlsStream<TcpStream>> {
        let mut server = TcpStream::connect((self.address.as_deref().unwrap_or(&self.host), self.port)).await?;
        server.set_nodelay(true)?;
        let mut request = BytesMut::new();
        postgres_protocol::message::frontend::ssl_request(&mut request);
        server.write_all(&request).await?;
        if server.read_u8().await? != b'S' {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the server does not support TLS"));
        }
        tls.connect(ServerName::try_from(self.host.clone()).map_err(io::Error::other)?, server).await
    }

    fn connector(&self) -> Result<TlsConnector> {
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&self.authority).flatten());
        ensure!(!roots.is_empty(), "sslrootcert holds no certificate in PEM");
        let chain = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(if self.checks_name { chain } else { Arc::new(AnyName(chain)) });
        let config = match &self.client {
            None => config.with_no_client_auth(),
            Some((certificate, key)) => config.with_client_auth_cert(
                CertificateDer::pem_slice_iter(certificate).collect::<Result<_, _>>().context("bad sslcert")?,
                PrivateKeyDer::from_pem_slice(key).context("bad sslkey")?,
            )?,
        };
        Ok(Arc::new(config).into())
    }
}

/// On Linux the socket is abstract, and so needs no writable disk and leaves nothing behind.
fn socket_folder() -> io::Result<PathBuf> {
    let name = format!("sendonce-{}", Uuid::new_v4().simple());
    if cfg!(target_os = "linux") {
        return Ok(format!("\0{name}").into());
    }
    let folder = PathBuf::from("/tmp").join(name);
    std::fs::create_dir(&folder).map(|()| folder)
}

/// The error as Postgres would send it. A bad certificate is final; for anything else sendonce waits and tries again.
fn refusal(error: &io::Error) -> BytesMut {
    let code = if error.kind() == io::ErrorKind::InvalidData { "08001" } else { "57P03" };
    let fields = format!("SFATAL\0C{code}\0M{error}\0\0");
    let mut message = BytesMut::from("E");
    message.put_u32(4 + fields.len() as u32);
    message.put(fields.as_bytes());
    message
}

/// `verify-ca`: the authority must have signed the certificate, whatever name it bears.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        // The name is checked last, so this error means that all else has passed.
        match self.0.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            Err(Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            other => other,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
