-- The review of blocked effects: each is let go, is ended, or goes on waiting in or out of its lane.
--
-- No ending is missed. Whoever changes an effect holds its row first, and looks for dependents afterwards. So either
-- they see the dependency and ask for a review, or its first review meets their lock or their commit.
--
-- No lane deadlocks. A blocked effect holds a place only while all that it waits for is on its way, and from an earlier
-- place. Places in all lanes come from one sequence, so nobody waits in a circle. A blocked effect without a lane has
-- a place too, which passes that order on to whatever waits for it.

create or replace function sendonce.soon() returns timestamptz language sql
return clock_timestamp() + interval '25 milliseconds';

-- The row of an effect that another waits for. Both are null while somebody is changing it.
--
-- Only a row that somebody has touched can be locked. Testing every one would get in the way of its claim.
create or replace function sendonce.look_at(effect bigint, out queued sendonce.queue, out ended sendonce.outcomes)
language plpgsql as $$
begin
    select * into queued from sendonce.queue q where q.id = effect
        and (q.xmax = '0' or exists (select from sendonce.queue r where r.ctid = q.ctid for key share skip locked));
    if not found then
        select * into ended from sendonce.outcomes o where o.id = effect and (
            o.xmax = '0' or exists (select from sendonce.outcomes r where r.ctid = o.ctid for key share skip locked));
    end if;
end $$;

-- What the other effect's outcome means for a dependency: `met`, `wait`, or the state in which the dependent ends.
create or replace function sendonce.verdict(d sendonce.dependencies, o sendonce.outcomes) returns text
language sql stable
return case
    when o.id is null or o.state = 'in_doubt' then 'wait'
    when d.role = 'previous' then 'met'
    when d.role = 'instead_of' then
        case when o.state in ('failed', 'expired') and not sendonce.may_have_arrived(o) then 'met' else 'cancelled' end
    when o.state = 'sent' then 'met'
    -- Somebody has retried this effect since, and may be about to retry the other.
    when o.state = 'failed' and o.version = d.failed_on and not o.erased then 'wait'
    else 'failed'
end;

-- Ends a locked row because of how another effect ended.
create or replace function sendonce.end_for(q sendonce.queue, d sendonce.dependencies, o sendonce.outcomes, state text)
returns void language plpgsql as $$
declare
    reason text := (
        select format('it was to %s slot "%s"%s, which %s',
            case d.role when 'after' then 'go after' when 'instead_of' then 'go instead of'
                when 'thread' then 'go under' else replace(d.role, '_', ' ') end,
            other.slot, case when other.turn <> own.turn then format(' of turn "%s"', other.turn) end,
            case when o.state not in ('failed', 'expired') then 'was ' || o.state
                when state = 'cancelled' then 'reached somebody before it failed' else o.state end)
        from sendonce.ledger other, sendonce.ledger own
        where (other.tenant, other.id, own.tenant, own.id) = (q.tenant, o.id, q.tenant, q.id));
begin
    if state = 'cancelled' and not sendonce.reached_anyone(q.parts) then
        q.error := reason;
        perform sendonce.settle(q, state);
        return;
    end if;
    update sendonce.dependencies set failed_on = o.version, unapproved = q.due_at = 'infinity'
    where (id, role, awaited) = (d.id, d.role, d.awaited);
    perform sendonce.settle(sendonce.abandon(q, reason));
end $$;

-- Keeps a locked row waiting: in its lane and behind the place `behind`, or with none, out of it.
create or replace function sendonce.keep_waiting(q sendonce.queue, behind bigint, awaited bigint) returns void
language plpgsql as $$
declare
    new_place bigint :=
        case when q.place > behind then q.place when behind is not null then nextval('sendonce.ids') end;
    awaited_key uuid := (select l.key from sendonce.ledger l where l.tenant = q.tenant and l.id = awaited);
begin
    update sendonce.queue set place = new_place, waits_for = awaited_key
    where id = q.id and (place, waits_for) is distinct from (new_place, awaited_key);
    if new_place is distinct from q.place then
        perform sendonce.tell_dependents(q.tenant, q.id);
        perform sendonce.free_lane(q);
    end if;
end $$;

-- Tells the relay that a row which it may never have published has left its place.
create or replace function sendonce.free_lane(q sendonce.queue) returns void language plpgsql as $$
begin
    if q.lane is not null and q.place is not null then
        insert into sendonce.endings (key, state, lane) values (q.key, 'pending', q.lane);
    end if;
end $$;

-- Lets a locked row go. Gives whether it could.
create or replace function sendonce.unblock(q sendonce.queue) returns boolean language plpgsql as $$
declare
    d sendonce.dependencies;
begin
    -- An outcome other than `sent` can be retried, and of that `retry` and this, one must see the other. Writing the
    -- row makes it so even for a transaction with an older snapshot, which fails.
    for d in select * from sendonce.dependencies where id = q.id and role in ('instead_of', 'previous') loop
        update sendonce.outcomes set version = version where id = (
            select id from sendonce.outcomes o
            where id = d.awaited and sendonce.verdict(d, o) = 'met' for update skip locked);
        if not found then
            return false;
        end if;
    end loop;

    q.blocked := false;
    q := sendonce.inherit(q);
    update sendonce.dependencies set met = true, parts = null where id = q.id;
    update sendonce.queue set blocked = false, waits_for = null, place = case when lane is not null then place end
    where id = q.id;
    perform sendonce.settle(q);
    perform sendonce.tell_dependents(q.tenant, q.id);
    return true;
