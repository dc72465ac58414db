-- The destinations that tenants set for themselves, and the removal of any.

-- Every destination that a tenant may use.
create or replace function sendonce.destinations_of(tenant text) returns setof sendonce.destinations
language sql stable as $$
    select d.*
    from (select name from sendonce.destinations where tenant = $1 and not removed
          union select name from sendonce.destinations where tenant is null and not removed) n,
         lateral (select id from sendonce.destinations_for($1, n.name) limit 1) f, sendonce.destinations d
    where $1 is not null and d.id = f.id
$$;

-- Stops claims, and the clock on which effects are given up. An operator's pause outranks any other.
create or replace function sendonce.pause_destination(id int, by_tenant boolean default false) returns void
language sql as $$
    update sendonce.destinations d set paused_at = coalesce(paused_at, now()), gone = false, paused_by_tenant = $2
    where d.id = $1 and (not $2 or paused_at is null)
$$;

-- Ends a pause, and any wait or probing too.
create or replace function sendonce.resume_destination(id int) returns void language sql as $$
    update sendonce.destinations d
    set paused_for = paused_for + coalesce(now() - paused_at, '0'), paused_at = null, gone = false,
        paused_by_tenant = false,
        -- Workers then open it anew, and forget that its sends must wait for a probe.
        revision = revision + (unanswered_tenants <> '{}')::int
    where d.id = $1;
    select sendonce.reset_breakers($1);
$$;

-- The relay follows destinations as it follows the queue.
create or replace function sendonce.destination_changed() returns trigger language plpgsql as $$
begin
    new.txid := sendonce.ready(null);
    return new;
end $$;

create or replace trigger changed before update on sendonce.destinations
for each row execute function sendonce.destination_changed();

-- Makes changes to a tenant's destinations go one at a time.
create or replace function sendonce.lock_destinations(tenant text) returns void language sql as $$
    select pg_advisory_xact_lock(sendonce.short_hash('sendonce.destinations', $1))
$$;

-- The sealed settings of a tenant's own destinations. If `locked`, nobody else sets them until the transaction ends.
create or replace function sendonce.own_settings_for(tenant text, locked boolean)
returns table (name text, sealed bytea) language sql as $$
    select sendonce.lock_destinations($1) where $2;
    select d.name, s.sealed from sendonce.destinations d join sendonce.sealed_settings s on s.destination = d.id
    where d.tenant = $1 and not d.removed
$$;

-- Why a tenant may not have its own destination of this name and family, or null if it may.
-- The app sends its own messages, such as password resets, to a shared name, and they must not reach the tenant.
create or replace function sendonce.name_conflict(tenant text, name text, family text) returns text
language sql stable as $$
    select case
        when not d.overridable
            then format('"%s" is a shared destination that is not overridable: use another name', d.name)
        when d.family <> $3
            then format('"%s" is a shared destination of the family %s: use such a kind, or another name', $2, d.family)
    end
    from sendonce.destinations d
    where d.name = $2 and d.tenant is null and not d.removed and coalesce($1 = any (d.tenants), true)
$$;

-- Notes which own destinations of this name, or of any, have such a conflict, so that `enqueue` need not ask.
create or replace function sendonce.rank_own_destinations(name text) returns void language sql as $$
    select pg_advisory_xact_lock(sendonce.short_hash('sendonce.names', $1));
    update sendonce.destinations d set outranked = not d.outranked
    where d.tenant is not null and coalesce(d.name = $1, true)
      and d.outranked <> (sendonce.name_conflict(d.tenant, d.name, d.family) is not null);
$$;

-- Creates or replaces a tenant's own destination, and gives whether it is new.
-- One that was removed comes back under its old id, so that the effects which failed with it can be retried.
create or replace function sendonce.set_destination_for(
    tenant text, name text, kind text, family text, concurrency int, rate float8, rate_per_recipient float8,
    give_up_after interval, recovers boolean, sealed bytea, edits boolean, draft_rate float8
) returns boolean language plpgsql as $$
#variable_conflict use_variable
declare
    old sendonce.destinations;
    target int;
