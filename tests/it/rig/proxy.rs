//! A TCP proxy that a test can cut or stall.

use std::net::SocketAddr;
use std::sync::Mutex;

use tokio::io::{self, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;
use url::Url;

pub struct Proxy {
    /// The target's URL, with the proxy's port.
    pub url: String,
    link: watch::Sender<Link>,
    _server: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Link {
    port: u16,
    /// Counted, so that a cut closes connections even if it is mended at once.
    cuts: usize,
    down: bool,
    requests_stalled: bool,
    replies_stalled: bool,
    trap: Mutex<Option<&'static str>>,
}

impl Proxy {
    /// Forwards to the port of a URL on loopback, such as `rig.url("owner")` or `rig.servers.amqp`.
    pub async fn to(url: &str) -> Self {
        let mut url = Url::parse(url).unwrap();
        let port = url.port().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        let (link, watched) = watch::channel(Link { port, ..Link::default() });
        Self { url: url.into(), link, _server: AbortOnDropHandle::new(tokio::spawn(serve(listener, watched))) }
    }

    /// Forwards new connections to the port of another URL, as an address does after a failover.
    pub fn retarget(&self, url: &str) {
        self.link.send_modify(|link| link.port = Url::parse(url).unwrap().port().unwrap());
    }

    /// Closes every connection, and each new one until [`Self::mend`].
    pub fn cut(&self) {
        self.link.send_modify(|link| (link.cuts, link.down) = (link.cuts + 1, true));
    }

    /// Closes the first connection that carries `text`, before it is passed on.
    pub fn cut_at(&self, text: &'static str) {
        *self.link.borrow().trap.lock().unwrap() = Some(text);
    }

    pub fn awaits_its_cut(&self) -> bool {
        self.link.borrow().trap.lock().unwrap().is_some()
    }

    /// Holds back all bytes, as a silent network does.
    pub fn stall(&self) {
        self.link.send_modify(|link| (link.requests_stalled, link.replies_stalled) = (true, true));
    }

    /// Holds back only the server's bytes: it acts, and the client never hears so.
    pub fn stall_replies(&self) {
        self.link.send_modify(|link| link.replies_stalled = true);
    }

    /// Forwards again, starting with what was held back.
    pub fn mend(&self) {
        self.link.send_modify(|link| *link = Link { port: link.port, cuts: link.cuts, ..Link::default() });
    }
}

async fn serve(listener: TcpListener, link: watch::Receiver<Link>) {
    let mut connections = JoinSet::new();
    loop {
        let client = listener.accept().await.unwrap().0;
        let (target, cuts) = (SocketAddr::from(([127, 0, 0, 1], link.borrow().port)), link.borrow().cuts);
        connections.spawn(forward(client, target, link.clone(), cuts));
    }
}

async fn forward(
    mut client: TcpStream,
    target: SocketAddr,
    link: watch::Receiver<Link>,
    cuts: usize,
) -> io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let ((from_client, to_client), (from_server, to_server)) = (client.split(), server.split());
    let requests = pump(from_client, to_server, link.clone(), |link| link.requests_stalled);
    let replies = pump(from_server, to_client, link.clone(), |link| link.replies_stalled);
    let mut link = link;
    tokio::select! {
        biased;
        _ = link.wait_for(|link| link.down || link.cuts != cuts) => Ok(()),
        ended = async { tokio::try_join!(requests, replies) } => ended.map(drop),
    }
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut link: watch::Receiver<Link>,
    stalled: fn(&Link) -> bool,
) -> io::Result<()> {
    let mut buffer = vec![0; 65_536];
    loop {
        let read = from.read(&mut buffer).await;
        link.wait_for(|link| !stalled(link)).await.map_err(io::Error::other)?;
        let bytes = &buffer[..read?];
        let is_carried = |text: &mut &str| String::from_utf8_lossy(bytes).contains(*text);
        if link.borrow().trap.lock().unwrap().take_if(is_carried).is_some() {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        match bytes {
            [] => return to.shutdown().await,
            _ => to.write_all(bytes).await?,
        }
    }
}
