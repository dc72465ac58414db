-- A database that may have forgotten commits.

-- Sets every running turn aside, and gives their number. After a restore, any of them may have finished in the lost
-- time.
create or replace function sendonce.set_turns_aside() returns bigint language sql as $$
    select from sendonce.leases l join sendonce.runs r using (tenant, turn) where r.state = 'running' for update of l;
    select count(*) from (select tenant, turn from sendonce.runs where state = 'running' for update) r,
        sendonce.set_aside(r.tenant, r.turn, 'the database was restored while it ran')
$$;

-- Puts locked rows in doubt: any part that had not ended may have been sent since the backup. Gives how many that made.
-- If nothing was lost, only what a claim covers is unknown.
create or replace function sendonce.doubt(ids bigint[], nothing_lost boolean) returns bigint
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
        -- A text's first piece and each try of a mail go under the effect's own key, so finding that shows only a
        -- beginning.
        select case d.family
            when 'chat' then jsonb_array_length(sendonce.parts_of(q)) = 1
            when 'mail' then cardinality(sendonce.recipients(l.message::jsonb, d.family)) > 1
        end into maybe_partly
        from sendonce.ledger l, sendonce.destinations d
        where l.tenant = q.tenant and l.id = q.id and d.id = q.destination;

        q.error := 'the database was restored, and this may have been sent since the backup';
        q.parts := sendonce.change_parts(sendonce.parts_of(q), '{pending,checking}', jsonb_build_object(
            'state', 'unknown', 'unknown_since', now(), 'error', q.error, 'maybe_partly', nullif(maybe_partly, false)));
        insert into sendonce.events (key, tenant, event, detail, actor)
        values (q.key, q.tenant, 'restored', q.error, sendonce.caller());
        doubted := doubted + (sendonce.settle(q) = 'in_doubt')::int;
    end loop;
    return doubted;
end $$;

-- Forgets what belonged to the old cluster and its processes.
create or replace function sendonce.start_afresh() returns void language sql as $$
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
