-- The circuit breakers, which decide whose fault a failure is, and so who waits.
--
-- Each tenant has a breaker at each destination. While it is open that tenant's effects wait, and one at a time goes
-- as a probe. The destination has a breaker too, which makes everybody wait. That one opens only on what no message
-- can cause, or when several tenants' sends get no answer. Other failures only make the destination show as down.

-- Whether a tenant serves a wait that the receiver asked for. Sends that were in flight neither end nor shorten it.
create or replace function sendonce.is_told_to_wait(b sendonce.breakers, at timestamptz) returns boolean
language sql immutable return (b.probe_delay is null and b.wait_until > at) is true;

-- Both breakers after one attempt that sent nothing. It is pure, and is told the time.
--
-- `signal` is the worker's `Signal`. `is_first` says that the effect has not failed before: if it has, the fault may
-- be its own, and it counts no more.
create or replace function sendonce.next_breakers(
    inout d sendonce.destinations, inout b sendonce.breakers, signal text, is_first boolean, reason text, at timestamptz
) language plpgsql immutable as $$
declare
    -- A breaker opens at 100 strikes: after 50 refusals, 20 effects that failed for now, 5 without an answer, or one
    -- whose login was denied.
    weight int := case when signal = 'refused' then 2 when not is_first then 0
                       when signal = 'denied' then 100
                       when signal = 'unanswered' then 20 when signal = 'failed' then 5 else 0 end;
    stops_everybody boolean := signal = 'broken';
begin
    -- An answer of any sort shows that the destination can be reached.
    if signal in ('answered', 'refused', 'denied', 'failed') and d.probe_delay is not null then
        d.probe_delay := null;
        d.wait_until := null;
    end if;

    if weight > 0 then
        -- A tenant that is already held says nothing new about the destination.
        if b.down_since is null then
            d.strikes := least(d.strikes + weight, 100);
            if signal = 'unanswered' then
                d.unanswered_tenants := (b.tenant || array_remove(d.unanswered_tenants, b.tenant))[:3];
                stops_everybody := d.strikes = 100 and cardinality(d.unanswered_tenants) = 3;
            end if;
        end if;
        if signal = 'refused' and b.refusals < 50 then
            d.refusals := least(d.refusals + 1, 50);
            b.refusals := b.refusals + 1;
        end if;

        -- Where nothing has worked for anybody, three failures are enough to hold one more tenant.
        b.strikes := least(b.strikes + greatest(weight, case when d.down_since is not null then 34 end), 100);
        b.error := case when sendonce.is_told_to_wait(b, at) then b.error else reason end;
        if b.strikes = 100 and (is_first or b.down_since is null) and not sendonce.is_told_to_wait(b, at) then
            b.down_since := coalesce(b.down_since, at);
            -- A probe that ends in doubt costs an effect, so those become rare.
            b.probe_delay := sendonce.next_delay(b.probe_delay, b.wait_until <= at,
                case when signal = 'unanswered' and not d.recovers then 600 else 15 end);
            b.wait_until := at + make_interval(secs => b.probe_delay);
        end if;
    end if;

    if stops_everybody then
        d.probe_delay := sendonce.next_delay(d.probe_delay, d.wait_until <= at, 15);
        d.wait_until := greatest(d.wait_until, at + make_interval(secs => d.probe_delay));
    end if;
    d.down_since := case when d.strikes = 100 or d.probe_delay is not null then coalesce(d.down_since, at) end;
    d.error := case when d.gone then d.error
                    when stops_everybody or weight > 0 then reason
                    when d.strikes > 0 or d.refusals > 0 or d.wait_until is not null then d.error end;
end $$;

-- Seconds until the next probe. They grow with each probe that fails, but not with the sends that were in flight.
create or replace function sendonce.next_delay(delay float8, was_probe boolean, longest float8) returns float8
language sql immutable
return least(coalesce(delay * case when was_probe then 1.5 else 1 end, 0.6), longest);

