//! Reads the destinations' mailboxes. Each has a task of its own, and one worker at a time reads it.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use sqlx::PgPool;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use crate::db::bookmarks::{self, Candidate};
use crate::db::chores::random_id;
use crate::db::deliveries::{self, Batch};
use crate::evidence::mailbox::{Mailbox, Reader};
use crate::kinds::{Destination, Own};

const POLL: Duration = Duration::from_secs(3);
/// Two readers at once would only repeat each other.
const LEASE: Duration = Duration::from_secs(10);
/// Servers lock an account whose login keeps failing.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

/// Keeps a task running for each mailbox, as destinations come, change and go. `own` is `None` without a secret key.
pub async fn read_all(pool: PgPool, shared: Vec<Destination>, own: Option<Own>) -> Infallible {
    let shared: Vec<_> = shared.into_iter().filter(|it| it.sender.mailbox().is_some()).map(Arc::new).collect();
    if shared.is_empty() && own.is_none() {
        return std::future::pending().await;
    }
    let mut tasks = HashMap::new();
    loop {
        // The worker reports a database that is away.
        if let Ok(candidates) = bookmarks::candidates(&pool).await {
            let mut earlier = std::mem::take(&mut tasks);
            for candidate in candidates {
                let task = match earlier.remove(&candidate) {
                    Some(task) => task,
                    None => {
                        let Ok(destination) = open(&pool, &shared, own.as_ref(), &candidate).await else { continue };
                        destination
                            .map(|it| AbortOnDropHandle::new(tokio::spawn(read(pool.clone(), candidate.clone(), it))))
                    }
                };
                tasks.insert(candidate, task);
            }
        }
        sleep(POLL).await;
    }
}

async fn open(
    pool: &PgPool,
    shared: &[Arc<Destination>],
    own: Option<&Own>,
    it: &Candidate,
) -> Result<Option<Arc<Destination>>> {
    let Some(tenant) = &it.tenant else { return Ok(shared.iter().find(|one| one.name == it.name).cloned()) };
    let sealed = deliveries::sealed(pool, tenant, &it.name).await?;
    // Settings that do not open break the destination, and are reported there.
    Ok(sealed.and_then(|sealed| own?.open(tenant, &it.name, &sealed).ok()).map(Arc::new))
}

async fn read(pool: PgPool, candidate: Candidate, destination: Arc<Destination>) {
    let Some(mailbox) = destination.sender.mailbox() else { return };
    mailbox.set_token_key(candidate.token_key);
    let mut pause = POLL;
    loop {
        let Err(error) = read_while_leased(&pool, &candidate, mailbox, &mut pause).await;
        tracing::warn!(destination = candidate.name, tenant = candidate.tenant, "cannot read the mailbox: {error:#}");
        sleep(pause).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

async fn read_while_leased(
    pool: &PgPool,
    of: &Candidate,
    mailbox: &Mailbox,
    pause: &mut Duration,
) -> Result<Infallible> {
    let (me, mut connection) = (random_id(), None);
    loop {
        let mut has_more = false;
        if bookmarks::lease(pool, of.id, me, LEASE).await? {
            let reader = match &mut connection {
                Some(reader) => reader,
                none => none.insert(mailbox.connect().await?),
            };
            has_more = read_some(pool, of, reader).await?;
            *pause = POLL;
        } else {
            connection = None;
        }
        if !has_more {
            sleep(POLL).await;
        }
    }
}

/// Reads some mails of each folder. Gives whether there may be more at once.
async fn read_some(pool: &PgPool, of: &Candidate, reader: &mut Reader<'_>) -> Result<bool> {
    let mut has_more = false;
    for folder in reader.folders.clone() {
        let bookmark = bookmarks::get(pool, of.id, &folder.source).await?;
        let read = reader.read(&folder, bookmark).await.with_context(|| format!("in {}", folder.name))?;
        let Some((deliveries, bookmark)) = read else { continue };
        let mut batch =
            [Batch { owner: of.tenant.clone(), destination: of.name.clone(), deliveries, ..Batch::default() }];
        deliveries::take(pool, &mut batch).await?;
        // Mails about an effect that was locked are read again.
        if batch[0].deliveries.is_empty() {
            bookmarks::set(pool, of.id, &folder.source, bookmark).await?;
            has_more = true;
        }
    }
    Ok(has_more)
}
