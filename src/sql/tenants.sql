-- Who sees what: one predicate, `current_tenant()`, for policies, views and definer functions alike.

create or replace function sendonce.set_tenant(tenant text) returns text language plpgsql as $$
begin
    if tenant is null or pg_catalog.octet_length(tenant) not between 1 and 255 then
        raise invalid_parameter_value using message = 'sendonce: tenant takes 1 to 255 bytes';
    end if;
    return pg_catalog.set_config('sendonce.tenant', tenant, true);
end $$;

-- The role that called, which `current_user` does not tell inside a definer function.
create or replace function sendonce.caller() returns name language sql stable parallel safe
return coalesce(nullif(current_setting('role'), 'none')::name, session_user);

-- For definer functions only, where `current_user` is the owner.
create or replace function sendonce.caller_owns() returns boolean language sql stable parallel safe
return pg_has_role(sendonce.caller(), current_user, 'member');

-- What a caller other than the owner was granted. A role that nobody granted anything, such as a renamed one, is bound
-- to nobody.
create or replace function sendonce.rights(out bound_to text[], out system boolean, out recover boolean)
language plpgsql stable parallel safe as $$
declare
    r sendonce.roles;
begin
    -- A loop, because each `enqueue` comes here and aggregates are slower to set up.
    for r in
        select * from sendonce.roles where pg_has_role(sendonce.caller(), to_regrole(quote_ident(name)), 'member')
    loop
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

create or replace function sendonce.bound_tenant(wanted text) returns text language plpgsql stable parallel safe as $$
declare
    bound_to text[] := (sendonce.rights()).bound_to;
begin
    return case when bound_to is null or wanted = any (bound_to) then wanted
        when cardinality(bound_to) = 1 then bound_to[1] end;
end $$;

-- The tenant that the caller gets on asking for `wanted`. Any role can set any setting, so a setting only chooses.
create or replace function sendonce.permitted_tenant(wanted text) returns text language sql stable parallel safe
return case when sendonce.caller_owns() then wanted else sendonce.bound_tenant(wanted) end;

create or replace function sendonce.current_tenant() returns text
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    return sendonce.permitted_tenant(nullif(current_setting('sendonce.tenant', true), ''));
end $$;

-- The tenant for one call, which may name it but not contradict the transaction or the role.
create or replace function sendonce.required_tenant(named text default null) returns text language plpgsql stable as $$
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

create or replace function sendonce.is_system() returns boolean
language plpgsql stable parallel safe security definer set search_path = pg_catalog, pg_temp as $$
begin
    return sendonce.caller_owns() or (sendonce.rights()).system;
end $$;