end $$;

-- Reviews one effect, and gives when to do so again if nobody asks.
create or replace function sendonce.review_one(effect bigint) returns timestamptz language plpgsql as $$
declare
    again_at timestamptz := sendonce.end_stream_of(effect);
    q sendonce.queue;
    d sendonce.dependencies;
    other record;
    verdict text;
    awaited_id bigint;
    on_its_way boolean;
    behind bigint := 0;
begin
    if again_at is not null or sendonce.is_held(effect) then
        return again_at;
    end if;
    select * into q from sendonce.queue where id = effect and blocked for update skip locked;
    if not found then
        return (select sendonce.soon() from sendonce.queue where id = effect and blocked);
    end if;
    again_at := (select send_at from sendonce.ledger where tenant = q.tenant and id = effect and send_at > now());
    on_its_way := q.due_at is null and again_at is null;
    -- Others see a new dependency only once this transaction has committed, so it is judged in the next.
    if on_its_way and sendonce.follow_previous_change(q) then
        return clock_timestamp();
    end if;

    for d in select * from sendonce.dependencies where id = effect and not met and awaited <> effect loop
        other := sendonce.look_at(d.awaited);
        if coalesce((other.queued).id, (other.ended).id) is null then
            return sendonce.soon();
        end if;
        verdict := sendonce.verdict(d, other.ended);
        if verdict in ('failed', 'cancelled') then
            perform sendonce.end_for(q, d, other.ended, verdict);
            return null;
        elsif verdict = 'wait' then
            awaited_id := greatest(awaited_id, d.awaited);
            behind := greatest(behind, (other.queued).place);
            on_its_way := on_its_way and sendonce.is_on_its_way(other.queued);
            -- Nobody asks for a review when an effect comes due, or is erased and so past any retry.
            again_at := least(again_at, case
                when (other.ended).state = 'failed' then date_trunc('day', now()) + interval '1 day'
                when not sendonce.is_on_its_way(other.queued) and isfinite((other.queued).due_at)
                    then greatest((other.queued).due_at, sendonce.soon())
            end);
        end if;
    end loop;

    if awaited_id is null and on_its_way then
        return case when not sendonce.unblock(q) then sendonce.soon() end;
    end if;
    perform sendonce.keep_waiting(q, case when on_its_way then behind end, awaited_id);
    return again_at;
end $$;

-- Whether an effect is in the queue, and waits neither for a person nor for its `send_at`. A retry's time is no such
-- wait, just as it is none for a lane.
create or replace function sendonce.is_on_its_way(q sendonce.queue) returns boolean language sql stable
return q.id is not null and not sendonce.is_held(q.id)
    and case when q.blocked then q.place is not null else q.due_at is null or q.again end;

-- Does some of the reviews that are due, and gives how long until there are more.
--
-- Tenants take turns. They are found at both ends of the line, so one that has asked for very many hides no other.
create or replace function sendonce.review() returns interval language plpgsql as $$
declare
    tenants text[];
    asked record;
    again_at timestamptz;
begin
    if not pg_try_advisory_xact_lock(sendonce.lock_key('review')) then
        return sendonce.soon() - clock_timestamp();
    end if;
    tenants := array(
        (select tenant from sendonce.reviews where at <= now() order by at limit 200) union
        (select tenant from sendonce.reviews where at <= now() order by at desc limit 200));

    for asked in
        with taken as (
            delete from sendonce.reviews where ctid = any (array(
                select r.ctid from unnest(tenants) t, lateral (
                    select ctid from sendonce.reviews where tenant = t and at <= now() order by at, id
                    limit 1 + 64 / greatest(cardinality(tenants), 1)) r))
            returning *
        ), dependents as (
            select t.tenant, d.id, row_number() over (order by d.id) as nth
            from (select distinct tenant, id from taken where moved) t
            join sendonce.dependencies d on d.awaited = t.id and not d.met
        ), put_off as (
            insert into sendonce.reviews (at, tenant, id, moved) select now(), tenant, id, false
            from dependents where nth > 64
        )
        -- In the order of their ids, so that those which join one lane do so as they were enqueued.
        select id, tenant from taken where not moved union select id, tenant from dependents where nth <= 64 order by id
    loop
        again_at := sendonce.review_one(asked.id);
        -- One request for a later time is enough, however often the effect is reviewed until then.
        insert into sendonce.reviews (at, tenant, id, moved) select again_at, asked.tenant, asked.id, false
        where again_at is not null and not exists (
            select from sendonce.reviews where (tenant, at, id, moved) = (asked.tenant, again_at, asked.id, false));
    end loop;
    return greatest(
        least(now() + '1 hour', (select at from sendonce.reviews order by at limit 1)) - clock_timestamp(), '0');
end $$;
