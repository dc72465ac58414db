-- The first release listed its migrations in a table. A view of the same name takes its place.
drop table if exists sendonce._migrations;
drop function if exists sendonce.sleep_lock() cascade;
alter table sendonce.destinations alter txid set default pg_current_xact_id()::text::bigint;

create unique index bookkeeping_has_one_row on sendonce.bookkeeping ((true));

-- A dead worker's row stays for a while, so that a worker which finds its row missing knows that commits were lost.
alter table sendonce.processes add reaped boolean not null default false;

-- What a relay or a worker keeps failing at, for `doctor`. The process rewrites its row each second while that lasts.
create table sendonce.faults (
    process text primary key,
    error text not null,
    seen_at timestamptz not null default now()
);

-- Which database these rows were written in. Its one row travels with a backup, and so tells a copy from the original.
create table sendonce.origin (
    singleton boolean primary key default true constraint only_one_row check (singleton),
    identity text not null,

    -- The latest time that the database turned out to be another.
    changed_to text,
    changed_at timestamptz,
    new_since timestamptz,          -- no copied row is later than this
    new_after bigint,               -- the transaction that brought this row, or made the database
    witnesses bigint[],             -- the workers that have found their latest claim here

    restored text,                  -- why commits may be lost; null once `sendonce restored` has run
    holding_after bigint            -- how far the queue has been gone through; null when that is done
);

-- Effects that wait for `sendonce restored`, with what they were waiting for before.
create table sendonce.holds (
    id bigint primary key,
    due_at timestamptz,
    deadline timestamptz,
    place bigint
);

alter table sendonce.runs add begun_in text; -- the database's identity

-- The first release had no `origin`. But it stored with each destination the transaction that wrote it, and after a
-- restore the row has been written by another.
insert into sendonce.origin (identity) select 'a dump'
where exists (select from sendonce.destinations where txid % (1::bigint << 32) <> xmin::text::bigint);

-- `restored` is now made of other steps.
drop function if exists sendonce.start_afresh(), sendonce.set_turns_aside(), sendonce.doubt(bigint[], boolean);
