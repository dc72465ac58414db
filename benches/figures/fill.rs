//! Writes the rows that `enqueue` would, many times faster.

use anyhow::Result;

use crate::install::Install;

/// A backlog. Texts are SQL expressions, in which `n` counts from 1.
#[derive(Clone, Copy)]
pub struct Fill {
    pub count: u64,
    pub tenant: &'static str,
    pub destination: &'static str,
    pub message: &'static str,
    pub lane: &'static str,
    pub due_at: &'static str,
    pub recipients: &'static str,
}

pub const MAIL: &str =
    r#"'{"to": "ana' || n || '@example.com", "text": "Your order is on its way.", "subject": "Thanks"}'"#;

impl Fill {
    /// One tenant's webhooks for the destination `out`, all due.
    pub const fn of(count: u64) -> Self {
        let message = r#"'{"text": "Your order is on its way.", "order": ' || n || '}'"#;
        Self {
            count,
            tenant: "'acme'",
            destination: "'out'",
            message,
            lane: "null",
            due_at: "null",
            recipients: "null",
        }
    }

    pub async fn add_to(self, install: &Install) -> Result<()> {
        let Self { count, tenant, destination, message, lane, due_at, recipients } = self;
        let sql = format!(
            "set jit = off;
             with plan as (
                 select nextval('sendonce.ids') as id, ({tenant})::text as tenant, ({message})::text as message,
                        ({lane})::text as lane, ({due_at})::timestamptz as due_at
                 from generate_series(1, {count}) n
             ), entry as (
                 insert into sendonce.ledger (id, key, digest, destination_id, bulk, tenant, turn, slot, destination,
                                              message, lane, send_at)
                 select p.id, key, key, d.id, false, p.tenant, 'turn-' || p.id, 'reply', {destination}, message, lane, due_at
                 from plan p, lateral (select md5(p.id::text)::uuid as key offset 0) k,
                      lateral (select id from sendonce.destinations_for(p.tenant, {destination}) limit 1) d
                 returning *
             )
             insert into sendonce.queue (id, key, destination, size, bulk, tenant, txid, due_at, lane, place, recipients)
             select id, key, destination_id, octet_length(message), bulk, tenant,
                    case when send_at is null then (select sendonce.txid()) end, send_at,
                    case when lane is not null then sendonce.short_hash(tenant, lane) end,
                    case when send_at is null and lane is not null then id end, {recipients}
             from entry"
        );
        install.sql(&sql).await?;
        // Otherwise autovacuum and the checkpointer would do this during the measurement.
        install.sql("vacuum analyze sendonce.ledger, sendonce.queue").await?;
        install.as_superuser("checkpoint").await
    }
}
