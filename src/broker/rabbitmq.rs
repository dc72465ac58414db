//! RabbitMQ, with a queue for each kind, one for effects that ended badly, and one for the status.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use chrono::{DateTime, Utc};
use futures_util::stream::{self, FuturesUnordered, StreamExt};
use lapin::options::{BasicAckOptions, BasicPublishOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::tcp::OwnedTLSConfig;
use lapin::types::FieldTable;
use lapin::uri::{AMQPScheme, AMQPUri};
use lapin::{BasicProperties, Channel, Confirmation, Connection, ConnectionProperties, ErrorKind};
use secrecy::ExposeSecret;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::presence::{Identity, Presence};
use super::{DRAINED, Trip, queue};
use crate::config::{Amqp, Config};
use crate::effect::Hint;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Two missed beats end a connection, so a frozen peer is noticed in about ten seconds.
const HEARTBEAT_SECONDS: u16 = 5;
/// Deliveries are acknowledged on arrival. This is how many a frozen consumer can swallow.
const PREFETCH: u16 = 2;
const TRANSIENT: u8 = 1;
const PERSISTENT: u8 = 2;
const DEAD: &str = "dead";
const DEAD_LENGTH: i32 = 10_000;
const STATUS: &str = "status";
/// Once no relay leads, an empty queue says more than an old message would.
const STATUS_LIFETIME_MS: i32 = 60_000;

#[derive(Serialize, Deserialize)]
struct Body<Hints> {
    #[serde(default)]
    relay: String,
    #[serde(default = "Utc::now")]
    published_at: DateTime<Utc>,
    effects: Hints,
}

/// Where the broker is, and what its queues are called.
#[derive(Clone)]
pub struct RabbitMq {
    uri: AMQPUri,
    amqp: Amqp,
    kinds: Vec<&'static str>,
    presence: Option<Presence>,
}

impl RabbitMq {
    pub fn new(config: &Config, kinds: Vec<&'static str>) -> Result<Self> {
        let url = config.amqp_url()?.expose_secret();
        // The parser's own message may quote the URL.
        let uri = url.parse::<AMQPUri>().ok().filter(|_| !url.contains('#'));
        let mut uri = uri.context("bad SENDONCE_AMQP_URL: expected amqp://user:password@host:5672/%2f, with any # / ? or % in the password percent-encoded")?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        // A URL that ends in a bare slash asks for a virtual host with no name, which nobody means.
        if uri.vhost.is_empty() {
            uri.vhost = "/".into();
        }
        // lapin uses the process's provider, and rustls cannot choose one if an app links two. The app's choice stands.
        if uri.scheme == AMQPScheme::AMQPS {
            rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        } else {
            ensure!(config.amqp.ca.is_none(), "`amqp.ca` is set, but only an amqps:// SENDONCE_AMQP_URL uses TLS");
        }
        Ok(Self { uri, amqp: config.amqp.clone(), kinds, presence: None })
    }

    pub(super) fn set_identity(&mut self, identity: Identity) {
        self.presence = Some(Presence::new(self.amqp.clone(), identity));
    }

    pub async fn publisher(&self, name: &str) -> Result<Publisher> {
        let (connection, channel) = self.connect(name).await?;
        let _present = self.enter(&connection).await?;
        channel.confirm_select(Default::default()).await?;
        let (outbox, letters) = mpsc::channel(1024);
        let pump = AbortOnDropHandle::new(tokio::spawn(pump(channel, letters)));
        Ok(Publisher { name: name.into(), broker: self.clone(), connection, outbox, pump, _present })
    }

    /// Fails unless the broker takes a message. Only a connection that has published is told of an alarm.
    pub async fn check(&self, name: &str) -> Result<()> {
        let (connection, channel) = self.connect(name).await?;
        channel.confirm_select(Default::default()).await?;
        // No queue has this name, so the broker drops it.
        let probe = channel.basic_publish("".into(), "".into(), Default::default(), b"{}", Default::default());
        let confirm = tokio::time::timeout(Duration::from_secs(3), async { probe.await?.await }).await;
        ensure!(!connection.status().blocked(), "RabbitMQ is blocked by a memory or disk alarm");
        Ok(confirm.context("RabbitMQ did not confirm a message")?.map(drop)?)
    }

    pub async fn consume<Taken: Future<Output = ()>>(
        &self,
        name: &str,
        on_ready: impl FnOnce(),
        mut take: impl FnMut(Vec<Hint>, Trip) -> Taken,
    ) -> Result<Infallible> {
        let (connection, channel) = self.connect(name).await?;
        let _present = self.enter(&connection).await?;
        channel.basic_qos(PREFETCH, BasicQosOptions { global: false }).await?;
        let mut consumers = Vec::new();
        for kind in &self.kinds {
            let tag = format!("{name} {kind}").into();
            let consumer =
                channel.basic_consume(self.queue(kind).into(), tag, Default::default(), Default::default()).await?;
            // A consumer whose queue is deleted just ends.
            consumers.push(consumer.map(Some).chain(stream::iter([None])));
        }
        on_ready();
        let mut deliveries = stream::select_all(consumers);
        while let Some(Some(delivery)) = deliveries.next().await {
            let delivery = delivery.context("RabbitMQ")?;
            match serde_json::from_slice(&delivery.data) {
                Ok(Body { relay, published_at, effects }) => {
                    take(effects, Trip { system: Some("rabbitmq"), relay, published_at, received_at: Utc::now() }).await
                }
                Err(error) => tracing::warn!(
                    queue = %delivery.routing_key, bytes = delivery.data.len(), problem = ?error.classify(),
                    "dropped a broker message that is not a list of sendonce's keys"
                ),
            }
            delivery.ack(BasicAckOptions::default()).await.context("RabbitMQ")?;
        }
        bail!("RabbitMQ ended a consumer, as it does when a queue is deleted")
    }

    /// Connects, and declares the queues.
    async fn connect(&self, name: &str) -> Result<(Arc<Connection>, Channel)> {
        let connect = async {
            let properties = ConnectionProperties::default().with_connection_name(name.into());
            let tls = OwnedTLSConfig { cert_chain: self.amqp.ca.as_ref().map(|ca| ca.pem.clone()), identity: None };
            let runtime = lapin::runtime::default_runtime()?;
            let connection = Connection::connect_uri_with_config(self.uri.clone(), properties, tls, runtime).await?;
            let channel = connection.create_channel().await?;
            for kind in self.kinds.iter().chain([&DEAD, &STATUS]) {
                let limits: &[_] = match *kind {
                    DEAD => &[("x-max-length", DEAD_LENGTH)],
                    // A full queue drops its oldest message, so each new one replaces the last.
                    STATUS => &[("x-max-length", 1), ("x-message-ttl", STATUS_LIFETIME_MS)],
                    _ => &[],
                };
                queue::declare(&channel, &self.amqp, self.queue(kind), limits).await.with_context(|| {
                    format!(
                        "cannot declare `{}` as a {} queue (amqp.queue_type)",
                        self.queue(kind),
                        self.amqp.queue_type
                    )
                })?;
            }
            anyhow::Ok((Arc::new(connection), channel))
        };
        let connected =
            tokio::time::timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|_| Err(anyhow!("timed out")));
        connected
            .with_context(|| format!("cannot use RabbitMQ at {}:{}", self.uri.authority.host, self.uri.authority.port))
    }

    async fn enter(&self, connection: &Arc<Connection>) -> Result<Option<AbortOnDropHandle<Infallible>>> {
        let Some(presence) = &self.presence else { return Ok(None) };
        presence.enter(connection).await.map(Some)
    }

    fn queue(&self, kind: &str) -> String {
        format!("{}.{kind}", self.amqp.prefix)
    }
}

