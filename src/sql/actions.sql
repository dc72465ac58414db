-- What people do to one effect: cancel, approve, reject, retry or resolve it.
--
-- `sendonce.allows(action, state)` is written from `Action::states` in src/db/effects.rs.

-- An effect's state, which is null for a key that the tenant does not have, and why `action` cannot be done to it, if
-- it cannot. A decision is for the ending that the person saw, so one made `as_of` a time is void for a later ending.
create or replace function sendonce.obstacle_to(
    tenant text, key uuid, action text, as_of timestamptz, out state text, out obstacle text
)
language plpgsql stable set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    l record;
    q sendonce.queue;
    o sendonce.outcomes;
    d sendonce.destinations;
begin
    -- `|| ''` keeps the planner from reading the tenant's every row by the primary key.
    select e.id, e.expires_at, e.destination_id into l from sendonce.ledger e
    where e.key = key and e.tenant || '' = tenant;
    select * into q from sendonce.queue where id = l.id;
    select * into o from sendonce.outcomes where id = l.id;
    select * into d from sendonce.destinations where id = l.destination_id;
    state := case when q.id is not null then sendonce.unfinished_state(q.claim, q.due_at) else o.state end;
    obstacle := case
        when state is null then 'there is no such effect'
        when not sendonce.allows(action, state) then 'it is ' || state
        when sendonce.reached_anyone(q.parts) then 'a part of it was sent, or may have been'
        when sendonce.is_held(q.id) then 'it may have been sent before a restore: run `sendonce restored` first'
        -- Many clients keep times to the millisecond.
        when date_trunc('milliseconds', o.finished_at) > as_of then 'it has ended again since this was decided'
        when action not in ('retry', 'resend') then null
        -- Nothing could be sent, and trying would wipe out what is known.
        when o.erased then 'its message has been erased'
        when l.expires_at <= now() then 'it has expired'
        when d.removed then sendonce.was_removed(d)
        when action = 'retry' then sendonce.replaced_by(l.id)
    end;
end $$;

-- Does `action` to one effect, unless there is an obstacle.
create or replace function sendonce.act_for(
    tenant text, key uuid, action text, actor text, as_of timestamptz default null,
    out done boolean, out state text, out obstacle text
)
language plpgsql set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    l record;
    q sendonce.queue;
    is_locked boolean;
begin
    if sendonce.allows(action, '') is null then
        raise invalid_parameter_value using message = 'sendonce: an effect is resolved as sent, resend or dismiss';
    elsif octet_length(actor) > 255 then
        raise invalid_parameter_value using message = 'sendonce: "by" takes at most 255 bytes';
    end if;
    select e.id, e.send_at into l from sendonce.ledger e where e.key = key and e.tenant || '' = tenant;

    -- Only a row that allows the action is locked, since the app's transaction may stay open.
    select * into q from sendonce.queue r
    where r.id = l.id and sendonce.allows(action, sendonce.unfinished_state(r.claim, r.due_at))
      and not sendonce.reached_anyone(r.parts)
    for update;
    if not found then
        perform from sendonce.outcomes o where o.id = l.id and sendonce.allows(action, o.state) for update;
    end if;
    is_locked := found;
    select o.state, coalesce(o.obstacle, case when not is_locked then 'it changed just now' end) into state, obstacle
    from sendonce.obstacle_to(tenant, key, action, as_of) o;
    done := obstacle is null;
    if not done then
        return;
    elsif q.id is null then
        q := sendonce.reopen(l.id);
    end if;

    insert into sendonce.events (key, tenant, event, actor)
    values (key, tenant, case when action in ('sent', 'resend', 'dismiss') then 'resolve_' || action else action end,
            coalesce(actor, sendonce.caller()));
    q.due_at := case when l.send_at > now() then l.send_at end;
    case action
        when 'retry' then
            -- A call's receipt is the answer that refused it. A piece's names the message that is to be changed.
            q.parts := sendonce.change_parts(q.parts, '{failed}', '{"state": "pending", "error": null}'::jsonb
                || case when sendonce.in_order(q.parts) then '{}'::jsonb else '{"receipt": null}' end);
            -- A message that could not be rendered was never split.
            q.parts := nullif(q.parts, sendonce.parts_of(null));
            q := sendonce.wait_again(q);
        when 'sent' then
            q.parts := sendonce.change_parts(
                q.parts, '{unknown}', '{"state": "sent", "error": null, "maybe_partly": null}');
            q.error := null;
        when 'resend' then
            q.parts := sendonce.change_parts(q.parts, '{unknown}',
                '{"state": "pending", "error": null, "unknown_since": null, "identity": null, "maybe_partly": null}');
            q.parts := nullif(q.parts, sendonce.parts_of(null));
        else
            null;
    end case;
    state := case
        when action in ('cancel', 'reject') then sendonce.settle(q, 'cancelled')
        when action = 'dismiss' then sendonce.settle(q, 'dismissed')
        when action = 'approve' and q.deadline <= now() then sendonce.expire(q)
        else sendonce.settle(q)
    end;
    perform sendonce.tell_dependents(tenant, l.id);
end $$;

create or replace function sendonce.act(
    key uuid, action text, by text default null, as_of timestamptz default null,
    out done boolean, out state text, out obstacle text
)
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select * from sendonce.act_for(sendonce.required_tenant(), $1, $2, $3, $4)
$$;

create or replace function sendonce.cancel(key uuid, by text default null) returns text
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select state from sendonce.act($1, 'cancel', $2)
$$;

create or replace function sendonce.approve(key uuid, by text default null) returns text
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select state from sendonce.act($1, 'approve', $2)
$$;
