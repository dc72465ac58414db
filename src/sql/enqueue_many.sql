-- Many effects in one call, with the result of calling `enqueue` for each in turn.
--
-- One statement creates the effects that are new and sound. `enqueue` answers for the rest, and raises for them.

-- Those of an effect's fields that are no arguments of `enqueue`.
create or replace function sendonce.other_fields(effect jsonb) returns jsonb language sql immutable
return effect - '{turn, slot, destination, message, tenant, lane, priority, send_at, expires_at, needs_approval,
                  keep_for, report_to, traceparent, after, instead_of}'::text[];

-- The tenant of one of a batch's effects, which may name it but not contradict the batch.
create or replace function sendonce.tenant_in_batch(named text, of_batch text) returns text
language plpgsql stable as $$
begin
    if named <> of_batch then
        raise insufficient_privilege using
            message = format('sendonce: tenant "%s" is not the batch''s, "%s"', left(named, 255), left(of_batch, 255));
    end if;
    return sendonce.required_tenant(coalesce(named, of_batch));
end $$;

create or replace function sendonce.try_tenant_in_batch(named text, of_batch text) returns text
language plpgsql stable as $$
begin
    return sendonce.tenant_in_batch(named, of_batch);
exception when invalid_parameter_value or insufficient_privilege then
    return null;
end $$;

-- Creates the new effects of a batch, as far as the first that is faulty or waits for another. Gives each effect's
-- key and state in the batch's order, or nulls for one that it did not create.
--
-- Ids are drawn in the batch's order, which is the order of its lanes. Keys are taken in their own order, so that two
-- batches wait for each other in one direction only.
--
-- `materialized` has each step's expressions computed once. The planner cannot see how long the batch is, and
-- `enable_nestloop = off` keeps it from comparing each effect with every other. `work_mem` keeps the steps of a usual
-- batch off the disk.
create or replace function sendonce.create_effects(effects jsonb, of_batch text, out keys uuid[], out states text[])
language plpgsql set plan_cache_mode = force_generic_plan set enable_nestloop = off set jit = off
set work_mem = '32MB' as $$
begin
    with given as materialized (
        select n, nextval('sendonce.ids') as id, e ->> 'turn' as turn, e ->> 'slot' as slot, e -> 'message' as message,
               array[e ->> 'tenant', e ->> 'destination', e ->> 'report_to'] as names,
               e ->> 'lane' as lane, e ->> 'priority' as priority, (e ->> 'needs_approval')::boolean as needs_approval,
               (e ->> 'send_at')::timestamptz as send_at, (e ->> 'expires_at')::timestamptz as expires_at,
               (e ->> 'keep_for')::interval as keep_for, e ->> 'traceparent' as traceparent,
               case when jsonb_typeof(e) = 'object' then sendonce.other_fields(e) = '{}' else false end as known,
               num_nonnulls(e ->> 'after', e ->> 'instead_of') > 0 as depends
        from jsonb_array_elements(effects) with ordinality batch (e, n)
    ), looked_up as materialized (
        select names, tenant, names[2] as destination, d.id as destination_id, d.family, d.rate_per_recipient,
               names[3] as report_to,
               case when names[3] is not null then sendonce.report_destination(tenant, names[3]) end as report_id
        from (select names, sendonce.try_tenant_in_batch(names[1], of_batch) as tenant
              from given group by names offset 0) g
        left join lateral (select * from sendonce.destinations_for(tenant, names[2]) limit 1) d on true
    ), checked as materialized (
        select n, id, sendonce.ledger_key(tenant, turn, slot) as key, tenant, turn, slot, destination, destination_id,
               body, sendonce.lane_for(family, destination, message, lane) as lane, (priority = 'bulk') is true as bulk,
               sendonce.first_due(needs_approval, send_at) as due_at, send_at, expires_at,
               sendonce.kept_for(keep_for) as keep_for, report_id, traceparent,
               case when rate_per_recipient is not null then sendonce.recipients(message, family) end as recipients,
               known and not (depends or sendonce.may_refer(family, message)) and coalesce(
                   sendonce.check_ids(tenant, turn, slot), sendonce.check_message(destination, destination_id, body),
                   sendonce.check_options(priority, send_at, expires_at, keep_for, report_to, report_id, traceparent),
                   sendonce.check_addressing(family, message, lane)) is null as sound
        from (select *, message::text as body from given offset 0) g join looked_up using (names)
    ), recorded as (
        insert into sendonce.ledger (id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message,
                                     lane, send_at, expires_at, keep_for, report_to, traceparent)
        select id, key, sendonce.digest(destination, body), destination_id, bulk, tenant, turn, slot, destination, body,
               lane, send_at, expires_at, keep_for, report_id, traceparent
        from checked where (n >= (select min(n) from checked where not sound)) is not true
        order by key, n
        on conflict on constraint one_effect_a_key do nothing
        returning id
    ), answered as materialized (
        select n, recorded.id, key, destination_id, octet_length(body) as size, bulk, tenant, due_at, expires_at,
               keep_for, lane, recipients
        from checked left join recorded using (id) order by n
    ), queued as (
        insert into sendonce.queue (id, key, destination, size, bulk, tenant, txid, due_at, deadline, keep_for,
                                    lane, place, recipients)
        select id, key, destination_id, size, bulk, tenant,
               case when due_at is null then (select sendonce.ready(null)) end, due_at, expires_at, keep_for,
               case when lane is not null then sendonce.short_hash(tenant, lane) end,
               sendonce.first_place(id, lane, due_at), recipients
        from answered where id is not null
    )
    select array_agg(key), array_agg(case when id is not null then sendonce.unfinished_state(null, due_at) end)
    into keys, states from answered;
