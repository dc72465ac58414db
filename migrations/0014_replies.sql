-- Effects that wait for others, and streamed replies. Any other effect leaves all of this empty.

alter table sendonce.ledger
    add after text collate "C",
    add instead_of text collate "C",
    add draft boolean;              -- a stream whose final text has yet to be enqueued

alter table sendonce.queue
    add blocked boolean,            -- whether it waits for its dependencies; null if it has none
    add waits_for uuid,
    add draft boolean;              -- it shows a stream's drafts, and is blocked while it has none to show

alter table sendonce.destinations add edits boolean not null default false, add draft_rate float8;
-- Tenants' own destinations are not registered anew. An `update` would fire a trigger that cannot run just now.
alter table sendonce.destinations
    alter edits type boolean using kind in ('telegram', 'slack', 'discord', 'matrix'),
    alter draft_rate type float8 using case when kind = 'slack' then 25 / 60.0 end;

create table sendonce.dependencies (
    id bigint not null,
    awaited bigint not null,
    -- The argument or field that names the other effect. `previous` is an earlier change of the same message, and
    -- `draft` the stream whose message a final text takes over.
    role text not null constraint known_role
        check (role in ('after', 'instead_of', 'reply_to', 'thread', 'edit', 'delete', 'previous', 'draft')),
    met boolean not null default false, -- or given up, since the effect has ended
    failed_on int,                  -- the version of the other effect whose ending made this one fail
    unapproved boolean,             -- whether it still awaited approval then
    began bigint,                   -- for `edit` and `delete`: orders the changes of one message as they were let go
    parts jsonb,                    -- for `draft`: what the stream had posted
    primary key (id, role, awaited)
);
create index dependencies_unmet on sendonce.dependencies (awaited, id) where not met;
create index dependencies_begun on sendonce.dependencies (awaited, began) where began is not null;

-- What a relay must review. Anybody adds rows, and only the reviewer deletes them, so nobody waits for anybody.
create table sendonce.reviews (
    at timestamptz not null default clock_timestamp(),
    txid bigint not null default pg_current_xact_id()::text::bigint,
    id bigint not null,
    moved boolean not null,         -- whether this is about the effects that wait for `id`, rather than about itself
    tenant text collate "C" not null
) with (vacuum_truncate = false, autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000);
create index reviews_feed on sendonce.reviews (txid);
create index reviews_due on sendonce.reviews (at);
create index reviews_by_tenant on sendonce.reviews (tenant, at, id);

-- Open streams. After the first draft only relays and workers write here, and only apps write `drafts`.
create table sendonce.streams (
    id bigint primary key,
    key uuid not null unique,
    destination int not null,
    resting boolean not null default false,
    opened_at timestamptz not null default clock_timestamp(),
    released_at timestamptz,        -- when it was last let go to show a later draft
    shown timestamptz,              -- the `written_at` of the draft last let go; `infinity` once it has stopped
    tenant text collate "C" not null
) with (fillfactor = 50, vacuum_truncate = false);
create index streams_by_tenant on sendonce.streams (tenant);

-- Each stream's latest text. It is unlogged, so a draft waits for no disk; a crash of Postgres loses one that the next
-- replaces. A row is rewritten many times a second, in place and uncompressed while it fits on its page.
create unlogged table sendonce.drafts (
    key uuid primary key,
    written_at timestamptz not null,
    content jsonb not null
) with (fillfactor = 20, toast_tuple_target = 8160, vacuum_truncate = false);