pub fn refused(error: &anyhow::Error) -> bool {
    match error.downcast_ref::<lapin::Error>().map(lapin::Error::kind) {
        Some(ErrorKind::ProtocolError(error)) => matches!(error.get_id(), 403 | 406 | 530),
        _ => false,
    }
}

/// Publishes from a task of its own.
pub struct Publisher {
    name: String,
    broker: RabbitMq,
    connection: Arc<Connection>,
    outbox: mpsc::Sender<Letters>,
    pump: AbortOnDropHandle<Result<()>>,
    _present: Option<AbortOnDropHandle<Infallible>>,
}

struct Letters {
    queue: String,
    bodies: Vec<Vec<u8>>,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Hint,
    /// A hint that may have been lost. It goes only if the queue has drained.
    HintAgain,
    /// For people or other programs to read.
    Notice,
}

impl Publisher {
    pub fn publish<'a>(&self, kind: &str, messages: impl Iterator<Item = &'a [Hint]>, again: bool) {
        let body = |effects| Body { relay: self.name.clone(), published_at: Utc::now(), effects };
        self.post(kind, messages.map(body), if again { Purpose::HintAgain } else { Purpose::Hint });
    }

    pub fn publish_dead<T: Serialize>(&self, endings: impl Iterator<Item = T>) {
        self.post(DEAD, endings, Purpose::Notice);
    }

    pub fn status_queue(&self) -> StatusQueue {
        StatusQueue { queue: self.broker.queue(STATUS), outbox: self.outbox.clone() }
    }

    pub async fn check(&mut self) -> Result<()> {
        if self.pump.is_finished() {
            (&mut self.pump).await?.context("RabbitMQ")?;
        }
        ensure!(self.connection.status().connected(), "lost the connection to RabbitMQ");
        Ok(())
    }

    pub fn is_blocked(&self) -> bool {
        self.connection.status().blocked()
    }

    fn post<T: Serialize>(&self, kind: &str, bodies: impl Iterator<Item = T>, purpose: Purpose) {
        let bodies: Vec<_> = bodies.filter_map(|body| serde_json::to_vec(&body).ok()).collect();
        if !bodies.is_empty() {
            // If there is no room, the hints stay unclaimed and are published again.
            self.outbox.try_send(Letters { queue: self.broker.queue(kind), bodies, purpose }).ok();
        }
    }
}

