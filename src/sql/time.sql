-- What time does to an effect: it comes due, expires, or loses its worker.

-- Ends a locked row whose deadline has passed, unless a pause has put that off.
create or replace function sendonce.expire(q sendonce.queue) returns text language plpgsql as $$
declare
    expires_at timestamptz := (select l.expires_at from sendonce.ledger l where l.tenant = q.tenant and l.id = q.id);
    d sendonce.destinations;
begin
    if expires_at <= now() then
        q.error := concat_ws('; last error: ', 'expired before it could be sent', q.error);
        return case when sendonce.reached_anyone(q.parts)
            then sendonce.settle(sendonce.abandon(q, q.error)) else sendonce.settle(q, 'expired') end;
    end if;

    select * into d from sendonce.destinations where id = q.destination;
    if sendonce.patience(q, d) <= '0' then
        return sendonce.settle(sendonce.abandon(q, concat_ws(': ', 'gave up', q.error)));
    end if;
    update sendonce.queue
    set deadline = least(expires_at,
        now() + greatest(sendonce.patience(q, d), case when d.paused_at is not null then interval '1 second' end))
    where id = q.id;
    return 'pending';
end $$;

-- Ends the claim on a locked row whose worker is gone.
create or replace function sendonce.conclude_unanswered(q sendonce.queue) returns text language sql as $$
    select sendonce.conclude(q, q.attempt, (
        select jsonb_agg(
            jsonb_build_object('part', part, 'outcome', 'unknown', 'reason', 'the worker died or froze while sending'))
        from jsonb_array_elements(coalesce(q.attempt -> 'parts', '[0]')) part))
$$;

-- The ids of what these workers have claimed. `worker` has no index, so each lease says in which blocks of 1,024 ids
-- to look. Only for a lease that does not say is the whole queue read.
create or replace function sendonce.claims_of(workers bigint[]) returns table (worker bigint, id bigint)
language sql stable as $$
    select p.id, q.id from sendonce.processes p, unnest(coalesce(p.blocks, '{null}')) first, lateral (
        select id from sendonce.queue
        where id between coalesce(first, 0) and coalesce(first + 1023, 9223372036854775807) and worker = p.id
        offset 0) q
    where p.id = any (workers)
$$;

-- Takes over from processes that were last seen before `cutoff`: whatever they had claimed may have been sent.
create or replace function sendonce.reap(cutoff timestamptz) returns table (key uuid, state text) language plpgsql as $$
declare
    gone bigint[];
    q sendonce.queue;
begin
    delete from sendonce.processes where role = 'relay' and seen_at < cutoff;
    delete from sendonce.processes where reaped and seen_at < cutoff - interval '7 days';
    -- From here on they can claim no more, and the next statement sees every claim that they made.
    with marked as (
        update sendonce.processes set dead = true
        where id = any (array(
            select id from sendonce.processes where seen_at < cutoff and not reaped for update skip locked))
        returning id
    )
    select array_agg(id) into gone from marked;
    if gone is null then
        return;
    end if;

    for q in
        select * from sendonce.queue
        where id = any (array(select c.id from sendonce.claims_of(gone) c limit 2000)) and worker = any (gone)
        for update skip locked
    loop
        key := q.key;
        -- One row that Postgres rejects must not keep the others claimed.
        begin
            state := sendonce.conclude_unanswered(q);
            return next;
        exception when data_exception or integrity_constraint_violation or program_limit_exceeded
            or raise_exception then
            raise warning 'sendonce: cannot take over effect %: %', q.key, sqlerrm;
        end;
    end loop;
    update sendonce.processes set reaped = true
    where id = any (gone) and id <> all (array(select c.worker from sendonce.claims_of(gone) c));
end $$;

-- Makes locked rows ready, and gives how many. They join their lanes in this order.
create or replace function sendonce.promote(rows tid[]) returns int language plpgsql as $$
begin
    -- `offset 0` draws the places in the order of `rows`, before the update takes them in any other.
    update sendonce.queue q set version = version + 1, due_at = null, txid = sendonce.txid(), place = due.place
    from (select r.address, coalesce(o.place, case when o.lane is not null then nextval('sendonce.ids') end) as place
          from unnest(rows) r (address),
               lateral (select lane, place from sendonce.queue where ctid = r.address offset 0) o
          offset 0) due
    where q.ctid = due.address;
    perform sendonce.wake() where found;
    return cardinality(rows);
end $$;

-- Makes ready what has come due, and ends what has expired. Gives how long until there is more.
create or replace function sendonce.advance() returns interval language plpgsql as $$
declare
    q sendonce.queue;
    progressed boolean := false;
    next_at timestamptz;
    promoted int;
begin
    -- Relays take turns, or a later batch could join its lanes before an earlier one.
    perform pg_advisory_xact_lock(sendonce.lock_key('advance'));
    for q in
        select * from sendonce.queue where deadline <= now() and claim is null order by deadline limit 200
        for update skip locked
    loop
        -- One row that Postgres rejects must not stop the clock for the others.
        begin
            perform sendonce.expire(q);
        exception when data_exception or integrity_constraint_violation or program_limit_exceeded
            or raise_exception then
            raise warning 'sendonce: cannot expire effect %: %', q.key, sqlerrm;
            continue;
        end;
        progressed := true;
    end loop;

    promoted := sendonce.promote(array(
        select ctid from sendonce.queue where due_at <= now() order by due_at, id limit 2000 for update skip locked));
    -- When a flood comes due, what is due after it does not wait for all of it. Only joining a lane must go in order.
    if promoted = 2000 then
        perform sendonce.promote(array(
            select ctid from (
                select ctid, lane, place from sendonce.queue
                where due_at <= now() and due_at > (
                    select due_at from sendonce.queue where due_at is not null order by due_at limit 1)
                order by due_at desc limit 200 for update skip locked) latest
            where lane is null or place is not null));
    end if;
    if promoted > 0 or progressed then
        return '0';
    end if;

    -- The relay asks again within a second. Looking further would read all that an open transaction has scheduled.
    next_at := now() + '1 second';
    next_at := least(next_at,
        (select due_at from sendonce.queue where due_at > now() and due_at < next_at order by due_at limit 1),
        (select deadline from sendonce.queue where deadline > now() and deadline < next_at order by deadline limit 1));
    return next_at - now();
end $$;

-- Removes the events of erased effects from some pages of the table, apart from what people did.
-- Gives how many, and the page to go on from. Events have no index by age, so the relay walks the table round.
create or replace function sendonce.erase_old_events(keep_for interval, inout page bigint, out erased int)
language plpgsql as $$
declare
    pages constant int := 100;
begin
    delete from sendonce.events where ctid = any (array(
        select e.ctid from sendonce.events e
        where e.ctid >= format('(%s,0)', page)::tid and e.ctid < format('(%s,0)', page + pages)::tid
          and e.at < now() - keep_for and e.actor is null
          and (select (select o.erased from sendonce.outcomes o where o.id = l.id)
               from sendonce.ledger l where l.key = e.key)
        for update skip locked));
    get diagnostics erased = row_count;
    page := page + pages;
    if page * current_setting('block_size')::int >= pg_relation_size('sendonce.events') then
        page := 0;
    end if;
end $$;
