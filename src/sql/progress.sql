-- What `wait` asks, in the libraries and in the HTTP API.

-- Where many effects stand, in one statement. `tenants` names each key's tenant, by the rules of `enqueue`'s `tenant`.
-- A key that its tenant does not have gives no row. An effect in doubt has ended: only evidence or a person moves it.
create or replace function sendonce.progress(keys uuid[], tenants text[] default null)
returns table (key uuid, state text, ended boolean, receipt jsonb, error text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
begin
    perform sendonce.required_tenant(named) from (select distinct named from unnest(keys, tenants) w (k, named)) t;
    return query
    select w.k, p.*
    from unnest(keys, tenants) w (k, named),
        lateral (select l.id, l.tenant from sendonce.ledger l where l.key = w.k offset 0) l,
        lateral (
            select sendonce.unfinished_state(q.claim, q.due_at), false, null::jsonb, q.error
            from sendonce.queue q where q.id = l.id
            union all
            select o.state, true, o.receipt, o.error from sendonce.outcomes o where o.id = l.id
            limit 1) p
    where l.tenant = coalesce(w.named, (select sendonce.current_tenant()));
end $$;