-- Closes the breakers of these destinations and tenants, which are pairs that have just had a success.
-- It waits for no lock, since the next success will do as well.
create or replace function sendonce.mark_up(ids int[], tenants text[]) returns void language plpgsql as $$
begin
    -- A wait that the provider asked for stays, and so does the reason why it is gone.
    update sendonce.destinations
    set strikes = 0, refusals = 0, unanswered_tenants = '{}', down_since = null, probe_delay = null,
        wait_until = case when probe_delay is null and wait_until > now() then wait_until end,
        error = case when probe_delay is null and wait_until > now() or gone then error end
    where id = any (array(
        select id from sendonce.destinations
        where id = any (ids) and error is not null
          and (strikes + refusals > 0 or down_since is not null or coalesce(wait_until < now(), not gone))
        for no key update skip locked));

    if exists (select from sendonce.breakers where destination = any (ids) and strikes > 0) then
        -- The destination's row is locked too, as in `judge`, so that the two cannot deadlock.
        perform sendonce.close_breaker(b.destination, b.tenant)
        from (select distinct * from unnest(ids, tenants)) sent (destination, tenant), lateral (
            select b.destination, b.tenant from sendonce.breakers b join sendonce.destinations d on d.id = b.destination
            where b.destination = sent.destination and b.tenant = sent.tenant and b.strikes > 0
              and not sendonce.is_told_to_wait(b, now())
            for no key update of d, b skip locked) b;
    end if;
end $$;

-- The row stays for a while, so that the relay hears of the change.
create or replace function sendonce.close_breaker(destination int, tenant text) returns void language sql as $$
    update sendonce.breakers b
    set strikes = 0, refusals = 0, down_since = null, probe_delay = null, wait_until = null, error = null,
        changed_at = now(), txid = case when b.down_since is not null then sendonce.ready(null) else b.txid end
    where b.destination = $1 and b.tenant = $2
$$;

-- Forgets every failure and wait at a destination, as when somebody has mended it.
create or replace function sendonce.reset_breakers(destination int) returns void language sql as $$
    update sendonce.destinations
    set strikes = 0, refusals = 0, unanswered_tenants = '{}', down_since = null, probe_delay = null, wait_until = null,
        error = null
    where id = $1;
    select sendonce.close_breaker($1, b.tenant) from sendonce.breakers b where b.destination = $1 and b.strikes > 0;
$$;

-- Removes a batch of the breakers that are closed and have seen nothing for an hour.
create or replace function sendonce.erase_old_breakers() returns void language sql as $$
    delete from sendonce.breakers where ctid = any (array(
        select ctid from sendonce.breakers where down_since is null and changed_at < now() - interval '1 hour'
        limit 1000 for update skip locked))
$$;

-- Whether a receiver that says it is gone may mean only this tenant, as when it has closed that account. That holds
-- where others use it too, until a second tenant is told the same with no success between.
create or replace function sendonce.is_gone_for_one(q sendonce.queue, reason text) returns boolean
language sql stable as $$
    select exists (select from sendonce.totals t where t.destination = d.id and t.tenant <> q.tenant) and (
        select count(*) filter (where b.tenant = q.tenant) > 0
            or count(*) filter (where b.down_since >= d.down_since and b.error = reason) = 0
        from sendonce.breakers b where b.destination = d.id and b.down_since is not null)
    from sendonce.destinations d where d.id = q.destination and d.tenant is null
$$;

-- Makes one tenant serve a wait that a shared receiver asked for, and gives whether it did.
--
-- A webhook or an API may limit one account, or one path that a message chose. So where others use it too, they wait
-- only once a second tenant is told to wait meanwhile.
create or replace function sendonce.wait_alone(q sendonce.queue, seconds float8, reason text) returns boolean
language plpgsql as $$
declare
    b sendonce.breakers;
begin
    perform from sendonce.destinations d
    where d.id = q.destination and d.tenant is null and d.family = 'webhook' and not d.removed
      and exists (select from sendonce.totals t where t.destination = d.id and t.tenant <> q.tenant)
    for no key update;
    if not found or exists (
        select from sendonce.breakers o
        where o.destination = q.destination and o.tenant <> q.tenant and o.wait_until > now() and o.error = reason
    ) then
        return false;
    end if;
    select * into b from sendonce.breakers where destination = q.destination and tenant = q.tenant;
    perform sendonce.save_tenant_breaker(row(
        q.destination, q.tenant, 100, coalesce(b.refusals, 0), coalesce(b.down_since, now()),
        case when b.wait_until > now() + make_interval(secs => seconds) then b.probe_delay end,
        greatest(b.wait_until, now() + make_interval(secs => seconds)), reason, now(), b.txid), true);
    return true;
end $$;

