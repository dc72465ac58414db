-- Runs after the routines, in the same transaction. `create or replace` with other arguments has left the earlier
-- form beside the new one, and a call would be ambiguous.
do $$
declare
    old record;
    retired text;
    stale text[];
begin
    for old in
        select oid::regprocedure as signature from pg_proc
        where pronamespace = 'sendonce'::regnamespace and starts_with(proname, 'retired_')
    loop
        begin
            execute format('drop function %s', old.signature);
        exception when dependent_objects_still_exist then
            null;
        end;
    end loop;

    for old in
        select distinct on (p.oid) p.oid, p.oid::regprocedure as signature, p.proname, p.pronargs,
               p.prosecdef and starts_with(new.proargtypes::text, p.proargtypes::text || ' ')
                   and pg_get_function_result(p.oid) = pg_get_function_result(new.oid) as only_gained_arguments
        from pg_proc p join pg_proc new using (pronamespace, proname)
        -- A row that this transaction wrote has no age.
        where pronamespace = 'sendonce'::regnamespace and age(p.xmin) > 0 and age(new.xmin) <= 0
    loop
        if not old.only_gained_arguments then
            stale := stale || old.signature::text;
            continue;
        end if;
        -- An app may be in the middle of a call, or have a view or a function that is bound to this very one.
        -- So it passes calls on under another name, until a later upgrade finds that nothing depends on it.
        retired := format('retired_%s_%s', old.proname, old.pronargs);
        execute format('alter function %s rename to %I', old.signature, retired);
        execute format(
            'create or replace function sendonce.%I(%s) returns %s language sql security definer
             set search_path = pg_catalog, pg_temp as %L',
            retired, pg_get_function_arguments(old.oid), pg_get_function_result(old.oid),
            format('select * from sendonce.%I(%s)', old.proname,
                   (select string_agg('$' || n, ', ') from generate_series(1, old.pronargs) n)));
    end loop;
    if stale is not null then
        execute 'drop routine ' || array_to_string(stale, ', ');
    end if;
end $$;