end $$;

-- Calls `enqueue` with an object's fields.
create or replace function sendonce.enqueue_object(
    e jsonb, of_batch text, out key uuid, out outcome text, out state text
) language plpgsql as $$
begin
    if jsonb_typeof(e) <> 'object' then
        perform sendonce.refuse('an effect is an object with turn, slot, destination and message');
    elsif sendonce.other_fields(e) <> '{}' then
        perform sendonce.refuse(format('unknown field "%s"', left(min(name), 255)))
        from jsonb_object_keys(sendonce.other_fields(e)) name;
    end if;
    select * into key, outcome, state from sendonce.enqueue(
        e ->> 'turn', e ->> 'slot', e ->> 'destination', e -> 'message',
        sendonce.tenant_in_batch(e ->> 'tenant', of_batch), e ->> 'lane', e ->> 'priority',
        (e ->> 'send_at')::timestamptz, (e ->> 'expires_at')::timestamptz, (e ->> 'needs_approval')::boolean,
        (e ->> 'keep_for')::interval, e ->> 'report_to', e ->> 'traceparent', e ->> 'after', e ->> 'instead_of');
end $$;

create or replace function sendonce.enqueue_many(effects jsonb, tenant text default null)
returns table (key uuid, outcome text, state text)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    created record;
    effect jsonb;
    index int;
    hint text;
begin
    if jsonb_typeof(effects) is distinct from 'array' then
        perform sendonce.refuse('effects is an array of objects');
    end if;
    created := sendonce.create_effects(effects, tenant);
    if array_position(created.states, null) is null then
        return query select c.key, 'created', c.state from unnest(created.keys, created.states) c (key, state);
        return;
    end if;

    -- The handler makes a subtransaction, and many of those that write slow other sessions down. So it covers no more
    -- than this, which seldom writes.
    begin
        for effect, key, state, index in
            select e, k, s, n - 1
            from rows from (jsonb_array_elements(effects), unnest(created.keys), unnest(created.states))
                with ordinality batch (e, k, s, n)
        loop
            outcome := 'created';
            if state is null then
                select * into key, outcome, state from sendonce.enqueue_object(effect, tenant);
            end if;
            return next;
        end loop;
    exception when data_exception or insufficient_privilege then
        get stacked diagnostics hint = pg_exception_hint;
        raise using errcode = sqlstate, hint = coalesce(nullif(hint, ''), 'Effects are counted from 0.'),
            message = format('sendonce: effects[%s]: %s', index, regexp_replace(sqlerrm, '^sendonce: ', ''));
    end;
end $$;
