-- The circuit breakers, and shared destinations that tenants may or may not replace.

alter table sendonce.destinations
    add refusals int not null default 0,                    -- since the last success
    add unanswered_tenants text[] not null default '{}',    -- a few whose sends got no answer since the last success
    add probe_delay float8,                                 -- seconds between probes; null unless everybody waits
    add gone boolean not null default false,                -- paused because the receiver asked, and not by a person
    add overridable boolean not null default false,         -- whether tenants' own may take this shared one's name
    add outranked boolean not null default false;           -- whether a shared one keeps this own one's name

-- The first ids of the blocks of the queue that hold a worker's claims; null if it has not said.
alter table sendonce.processes add blocks bigint[];

drop function if exists sendonce.claim(bigint, bigint, bigint, bigint[], int[], jsonb);
drop function if exists sendonce.judge(int, jsonb, boolean);
drop function if exists sendonce.mark_up(int[]);
drop function if exists sendonce.record(bigint, uuid, int, bigint, jsonb, jsonb);
drop function if exists sendonce.record_sent(bigint[], bigint[], jsonb, jsonb, int[]);

-- One tenant's circuit breaker at one destination. It has no row until one of its effects fails there.
create table sendonce.breakers (
    destination int not null,
    tenant text collate "C" not null,
    strikes int not null default 0,
    refusals int not null default 0,
    down_since timestamptz,         -- null while it is closed
    probe_delay float8,
    wait_until timestamptz,         -- the next probe
    error text,
    changed_at timestamptz not null default now(),
    txid bigint,                    -- the last change that the relay must hear of
    primary key (destination, tenant)
);
create index breakers_feed on sendonce.breakers (txid) where txid is not null;
create index breakers_waiting on sendonce.breakers (wait_until) where wait_until is not null;
