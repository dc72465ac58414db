-- What operators ask: how much is where, and why it waits. No answer takes longer as history grows.
--
-- Ended effects are counted as they end. Unfinished ones are counted where they are, so that `enqueue` pays nothing.

create or replace function sendonce.log_outcomes() returns trigger language plpgsql as $$
begin
    insert into sendonce.tally_log (tenants, destinations, states, changes)
    select array_agg(tenant), array_agg(destination), array_agg(state),
        array_agg(case tg_op when 'INSERT' then n else -n end)
    from (select tenant, destination, state, count(*) as n from changed group by tenant, destination, state) c
    having count(*) > 0;
    return null;
end $$;

create or replace trigger ended after insert on sendonce.outcomes referencing new table as changed
execute function sendonce.log_outcomes();

create or replace trigger reopened after delete on sendonce.outcomes referencing old table as changed
execute function sendonce.log_outcomes();

-- An effect has been due since it was enqueued, its time came, or it was last tried or acted on.
create or replace function sendonce.due_since(tenant text, id bigint) returns timestamptz
language sql stable strict as $$
    select greatest(l.created_at, l.send_at, (
        select max(e.at) from sendonce.events e where e.key = l.key and e.event <> 'differs'))
    from sendonce.ledger l where l.tenant = $1 and l.id = $2
$$;

create or replace function sendonce.count_queue(only_tenant text) returns setof sendonce.census
language sql stable as $$
    select c.tenant, c.destination, c.awaiting_approval, c.scheduled, c.retrying, c.due, c.sending, oldest.since,
           case when c.retrying = 0 then oldest.since else least(c.overdue_since, (
               select min(sendonce.due_since(c.tenant, q.id))
               from (values (false, false), (false, true), (true, false), (true, true)) f (bulk, again), lateral (
                   select q.id from (
                       select q.id, q.lane, q.place from sendonce.queue q
                       where (q.destination, q.tenant, q.bulk, q.again) = (c.destination, c.tenant, f.bulk, f.again)
                         and q.txid is not null and q.claim is null order by q.txid, q.id limit 1000) q
                   where q.place is null or q.place = (
                       select min(h.place) from sendonce.queue h where h.lane = q.lane and h.place is not null)
                   limit 1) q)) end,
           c.next_at, now(), c.blocked, c.sending_since, c.failing_since, c.failing_id
    from (
        select tenant, destination, count(*) filter (where due_at = 'infinity') as awaiting_approval,
               count(*) filter (where due_at > now() and due_at < 'infinity' and attempts = 0) as scheduled,
               count(*) filter (where due_at > now() and due_at < 'infinity' and attempts > 0) as retrying,
               count(*) filter (where claim is null and coalesce(due_at <= now(), txid is not null)) as due,
               count(*) filter (where claim is null and due_at is null and txid is null) as blocked,
               min(claimed_at) as sending_since, min(failing_since) as failing_since,
               max(id) filter (where failing_since is not null) as failing_id,
               count(claim) as sending, min(txid) filter (where claim is null) as first_txid,
               min(due_at) filter (where due_at <= now()) as overdue_since,
               min(due_at) filter (where due_at > now() and due_at < 'infinity') as next_at
        from sendonce.queue where $1 is null or tenant = $1 group by tenant, destination
    ) c, lateral (
        select least(c.overdue_since, sendonce.due_since(c.tenant, (
            select q.id from (values (false, false), (false, true), (true, false), (true, true)) f (bulk, again),
                lateral (
                select q.id from sendonce.queue q
                where (q.destination, q.tenant, q.bulk, q.again) = (c.destination, c.tenant, f.bulk, f.again)
                  and q.txid <= c.first_txid and q.claim is null order by q.txid, q.id limit 1) q
            limit 1))) as since offset 0
    ) oldest
$$;

-- Whether the census should stand in for the queue. It is first taken anew, if it is older than `max_age`.
create or replace function sendonce.use_census(max_age interval) returns boolean language plpgsql as $$
begin
    if not exists (select from sendonce.queue order by id desc offset 20000) then
        return false;
    elsif (select counted_at from sendonce.census limit 1) > now() - max_age then
        return true;
    elsif current_setting('transaction_read_only')::boolean
      or not pg_try_advisory_xact_lock(sendonce.lock_key('census')) then
        return false;
    end if;
    delete from sendonce.census;
    insert into sendonce.census select * from sendonce.count_queue(null);
    return true;
