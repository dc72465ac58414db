-- Effects that wait for other effects: `after`, `instead_of`, and the references in a chat message.
--
-- Such an effect is `blocked`: it stands in the queue with no `txid`, so no relay publishes it. Whoever enqueues, ends
-- or acts on an effect only asks for a review, and touches no other effect's row. Relays decide, in reviews.sql.
-- An effect can only name one that was enqueued before it, so dependencies form no circle.
--
-- Even short functions here are PL/pgSQL, which keeps its plans. Postgres plans an SQL function anew for each call.

create or replace function sendonce.ask_review(tenant text, id bigint, moved boolean) returns void
language plpgsql as $$
begin
    insert into sendonce.reviews (tenant, id, moved) select $1, $2, $3 where sendonce.wake();
end $$;

-- A transaction with one snapshot cannot see a dependency that is newer, so it asks whether or not it sees one.
create or replace function sendonce.sees_all_commits() returns boolean language sql stable
return current_setting('transaction_isolation') = 'read committed';

-- Asks for a review of whatever waits for an effect that the caller has just changed.
create or replace function sendonce.tell_dependents(tenant text, effect bigint) returns void language plpgsql as $$
begin
    if not sendonce.sees_all_commits()
        or exists (select from sendonce.dependencies where awaited = effect and not met) then
        perform sendonce.ask_review(tenant, effect, true);
    end if;
end $$;

-- The effect that an argument or a field names.
create or replace function sendonce.named_effect(l sendonce.ledger, role text, reference jsonb) returns sendonce.ledger
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    of_turn text := coalesce(reference ->> 'turn', l.turn);
    other sendonce.ledger;
begin
    select * into other from sendonce.ledger where key = sendonce.ledger_key(l.tenant, of_turn, reference ->> 'slot');
    perform sendonce.refuse(role || ': ' || case
        when reference - '{slot,turn}'::text[] <> '{}' then 'a reference has only "slot" and "turn"'
        when other.id = l.id then 'an effect cannot wait for itself'
        when other.id is null or other.draft then format(
            'slot "%s" of turn "%s" has not been enqueued', left(reference ->> 'slot', 255), left(of_turn, 255))
        -- A provider's ids mean nothing anywhere else.
        when role not in ('after', 'instead_of') and other.destination_id <> l.destination_id
            then format('slot "%s" goes to another destination, "%s"', other.slot, other.destination)
    end);
    return other;
end $$;

-- Whether a chat message has a field for `depend` to look at.
create or replace function sendonce.may_refer(family text, message jsonb) returns boolean language sql immutable
return family = 'chat' and (message ?| '{edit,delete}'
    or 'object' in (jsonb_typeof(message -> 'reply_to'), jsonb_typeof(message -> 'thread'))) is true;

-- Records what an effect that has just been inserted waits for, and blocks it if that is anything.
create or replace function sendonce.depend(key uuid, after text, instead_of text, message jsonb, family text)
returns void language plpgsql set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    l sendonce.ledger := (select e from sendonce.ledger e where e.key = key);
    other sendonce.ledger;
    named record;
begin
    perform sendonce.refuse('after and instead_of name the same slot, so it could never go') where after = instead_of;
    for named in
        select role, jsonb_build_object('slot', slot) as target
        from (values ('after', after), ('instead_of', instead_of)) a (role, slot) where slot is not null
        union all
        select role, message -> role from unnest('{reply_to,thread,edit,delete}'::text[]) role
        where family = 'chat' and jsonb_typeof(message -> role) <> 'null'
    loop
        other := case when jsonb_typeof(named.target) = 'object' and named.target ? 'slot'
            then sendonce.named_effect(l, named.role, named.target) end;
        if named.role in ('edit', 'delete') then
            perform sendonce.depend_on_message(l, named.role, message, other);
        elsif other.id is not null then
            -- The third choice also stands in for the first, which somebody may retry after the second has failed.
            insert into sendonce.dependencies (id, role, awaited)
            select l.id, named.role, other.id union all
            select l.id, d.role, d.awaited from sendonce.dependencies d
            where d.id = other.id and d.role = 'instead_of' and named.role = 'instead_of';
        end if;
    end loop;

    if num_nonnulls(after, instead_of) > 0 then
        perform sendonce.refuse('instead_of: at most 10 effects may stand in for one another')
        from sendonce.dependencies d where d.id = l.id and d.role = 'instead_of' having count(*) >= 10;
        update sendonce.ledger e set after = after, instead_of = instead_of where e.key = key;
    end if;
    perform sendonce.block(q) from sendonce.queue q
    where q.id = l.id and exists (select from sendonce.dependencies d where d.id = l.id);
end $$;

-- Writes a locked row back to wait for its review. It keeps no time of its own, which would make it ready.
create or replace function sendonce.block(q sendonce.queue) returns text language plpgsql as $$
begin
    update sendonce.queue set
        blocked = true, txid = null, version = version + 1, parts = q.parts, error = q.error,
        due_at = case when q.due_at = 'infinity' then q.due_at end,
        waits_for = (select l.key from sendonce.ledger l where l.tenant = q.tenant and l.id = (
            select max(awaited) from sendonce.dependencies d where d.id = q.id and d.awaited <> q.id)),
        place = coalesce(place, case when q.due_at is null then nextval('sendonce.ids') end)
    where id = q.id;
    perform sendonce.ask_review(q.tenant, q.id, false);
    return sendonce.unfinished_state(null, q.due_at);
end $$;

-- Whether anybody got, or may have got, anything of an ended effect. Erasure takes its parts, but not its history.
create or replace function sendonce.may_have_arrived(o sendonce.outcomes) returns boolean language sql stable as $$
    select o.state in ('sent', 'in_doubt') or sendonce.reached_anyone(o.parts) or o.erased and (
        o.receipt is not null or exists (
            select from sendonce.ledger l join sendonce.events e on e.key = l.key
            where l.tenant = o.tenant and l.id = o.id and e.event in ('unknown', 'restored')))
$$;

-- Why a failed effect, whose outcome the caller has locked, must not be tried again: another has gone in its place.
create or replace function sendonce.replaced_by(effect bigint) returns text language sql stable as $$
    select format('slot "%s" %s instead of it', other.slot, case when q.id is null then 'went' else 'is going' end)
    from (select tenant, turn from sendonce.outcomes join sendonce.ledger using (tenant, id) where id = effect) l
    join sendonce.ledger other on other.turn = l.turn and other.tenant || '' = l.tenant and other.instead_of is not null
    join sendonce.dependencies d on (d.id, d.role, d.awaited) = (other.id, 'instead_of', effect)
    left join sendonce.queue q on q.id = other.id left join sendonce.outcomes o on o.id = other.id
    where q.id is not null and d.met or sendonce.may_have_arrived(o) limit 1
$$;

-- Makes a row that `retry` has reopened wait again for all that it depends on, and for an approval that it never got.
create or replace function sendonce.wait_again(q sendonce.queue) returns sendonce.queue language plpgsql as $$
begin
    if q.blocked is not null then
        q.blocked := true;
        if exists (select from sendonce.dependencies where id = q.id and unapproved) then
            q.due_at := 'infinity';
        end if;
        update sendonce.dependencies set met = false, unapproved = null where id = q.id and role <> 'draft';
    end if;
    return q;
end $$;
