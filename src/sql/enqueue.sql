-- The way in. All of it runs inside the app's transaction.

-- Answers a second enqueue of a key, or gives nulls if there was no first. An open stream gives `draft`.
create or replace function sendonce.replay(key uuid, digest uuid, out outcome text, out state text)
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    first record;
begin
    select l.tenant, l.turn, l.slot, l.digest, l.draft, l.created_at = now() and q.txid is not distinct from
               (case when q.due_at is null and q.blocked is not true then sendonce.txid() end) as just_now,
           coalesce(o.state, sendonce.unfinished_state(q.claim, q.due_at)) as state
    into first
    from sendonce.ledger l left join sendonce.queue q on q.id = l.id left join sendonce.outcomes o on o.id = l.id
    where l.key = replay.key;
    if not found then
        return;
    end if;

    state := first.state;
    outcome := case when first.draft then 'draft' when first.digest = digest then 'replayed' else 'differs' end;
    if outcome = 'differs' and first.just_now then
        raise invalid_parameter_value using hint = 'Give each message of a turn a slot of its own.', message = format(
            'sendonce: slot "%s" of turn "%s" was given two different messages in one transaction',
            first.slot, first.turn);
    elsif outcome = 'differs' then
        insert into sendonce.events (key, tenant, event, detail)
        values (key, first.tenant, 'differs', 'a replay had another message or destination, and was not sent');
    end if;
end $$;

-- Postgres prepares each expression anew in each transaction that reaches it, and that is half of what a call costs.
-- So whatever a plain call does not need stands behind an `if`.
create or replace function sendonce.enqueue(
    turn text, slot text, destination text, message jsonb,
    tenant text default null, lane text default null, priority text default 'normal',
    send_at timestamptz default null, expires_at timestamptz default null, needs_approval boolean default false,
    keep_for interval default null, report_to text default null, traceparent text default null,
    after text default null, instead_of text default null,
    out key uuid, out outcome text, out state text
) language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
declare
    body text := message;
    id bigint;
    destination_id int;
    family text;
    rate_per_recipient float8;
    due_at timestamptz;
    report_id int;
    lane_hash bigint;
    place bigint;
    recipients bigint[];
    problem text;
    depends boolean;
    stream bigint;
begin
    tenant := sendonce.required_tenant(tenant);
    key := sendonce.ledger_key(tenant, turn, slot);
    select nextval('sendonce.ids'), * into id, destination_id, family, rate_per_recipient
    from sendonce.destinations_for(tenant, destination);

    -- A quick look that nearly every call passes. The checks themselves take longer to prepare.
    if (found and '' <> all (array[tenant, turn, slot]) and octet_length(tenant || turn || slot) <= 255
        and octet_length(body) <= 1024 * 1024) is not true then
        perform sendonce.refuse(sendonce.check_ids(tenant, turn, slot));
        problem := sendonce.check_message(destination, destination_id, body);
    end if;
    if needs_approval or priority <> 'normal'
      or num_nonnulls(send_at, expires_at, keep_for, report_to, traceparent, after, instead_of) > 0 then
        depends := num_nonnulls(after, instead_of) > 0;
        due_at := sendonce.first_due(needs_approval, send_at);
        if report_to is not null then
            report_id := sendonce.report_destination(tenant, report_to);
        end if;
        problem := coalesce(problem,
            sendonce.check_options(priority, send_at, expires_at, keep_for, report_to, report_id, traceparent));
        keep_for := sendonce.kept_for(keep_for);
    end if;
    if family <> 'webhook' or lane is not null or rate_per_recipient is not null then
        problem := coalesce(problem, sendonce.check_addressing(family, message, lane));
        if lane is not null or family = 'chat' then
            lane := sendonce.lane_for(family, destination, message, lane);
            lane_hash := sendonce.short_hash(tenant, lane);
            place := sendonce.first_place(id, lane, due_at);
            depends := depends or sendonce.may_refer(family, message);
        end if;
        if rate_per_recipient is not null and problem is null then
            recipients := sendonce.recipients(message, family);
        end if;
    end if;

    if problem is null then
        insert into sendonce.ledger (id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message,
                                     lane, send_at, expires_at, keep_for, report_to, traceparent)
        values (id, key, sendonce.digest(destination, body), destination_id, (priority = 'bulk') is true, tenant,
                turn, slot, destination, body, lane, send_at, expires_at, keep_for, report_id, traceparent)
        on conflict on constraint one_effect_a_key do nothing;
        if found then
            insert into sendonce.queue (id, key, destination, size, bulk, tenant, txid, due_at, deadline, keep_for,
                                        lane, place, recipients)
            values (id, key, destination_id, octet_length(body), (priority = 'bulk') is true, tenant,
                    sendonce.ready(due_at), due_at, expires_at, keep_for, lane_hash, place, recipients);
            if depends then
                perform sendonce.depend(key, after, instead_of, message, family);
            end if;
            outcome := 'created';
            state := sendonce.unfinished_state(null, due_at);
            return;
        end if;
    end if;

    -- A replay is no error, whatever has become of its destination since.
    select r.outcome, r.state into outcome, state from sendonce.replay(key, sendonce.digest(destination, body)) r;
    if outcome <> 'draft' then
        return;
    end if;

    perform sendonce.refuse(problem);
    stream := sendonce.close_stream(key, destination_id, destination, message);
    select e.outcome, e.state into outcome, state from sendonce.enqueue(turn, slot, destination, message, tenant, lane,
        priority, send_at, expires_at, needs_approval, keep_for, report_to, traceparent, after, instead_of) e;
    if stream is not null then
        perform sendonce.follow_stream(key, stream);
    end if;
end $$;