end $$;

-- The snapshot that most holds back vacuum here. Postgres hides when other roles' transactions began, but not their
-- ids.
create or replace function sendonce.oldest_snapshot(out horizon bigint, out since timestamptz) language sql stable as $$
    select x::text::bigint, least(a.xact_start, (
        select b.horizon_since from sendonce.bookkeeping b where b.horizon = x::text::bigint), now())
    from pg_stat_activity a, lateral (values (a.backend_xmin), (a.backend_xid)) held (x)
    where a.datname = current_database() and a.usesysid is not null and a.pid <> pg_backend_pid() and x is not null
    order by age(x) desc, a.xact_start limit 1
$$;

-- Folds the log into the totals, once in `every` however many call. Readers add what is not folded yet.
create or replace function sendonce.tally(every interval default '10 seconds') returns void language plpgsql
set enable_seqscan = on set enable_sort = on set enable_hashjoin = on set jit = off as $$
begin
    insert into sendonce.bookkeeping (tallied_at) select '-infinity' where not exists (select from sendonce.bookkeeping)
    on conflict do nothing;
    perform from sendonce.bookkeeping where tallied_at not between now() - every and clock_timestamp()
    for update skip locked;
    if not found then
        return;
    end if;
    update sendonce.bookkeeping
    set tallied_at = now(), (horizon, horizon_since) = (select * from sendonce.oldest_snapshot());

    with taken as (
        delete from sendonce.tally_log returning *
    ), changes as (
        select c.*, t.at
        from taken t, unnest(t.tenants, t.destinations, t.states, t.changes) c (tenant, destination, state, change)
    ), totalled as (
        insert into sendonce.totals as t select tenant, destination, state, sum(change), max(at) from changes
        group by 1, 2, 3
        on conflict (tenant, destination, state) do update
        set effects = t.effects + excluded.effects, changed_at = excluded.changed_at
    )
    insert into sendonce.minutes as m
    select tenant, date_trunc('minute', at), state, sum(change) from changes where change > 0 group by 1, 2, 3
    on conflict (tenant, minute, state) do update set effects = m.effects + excluded.effects;
    delete from sendonce.minutes where minute < now() - interval '61 minutes';

    perform sendonce.use_census(3 * every);
end $$;

-- When an effect of any tenant last ended at a destination.
create or replace function sendonce.last_ending(destination int) returns timestamptz language sql stable as $$
    select greatest((select max(t.changed_at) from sendonce.totals t where t.destination = $1),
                    (select max(t.at) from sendonce.tally_log t where $1 = any (t.destinations)))
$$;

-- How many of a tenant's effects have ended in `state` at a destination since a time, up to ten, and the last error.
create or replace function sendonce.failures_since(
    tenant text, state text, destination int, since timestamptz, out failures bigint, out error text
) language sql stable strict as $$
    select count(*), (array_agg(error order by finished_at desc))[1] from (
        -- `<> 'sent'` lets the planner use the index of what was not sent.
        select * from (
            select o.destination, o.finished_at, o.error from sendonce.outcomes o
            where o.state = $2 and o.state <> 'sent' and o.tenant = $1 order by o.id desc limit 1000) newest
        where newest.destination = $3 and finished_at > $4 limit 10) here
$$;

-- The facts about one tenant, or about all if that is null.
create or replace function sendonce.status_of(only_tenant text) returns jsonb language plpgsql
set jit = off set plan_cache_mode = force_custom_plan set max_parallel_workers_per_gather = 0 as $$
declare
    from_census boolean;