/// The queue whose one message is for people to read.
pub struct StatusQueue {
    queue: String,
    outbox: mpsc::Sender<Letters>,
}

impl StatusQueue {
    pub fn replace(&self, status: &impl Serialize) {
        let bodies = serde_json::to_vec_pretty(status).into_iter().collect();
        self.outbox.try_send(Letters { queue: self.queue.clone(), bodies, purpose: Purpose::Notice }).ok();
    }
}

async fn pump(channel: Channel, mut outbox: mpsc::Receiver<Letters>) -> Result<()> {
    let mut confirms = FuturesUnordered::new();
    loop {
        tokio::select! {
            Some(Letters { queue, bodies, purpose }) = outbox.recv() => {
                if purpose == Purpose::HintAgain && !is_drained(&channel, &queue).await? {
                    continue;
                }
                let options = BasicPublishOptions { mandatory: true, ..Default::default() };
                // Hints need not outlive the broker, since a relay that connects anew publishes them all again.
                let mode = if purpose == Purpose::Notice { PERSISTENT } else { TRANSIENT };
                let properties = BasicProperties::default().with_content_type("application/json".into()).with_delivery_mode(mode);
                let publish = |body| channel.basic_publish("".into(), queue.as_str().into(), options, body, properties.clone());
                confirms.extend(futures_util::future::try_join_all(bodies.iter().map(Vec::as_slice).map(publish)).await?);
            }
            Some(confirm) = confirms.next() => match confirm? {
                Confirmation::Ack(None) => {}
                // Connecting again declares the queue and publishes everything anew.
                Confirmation::Ack(Some(_)) => bail!("a queue has been deleted"),
                _ => tracing::warn!("RabbitMQ did not take a message; what stays unclaimed is published again"),
            },
            else => return Ok(()),
        }
    }
}

async fn is_drained(channel: &Channel, queue: &str) -> Result<bool> {
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    let queue = channel.queue_declare(queue.into(), passive, FieldTable::default()).await?;
    Ok(queue.message_count() <= DRAINED * queue.consumer_count())
}
