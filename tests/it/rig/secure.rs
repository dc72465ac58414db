//! A private authority, and TLS in front of a server that speaks in the clear.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig, crypto};
use tempfile::TempDir;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

/// All in PEM. Each but `ca` is a certificate and its key.
pub struct Certificates {
    pub ca: String,
    /// For 127.0.0.1, as a server or as a client.
    pub signed: String,
    /// Signed by nobody else.
    pub stranger: String,
}

pub static CERTIFICATES: LazyLock<Certificates> = LazyLock::new(|| {
    let folder = TempDir::new().unwrap();
    let read = |name: String| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let make = |name: &str, more: &str| {
        let new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2";
        let words = format!("{new} -subj /CN={name} -keyout {name}.key -out {name}.pem {more}");
        let made = std::process::Command::new("openssl").args(words.split_whitespace()).current_dir(&folder).output();
        assert!(made.as_ref().is_ok_and(|made| made.status.success()), "{made:?}");
        read(format!("{name}.pem")) + &read(format!("{name}.key"))
    };
    let leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE";
    make("ca", "");
    let signed = make("signed", &format!("{leaf} -CA ca.pem -CAkey ca.key"));
    Certificates { ca: read("ca.pem".into()), signed, stranger: make("stranger", leaf) }
});

pub struct Secure {
    /// The target's URL, with `https` and this server's port.
    pub url: String,
    connections: Arc<AtomicUsize>,
    _server: AbortOnDropHandle<()>,
}

impl Secure {
    pub async fn before(url: &str) -> Self {
        Self::start(url, false).await
    }

    /// Lets in only a client with a certificate from the authority.
    pub async fn mutual(url: &str) -> Self {
        Self::start(url, true).await
    }

    pub fn connections(&self) -> usize {
        self.connections.load(Relaxed)
    }

    async fn start(url: &str, is_mutual: bool) -> Self {
        let (target, acceptor) = (Url::parse(url).unwrap().port().unwrap(), acceptor(is_mutual));
        let (listener, connections) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<AtomicUsize>::default());
        let (url, count) = (format!("https://{}", listener.local_addr().unwrap()), connections.clone());
        let server = tokio::spawn(async move {
            let mut sessions = JoinSet::new();
            loop {
                let (client, acceptor) = (listener.accept().await.unwrap().0, acceptor.clone());
                count.fetch_add(1, Relaxed);
                sessions.spawn(async move {
                    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await
                });
            }
        });
        Self { url, connections, _server: AbortOnDropHandle::new(server) }
    }
}

fn acceptor(is_mutual: bool) -> TlsAcceptor {
    let provider = Arc::new(crypto::aws_lc_rs::default_provider());
    let certificate = |pem: &str| CertificateDer::from_pem_slice(pem.as_bytes()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(certificate(&CERTIFICATES.ca)).unwrap();
    let clients = match is_mutual {
        true => WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build().unwrap(),
        false => WebPkiClientVerifier::no_client_auth(),
    };
    let key = PrivateKeyDer::from_pem_slice(CERTIFICATES.signed.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let config =
        config.with_client_cert_verifier(clients).with_single_cert(vec![certificate(&CERTIFICATES.signed)], key);
    Arc::new(config.unwrap()).into()
}