begin
    -- Only where no relay keeps the books is there anything to do.
    if not current_setting('transaction_read_only')::boolean then
        perform sendonce.tally('40 seconds');
    end if;
    from_census := sendonce.use_census('2 minutes');
    return (
        with waiting as (
            select * from sendonce.census where from_census and (only_tenant is null or tenant = only_tenant)
            union all
            select * from sendonce.count_queue(only_tenant) where not from_census
        ), unfolded as (
            select c.*, t.at from sendonce.tally_log t,
                unnest(t.tenants, t.destinations, t.states, t.changes) c (tenant, destination, state, change)
            where only_tenant is null or c.tenant = only_tenant
        ), counts as (
            select * from sendonce.totals where only_tenant is null or tenant = only_tenant
            union all
            select tenant, destination, state, sum(change)::bigint, max(at) from unfolded group by 1, 2, 3
            union all
            select w.tenant, w.destination, s.*, null from waiting w, lateral (values
                ('awaiting_approval', w.awaiting_approval), ('pending', w.scheduled + w.retrying + w.due + w.blocked),
                    ('sending', w.sending)) s
        ), by_destination as (
            select destination, jsonb_object_agg(state, effects) as counts, max(changed_at) as moved_at,
                   max(changed_at) filter (where state = 'sent') as sent_at,
                   sum(effects) filter (
                       where state in ('awaiting_approval', 'pending', 'sending', 'in_doubt')) > 0 as open
            from (select destination, state, sum(effects) as effects, max(changed_at) as changed_at from counts
                group by 1, 2) c
            group by destination
        ), backlog as (
            select destination, sum(scheduled) as scheduled, sum(retrying) as retrying, sum(due) as due,
                   min(due_since) as due_since, min(free_since) as free_since, min(next_at) as next_at,
                   sum(blocked) as blocked, min(sending_since) as sending_since, min(failing_since) as failing_since,
                   max(failing_id) as failing_id
            from waiting group by destination
        ), open_breakers as (
            select destination, count(*) as tenants, min(down_since) as down_since, min(wait_until) as wait_until,
                   (array_agg(error order by changed_at desc))[1] as error
            from sendonce.breakers where down_since is not null and (only_tenant is null or tenant = only_tenant)
            group by destination
        ), last_failure as (
            select distinct on (destination) destination, tenant, state, changed_at from counts
            where state in ('failed', 'in_doubt') and changed_at > now() - interval '1 hour'
            order by destination, changed_at desc
        ), set_aside as (
            select tenant, count(*) as turns from sendonce.runs
            where state = 'set_aside' and (only_tenant is null or tenant = only_tenant) group by tenant
        ), by_tenant as (
            select tenant, coalesce(sum(effects) filter (where state = 'in_doubt'), 0) as in_doubt,
                   coalesce(sum(effects) filter (where state = 'failed'), 0) as failed,
                   coalesce(sum(effects) filter (where state = 'awaiting_approval'), 0) as awaiting_approval,
                   coalesce(sum(effects) filter (where state in ('pending', 'sending')), 0) as waiting,
                   coalesce(sum(effects) filter (where state = 'sent'), 0) as sent,
                   coalesce(max(turns), 0) as turns_set_aside
            from counts full join set_aside using (tenant) group by tenant
        )
        select jsonb_build_object(
            'at', now(),
            'held', sendonce.held(only_tenant),
            'counted_at', case when from_census then (select counted_at from sendonce.census limit 1) end,
            'counts', (select jsonb_object_agg(state, effects)
                from (select state, sum(effects) as effects from counts group by 1) c),
            'destinations', (
                select jsonb_agg(jsonb_build_object(
                    'name', d.name, 'tenant', d.tenant, 'kind', d.kind, 'removed', d.removed, 'paused_at', d.paused_at,
                    'down_since', least(d.down_since, case when is_one_tenants then k.down_since end),
                    'wait_until', nullif(greatest(d.wait_until, case when is_one_tenants then k.wait_until end, now()),
                                         now()),
                    'tenants_down', k.tenants, 'gone', d.gone, 'paused_by_tenant', d.paused_by_tenant,
                    'error', d.error, 'rate', d.rate, 'rate_per_recipient', d.rate_per_recipient, 'counts', c.counts,
                    'moved_at', c.moved_at, 'sent_at', c.sent_at, 'sending_since', b.sending_since,
                    'failing_since', b.failing_since + d.paused_for, 'blocked', b.blocked, 'failures', f.failures,
                    'effect_error', coalesce(
                        k.error, (select q.error from sendonce.queue q where q.id = b.failing_id), f.error),
                    -- All tenants share a rate, so one whose own effects stand still may only be waiting its turn.
                    'rate_used_at', case when d.rate is not null and only_tenant is not null and b.due > 0
                        then sendonce.last_ending(d.id) end,
                    'scheduled', b.scheduled, 'retrying', b.retrying, 'due', b.due, 'due_since', b.due_since,
                    'free_since', b.free_since, 'next_at', b.next_at
                ) order by d.tenant nulls first, d.name)
                from sendonce.destinations d
                left join by_destination c on c.destination = d.id left join backlog b on b.destination = d.id
                left join open_breakers k on k.destination = d.id
                cross join lateral (select coalesce(only_tenant, d.tenant) is not null as is_one_tenants) scope
                left join last_failure l on l.destination = d.id and l.changed_at > coalesce(c.sent_at, '-infinity')
                left join lateral sendonce.failures_since(l.tenant, l.state, d.id, coalesce(c.sent_at, '-infinity')) f
                    on true
                where c.open or not d.removed
                  and (only_tenant is null or d.id in (select id from sendonce.destinations_of(only_tenant)))),
            'tenants', (
                select jsonb_agg(t order by in_doubt desc, failed desc, awaiting_approval desc, waiting desc, sent desc,
                                 tenant)
                from (
                    (select * from by_tenant where in_doubt > 0 order by in_doubt desc, tenant limit 100)
                    union (select * from by_tenant where failed > 0 order by failed desc, tenant limit 100)
                    union (select * from by_tenant where awaiting_approval > 0
                           order by awaiting_approval desc, tenant limit 100)
                    union (select * from by_tenant where waiting > 0 order by waiting desc, tenant limit 100)
                    union (select * from by_tenant where turns_set_aside > 0
                           order by turns_set_aside desc, tenant limit 100)
                    union (select * from by_tenant order by sent desc, tenant limit 100)) t),
            'turns_set_aside', (select sum(turns) from set_aside),
            'throughput', (
                select jsonb_agg(jsonb_build_object('minute', minute, 'sent', m.sent, 'unsent', m.unsent)
                    order by minute)
                from generate_series(date_trunc('minute', now()) - interval '59 minutes', now(), '1 minute') minute
                left join (
                    select minute, sum(effects) filter (where state = 'sent') as sent,
                        sum(effects) filter (where state <> 'sent') as unsent
                    from (select minute, state, effects from sendonce.minutes
                        where only_tenant is null or tenant = only_tenant
                          union all select date_trunc('minute', at), state, change from unfolded where change > 0) m
                    group by minute) m using (minute)),
            'processes', (
                select jsonb_agg(jsonb_build_object(
                    'role', role, 'name', name, 'started_at', started_at, 'seen_at', p.seen_at,
                    'fault', case when f.process is not null then coalesce(f.broker, 'failing') end
                ) order by role, name)
                from sendonce.processes p left join sendonce.faults f
                    on f.process = p.name and f.seen_at > now() - interval '5 seconds'
                where not dead),
            'oldest_snapshot_at', (sendonce.oldest_snapshot()).since
        )
    );
