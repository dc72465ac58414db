-- What others report about a part after it has left.
create table sendonce.delivery_log (
    key uuid not null,
    at timestamptz not null,
    digest bigint not null,         -- of the key and the recipient or piece: tells a repeat, also after erasure
    tenant text collate "C" not null,
    status text not null,
    recipient text,
    part text,
    detail text,
    primary key (key, status, digest)
);

-- Addresses to which a tenant sends nothing.
create table sendonce.suppressed (
    tenant text collate "C" not null,
    digest bigint not null,         -- of the tenant and the address
    created_at timestamptz not null default now(),
    bulk_only boolean not null,
    key uuid,                       -- the effect that bounced or drew a complaint, until it is erased
    address text,                   -- null once erased
    reason text,
    primary key (tenant, digest)
);
create index suppressed_by_key on sendonce.suppressed (key) where key is not null;

-- Who each mail and chat message is for. Relays fill it behind `enqueue`, which so pays nothing.
create table sendonce.recipient_index (
    person bigint not null,         -- a digest of the address
    id bigint not null,
    tenant text collate "C" not null,
    primary key (person, tenant, id)
);

-- How far that has come. One row, made by the first relay.
create table sendonce.indexing (
    done bigint not null default 0,   -- every effect up to this id is in the index
    safe bigint not null default 0,   -- no effect up to this id can still appear
    drawn bigint not null default 0,  -- the next `safe`, once ...
    drawers text[] not null default '{}' -- ... these transactions have ended
);
create unique index indexing_has_one_row on sendonce.indexing ((true));

-- The signatures of recent callbacks, where the provider's signature does not cover the events.
create table sendonce.nonces (
    digest bigint primary key,
    at timestamptz not null default now()
);
create index nonces_by_age on sendonce.nonces (at);

-- How far a log or a mailbox's folder has been read.
create table sendonce.bookmarks (
    destination int not null,
    source text not null,
    volume bigint not null,         -- which file, or the folder's UIDVALIDITY
    place bigint not null,          -- a byte, or a UID
    primary key (destination, source)
);

-- Which worker reads a destination's mailbox.
create table sendonce.mailbox_leases (
    destination int primary key,
    reader bigint not null,
    ends_at timestamptz not null
);

-- The key of the tokens by which a bounce shows that it has seen the mail.
alter table sendonce.destinations add token_key uuid not null default gen_random_uuid();
