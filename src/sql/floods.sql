-- When far more comes due than `advance` makes ready at once, other tenants' effects overtake it.

-- Reads on through what is due, from a cursor, and makes ready the effects of the tenants that have few there.
--
-- Reading a row costs a fiftieth of making it ready, so this is past a million within a second or two. Lanes keep
-- their order, because a tenant that has once been passed over joins `flooding`, and is left to `advance` from then on.
-- The relay keeps the first three arguments between calls. `is_flood` is false once there is nothing to overtake.
create or replace function sendonce.overtake(
    inout after_due timestamptz, inout after_id bigint, inout flooding text[], out is_flood boolean, out more boolean
) language plpgsql as $$
declare
    most constant int := 200000;
    chunk record;
begin
    is_flood := exists (select from sendonce.queue where due_at <= now() order by due_at offset 2000);
    more := false;
    if not is_flood then
        return;
    end if;
    perform pg_advisory_xact_lock(sendonce.lock_key('advance'));

    -- A hash aggregate keeps each tenant's ids in the order of the index.
    with tenants as materialized (
        select tenant, array_agg(id) as ids, count(*) as effects, max(due_at) as last_due
        from (select tenant, id, due_at from sendonce.queue
              where due_at <= now() and (due_at, id) > (coalesce(after_due, '-infinity'), coalesce(after_id, 0))
              order by due_at, id limit most) due
        group by tenant
    ), others as (
        select tenant, ids, effects > greatest(2000 / count(*) over (), 4) as floods
        from tenants where tenant not in (select unnest(flooding))
    )
    select last_due, ids[effects] as last_id, (select sum(effects) from tenants) as effects,
           array(select tenant from others where floods) as flooding,
           array(select unnest(ids) from others where not floods) as ids
    into chunk from tenants order by last_due desc, ids[effects] desc limit 1;
    if not found then
        return;
    end if;

    perform sendonce.promote(array(
        select q.ctid from unnest(chunk.ids) wanted (id),
        lateral (select ctid from sendonce.queue where id = wanted.id and due_at <= now() for update skip locked) q));
    after_due := chunk.last_due;
    after_id := chunk.last_id;
    flooding := flooding || chunk.flooding;
    more := chunk.effects = most;
end $$;
