-- What the console asks of the database, all on the restricted connection.

-- Sessions ----------------------------------------------------------------------------------------------------------

-- A token keeps its newest thousand sessions, which bounds the table.
create or replace function sendonce.open_session(hash bytea, token bytea, length interval) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
    delete from sendonce.sessions where hash in (
        select s.hash from sendonce.sessions s where s.token = $2 and s.ends_at <= greatest(now(), (
            select o.ends_at from sendonce.sessions o where o.token = $2 order by o.ends_at desc offset 999 limit 1))
        for update skip locked);
    insert into sendonce.sessions select $1, t.hash, now() + $3 from sendonce.tokens t where t.hash = $2;
$$;

create or replace function sendonce.token_of_session(hash bytea) returns bytea
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select s.token from sendonce.sessions s where s.hash = $1 and s.ends_at > now()
$$;

create or replace function sendonce.close_session(hash bytea) returns void
language sql security definer set search_path = pg_catalog, pg_temp as $$
    delete from sendonce.sessions s where s.hash = $1
$$;

-- Decisions ---------------------------------------------------------------------------------------------------------

-- Why `action` could not be done to each of `keys` just now, in their order. Null where it could.
create or replace function sendonce.obstacles(keys uuid[], action text, as_of timestamptz)
returns table (key uuid, obstacle text) language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select k.key, o.obstacle
    from unnest($1) with ordinality k (key, n),
         sendonce.obstacle_to((select sendonce.required_tenant()), k.key, $2, $3) o
    order by k.n
$$;

-- A tenant keeps its newest 500 decisions, which bounds the table.
create or replace function sendonce.propose(action text, keys uuid[], as_of timestamptz, left_out jsonb, left_over int)
returns uuid language sql security definer set search_path = pg_catalog, pg_temp as $$
    delete from sendonce.decisions where id in (
        select d.id from sendonce.decisions d where d.tenant = (select sendonce.required_tenant())
        order by d.created_at desc offset 499);
    insert into sendonce.decisions (tenant, action, keys, as_of, left_out, left_over)
    values (sendonce.required_tenant(), $1, $2, $3, $4, $5) returning id;
$$;

-- A second click waits here for the first to finish, however short a time the request would wait for other locks.
create or replace function sendonce.lock_decision(id uuid) returns sendonce.decisions
language sql set lock_timeout = '25s' as $$
    select * from sendonce.decisions d where d.id = $1 and d.tenant = sendonce.required_tenant() for update
$$;

-- Carries a decision out, unless that has been done.
create or replace function sendonce.carry_out(id uuid, by text) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    decision sendonce.decisions := sendonce.lock_decision(id);
begin
    update sendonce.decisions d set results = (
        select coalesce(jsonb_agg(to_jsonb(a) || jsonb_build_object('key', k.key) order by k.n), '[]')
        from unnest(decision.keys) with ordinality k (key, n),
             sendonce.act_for(decision.tenant, k.key, decision.action, $2, decision.as_of) a)
    where d.id = decision.id and decision.results is null;
end $$;

-- Effects -----------------------------------------------------------------------------------------------------------

create or replace function sendonce.family_of(key uuid) returns text
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select d.family from sendonce.ledger l join sendonce.destinations d on d.id = l.destination_id
    -- `|| ''` keeps the planner from reading the tenant's every row by the primary key.
    where l.key = $1 and l.tenant || '' = sendonce.current_tenant()
$$;

