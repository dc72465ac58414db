-- What follows when an effect ends, whether `settle` or `record_sent` ended it.

-- Tells the app how an effect ended, with another effect. One effect's reports share a lane, so they arrive in order.
create or replace function sendonce.report(o sendonce.outcomes) returns void language plpgsql as $$
begin
    with report as (
        select l.report_to, d.name, 'sendonce.report:' || l.key as turn, o.state || ':' || o.version as slot,
               jsonb_build_object('type', 'effect.' || o.state, 'timestamp', o.finished_at, 'data', jsonb_build_object(
                   'key', l.key, 'tenant', l.tenant, 'turn', l.turn, 'slot', l.slot, 'destination', l.destination,
                   'state', o.state, 'attempts', o.attempts, 'receipt', o.receipt, 'error', o.error))::text as body
        from sendonce.ledger l join sendonce.destinations d on d.id = l.report_to
        where l.tenant = o.tenant and l.id = o.id
    ), entry as (
        insert into sendonce.ledger (
            id, key, digest, destination_id, bulk, tenant, turn, slot, destination, message, lane)
        select nextval('sendonce.ids'), sendonce.ledger_key(o.tenant, turn, slot), sendonce.digest(name, body),
               report_to, false, o.tenant, turn, slot, name, body, turn
        from report on conflict do nothing
        returning *
    )
    insert into sendonce.queue (id, key, destination, size, bulk, tenant, txid, lane, place)
    select id, key, destination_id, octet_length(message), bulk, tenant, sendonce.ready(null),
        sendonce.short_hash(tenant, lane), id
    from entry;
end $$;

-- The one place for hooks on endings. It runs once for each statement, which may have ended a thousand effects.
create or replace function sendonce.on_ending() returns trigger language plpgsql as $$
declare
    o sendonce.outcomes;
begin
    -- A first-try success is not `logged`. The relay is watching its row, and it has no `report_to`.
    for o in select * from ended where logged loop
        insert into sendonce.endings (key, state, lane)
        select l.key, o.state, sendonce.short_hash(l.tenant, l.lane) from sendonce.ledger l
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
