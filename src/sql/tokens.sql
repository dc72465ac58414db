-- Tokens for the API and the console.

-- Whether the calling role may act for a token's tenant. A bound role serves no other tenant, and no operator.
create or replace function sendonce.serves(tenant text) returns boolean language plpgsql stable as $$
begin
    return sendonce.caller_owns() or coalesce((sendonce.rights()).bound_to @> array[tenant], true);
end $$;

-- The live tokens among `hashes`. `destinations` is {name: [family, whether it is the tenant's own]}.
create or replace function sendonce.authenticate(hashes bytea[])
returns table (hash bytea, id int, name text, tenant text, scopes text[], served boolean, destinations jsonb)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
begin
    return query
    select t.hash, t.id, t.name, t.tenant, t.scopes, sendonce.serves(t.tenant),
           (select coalesce(jsonb_object_agg(d.name, jsonb_build_array(d.family, d.tenant is not null)), '{}')
            from sendonce.destinations_of(t.tenant) d)
    from sendonce.tokens t where t.hash = any (hashes) and t.revoked_at is null;
end $$;

-- For a definer function that shows all tenants: whether this is the hash of an operator's live token that may read.
create or replace function sendonce.is_operator(hash bytea) returns boolean language sql stable as $$
    select exists (
        select from sendonce.tokens t
        where t.hash = $1 and t.tenant is null and t.revoked_at is null and 'read' = any (t.scopes)
          and sendonce.serves(null))
$$;

-- Whose effect this is, so that an operator with a key from a log knows which tenant to open.
create or replace function sendonce.tenant_of(key uuid, token bytea) returns text
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select l.tenant from sendonce.ledger l where l.key = $1 and sendonce.is_operator($2)
$$;
