-- When an open stream rests, and when it shows its next draft.

-- `settle` for a stream's row, which outlives its attempts. Gives null to have it settled like any other.
--
-- After a refusal or a doubt it shows no more drafts, and the final text inherits the doubt.
create or replace function sendonce.settle_draft(q sendonce.queue, state text) returns text language plpgsql as $$
begin
    if state in ('cancelled', 'expired') then
        delete from sendonce.streams where id = q.id;
        return null;
    elsif (select removed from sendonce.destinations where id = q.destination) then
        return sendonce.settle(q, 'cancelled');
    elsif state = 'pending' and (q.due_at is not null or (q.parts @? '$[*].receipt') is not true) then
        return null;
    end if;
    -- From now on it holds no lane, and yields to messages.
    update sendonce.queue set
        blocked = true, txid = null, due_at = null, lane = null, place = null, bulk = true, again = true,
        version = version + 1, attempts = 0, parts = q.parts, error = q.error, failures = null, failing_since = null,
        deadline = null, waits_for = null, worker = null, claim = null, claimed_at = null, attempt = null
    where id = q.id;
    update sendonce.streams set resting = true, shown = case
        when state <> 'pending' and state <> 'sent' then 'infinity' when state = 'sent' then shown end
    where id = q.id;
    perform sendonce.free_lane(q) where q.claim is null;
    return 'pending';
end $$;

-- Lets a resting stream go, to show the draft that was written at `written_at` or a later one.
create or replace function sendonce.release_draft(stream bigint, written_at timestamptz) returns void
language plpgsql set enable_seqscan = off as $$
begin
    update sendonce.queue q set
        blocked = false, version = version + 1, txid = sendonce.ready(null),
        size = coalesce((select octet_length(t.content ->> 'text') from sendonce.drafts t where t.key = q.key), size)
    where id = (select id from sendonce.queue where id = stream and blocked for update skip locked)
      and not sendonce.is_held(stream);
    if found then
        update sendonce.streams set resting = false, released_at = now(), shown = written_at where id = stream;
    end if;
end $$;

-- Ends a stream that its app has left. What it posted stays known, so a final text may still come.
create or replace function sendonce.give_up_stream(stream bigint) returns void
language plpgsql set enable_seqscan = off as $$
declare
    q sendonce.queue;
begin
    select * into q from sendonce.queue where id = stream and blocked for update skip locked;
    if found and not sendonce.is_held(stream) then
        q.error := 'its final text was not enqueued within an hour of its last draft';
        perform sendonce.settle(q, 'expired');
    end if;
end $$;

-- Lets those streams go that have a new draft, and gives whether any stream is open.
--
-- Drafts get at most half of a destination's rate and half of its send slots, so a message finds both free. Tenants
-- take turns, and within a tenant the stream that has waited longest goes first. It reads all of two small tables,
-- which a relay's session otherwise avoids.
create or replace function sendonce.release_drafts() returns boolean language plpgsql
set enable_seqscan = on set enable_hashjoin = on set enable_sort = on as $$
declare
    chosen record;
begin
    if not pg_try_advisory_xact_lock(sendonce.lock_key('drafts')) then
        return true;
    end if;
    for chosen in
        with tenants as (
            -- One that is slow or waits for a retry stops counting, so that a few such cannot hold up the rest.
            select destination, tenant, max(released_at) as served_at,
                   count(*) filter (where not resting and released_at > now() - interval '2 seconds') as under_way
            from sendonce.streams group by destination, tenant
        ), budgets as (
            -- A rate is saved up for half a second, or for a little more than one draft.
            select d.id, greatest(0.25, 1 / d.rate_per_recipient) as pause, least(
                greatest(d.concurrency / 2, 1) - used.under_way,
                floor(rate.most * least(used.idle, greatest(0.5, 1.25 / rate.most)))
            ) as drafts
            from sendonce.destinations d cross join least(d.rate / 2, d.draft_rate) rate (most) join (
                select destination, sum(under_way) as under_way, extract(epoch from now() - max(served_at)) as idle
                from tenants group by destination
            ) used on used.destination = d.id
        ), waiting as (
            select s.id, s.destination, latest.written_at, b.drafts, t.served_at,
                   row_number() over (partition by s.destination, s.tenant order by s.released_at nulls first) as turn
            from sendonce.streams s join tenants t using (destination, tenant)
            join budgets b on b.id = s.destination join sendonce.drafts latest on latest.key = s.key
            where b.drafts > 0 and s.resting and coalesce(latest.written_at > s.shown, true)
              and coalesce(s.released_at, s.opened_at) <= now() - make_interval(secs => b.pause)
        )
        select * from (
            select *, row_number() over (partition by destination order by turn, served_at nulls first) as nth
            from waiting
        ) ranked where nth <= drafts
    loop
        perform sendonce.release_draft(chosen.id, chosen.written_at);
    end loop;
    return exists (select from sendonce.streams);
end $$;

-- Ends the streams that their apps have left, and deletes the drafts of those that have ended.
create or replace function sendonce.tidy_streams() returns void language plpgsql
set enable_seqscan = on set enable_hashjoin = on as $$
begin
    perform sendonce.give_up_stream(s.id) from sendonce.streams s left join sendonce.drafts t on t.key = s.key
    where s.resting and greatest(s.opened_at, s.released_at, t.written_at) < now() - interval '1 hour' limit 100;
    delete from sendonce.drafts where key = any (array(
        select key from sendonce.drafts t where not exists (select from sendonce.streams s where s.key = t.key)
        for update skip locked));
end $$;