end $$;

-- A relay's session rules out the plans that counting needs.
create or replace function sendonce.status_for_relay() returns jsonb language sql
set enable_seqscan = on set enable_sort = on set enable_hashjoin = on set enable_mergejoin = on as $$
    select sendonce.status_of(null) - 'tenants' - 'throughput'
$$;

-- `status_of` for restricted roles. A `tenant` gets the current one's, an `operator` needs a token's hash,
-- and the `public` gets counts for all that name nobody. A shared destination's error may quote any tenant's address.
create or replace function sendonce.status(
    audience text default 'tenant', token bytea default null, opened text default null
) returns jsonb language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    status jsonb;
begin
    if audience = 'tenant' then
        status := sendonce.status_of(sendonce.required_tenant());
    elsif audience = 'public' and sendonce.serves(null) then
        status := sendonce.status_of(null) - 'tenants';
    elsif audience = 'operator' and sendonce.is_operator(token) then
        return sendonce.status_of(opened);
    else
        raise insufficient_privilege using message = 'sendonce: this role or token may not see all tenants';
    end if;
    return status || jsonb_build_object(
        'processes', (select jsonb_agg(p - 'name') from jsonb_path_query(status, '$.processes[*] ? (@ != null)') p),
        'destinations', (
            select jsonb_agg(case
                when audience = 'public' then d - 'error' - 'effect_error' - 'tenant'
                    || jsonb_build_object('name', case when d ->> 'tenant' is null then d ->> 'name' else '(own)' end)
                when d ->> 'tenant' is null then d - 'error'
                else d end)
            from jsonb_path_query(status, '$.destinations[*] ? (@ != null)') d));
end $$;
