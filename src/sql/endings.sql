-- What follows when an effect ends, whether `settle` or `record_sent` ended it.

-- Tells the app about an effect, with another effect. One effect's reports share a lane, so they arrive in order.
-- They may quote its recipients, so they take its `keep_for`.
create or replace function sendonce.tell(
    of_tenant text, effect bigint, in_slot text, type text, at timestamptz, data jsonb
) returns void language plpgsql as $$
begin
    with report as (
        select l.report_to, l.keep_for, d.name, 'sendonce.report:' || l.key as turn,
               jsonb_build_object('type', type, 'timestamp', at, 'data', data || jsonb_build_object(
                   'key', l.key, 'tenant', l.tenant, 'turn', l.turn, 'slot', l.slot, 'destination', l.destination
               ))::text as body
        from sendonce.ledger l join sendonce.destinations d on d.id = l.report_to
        where l.tenant = of_tenant and l.id = effect
    ), entry as (
        insert into sendonce.ledger (
            id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message, lane, keep_for)
        select nextval('sendonce.ids'), sendonce.ledger_key(of_tenant, turn, in_slot), sendonce.digest(name, body),
               report_to, false, of_tenant, turn, in_slot, name, body, turn, keep_for
        from report on conflict do nothing
        returning *
    )
    insert into sendonce.queue (id, key, destination, size, bulk, tenant, txid, lane, place, keep_for)
    select id, key, destination_id, octet_length(message), bulk, tenant, sendonce.ready(null),
        sendonce.short_hash(tenant, lane), id, keep_for
    from entry;
end $$;

-- Tells the app how an effect ended.
create or replace function sendonce.report(o sendonce.outcomes) returns void language plpgsql as $$
begin
    perform sendonce.tell(o.tenant, o.id, o.state || ':' || o.version, 'effect.' || o.state, o.finished_at,
        jsonb_build_object('state', o.state, 'attempts', o.attempts, 'receipt', o.receipt, 'error', o.error));
end $$;

-- What the dead queue says of an effect that ended badly. It is all in our own words: a provider's may quote an
-- address, and a tenant chooses the names of its own destinations.
create or replace function sendonce.dead_letter(o sendonce.outcomes, key uuid) returns jsonb
language plpgsql stable as $$
declare
    last_event text;
    own_error text;
begin
    if o.state not in ('failed', 'in_doubt', 'expired') then
        return null;
    end if;
    last_event := (
        select e.event from sendonce.events e where e.key = $2 and e.event not in ('sent', 'differs')
        order by e.at desc limit 1);
    -- A refusal's error may be anybody's words, so it tells no cause. Every refusal is logged as an event.
    own_error := case when not exists (
        select from sendonce.events e where e.key = $2 and e.event = 'refused' and e.detail = o.error) then o.error end;
    return (
        select jsonb_build_object(
            'destination', case when d.tenant is null then d.name else '(own)' end, 'kind', d.kind,
            'ended_at', o.finished_at, 'attempts', o.attempts,
            'cause', case
                when o.state = 'expired' or starts_with(own_error, 'expired before') then 'expired'
                when last_event = 'restored' then 'restored'
                when starts_with(own_error, 'the worker died or froze while sending') then 'worker_lost'
                when o.state = 'in_doubt' then 'no_answer'
                when d.removed then 'destination_removed'
                when starts_with(own_error, 'gave up') then 'gave_up'
                when starts_with(own_error, 'it was to ') then 'dependency'
                when o.error like '% is suppressed%' and exists (
                    select from sendonce.suppressed s where s.tenant = o.tenant
                      and s.digest = sendonce.person_digest(o.tenant, split_part(o.error, ' is suppressed', 1))
                ) then 'suppressed'
                else 'refused'
            end)
        from sendonce.destinations d where d.id = o.destination);
end $$;

-- The one place for hooks on endings. It runs once for each statement, which may have ended a thousand effects.
create or replace function sendonce.on_ending() returns trigger language plpgsql as $$
declare
    o sendonce.outcomes;
begin
    -- A first-try success is not `logged`. The relay is watching its row, and it has no `report_to`.
    for o in select * from ended where logged loop
        insert into sendonce.endings (key, state, lane, details)
        select l.key, o.state, sendonce.short_hash(l.tenant, l.lane), sendonce.dead_letter(o, l.key)
        from sendonce.ledger l
        where l.tenant = o.tenant and l.id = o.id
          and (l.lane is not null or o.state in ('failed', 'in_doubt', 'expired'));
        perform sendonce.report(o);
    end loop;
    -- The first test is made once, and spares the second where nothing waits.
    if not sendonce.sees_all_commits() or exists (select from sendonce.dependencies where not met) then
        perform sendonce.ask_review(e.tenant, e.id, true) from ended e where not sendonce.sees_all_commits()
            or exists (select from sendonce.dependencies d where d.awaited = e.id and not d.met offset 0);
    end if;
    return null;
end $$;

create or replace trigger hooks after insert on sendonce.outcomes referencing new table as ended
execute function sendonce.on_ending();
