-- Waking the relay when an effect becomes ready.

-- NOTIFY makes commits go one at a time, so notify only a relay that sleeps: it holds this lock while it does.
-- A transaction that gets the lock keeps the relay awake until it ends.
create or replace function sendonce.wake() returns boolean language sql
return pg_try_advisory_xact_lock_shared(sendonce.lock_key('sleep')) or pg_notify('sendonce', '') is not null;

-- What a row's `txid` becomes as it enters the queue: this transaction's, with the relay woken, unless the row must
-- wait.
create or replace function sendonce.ready(due_at timestamptz) returns bigint language sql
return case when due_at is null and sendonce.wake() then sendonce.txid() end;
