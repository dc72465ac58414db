//! River as a contestant, tuned for throughput, with no barrier and no unique keys. See benches/figures/contestant.rs.

use std::env;

use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper::{Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use lettre::message::Mailbox;
use lettre::transport::smtp::PoolConfig;
use lettre::{AsyncSmtpTransport, AsyncTransport, Message, Tokio1Executor};
use riverqueue::sqlx::postgres::PgPoolOptions;
use riverqueue::sqlx::{self, PgPool};
use riverqueue::{BoxError, Job, QueueConfig, WorkOutcome, Workers};
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

type Result<T = ()> = std::result::Result<T, BoxError>;

/// River is fastest when it holds this many jobs for each send in flight.
const AHEAD: usize = 8;

/// River has no SQL function. Its worker polls every millisecond here, so commits need not notify it.
const ENQUEUE: &str = "
    create function bench_enqueue(n bigint, token text, body text) returns void language plpgsql as $$
    begin
        insert into river_job (kind, args, max_attempts)
        values ('effect', jsonb_build_object('token', token, 'text', body), 25);
    end $$;
    create function bench_enqueue_many(batch bench_effect[]) returns void language sql as $$
        insert into river_job (kind, args, max_attempts)
        select 'effect', jsonb_build_object('token', token, 'text', body), 25 from unnest(batch)
    $$";

#[derive(Deserialize, Serialize, riverqueue::JobArgs)]
#[river(kind = "effect")]
struct Effect {
    token: String,
    text: String,
}

enum Transport {
    Http { client: Box<Client<HttpsConnector<HttpConnector>, Full<Bytes>>>, url: Uri },
    Mail { smtp: AsyncSmtpTransport<Tokio1Executor>, from: Mailbox, to: Mailbox },
}

impl Transport {
    #[allow(deprecated, reason = "ring builds in seconds, and key exchange is not timed")]
    fn to(url: Uri, concurrency: usize) -> Result<Self> {
        if url.scheme_str() == Some("smtp") {
            let smtp = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous("127.0.0.1")
                .port(url.port_u16().ok_or("RECEIVER_URL has no port")?)
                .pool_config(PoolConfig::new().max_size(2 * concurrency as u32))
                .build();
            return Ok(Self::Mail { smtp, from: "app@example.com".parse()?, to: "user@example.com".parse()? });
        }
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let tls =
            HttpsConnectorBuilder::new().with_provider_and_native_roots(rustls::crypto::ring::default_provider())?;
        let client =
            Client::builder(TokioExecutor::new()).build(tls.https_or_http().enable_http1().wrap_connector(tcp));
        Ok(Self::Http { client: client.into(), url })
    }

    async fn send(&self, effect: Effect) -> Result {
        match self {
            Self::Http { client, url } => {
                let request = Request::post(url).header("content-type", "application/json");
                let reply = client.request(request.body(serde_json::to_vec(&effect)?.into())?).await?;
                reply.into_body().collect().await?;
            }
            Self::Mail { smtp, from, to } => {
                let mail = Message::builder().from(from.clone()).to(to.clone()).subject(effect.token);
                smtp.send(mail.body(effect.text)?).await?;
            }
        }
        Ok(())
    }
}

async fn work(pool: PgPool) -> Result {
    let concurrency = env::var("CONCURRENCY")?.parse()?;
    let transport: &_ = Box::leak(Box::new(Transport::to(env::var("RECEIVER_URL")?.parse()?, concurrency)?));
    let slots: &_ = Box::leak(Box::new(Semaphore::new(concurrency)));
    let mut workers = Workers::new();
    workers.add_fn(move |_, job: Job<Effect>| async move {
        let _slot = slots.acquire().await?;
        transport.send(job.args).await.map(|()| WorkOutcome::Complete)
    })?;
    let queue = QueueConfig::new(riverqueue::QUEUE_NUM_WORKERS_MAX.min(AHEAD * concurrency))
        .with_fetch_cooldown(riverqueue::FETCH_COOLDOWN_MIN)
        .with_fetch_poll_interval(riverqueue::FETCH_POLL_INTERVAL_MIN);
    let client = riverqueue::Client::builder(pool).workers(workers).queue("default", queue).build()?;
    Ok(client.start()?.wait().await?)
}

#[tokio::main]
async fn main() -> Result {
    let pool = PgPoolOptions::new().max_connections(50).test_before_acquire(false);
    let pool = pool.connect(&env::var("DATABASE_URL")?).await?;
    match env::args().nth(1).as_deref() {
        Some("setup") => {
            riverqueue::migrate::PostgresMigrator::new(pool.clone()).migrate_up().await?;
            Ok(sqlx::raw_sql(ENQUEUE).execute(&pool).await.map(drop)?)
        }
        Some("work") => work(pool).await,
        _ => Err("usage: river-peer setup|work".into()),
    }
}
