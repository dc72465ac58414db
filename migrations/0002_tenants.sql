-- Who sees what: one predicate, `current_tenant()`, for policies, views and definer functions alike.

create function sendonce.set_tenant(tenant text) returns text language plpgsql as $$
begin
    if tenant is null or pg_catalog.octet_length(tenant) not between 1 and 255 then
        raise invalid_parameter_value using message = 'sendonce: tenant takes 1 to 255 bytes';
    end if;
    return pg_catalog.set_config('sendonce.tenant', tenant, true);
end $$;

-- The role that called, which `current_user` does not tell inside a definer function.
create function sendonce.caller() returns name language sql stable parallel safe
return coalesce(nullif(current_setting('role'), 'none')::name, session_user);

-- For definer functions only, where `current_user` is the owner.
create function sendonce.caller_owns() returns boolean language sql stable parallel safe
return pg_has_role(sendonce.caller(), current_user, 'member');

-- What a caller other than the owner was granted. A role that nobody granted anything, such as a renamed one, is bound to nobody.
create function sendonce.rights(out bound_to text[], out system boolean, out recover boolean)
language plpgsql stable parallel safe as $$
declare
    r sendonce.roles;
begin
    -- A loop, because each `enqueue` comes here and aggregates are slower to set up.
    for r in select * from sendonce.roles where pg_has_role(sendonce.caller(), to_regrole(quote_ident(name)), 'member') loop
        if r.tenant is not null then
            bound_to := array_remove(bound_to, r.tenant) || r.tenant;
        end if;
        system := system is true or r.system;
        recover := recover is true or r.recover;
    end loop;
    if not found then
        bound_to := '{}';
    -- SET ROLE does not shed the login's binding.
    elsif bound_to is null and sendonce.caller() <> session_user then
        select array_agg(distinct b.tenant) into bound_to from sendonce.roles b
        where b.tenant is not null and pg_has_role(session_user, to_regrole(quote_ident(b.name)), 'member')
          and not pg_has_role(session_user, current_user, 'member');
    end if;
    if bound_to is not null then
        system := false;
        recover := false;
    end if;
end $$;

create function sendonce.bound_tenant(wanted text) returns text language plpgsql stable parallel safe as $$
declare
    bound_to text[] := (sendonce.rights()).bound_to;
begin
    return case when bound_to is null or wanted = any (bound_to) then wanted when cardinality(bound_to) = 1 then bound_to[1] end;
end $$;

-- The tenant that the caller gets on asking for `wanted`. Any role can set any setting, so a setting only chooses.
create function sendonce.permitted_tenant(wanted text) returns text language sql stable parallel safe
return case when sendonce.caller_owns() then wanted else sendonce.bound_tenant(wanted) end;

create function sendonce.current_tenant() returns text
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    return sendonce.permitted_tenant(nullif(current_setting('sendonce.tenant', true), ''));
end $$;

-- The tenant for one call, which may name it but not contradict the transaction or the role.
create function sendonce.required_tenant(named text default null) returns text language plpgsql stable as $$
declare
    tenant text := sendonce.permitted_tenant(coalesce(nullif(current_setting('sendonce.tenant', true), ''), named));
begin
    if tenant = coalesce(named, tenant) then
        return tenant;
    elsif tenant is null then
        raise invalid_parameter_value using message = 'sendonce: no tenant is set',
            hint = 'Call sendonce.set_tenant(...) in this transaction, as a role that `sendonce grant` knows.';
    end if;
    raise insufficient_privilege using
        message = format('sendonce: tenant "%s" is not the current tenant, "%s"', left(named, 255), tenant);
end $$;

create function sendonce.is_system() returns boolean
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    return sendonce.caller_owns() or (sendonce.rights()).system;
end $$;

create policy current_tenant on sendonce.ledger for select using (tenant = (select sendonce.current_tenant()));
create policy current_tenant on sendonce.queue for select using (tenant = (select sendonce.current_tenant()));
create policy current_tenant on sendonce.outcomes for select using (tenant = (select sendonce.current_tenant()));
create policy current_tenant on sendonce.events for select using (tenant = (select sendonce.current_tenant()));

