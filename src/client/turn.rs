//! A turn that keeps its own lease alive.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::value::to_raw_value;
use sqlx::{PgPool, PgTransaction};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::turns::{self, Limits, Recovered};
use super::{Effect, Error, IntoMessage, Result, begin};

/// How soon a renewal that failed is tried again, at most.
const RETRY: Duration = Duration::from_secs(1);
/// Longer than a healthy wait for a connection, and shorter than TCP's for a server that has vanished.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(10);

/// A turn that this process holds. A task renews its lease until it is finished or dropped.
///
/// Dropping it is like a crash: the lease runs out, and [`Turn::recover`] hands the turn to the next run.
/// Renewals borrow a connection for a moment, so keep the pool larger than the number of open transactions.
///
/// ```
/// # include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/install.rs"));
/// # async fn ask_model(question: &str) -> anyhow::Result<String> { Ok(format!("{question} Yes.")) }
/// use sendonce::{Mail, Turn};
/// use std::time::Duration;
///
/// async fn answer(turn: Turn) -> anyhow::Result<()> {
///     let question: String = turn.input()?;
///     let text = turn.step("answer", ask_model(&question)).await?;
///
///     let mut transaction = turn.transaction().await?;
///     let mail = Mail::new("Your question").to("ana@example.com").text(text);
///     sendonce::enqueue(&mut *transaction, &turn.effect("reply", "mail", mail)).await?;
///     Ok(turn.finish(transaction).await?)
/// }
///
/// # fn main() { with_install(async |pool, _| {
/// // When a request comes in. `None` means that it is a repeat.
/// if let Some(turn) = Turn::begin(&pool, "acme", "turn-42", "Is it shipped?", Duration::from_secs(30)).await? {
///     answer(turn).await?;
/// }
///
/// // Every few seconds, in any process.
/// for turn in Turn::recover(&pool, 10).await? {
///     tokio::spawn(answer(turn));
/// }
/// # let sent = "select message ->> 'text' from sendonce.all_effects";
/// # assert_eq!(sqlx::query_scalar::<_, String>(sent).fetch_all(&pool).await?, ["Is it shipped? Yes."]);
/// # Ok(()) }) }
/// ```
#[derive(Debug)]
#[must_use = "a turn that is dropped is run again by `recover`"]
pub struct Turn {
    pool: PgPool,
    run: Recovered,
    /// Closed when the renewals end.
    held: watch::Receiver<()>,
    _renewals: JoinSet<()>,
}

impl Turn {
    /// Begins a turn and commits that. `None` if it is already running, finished or set aside.
    ///
    /// `input` is whatever another process would need to run it. `limits` is a [`Limits`], or just the lease: how long
    /// a crash goes unnoticed.
    pub async fn begin(
        pool: &PgPool,
        tenant: &str,
        turn: &str,
        input: impl Serialize,
        limits: impl Into<Limits>,
    ) -> Result<Option<Self>> {
        let (input, limits) = (to_raw_value(&input)?, limits.into());
        let mut transaction = begin(pool, tenant).await?;
        let Some(token) = turns::begin(&mut *transaction, turn, &input, limits).await?.token else {
            // It may just have been set aside.
            transaction.commit().await?;
            return Ok(None);
        };
        let attempt = sqlx::query_scalar("select attempt from sendonce.turns where turn = $1").bind(turn);
        let attempt = attempt.fetch_one(&mut *transaction).await?;
        transaction.commit().await?;
        let run = Recovered { tenant: tenant.into(), turn: turn.into(), input, token, attempt };
        Ok(Some(Self::hold(pool, run, limits.lease / 3)))
    }

    /// Takes over up to `max` turns of any tenant whose leases ran out. The role needs `sendonce grant --recover`.
    pub async fn recover(pool: &PgPool, max: i32) -> Result<Vec<Self>> {
        Self::recover_in(pool, pool.begin().await?, max).await
    }

    /// The same for one tenant, which any role may do.
    pub async fn recover_tenant(pool: &PgPool, tenant: &str, max: i32) -> Result<Vec<Self>> {
        Self::recover_in(pool, begin(pool, tenant).await?, max).await
    }

    async fn recover_in(pool: &PgPool, mut transaction: PgTransaction<'_>, max: i32) -> Result<Vec<Self>> {
        let runs = turns::recover(&mut *transaction, max).await?;
        transaction.commit().await?;
        // The first renewal tells how long the lease is.
        Ok(runs.into_iter().map(|run| Self::hold(pool, run, Duration::ZERO)).collect())
    }

