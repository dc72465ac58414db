-- The way in. All of it runs inside the app's transaction.

-- What a name may mean to a tenant: first its own destination, then the shared one. The first row counts.
create or replace function sendonce.destinations_for(tenant text, name text)
returns table (id int, family text, rate_per_recipient float8)
language sql stable as $$
    select id, family, rate_per_recipient from sendonce.destinations where name = $2 and tenant = $1 and not removed
    union all
    select id, family, rate_per_recipient from sendonce.destinations
    where name = $2 and tenant is null and not removed and coalesce($1 = any (tenants), true)
$$;

-- Answers a second enqueue of a key, or gives nulls if there was no first.
create or replace function sendonce.replay(key uuid, digest uuid, out outcome text, out state text)
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    first record;
begin
    select l.tenant, l.turn, l.slot, l.digest, l.created_at = now() and q.txid is not distinct from
               (case when q.due_at is null then sendonce.txid() end) as just_now,
           coalesce(o.state, sendonce.unfinished_state(q.claim, q.due_at)) as state
    into first
    from sendonce.ledger l left join sendonce.queue q on q.id = l.id left join sendonce.outcomes o on o.id = l.id
    where l.key = replay.key;
    if not found then
        return;
    end if;

    state := first.state;
    outcome := case when first.digest = digest then 'replayed' else 'differs' end;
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
begin
    tenant := sendonce.required_tenant(tenant);
    key := sendonce.ledger_key(tenant, turn, slot);
    select nextval('sendonce.ids'), * into id, destination_id, family, rate_per_recipient
    from sendonce.destinations_for(tenant, destination);

    if (found and '' <> all (array[tenant, turn, slot]) and octet_length(tenant || turn || slot) <= 255
        and octet_length(body) <= 25 * 1024 * 1024) is not true then
        perform sendonce.refuse(coalesce(
            sendonce.check_id('tenant', tenant), sendonce.check_id('turn', turn), sendonce.check_id('slot', slot)));
        problem := case
            when id is null then format('unknown destination "%s"', left(destination, 255))
            when body is null then 'message is null'
            when octet_length(body) > 25 * 1024 * 1024
                then format('message is %s bytes; the limit is 25 MiB', octet_length(body))
        end;
    end if;
    if needs_approval or priority <> 'normal'
      or num_nonnulls(send_at, expires_at, keep_for, report_to, traceparent) > 0 then
        due_at := case when needs_approval then 'infinity' when send_at > clock_timestamp() then send_at end;
        if report_to is not null then
            select d.id into report_id from (select * from sendonce.destinations_for(tenant, report_to) limit 1) d
            where d.family = 'webhook';
        end if;
        problem := coalesce(problem, case
            when priority not in ('normal', 'bulk') then 'priority is either normal or bulk'
            when report_to is not null and report_id is null
                then format('report_to "%s" is no webhook destination', left(report_to, 255))
            when keep_for is not null and sendonce.span(keep_for, '1000 years') is null
                then 'keep_for is negative or over 1000 years'
            when send_at not between '0001-01-01Z' and '9999-12-31Z' then 'send_at is out of range'
            when expires_at not between '0001-01-01Z' and '9999-12-31Z' then 'expires_at is out of range'
            when octet_length(traceparent) > 255 then 'traceparent is over 255 bytes'
        end);
        keep_for := sendonce.span(keep_for, '1000 years');
    end if;
    if family <> 'webhook' or lane is not null or rate_per_recipient is not null then
        if family = 'mail' and (message ?| '{cc,bcc}' or jsonb_typeof(message -> 'to') = 'array') then
            if (select count(distinct one) from sendonce.addressees(message) one) > 100 then
                problem := coalesce(problem, 'a mail takes at most 100 recipients');
            end if;
        end if;
        if lane is not null or family = 'chat' then
            problem := coalesce(
                problem, case when octet_length(lane) not between 1 and 255 then 'lane takes 1 to 255 bytes' end);
            lane := coalesce(lane, destination || ':' || left(message ->> 'to', 255));
            lane_hash := sendonce.short_hash(tenant, lane);
            place := case when due_at is null and lane is not null then id end;
        end if;
        if rate_per_recipient is not null and problem is null then
            recipients := sendonce.recipients(message, family);
        end if;
    end if;

    if problem is null then
        insert into sendonce.ledger (id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message,
                                     lane, send_at, expires_at, keep_for, report_to, traceparent)
        values (id, key, sendonce.digest(destination, body), destination_id, (priority = 'bulk') is true,
                tenant, turn, slot, destination, body, lane, send_at, expires_at, keep_for, report_id, traceparent)
        on conflict on constraint one_effect_a_key do nothing;
        if found then
            insert into sendonce.queue (
                id, key, destination, size, bulk, tenant, txid, due_at, deadline, keep_for, lane, place, recipients)
            values (id, key, destination_id, octet_length(body), (priority = 'bulk') is true, tenant,
                    sendonce.ready(due_at), due_at, expires_at, keep_for, lane_hash, place, recipients);
            outcome := 'created';
            state := sendonce.unfinished_state(null, due_at);
            return;
        end if;
    end if;

    -- A replay is no error, whatever has become of its destination since.
    select r.outcome, r.state into outcome, state from sendonce.replay(key, sendonce.digest(destination, body)) r;
    if outcome is null then
        perform sendonce.refuse(problem);
    end if;
end $$;