-- A string as it is, a list of strings with commas, and anything else as JSON.
create or replace function sendonce.in_words(value jsonb) returns text language sql immutable as $$
    select case jsonb_typeof(value)
        when 'array' then (select string_agg(item #>> '{}', ', ') from jsonb_array_elements(value) item)
        else value #>> '{}' end
$$;

-- Whom the current tenant's effects are for, and what they are about. Reading a message means parsing all of it, so
-- this reads the smallest first, and leaves out the rest after 64 MiB.
create or replace function sendonce.summaries(ids bigint[]) returns table (id bigint, recipients text, subject text)
language sql stable security definer set search_path = pg_catalog, pg_temp as $$
    select l.id,
           case when d.family in ('mail', 'chat') then left(concat_ws(', ',
               sendonce.in_words(m -> 'to'), sendonce.in_words(m -> 'cc'), sendonce.in_words(m -> 'bcc')), 200) end,
           left(case d.family
               when 'mail' then m ->> 'subject'
               when 'chat' then m ->> 'text'
               else coalesce(m ->> 'type', m ->> 'path') end, 200)
    from (
        select l.id, l.destination_id, l.message, sum(octet_length(l.message)) over (
            order by octet_length(l.message), l.id) as read_so_far
        from sendonce.ledger l where l.tenant = (select sendonce.current_tenant()) and l.id = any ($1)
    ) l
    join sendonce.destinations d on d.id = l.destination_id,
    -- `offset 0` has the message parsed once, and not for each field.
    lateral (select case when l.read_so_far <= 64 << 20 then l.message::jsonb end as m offset 0) parsed
$$;

-- What a text from the search box may stand for: an effect's `key`, a `tenant`, a `recipient` or a `turn`. `uuids`
-- are those in it. An operator's token looks among all tenants for the first two, and for all unless one is open.
create or replace function sendonce.matches(text text, uuids uuid[], token bytea)
returns table (sort text, tenant text, name text)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off
as $$
declare
    open_tenant text := sendonce.current_tenant();
    is_operator boolean := sendonce.is_operator(token);
    names text[] := array(select distinct unnest(text || uuids::text[]));
begin
    return query
    select 'key', l.tenant collate "default", l.key::text from sendonce.ledger l
    where l.key = any (uuids) and (is_operator or l.tenant || '' = open_tenant);

    return query
    select 'tenant', n, n from unnest(names) n
    where is_operator and (exists (select from sendonce.ledger l where l.tenant = n)
        or exists (select from sendonce.runs r where r.tenant = n)
        or exists (select from sendonce.destinations d where d.tenant = n and not d.removed));

    if open_tenant is not null or is_operator then
        return query
        select distinct 'recipient', a.tenant, $1 from sendonce.addressed_to($1, open_tenant) a limit 100;
    end if;

    if open_tenant is not null then
        return query
        select 'turn', open_tenant, n from unnest(names) n
        where exists (select from sendonce.ledger l where l.turn = n and l.tenant = open_tenant order by l.turn);
    elsif is_operator then
        -- One turn may hold millions of effects, so this steps through the index from each tenant to the next.
        return query
        with recursive found (turn, tenant) as (
            select n, (select min(l.tenant) from sendonce.ledger l where l.turn = n) from unnest(names) n
            union all
            select f.turn, (select min(l.tenant) from sendonce.ledger l where l.turn = f.turn and l.tenant > f.tenant)
            from found f where f.tenant is not null
        )
        select 'turn', f.tenant collate "default", f.turn from found f where f.tenant is not null limit 100;
    end if;
end $$;

-- Destinations ------------------------------------------------------------------------------------------------------

-- The destination that the current tenant knows by this name, or with no tenant the shared one.
create or replace function sendonce.destination_named(name text) returns int language sql stable as $$
    select d.id from sendonce.destinations_of(sendonce.current_tenant()) d where d.name = $1
    union all
    select d.id from sendonce.destinations d
    where sendonce.current_tenant() is null and d.name = $1 and d.tenant is null and not d.removed
$$;

-- The latest errors at a destination, among the current tenant's newest 20,000 effects. With no tenant, an operator's
-- token gets them among everybody's.
create or replace function sendonce.recent_errors(name text, token bytea)
returns table (key uuid, tenant text, state text, error text, at timestamptz)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off
as $$
declare
    open_tenant text := sendonce.current_tenant();
    target int := sendonce.destination_named(name);
    ids bigint[];
begin
    if open_tenant is not null then
        ids := array(
            select l.id from (
                select * from sendonce.ledger n where n.tenant = open_tenant order by n.id desc limit 20000) l
            where l.destination_id = target);
    elsif sendonce.is_operator(token) then
        ids := array((select q.id from sendonce.queue q order by q.id desc limit 10000)
                     union all (select o.id from sendonce.outcomes o order by o.id desc limit 20000));
    end if;
    return query
    select l.key, l.tenant collate "default", e.state, e.error,
           coalesce(e.finished_at, (select max(v.at) from sendonce.events v where v.key = l.key), l.created_at)
    from (
        select q.id, q.tenant, sendonce.unfinished_state(q.claim, q.due_at) as state, q.error,
               null::timestamptz as finished_at
        from sendonce.queue q where q.id = any (ids) and q.destination + 0 = target and q.error is not null
        union all
        select o.id, o.tenant, o.state, o.error, o.finished_at
        from sendonce.outcomes o where o.id = any (ids) and o.destination = target and o.error is not null
        order by id desc limit 20
    ) e join sendonce.ledger l on l.tenant = e.tenant and l.id = e.id
    order by 5 desc;
end $$;

-- Pauses or resumes. It takes a token with the scope `manage`: an operator's, or that of the tenant whose own it is.
create or replace function sendonce.switch_destination(name text, paused boolean, token bytea) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    by_tenant boolean := not (sendonce.is_operator(token)
        and exists (select from sendonce.tokens t where t.hash = token and 'manage' = any (t.scopes)));
    d sendonce.destinations;
begin
    select * into d from sendonce.destinations where id = sendonce.destination_named($1) for no key update;
    perform sendonce.refuse(case
        when d.id is null then 'there is no such destination'
        when not by_tenant then null
        when d.tenant is distinct from sendonce.managed_tenant(token) then 'only an operator can switch a shared one'
        when d.paused_at is not null and not (d.paused_by_tenant or d.gone) then 'an operator has paused it'
    end);
    if paused then
        perform sendonce.pause_destination(d.id, by_tenant);
    else
        perform sendonce.resume_destination(d.id);
    end if;
end $$;
