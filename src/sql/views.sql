-- What apps read. A view may gain columns at its end, and never lose one: apps build their own views on these.

create or replace function sendonce.unfinished_state(claim bigint, due_at timestamptz) returns text
language sql immutable parallel safe
return case when claim is not null then 'sending' when due_at = 'infinity' then 'awaiting_approval' else 'pending' end;

-- Makes `NAME`, which reads through the policies, and `all_NAME`, which reads as the owner, from one query.
create or replace procedure sendonce.create_views(name text, query text) language plpgsql as $$
begin
    execute format('create or replace view sendonce.%I with (security_invoker) as
        select * from (%s) v where tenant = (select sendonce.current_tenant())', name, query);
    execute format('create or replace view sendonce.%I as
        select * from (%s) v where (select sendonce.is_system())', 'all_' || name, query);
end $$;

-- The union's arms have no conditions of their own, so filters, joins and ordering all reach the indexes.
call sendonce.create_views('effects', $$
    select l.key, l.tenant, l.turn, l.slot, l.destination, l.lane, l.message::jsonb, p.state, p.parts, p.attempts,
           p.receipt, p.error, l.created_at, l.send_at, l.expires_at, p.next_attempt_at, p.finished_at,
           case when l.bulk then 'bulk' else 'normal' end as priority, p.id, sendonce.in_order(p.parts),
           l.after, l.instead_of, p.waits_for, l.draft is true as draft
    from sendonce.ledger l
    join (
        select id, tenant, sendonce.unfinished_state(claim, due_at) as state, parts, attempts, null::jsonb as receipt,
               error, nullif(due_at, 'infinity') as next_attempt_at, null::timestamptz as finished_at, waits_for
        from sendonce.queue
        union all
        select id, tenant, state, parts, attempts, receipt, error, null, finished_at, null
        from sendonce.outcomes
    ) p on p.tenant = l.tenant and p.id = l.id
$$);

call sendonce.create_views('attempts', $$
    select key, tenant, at, event, part, detail, receipt, actor from sendonce.events
    union all
    select l.key, l.tenant, o.finished_at, 'sent', null, null, o.receipt, null
    from sendonce.ledger l join sendonce.outcomes o on o.tenant = l.tenant and o.id = l.id
    where not o.logged
$$);

call sendonce.create_views('turns', $$
    select r.tenant, r.turn, r.state, r.input, r.attempt, r.error, r.started_at, l.ends_at as lease_ends_at,
        r.finished_at
    from sendonce.runs r left join sendonce.leases l on l.tenant = r.tenant and l.turn = r.turn and r.state = 'running'
$$);
