-- What people do: act on one effect, erase a tenant's, or declare a restore.

-- Does `action` to one effect if its state allows. The state is null for a key that the tenant does not have.
create function sendonce.act_for(tenant text, key uuid, action text, actor text, out done boolean, out state text, out obstacle text)
language plpgsql set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    l record;
    q sendonce.queue;
begin
    if action is null or action not in ('cancel', 'approve', 'retry', 'sent', 'resend', 'dismiss') then
        raise invalid_parameter_value using message = 'sendonce: an effect is resolved as sent, resend or dismiss';
    elsif octet_length(actor) > 255 then
        raise invalid_parameter_value using message = 'sendonce: "by" takes at most 255 bytes';
    end if;
    select e.id, e.send_at, e.expires_at, e.destination_id into l from sendonce.ledger e where e.key = key and e.tenant || '' = tenant;

    if action = 'cancel' then
        select * into q from sendonce.queue r where r.id = l.id and r.claim is null and not sendonce.reached_anyone(r.parts) for update;
    elsif action = 'approve' then
        select * into q from sendonce.queue r
        where r.id = l.id and sendonce.unfinished_state(r.claim, r.due_at) = 'awaiting_approval' for update;
    else
        perform from sendonce.outcomes o
        where o.id = l.id and not o.erased and o.state || '' = case action when 'retry' then 'failed' else 'in_doubt' end for update;
        if found then
            -- Nothing could be sent, and trying would wipe out what is known.
            select case when l.expires_at <= now() then 'it has expired' when d.removed then sendonce.was_removed(d) end
            into obstacle from sendonce.destinations d where d.id = l.destination_id and action in ('retry', 'resend');
            if obstacle is null then
                q := sendonce.reopen(l.id);
            end if;
        end if;
    end if;
    done := q.id is not null;
    if not done then
        state := coalesce((select o.state from sendonce.outcomes o where o.id = l.id),
                          (select sendonce.unfinished_state(r.claim, r.due_at) from sendonce.queue r where r.id = l.id));
        return;
    end if;

    insert into sendonce.events (key, tenant, event, actor)
    values (key, tenant, case when action in ('sent', 'resend', 'dismiss') then 'resolve_' || action else action end,
            coalesce(actor, sendonce.caller()));
    q.due_at := case when l.send_at > now() then l.send_at end;
    case action
        when 'retry' then
            q.parts := sendonce.change_parts(q.parts, '{failed}', '{"state": "pending", "error": null}');
            -- A message that could not be rendered was never split.
            q.parts := nullif(q.parts, sendonce.parts_of(null));
        when 'sent' then
            q.parts := sendonce.change_parts(q.parts, '{unknown}', '{"state": "sent", "error": null, "maybe_partly": null}');
            q.error := null;
        when 'resend' then
            q.parts := sendonce.change_parts(q.parts, '{unknown}',
                '{"state": "pending", "error": null, "unknown_since": null, "identity": null, "maybe_partly": null}');
            q.parts := nullif(q.parts, sendonce.parts_of(null));
        else
            null;
    end case;
    state := case
        when action = 'cancel' then sendonce.settle(q, 'cancelled')
        when action = 'dismiss' then sendonce.settle(q, 'dismissed')
        when action = 'approve' and q.deadline <= now() then sendonce.expire(q)
        else sendonce.settle(q)
    end;
end $$;

create function sendonce.act(key uuid, action text, by text default null, out done boolean, out state text, out obstacle text)
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select * from sendonce.act_for(sendonce.required_tenant(), $1, $2, $3)
$$;

create function sendonce.cancel(key uuid, by text default null) returns text
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select state from sendonce.act($1, 'cancel', $2)
$$;

create function sendonce.approve(key uuid, by text default null) returns text
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select state from sendonce.act($1, 'approve', $2)
$$;

-- Erasing and restoring ----------------------------------------------------------------------------------------------

-- Goes through a tenant's next thousand effects. Of those that are over, it also erases what retention leaves.
create function sendonce.erase_tenant(tenant text, after bigint, out last bigint, out erased bigint, out in_doubt bigint, out unfinished bigint)
language plpgsql set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    batch bigint[] := array(select l.id from sendonce.ledger l where l.tenant = tenant and l.id > after order by l.id limit 1000);
    ended bigint[] := array(select o.id from sendonce.outcomes o where o.id = any (batch) and o.state <> 'in_doubt' for update);
begin
    perform sendonce.erase(array(select o.id from sendonce.outcomes o where o.id = any (ended) and not o.erased));
    update sendonce.outcomes o set error = null where o.id = any (ended) and o.error is not null;
    update sendonce.ledger l set lane = null where l.tenant = tenant and l.id = any (ended) and l.lane is not null;
    update sendonce.events e set detail = null
    where e.key = any (array(select l.key from sendonce.ledger l where l.tenant = tenant and l.id = any (ended))) and e.detail is not null;

    last := batch[cardinality(batch)];
    erased := cardinality(ended);
    in_doubt := (select count(*) from sendonce.outcomes o where o.id = any (batch) and o.state || '' = 'in_doubt');
    unfinished := cardinality(batch) - erased - in_doubt;
end $$;

-- Puts locked rows in doubt: any part that had not ended may have been sent since the backup. Gives how many that made.
-- If nothing was lost, only what a claim covers is unknown.
create function sendonce.doubt(ids bigint[], nothing_lost boolean) returns bigint
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    q sendonce.queue;
    maybe_partly boolean;
    doubted bigint := 0;
begin
    for q in select * from sendonce.queue where id = any (ids) loop
        if nothing_lost then
            doubted := doubted + (sendonce.conclude_unanswered(q) = 'in_doubt')::int;
            continue;
        end if;
        q := sendonce.apply(q, q.attempt, '[]', false);
        -- A text's first piece and each try of a mail go under the effect's own key, so finding that shows only a beginning.
        select case d.family
            when 'chat' then jsonb_array_length(sendonce.parts_of(q)) = 1
            when 'mail' then cardinality(sendonce.recipients(l.message::jsonb, d.family)) > 1
        end into maybe_partly
        from sendonce.ledger l, sendonce.destinations d where l.tenant = q.tenant and l.id = q.id and d.id = q.destination;

        q.error := 'the database was restored, and this may have been sent since the backup';
        q.parts := sendonce.change_parts(sendonce.parts_of(q), '{pending,checking}', jsonb_build_object(
            'state', 'unknown', 'unknown_since', now(), 'error', q.error, 'maybe_partly', nullif(maybe_partly, false)));
        insert into sendonce.events (key, tenant, event, detail, actor) values (q.key, q.tenant, 'restored', q.error, sendonce.caller());
        doubted := doubted + (sendonce.settle(q) = 'in_doubt')::int;
    end loop;
    return doubted;
end $$;

-- Forgets what belonged to the old cluster and its processes.
create function sendonce.start_afresh() returns void language sql as $$
    delete from sendonce.processes;
    update sendonce.queue set txid = sendonce.txid(), version = version + 1 where txid <> sendonce.txid();
    -- Hints, and a worker that outlived a failover, may know revisions and destinations from the lost time.
    update sendonce.destinations set txid = sendonce.txid(), revision = revision + 1000000;
    select setval(ids, nextval(ids) + 1000000) from pg_get_serial_sequence('sendonce.destinations', 'id') ids;
    -- The broker may still hold hints with ids from the lost time, which must not come to mean other effects.
    select setval('sendonce.ids', nextval('sendonce.ids') + 10000000000);
    delete from sendonce.census;
    update sendonce.bookkeeping set tallied_at = '-infinity', horizon = null;
    select sendonce.tally();
$$;