    fn hold(pool: &PgPool, run: Recovered, first_renewal: Duration) -> Self {
        let (holding, held) = watch::channel(());
        let lease = Lease { pool: pool.clone(), tenant: run.tenant.clone(), turn: run.turn.clone(), token: run.token };
        let mut renewals = JoinSet::new();
        renewals.spawn(async move {
            lease.keep(first_renewal).await;
            drop(holding);
        });
        Self { pool: pool.clone(), run, held, _renewals: renewals }
    }

    /// Whose turn it is.
    pub fn tenant(&self) -> &str {
        &self.run.tenant
    }

    /// The turn's name.
    pub fn name(&self) -> &str {
        &self.run.turn
    }

    /// Which run this is. The first is 1.
    pub fn attempt(&self) -> i32 {
        self.run.attempt
    }

    /// What the turn was begun with.
    pub fn input<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(serde_json::from_str(self.run.input.get())?)
    }

    /// An effect of this turn, to [`enqueue`](super::enqueue).
    pub fn effect(&self, slot: impl Into<String>, destination: impl Into<String>, message: impl IntoMessage) -> Effect {
        Effect::new(self.name(), slot, destination, message).tenant(self.tenant())
    }

    /// Gives what an earlier run remembered under `name`. Failing that, awaits `work` and remembers its result.
    ///
    /// Should two runs both do the work, both go on with the result that was committed first.
    pub async fn step<T, E>(&self, name: &str, work: impl Future<Output = Result<T, E>>) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<Error>,
    {
        match self.recall(name).await? {
            Some(value) => Ok(value),
            None => {
                let value = work.await?;
                Ok(self.remember(name, value).await?)
            }
        }
    }

    /// Commits a value under `name` unless there is one, and gives the one that stands.
    pub async fn remember<T: Serialize + DeserializeOwned>(&self, name: &str, value: T) -> Result<T> {
        let mut transaction = self.transaction().await?;
        let first = turns::remember(&mut *transaction, self.name(), name, value).await?;
        transaction.commit().await?;
        Ok(serde_json::from_str(first.get())?)
    }

    /// Reads what any run of this turn remembered.
    pub async fn recall<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let mut transaction = self.transaction().await?;
        let value = turns::recall(&mut *transaction, self.name(), name).await?;
        transaction.commit().await?;
        Ok(value.map(|value| serde_json::from_str(value.get())).transpose()?)
    }

    /// Begins a transaction for the turn's tenant. End it with [`finish`](Self::finish) or [`commit`](Self::commit).
    pub async fn transaction(&self) -> Result<PgTransaction<'static>> {
        begin(&self.pool, self.tenant()).await
    }

    /// Commits in mid-turn. Fails with [`Error::Stale`] and rolls back if this run was superseded.
    pub async fn commit(&self, mut transaction: PgTransaction<'_>) -> Result<()> {
        turns::renew(&mut *transaction, self.name(), self.run.token).await?;
        Ok(transaction.commit().await?)
    }

    /// Ends the turn and commits. Fails with [`Error::Stale`] and rolls back if this run was superseded.
    pub async fn finish(self, mut transaction: PgTransaction<'_>) -> Result<()> {
        turns::finish(&mut *transaction, self.name(), self.run.token).await?;
        Ok(transaction.commit().await?)
    }

    /// Returns once a renewal finds that this run was superseded. Select on it to stop costly work early.
    pub async fn lost(&self) {
        self.held.clone().changed().await.ok();
    }
}

struct Lease {
    pool: PgPool,
    tenant: String,
    turn: String,
    token: Uuid,
}

impl Lease {
    /// Renews after each third of the lease, until the token is stale.
    async fn keep(&self, mut wait: Duration) {
        while !self.pool.is_closed() {
            sleep(wait).await;
            let timed_out = Error::Database(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()));
            match timeout(RENEWAL_TIMEOUT, self.renew()).await.unwrap_or(Err(timed_out)) {
                Ok(left) => wait = left / 3,
                Err(Error::Stale(_)) => return,
                Err(error) => {
                    tracing::warn!(tenant = self.tenant, turn = self.turn, %error, "cannot renew a turn's lease");
                    wait = if wait.is_zero() { RETRY } else { wait.min(RETRY) };
                }
            }
        }
    }

    /// Gives the time left, by the database's clock alone.
    async fn renew(&self) -> Result<Duration> {
        let mut transaction = begin(&self.pool, &self.tenant).await?;
        let statement =
            sqlx::query_scalar("select extract(epoch from sendonce.renew_turn($1, $2) - clock_timestamp())::float8");
        let seconds: f64 = statement.bind(&self.turn).bind(self.token).fetch_one(&mut *transaction).await?;
        transaction.commit().await?;
        Ok(Duration::from_secs_f64(seconds.max(0.01)))
    }
}
