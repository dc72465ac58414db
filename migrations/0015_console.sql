-- The console's sessions and decisions, and what `status` needs in order to tell why a destination waits.

-- Who is signed in. Both columns are SHA-256 hashes, so a reader of this table can sign in as nobody.
create table sendonce.sessions (
    hash bytea primary key,
    token bytea not null,
    ends_at timestamptz not null
);
create index sessions_by_token on sendonce.sessions (token, ends_at);

-- An action on some effects, from the page that asks for confirmation to the page that shows the result.
create table sendonce.decisions (
    id uuid primary key default gen_random_uuid(),
    created_at timestamptz not null default now(),
    as_of timestamptz not null,     -- when the person saw the effects
    left_over int not null,         -- how many more matched than one decision takes
    tenant text collate "C" not null,
    action text not null,
    keys uuid[] not null,
    left_out jsonb not null,        -- {reason: how many}, for those that the action does not apply to
    results jsonb                   -- null until it has been carried out
);
create index decisions_by_tenant on sendonce.decisions (tenant, created_at);

alter table sendonce.census
    add blocked bigint not null default 0,  -- those that wait for another effect, a stream's text or `restored`
    add sending_since timestamptz,
    add failing_since timestamptz,          -- on the destination's clock
    add failing_id bigint;                  -- the newest that has had an error

-- `no_broker` or `broker_blocked`, if the fault lies there rather than with a statement.
alter table sendonce.faults add broker text;

-- What the dead queue is told beside key and state.
alter table sendonce.endings add details jsonb;

-- A tenant may end a pause of its own, but not an operator's.
alter table sendonce.destinations add paused_by_tenant boolean not null default false;