begin
    give_up_after := sendonce.span(give_up_after, '1000 years');
    perform sendonce.refuse(coalesce(sendonce.check_id('tenant', tenant), sendonce.check_id('name', name),
        case when give_up_after is null then 'give_up_after is negative or over 1000 years' end));
    perform sendonce.lock_destinations(tenant);
    perform pg_advisory_xact_lock(sendonce.short_hash('sendonce.names', name));
    perform sendonce.refuse(sendonce.name_conflict(tenant, name, family));
    select * into old from sendonce.destinations d
    where d.tenant = tenant and d.name = name and (not d.removed or d.kind = kind)
    order by d.removed limit 1 for no key update;
    perform sendonce.refuse(case
        -- Its backlog was written for that kind, and its unknown attempts can be settled only there.
        when old.kind <> kind
            then format('destination "%s" is of kind %s: remove it first, or use another name', name, old.kind)
        when old.removed is not false
            and (select count(*) from sendonce.destinations d where d.tenant = tenant and not d.removed) >= 100
        then 'a tenant may have at most 100 destinations'
    end);

    update sendonce.destinations d
    set concurrency = concurrency, rate = rate, rate_per_recipient = rate_per_recipient, give_up_after = give_up_after,
        recovers = recovers, edits = edits, draft_rate = draft_rate, revision = d.revision + 1, removed = false,
        -- New settings end a pause that the old receiver asked for, but not an operator's.
        gone = false, paused_at = case when not d.gone then d.paused_at end,
        paused_for = d.paused_for + case when d.gone then now() - d.paused_at else '0' end
    where d.id = old.id returning d.id into target;
    if not found then
        insert into sendonce.destinations as d (
            name, tenant, kind, family, concurrency, rate, rate_per_recipient, give_up_after, recovers, edits,
            draft_rate)
        values (name, tenant, kind, family, concurrency, rate, rate_per_recipient, give_up_after, recovers, edits,
                draft_rate)
        returning d.id into target;
    end if;
    perform sendonce.reset_breakers(target);
    update sendonce.destinations d set removed_while_paused = false
    where d.tenant = tenant and d.name = name and d.removed_while_paused;
    if found then
        update sendonce.destinations d set paused_at = now() where d.id = target;
    end if;
    insert into sendonce.sealed_settings values (target, sealed)
    on conflict (destination) do update set sealed = excluded.sealed;
    return old.removed is not false;
end $$;

-- Removes a tenant's destination, or a shared one if `tenant` is null, and ends up to 5,000 of its effects. A call with
-- `again` only ends more. Gives how many it ended, or null if there was nothing to do.
--
-- Effects that are claimed or not yet committed end in `conclude`, when a worker comes to them. So nothing may hold
-- them back.
create or replace function sendonce.remove_destination_for(tenant text, name text, again boolean default false)
returns int language plpgsql as $$
#variable_conflict use_variable
declare
    removing sendonce.destinations;
    q sendonce.queue;
    ended int;
begin
    update sendonce.destinations d
    set removed = true, revision = d.revision + 1, rate = null, rate_per_recipient = null,
        removed_while_paused = d.paused_at is not null and not (d.gone or d.paused_by_tenant),
        paused_at = null, gone = false, paused_by_tenant = false,
        paused_for = d.paused_for + coalesce(now() - d.paused_at, '0')
    where d.name = name and d.tenant is not distinct from tenant and not d.removed and not again
    returning * into removing;
    if found then
        delete from sendonce.sealed_settings where destination = removing.id;
        perform sendonce.reset_breakers(removing.id);
        perform sendonce.rank_own_destinations(name) where tenant is null;
        ended := 0;
    end if;
    for removing in
        select * from sendonce.destinations d where d.name = name and d.tenant is not distinct from tenant and d.removed
    loop
        for q in
            select * from sendonce.queue where destination = removing.id and claim is null
            limit 5000 - coalesce(ended, 0) for update skip locked
        loop
            -- What nobody approved must not become something that `retry` would send.
            perform sendonce.settle(
                sendonce.abandon(q, sendonce.was_removed(removing)),
                case when q.due_at = 'infinity' then 'cancelled' end);
            ended := coalesce(ended, 0) + 1;
        end loop;
    end loop;
    return ended;
end $$;

-- An app's role may enqueue for a tenant, but not choose where its messages go. That takes one of the tenant's tokens.
create or replace function sendonce.managed_tenant(hash bytea) returns text language plpgsql stable as $$
declare
    tenant text := (select t.tenant from sendonce.tokens t
        where t.hash = $1 and t.revoked_at is null and 'manage' = any (t.scopes));
begin
    if tenant is null then
        raise insufficient_privilege using message = 'sendonce: this takes a tenant''s token with the scope manage';
    end if;
    return sendonce.required_tenant(tenant);
end $$;

create or replace function sendonce.set_destination(
    hash bytea, name text, kind text, family text, concurrency int, rate float8, rate_per_recipient float8,
    give_up_after interval, recovers boolean, sealed bytea, edits boolean, draft_rate float8
) returns boolean language sql security definer set search_path = pg_catalog, pg_temp as $$
    select sendonce.set_destination_for(sendonce.managed_tenant($1), $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)
$$;

create or replace function sendonce.own_settings(hash bytea, locked boolean) returns table (name text, sealed bytea)
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select * from sendonce.own_settings_for(sendonce.managed_tenant($1), $2)
$$;

create or replace function sendonce.remove_destination(hash bytea, name text, again boolean default false) returns int
language sql security definer set search_path = pg_catalog, pg_temp as $$
    select sendonce.remove_destination_for(sendonce.managed_tenant($1), $2, $3)
$$;

-- What the current tenant may use. A shared destination's last error may be about another tenant's message, so it is
-- left out.
create or replace function sendonce.list_destinations()
returns table (name text, kind text, own boolean, paused boolean, down_since timestamptz, error text)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select d.name, d.kind, d.tenant is not null, d.paused_at is not null, d.down_since,
           case when d.tenant is not null then d.error end
    from sendonce.destinations_of(sendonce.current_tenant()) d order by d.name
$$;
