-- Erasing messages and turn data, when they are old or on request. Keys stay.

-- A receipt stays for ever, but its `body` is content: a provider's answer, or what a dry run would have sent.
create or replace function sendonce.without_body(receipt jsonb) returns jsonb language sql immutable
return case when jsonb_typeof(receipt) = 'object' then receipt - 'body' else receipt end;

-- Erases the messages of ended effects, whose outcomes the caller has locked. Parts are named by address, so they go
-- too.
create or replace function sendonce.erase(ids bigint[]) returns int language plpgsql as $$
declare
    o record;
begin
    for o in
        update sendonce.outcomes set erased = true, parts = null, receipt = sendonce.without_body(receipt)
        where id = any (ids) returning tenant, id, logged
    loop
        with entry as (
            update sendonce.ledger set message = null, pieces = null where tenant = o.tenant and id = o.id returning key
        )
        update sendonce.events set part = null, receipt = sendonce.without_body(receipt)
        where o.logged and key = (select key from entry) and (part is not null or receipt ? 'body');
    end loop;
    return cardinality(ids);
end $$;

-- One small batch of what has been kept long enough. Gives its size.
create or replace function sendonce.erase_old(keep_for interval) returns int language plpgsql as $$
begin
    return sendonce.erase_old_turns(keep_for) + sendonce.erase(
        array(select id from sendonce.outcomes where not erased and erase_at is null and state <> 'in_doubt'
              and finished_at <= now() - keep_for order by finished_at limit 500 for update skip locked)
        || array(select id from sendonce.outcomes where not erased and erase_at is not null and state <> 'in_doubt'
              and erase_at <= now() order by erase_at limit 500 for update skip locked));
end $$;

-- One small batch of turn data that has been kept long enough. Gives its size.
-- What was remembered goes after its turn's input, or by its own age if the turn was never begun.
create or replace function sendonce.erase_old_turns(keep_for interval) returns int
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    turns int := 0;
    memories int;
    old record;
begin
    for old in
        select r.tenant, r.turn from sendonce.runs r
        where r.state = 'finished' and r.input is not null and r.finished_at <= now() - keep_for
        order by r.finished_at limit 500 for update skip locked
    loop
        update sendonce.runs r set input = null where r.tenant = old.tenant and r.turn = old.turn;
        -- A renewal that is still open may hold the lease. The relay must not wait for it, and the row tells nothing.
        delete from sendonce.leases where ctid = (
            select ctid from sendonce.leases l where l.tenant = old.tenant and l.turn = old.turn
            for update skip locked);
        turns := turns + 1;
    end loop;

    delete from sendonce.memories where ctid = any (array(
        select m.ctid from sendonce.memories m
        where m.created_at <= now() - keep_for
          and (select r.input is not null from sendonce.runs r
              where r.tenant = m.tenant and r.turn = m.turn) is not true
        order by m.created_at limit 500 for update skip locked));
    get diagnostics memories = row_count;
    return turns + memories;
end $$;

-- Erases the input and the memories of one tenant's turns, and gives how many turns had an input.
-- Their names stay. An unfinished turn could not be run again, so it ends here.
create or replace function sendonce.erase_turns(tenant text) returns bigint language sql as $$
    select from sendonce.leases l where l.tenant = $1 for update;
    with erased as (
        update sendonce.runs r
        set input = null, token = null, state = 'finished', finished_at = coalesce(r.finished_at, now()),
            error = case when r.state = 'finished' then r.error else 'erased before it finished' end
        where r.tenant = $1 and r.input is not null returning r.turn
    ), released as (
        delete from sendonce.leases l where l.tenant = $1
    ), forgotten as (
        delete from sendonce.memories m where m.tenant = $1
    )
    select count(*) from erased;
$$;

-- Goes through a tenant's next thousand effects. Of those that are over, it also erases what retention leaves.
create or replace function sendonce.erase_tenant(
    tenant text, after bigint, out last bigint, out erased bigint, out in_doubt bigint, out unfinished bigint
)
language plpgsql set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    batch bigint[] := array(
        select l.id from sendonce.ledger l where l.tenant = tenant and l.id > after order by l.id limit 1000);
    ended bigint[] := array(
        select o.id from sendonce.outcomes o where o.id = any (batch) and o.state <> 'in_doubt' for update);
begin
    perform sendonce.erase(array(select o.id from sendonce.outcomes o where o.id = any (ended) and not o.erased));
    update sendonce.outcomes o set error = null where o.id = any (ended) and o.error is not null;
    update sendonce.ledger l set lane = null where l.tenant = tenant and l.id = any (ended) and l.lane is not null;
    update sendonce.events e set detail = null
    where e.key = any (array(select l.key from sendonce.ledger l where l.tenant = tenant and l.id = any (ended)))
      and e.detail is not null;

    last := batch[cardinality(batch)];
    erased := cardinality(ended);
    in_doubt := (select count(*) from sendonce.outcomes o where o.id = any (batch) and o.state || '' = 'in_doubt');
    unfinished := cardinality(batch) - erased - in_doubt;
end $$;
