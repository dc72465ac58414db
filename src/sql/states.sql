-- The state machine: what an effect's parts make of it, and how its row leaves and re-enters the queue.
--
-- Apart from the first-try success in `record_sent`, every change locks the queue row, edits a copy and hands it to
-- `settle`. Whatever must follow an ending of either sort goes in `on_ending`.
-- Relay and worker skip rows that are locked, since an app may hold a `cancel` open for as long as it likes.

create or replace function sendonce.parts_of(q sendonce.queue) returns jsonb language sql immutable
return coalesce(q.parts, '[{"name": "message", "state": "pending"}]');

-- Merges `change` into each part that is in one of `states`.
create or replace function sendonce.change_parts(parts jsonb, states text[], change jsonb) returns jsonb
language sql immutable as $$
    select jsonb_agg(case when part ->> 'state' = any (states) then jsonb_strip_nulls(part || change) else part end
        order by n)
    from jsonb_array_elements(parts) with ordinality p (part, n)
$$;

-- Whether anybody got, or may have got, anything.
create or replace function sendonce.reached_anyone(parts jsonb) returns boolean language sql immutable
return coalesce(parts @? '$[*] ? (@.state != "pending" && @.state != "failed")', false);

create or replace function sendonce.piece_name(n bigint) returns text language sql immutable parallel safe
return 'piece ' || n::text;

-- The parts that an attempt makes of a message, or null if it makes none.
create or replace function sendonce.split(attempt jsonb) returns jsonb language sql immutable as $$
    select jsonb_agg(jsonb_build_object(
        'name', case when attempt ? 'pieces' then sendonce.piece_name(n) else name end,
        'state', 'pending') order by n)
    from jsonb_array_elements_text(coalesce(attempt -> 'pieces', attempt -> 'names')) with ordinality p (name, n)
$$;

-- The payload of the first piece that is still to be sent.
create or replace function sendonce.next_piece(pieces text[], parts jsonb) returns text language plpgsql immutable as $$
begin
    return pieces[(select n from jsonb_array_elements(parts) with ordinality p (part, n)
                   where part ->> 'state' in ('pending', 'checking') limit 1)];
end $$;

-- Whether these parts are pieces, which go one after another, rather than recipients. No address looks like this.
create or replace function sendonce.in_order(parts jsonb) returns boolean language sql immutable parallel safe
return coalesce(parts -> 0 ->> 'name' = sendonce.piece_name(1), false);

-- Pieces stop at the first that is not sent. Recipients go on while any of them can.
create or replace function sendonce.state_of(parts jsonb) returns text language sql immutable as $$
    select coalesce((
        select s.state
        from jsonb_array_elements(parts) with ordinality p (part, n)
        join (values
            ('pending', 'pending', 1), ('checking', 'pending', 1), ('unknown', 'in_doubt', 2), ('failed', 'failed', 3)
        ) s (part_state, state, rank) on s.part_state = part ->> 'state'
        order by case when sendonce.in_order(parts) then n else s.rank end limit 1
    ), 'sent')
$$;

-- Ends what could still be tried. An unknown attempt stays unknown.
create or replace function sendonce.abandon(q sendonce.queue, reason text) returns sendonce.queue
language plpgsql immutable as $$
begin
    q.error := reason;
    q.parts := sendonce.change_parts(
        sendonce.parts_of(q), '{pending}', jsonb_build_object('state', 'failed', 'error', reason));
    q.parts := sendonce.change_parts(q.parts, '{checking}', '{"state": "unknown"}');
    return q;
end $$;

-- Writes a locked row back without its claim: to the queue while a part can progress, else to the outcomes.
create or replace function sendonce.settle(q sendonce.queue, ending text default null) returns text
language plpgsql as $$
declare
    state text := coalesce(ending, sendonce.state_of(sendonce.parts_of(q)));
    settled text;
begin
    if state = 'pending' and sendonce.is_held(q.id) then
        -- It goes on waiting for `sendonce restored`.
        update sendonce.queue set
            version = version + 1, attempts = q.attempts, parts = q.parts, error = q.error,
            worker = null, claim = null, claimed_at = null, attempt = null
        where id = q.id;
        return state;
    end if;
    settled := case when q.draft then sendonce.settle_draft(q, state) end;
    if settled is not null then
        return settled;
    elsif state = 'pending' and q.blocked then
        return sendonce.block(q);
    elsif state = 'pending' then
        update sendonce.queue set
            version = version + 1, attempts = q.attempts, parts = q.parts, error = q.error,
            again = q.attempts > 0 or q.txid is not null,
            failures = q.failures, failing_since = q.failing_since, due_at = q.due_at, deadline = q.deadline,
            txid = sendonce.ready(q.due_at),
            place = coalesce(place, case when q.due_at is null and lane is not null then nextval('sendonce.ids') end),
            worker = null, claim = null, claimed_at = null, attempt = null
        where id = q.id;
        return state;
    end if;

    -- It waits no more. Only a doubt can be resolved in a way that must still wait.
    if q.blocked and state <> 'in_doubt' then
        update sendonce.dependencies set met = true where id = q.id and role <> 'draft';
    end if;
    -- The latest error may be that of a part which has been sent since.
    if jsonb_array_length(q.parts) > 1 and state in ('failed', 'in_doubt') then
        q.error := coalesce(jsonb_path_query_first(q.parts, '$[*] ? (@.state == $state).error',
                            jsonb_build_object('state', replace(state, 'in_doubt', 'unknown'))) #>> '{}', q.error);
    end if;
    delete from sendonce.queue where id = q.id;
    insert into sendonce.outcomes (
        id, destination, version, attempts, logged, tenant, state, receipt, parts, error, erase_at)
    values (q.id, q.destination, q.version + 1, q.attempts, true, q.tenant, state,
            jsonb_path_query_first(q.parts, '$[*].receipt'), q.parts,
            case when state <> 'sent'
                then coalesce(q.error, jsonb_path_query_first(q.parts, '$[*].error') #>> '{}') end,
            now() + q.keep_for);
    return state;
end $$;

-- Brings an ended effect back into the queue for `settle`. In its lane it joins at the back.
create or replace function sendonce.reopen(effect bigint) returns sendonce.queue language sql as $$
    with o as (delete from sendonce.outcomes where id = effect returning *)
    insert into sendonce.queue (
        id, key, destination, size, version, attempts, bulk, tenant, deadline, keep_for, lane, recipients, parts, error,
        blocked)
    select o.id, l.key, o.destination, coalesce(octet_length(l.message), 0), o.version, o.attempts, l.bulk, o.tenant,
           l.expires_at, l.keep_for, sendonce.short_hash(l.tenant, l.lane),
           case when d.rate_per_recipient is not null then sendonce.recipients(l.message::jsonb, d.family) end,
           o.parts, o.error, (select bool_or(not met) from sendonce.dependencies where id = effect)
    from o join sendonce.ledger l on l.tenant = o.tenant and l.id = effect
    join sendonce.destinations d on d.id = o.destination
    returning *
$$;
