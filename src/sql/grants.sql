-- Privileges and policies. They follow rules rather than lists, so nothing new is left open.

-- The tables that granted roles read through a policy. Each has a column `tenant`.
create or replace function sendonce.tenant_tables() returns setof regclass language sql stable as $$
    select ('sendonce.' || name)::regclass
    from unnest('{ledger,queue,outcomes,events,runs,leases,memories,decisions,delivery_log,suppressed}'::text[]) name
$$;

-- Makes the privileges what `roles` says. Every table has row-level security. Granted roles read the tenant tables and
-- the views, and call the definer functions and what the views and apps need beside them.
create or replace procedure sendonce.apply_grants() language plpgsql as $$
declare
    home oid := 'sendonce'::regnamespace;
    readable text;
    for_system text;
    callable text;
    r record;
begin
    for r in
        select oid::regclass as name, relrowsecurity as is_secured, oid in (select sendonce.tenant_tables())
                   and oid not in (select polrelid from pg_policy where polname = 'current_tenant') as lacks_policy,
               relreplident = 'd' and oid not in (select indrelid from pg_index where indisprimary) as lacks_identity
        from pg_class where relnamespace = home and relkind = 'r'
    loop
        if not r.is_secured then
            execute format('alter table %s enable row level security', r.name);
        end if;
        if r.lacks_policy then
            execute format(
                'create policy current_tenant on %s for select using (tenant = (select sendonce.current_tenant()))',
                r.name);
        end if;
        -- Under `create publication ... for all tables`, Postgres refuses to update or delete in a table without one.
        if r.lacks_identity then
            execute format('alter table %s replica identity full', r.name);
        end if;
    end loop;
    revoke all on all routines in schema sendonce from public;
    revoke all on all tables in schema sendonce from public;

    select string_agg(oid::regclass::text, ', ') filter (where not starts_with(relname, 'all_')),
           string_agg(oid::regclass::text, ', ') filter (where starts_with(relname, 'all_'))
    into readable, for_system
    from pg_class where relnamespace = home and (relkind = 'v' or oid in (select sendonce.tenant_tables()));
    select string_agg(oid::regprocedure::text, ', ') into callable
    from pg_proc
    where pronamespace = home
      and (prosecdef or proname in ('set_tenant', 'ledger_key', 'unfinished_state', 'in_order', 'piece_name'));

    for r in
        select name, system from sendonce.roles
        where name <> current_user and to_regrole(quote_ident(name)) is not null
    loop
        execute format('grant usage on schema sendonce to %I', r.name);
        -- The owner's default privileges may have given the role more.
        execute format('revoke all on all tables in schema sendonce from %I', r.name);
        execute format('revoke all on all sequences in schema sendonce from %I', r.name);
        execute format('revoke all on all routines in schema sendonce from %I', r.name);
        execute format(
            'grant select on %s to %I', concat_ws(', ', readable, case when r.system then for_system end), r.name);
        execute format('grant execute on function %s to %I', callable, r.name);
    end loop;
end $$;