-- Applies what an attempt on a locked row says to the breakers.
--
-- Gives the results to record, in which a refusal that is the destination's fault has become a failure for now.
-- `closed` says that the worker should drop the like effects that it has in hand.
create or replace function sendonce.judge(q sendonce.queue, signal text, inout results jsonb, out closed boolean)
language plpgsql as $$
declare
    result record;
    d sendonce.destinations;
    b sendonce.breakers;
    next record;
begin
    closed := false;
    select * into result from jsonb_to_recordset(results) r (signal text, reason text, wait float8)
    where r.signal = judge.signal limit 1;
    if not found or signal = 'answered' and not exists (
        select from sendonce.destinations where id = q.destination and probe_delay is not null) then
        return;
    elsif signal = 'sent' then
        perform sendonce.mark_up(array[q.destination], array[q.tenant]);
        return;
    elsif signal = 'gone' and sendonce.is_gone_for_one(q, result.reason) then
        signal := 'denied';
    elsif signal in ('gone', 'wait') then
        -- The worker drops every hint for this destination. A short wait has the relay publish the others' again.
        if signal = 'wait' and result.wait > 1 and sendonce.wait_alone(q, result.wait, result.reason) then
            result.wait := 0.1;
        end if;
        update sendonce.destinations
        set wait_until = greatest(wait_until, now() + make_interval(secs => result.wait)), error = result.reason,
            gone = gone or signal = 'gone' and paused_at is null,
            paused_at = coalesce(paused_at, case when signal = 'gone' then now() end)
        where id = q.destination and not removed returning true into closed;
        closed := closed is true;
        return;
    end if;

    select * into d from sendonce.destinations where id = q.destination and not removed for no key update;
    if not found then
        return;
    end if;
    select * into b from sendonce.breakers where destination = d.id and tenant = q.tenant;
    if not found then
        b := row(d.id, q.tenant, 0, 0, null, null, null, null, now(), null);
    end if;
    if signal = 'refused' and greatest(d.refusals, b.refusals) = 50 then
        select jsonb_agg(case when one ->> 'signal' = 'refused' then one || '{"outcome": "retry"}' else one end)
        into results from jsonb_array_elements(results) one;
    end if;

    select * into next from sendonce.next_breakers(d, b, signal, coalesce(q.failures, 0) = 0, result.reason, now());
    closed := ((next.d).wait_until > coalesce(d.wait_until, '-infinity')
        or (next.b).wait_until is distinct from b.wait_until) is true;
    perform sendonce.save_destination_breaker(next.d) where next.d is distinct from d;
    perform sendonce.save_tenant_breaker(next.b, (next.b).wait_until is distinct from b.wait_until)
    where next.b is distinct from b;
end $$;

create or replace function sendonce.save_destination_breaker(d sendonce.destinations) returns void language sql as $$
    update sendonce.destinations
    set (strikes, refusals, unanswered_tenants, down_since, probe_delay, wait_until, error)
        = (d.strikes, d.refusals, d.unanswered_tenants, d.down_since, d.probe_delay, d.wait_until, d.error)
    where id = d.id
$$;

create or replace function sendonce.save_tenant_breaker(b sendonce.breakers, tell_relay boolean) returns void
language sql as $$
    insert into sendonce.breakers
    values (b.destination, b.tenant, b.strikes, b.refusals, b.down_since, b.probe_delay, b.wait_until, b.error, now(),
            case when tell_relay then sendonce.ready(null) else b.txid end)
    on conflict (destination, tenant) do update
    set (strikes, refusals, down_since, probe_delay, wait_until, error, changed_at, txid)
        = (b.strikes, b.refusals, b.down_since, b.probe_delay, b.wait_until, b.error, now(), excluded.txid)
$$;

-- A probe that was no effect has passed, at a destination that has no backlog to probe with.
create or replace function sendonce.mark_reachable(destination int) returns void language sql as $$
    select sendonce.save_destination_breaker(next.d)
    from (select d from sendonce.destinations d where id = $1 and wait_until < now() for no key update skip locked) old,
         sendonce.next_breakers(old.d, null, 'answered', false, null, now()) next
$$;

-- Seconds until an effect that has failed this often is tried again.
--
-- While a breaker is open the fault is not the effect's, so it should be ready soon after that is mended.
create or replace function sendonce.backoff(q sendonce.queue, d sendonce.destinations) returns float8
language sql stable as $$
    select least(2 ^ least(q.failures - 1, 12), case when d.down_since is not null or exists (
        select from sendonce.breakers b where b.destination = d.id and b.tenant = q.tenant and b.down_since is not null
    ) then 30 else 3600 end)
$$;
