-- Small helpers that the other files share.
--
-- The planner tricks that recur in these files:
-- * `set enable_seqscan = off` keeps a plan that was cached while a table was empty from reading all of it later.
--   `set jit = off` goes with it, because the penalty on a scan would make Postgres compile each statement.
-- * `offset 0` keeps a subquery from being merged into the query around it, and so fixes the order of the work.
-- * `column || ''` hides a column from its index, where the planner would prefer that index to a better one.
-- * `id = any (array(select ...))` finds the rows first, and then reaches each by its key, with no join to get wrong.

-- This transaction's id. The relay finds new work by it, because ids are not handed out in commit order.
create or replace function sendonce.txid() returns bigint language sql
return pg_current_xact_id()::text::bigint;

-- Cryptographic, so that no tenant can name a lane that collides with another's.
create or replace function sendonce.short_hash(first text, second text) returns bigint language sql stable
return ('x' || encode(
    sha256(convert_to(first, 'UTF8') || '\x00'::bytea || convert_to(second, 'UTF8')), 'hex'))::bit(64)::bigint;

create or replace function sendonce.refuse(problem text) returns void language plpgsql as $$
begin
    if problem is not null then
        raise invalid_parameter_value using message = 'sendonce: ' || problem;
    end if;
end $$;

create or replace function sendonce.check_id(name text, id text) returns text language sql immutable
return case when id is null or octet_length(id) not between 1 and 255 then name || ' takes 1 to 255 bytes' end;

-- `given` as a plain length of time, or null unless it is from nothing to `most`.
-- Months and days that cancel out would pass a comparison, and then overflow when they are added to a time.
create or replace function sendonce.span(given interval, most interval) returns interval language sql immutable
return case when extract(epoch from given) between 0 and extract(epoch from most)
    then make_interval(secs => extract(epoch from given)) end;

-- Stops a relay or a worker that was built for another schema. Its sessions say which that is.
create or replace function sendonce.ensure_schema() returns void language plpgsql stable as $$
begin
    if current_setting('sendonce.schema', true) is distinct from sendonce.schema_version() then
        raise sqlstate 'SO002' using message = 'the schema has been upgraded to ' || sendonce.schema_version();
    end if;
end $$;
