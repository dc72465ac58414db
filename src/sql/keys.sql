-- What identifies an effect, its message and its recipients. These are stored, so they may never change.

create or replace function sendonce.ledger_key(tenant text, turn text, slot text) returns uuid
language plpgsql immutable strict parallel safe as $$
declare
    hash bytea := pg_catalog.sha256(pg_catalog.convert_to(tenant, 'UTF8') || '\x00'::bytea
        || pg_catalog.convert_to(turn, 'UTF8') || '\x00'::bytea || pg_catalog.convert_to(slot, 'UTF8'));
begin
    -- With the version (8) and variant bits of a UUID.
    return pg_catalog.encode(pg_catalog.set_byte(pg_catalog.set_byte(pg_catalog.substr(hash, 1, 16),
        6, pg_catalog.get_byte(hash, 6) & 15 | 128), 8, pg_catalog.get_byte(hash, 8) & 63 | 128), 'hex');
end $$;

-- Tells a replay from a different message, also after the first is erased. JSON from `jsonb` has no line break.
create or replace function sendonce.digest(destination text, message text) returns uuid language sql stable
return encode(substr(sha256(convert_to(concat(destination, E'\n', message), 'UTF8')), 1, 16), 'hex')::uuid;

create or replace function sendonce.addressees(message jsonb) returns setof text language sql immutable as $$
    select one #>> '{}'
    from jsonb_path_query(jsonb_build_array(message -> 'to', message -> 'cc', message -> 'bcc'), 'lax $[*][*]') one
    where one <> 'null'
$$;

-- Whom a message's rate per recipient concerns. A mail's display names and capitals make no difference.
create or replace function sendonce.recipients(message jsonb, family text) returns bigint[] language sql stable as $$
    select array_agg(distinct sendonce.short_hash('', coalesce(lower(address[1]), one)))
    from sendonce.addressees(message) one
    left join regexp_matches(left(one, 32768), '[^\s<>,;"@]+@[^\s<>,;"]+', 'g') address on family = 'mail'
$$;