create function sendonce.unfinished_state(claim bigint, due_at timestamptz) returns text language sql immutable parallel safe
return case when claim is not null then 'sending' when due_at = 'infinity' then 'awaiting_approval' else 'pending' end;

-- Makes `NAME`, which reads through the policies, and `all_NAME`, which reads as the owner, from one query.
create procedure sendonce.create_views(name text, query text) language plpgsql as $$
begin
    execute format('create or replace view sendonce.%I with (security_invoker) as
        select * from (%s) v where tenant = (select sendonce.current_tenant())', name, query);
    execute format('create or replace view sendonce.%I as
        select * from (%s) v where (select sendonce.is_system())', 'all_' || name, query);
end $$;

-- The union's arms have no conditions of their own, so filters, joins and ordering all reach the indexes.
call sendonce.create_views('effects', $$
    select l.key, l.tenant, l.turn, l.slot, l.destination, l.lane, l.message::jsonb, p.state, p.parts, p.attempts,
           p.receipt, p.error, l.created_at, l.send_at, l.expires_at, p.next_attempt_at, p.finished_at,
           case when l.bulk then 'bulk' else 'normal' end as priority, p.id
    from sendonce.ledger l
    join (
        select id, tenant, sendonce.unfinished_state(claim, due_at) as state, parts, attempts, null::jsonb as receipt,
               error, nullif(due_at, 'infinity') as next_attempt_at, null::timestamptz as finished_at
        from sendonce.queue
        union all
        select id, tenant, state, parts, attempts, receipt, error, null, finished_at
        from sendonce.outcomes
    ) p on p.tenant = l.tenant and p.id = l.id
$$);

call sendonce.create_views('attempts', $$
    select key, tenant, at, event, part, detail, receipt, actor from sendonce.events
    union all
    select l.key, l.tenant, o.finished_at, 'sent', null, null, o.receipt, null
    from sendonce.ledger l join sendonce.outcomes o on o.tenant = l.tenant and o.id = l.id
    where not o.logged
$$);

-- Makes the privileges what `roles` says. It follows rules rather than a list, so nothing new is left open:
-- every table has row-level security; granted roles read the tables that have a policy and the views,
-- and call the definer functions and what the views and apps need beside them.
create procedure sendonce.apply_grants() language plpgsql as $$
declare
    home oid := 'sendonce'::regnamespace;
    readable text;
    for_system text;
    callable text;
    r record;
begin
    for r in select oid::regclass as name from pg_class where relnamespace = home and relkind = 'r' and not relrowsecurity loop
        execute format('alter table %s enable row level security', r.name);
    end loop;
    revoke all on all routines in schema sendonce from public;
    revoke all on all tables in schema sendonce from public;

    select string_agg(oid::regclass::text, ', ') filter (where not starts_with(relname, 'all_')),
           string_agg(oid::regclass::text, ', ') filter (where starts_with(relname, 'all_'))
    into readable, for_system
    from pg_class where relnamespace = home and (relkind = 'v' or oid in (select polrelid from pg_policy));
    select string_agg(oid::regprocedure::text, ', ') into callable
    from pg_proc where pronamespace = home and (prosecdef or proname in ('set_tenant', 'ledger_key', 'unfinished_state'));

    for r in
        select name, system from sendonce.roles
        where name <> current_user and to_regrole(quote_ident(name)) is not null
    loop
        execute format('grant usage on schema sendonce to %I', r.name);
        -- The owner's default privileges may have given the role more.
        execute format('revoke all on all tables in schema sendonce from %I', r.name);
        execute format('revoke all on all sequences in schema sendonce from %I', r.name);
        execute format('revoke all on all routines in schema sendonce from %I', r.name);
        execute format('grant select on %s to %I', concat_ws(', ', readable, case when r.system then for_system end), r.name);
        execute format('grant execute on function %s to %I', callable, r.name);
    end loop;
end $$;
