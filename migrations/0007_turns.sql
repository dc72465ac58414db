-- Turn recovery: who runs a turn now, and what its earlier runs remembered.
--
-- The lease has a row of its own, which `renew_turn` writes and `finish_turn` does not. So a renewal from another
-- connection neither waits for the turn's transaction nor, under REPEATABLE READ, makes it fail.
-- Whatever takes a turn from its holder writes both rows, and so conflicts with either. If it waits for them, it
-- locks the lease first, as a run that renews and then finishes does.
--
-- `enable_seqscan = off` keeps a plan that was cached while the tables were empty from reading all of them later.

-- One row for ever, so that a finished turn never starts again.
create table sendonce.runs (
    tenant text collate "C" not null,
    turn text collate "C" not null,
    state text not null default 'running' constraint known_state check (state in ('running', 'finished', 'set_aside')),
    token uuid,
    attempt int not null default 1,
    attempts_left int not null,
    max_attempts int not null,
    input jsonb,                    -- null once erased
    error text,                     -- why it was set aside or ended unrun
    started_at timestamptz not null default now(),
    finished_at timestamptz,
    primary key (tenant, turn),
    constraint held_only_while_running check (token is null or state = 'running'),
    constraint erased_only_when_finished check (input is not null or state = 'finished')
);
create index runs_running on sendonce.runs (started_at) where state = 'running';
create index runs_running_by_tenant on sendonce.runs (tenant, started_at) where state = 'running';
create index runs_set_aside on sendonce.runs (tenant, turn) where state = 'set_aside';
create index runs_kept on sendonce.runs (finished_at) where state = 'finished' and input is not null;

create table sendonce.leases (
    tenant text collate "C" not null,
    turn text collate "C" not null,
    token uuid,
    length interval not null,
    ends_at timestamptz not null,
    primary key (tenant, turn)
) with (fillfactor = 80);

create table sendonce.memories (
    tenant text collate "C" not null,
    turn text collate "C" not null,
    name text collate "C" not null,
    value jsonb not null,
    created_at timestamptz not null default now(),
    primary key (tenant, turn, name)
);
create index memories_kept on sendonce.memories (created_at);

create policy current_tenant on sendonce.runs for select using (tenant = (select sendonce.current_tenant()));
create policy current_tenant on sendonce.leases for select using (tenant = (select sendonce.current_tenant()));
create policy current_tenant on sendonce.memories for select using (tenant = (select sendonce.current_tenant()));

call sendonce.create_views('turns', $$
    select r.tenant, r.turn, r.state, r.input, r.attempt, r.error, r.started_at, l.ends_at as lease_ends_at, r.finished_at
    from sendonce.runs r left join sendonce.leases l on l.tenant = r.tenant and l.turn = r.turn and r.state = 'running'
$$);

create function sendonce.check_size(name text, value jsonb) returns text language sql immutable
return case when octet_length(value::text) > 1024 * 1024 then name || ' is over the limit of 1 MiB' end;

create function sendonce.raise_stale(tenant text, turn text) returns void language plpgsql as $$
begin
    raise sqlstate 'SO001' using hint = 'Roll back, and leave the turn alone.', message = format(
        'sendonce: stale token: turn "%s" %s', left(turn, 255),
        case (select r.state from sendonce.runs r where r.tenant = $1 and r.turn = $2)
            when 'running' then 'was taken over' when 'finished' then 'has finished' when 'set_aside' then 'was set aside'
            else 'was never begun'
        end);
end $$;

-- Voids a running turn's token, and keeps it for a person to look at.
create function sendonce.set_aside(tenant text, turn text, reason text) returns void language sql as $$
    update sendonce.runs r set state = 'set_aside', token = null, error = $3 where r.tenant = $1 and r.turn = $2;
    update sendonce.leases l set token = null where l.tenant = $1 and l.turn = $2;
$$;

-- Gives the caller a turn whose lease ran out. Gives nulls if it cannot be had, or has died too often.
-- A locked row is passed over: its holder is finishing or renewing, or another caller is taking it over.
create function sendonce.take_over(tenant text, turn text, lease interval default null) returns sendonce.runs
language plpgsql as $$
#variable_conflict use_variable
declare
    run sendonce.runs;
begin
    select r.* into run from sendonce.runs r join sendonce.leases l on l.tenant = r.tenant and l.turn = r.turn
    where r.tenant = tenant and r.turn = turn and r.state || '' = 'running' and l.ends_at <= clock_timestamp()
    for update skip locked;
    if not found then
        return null;
    elsif run.attempts_left = 0 then
        perform sendonce.set_aside(tenant, turn, format('its lease ran out in attempt %s, the last', run.attempt));
        return null;
    end if;
    update sendonce.runs r set token = gen_random_uuid(), attempt = r.attempt + 1, attempts_left = r.attempts_left - 1
    where r.tenant = tenant and r.turn = turn returning * into run;
    update sendonce.leases l
    set token = run.token, length = coalesce(lease, l.length), ends_at = clock_timestamp() + coalesce(lease, l.length)
    where l.tenant = tenant and l.turn = turn;
    return run;
end $$;

create function sendonce.begin_turn(
    turn text, input jsonb default null, lease interval default '1 minute', max_attempts int default 5,
    tenant text default null, out status text, out token uuid
) language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    lease := sendonce.span(lease, '30 days');
    perform sendonce.refuse(coalesce(
        sendonce.check_id('tenant', tenant), sendonce.check_id('turn', turn), sendonce.check_size('input', input), case
            when (lease > '0') is not true then 'lease must be more than nothing and at most 30 days'
            when (max_attempts between 1 and 1000) is not true then 'max_attempts takes 1 to 1000'
        end));

    -- Looking first, because an insert would wait for a transaction that is finishing the turn.
    if not exists (select from sendonce.runs r where r.tenant = tenant and r.turn = turn) then
        insert into sendonce.runs as r (tenant, turn, token, attempts_left, max_attempts, input)
        values (tenant, turn, gen_random_uuid(), max_attempts - 1, max_attempts, coalesce(input, 'null'))
        on conflict do nothing returning r.token into token;
    end if;
    if token is not null then
        insert into sendonce.leases values (tenant, turn, token, lease, clock_timestamp() + lease);
    else
        token := (sendonce.take_over(tenant, turn, lease)).token;
    end if;
    status := case when token is not null then 'started'
        else (select r.state from sendonce.runs r where r.tenant = tenant and r.turn = turn) end;
end $$;

-- A lease that ran out may still be renewed, and its turn finished, until somebody takes it over.
create function sendonce.renew_turn(turn text, token uuid, tenant text default null) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
declare
    ends_at timestamptz;
begin
    tenant := sendonce.required_tenant(tenant);
    update sendonce.leases l set ends_at = clock_timestamp() + l.length
    where l.tenant = tenant and l.turn = turn and l.token = token
      and exists (select from sendonce.runs r where r.tenant = tenant and r.turn = turn and r.token = token)
    returning l.ends_at into ends_at;
    if not found then
        perform sendonce.raise_stale(tenant, turn);
    end if;
    return ends_at;
end $$;

-- A second call raises too: a transaction that is repeated after a commit whose answer was lost must not write twice.
create function sendonce.finish_turn(turn text, token uuid, tenant text default null) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    update sendonce.runs r set state = 'finished', token = null, finished_at = clock_timestamp()
    where r.tenant = tenant and r.turn = turn and r.token = token;
    if not found then
        perform sendonce.raise_stale(tenant, turn);
    end if;
end $$;

create function sendonce.recover_turns(max int default 10)
returns table (tenant text, turn text, input jsonb, token uuid, attempt int)
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
declare
    only_tenant text;
    lapsed refcursor;
    run sendonce.runs;
begin
    perform sendonce.refuse(case when (max between 1 and 1000) is not true then 'max takes 1 to 1000' end);
    if sendonce.current_tenant() is not null or (sendonce.caller_owns() or (sendonce.rights()).recover) is not true then
        only_tenant := sendonce.required_tenant();
    end if;
    -- Planned at each call, so that it uses the index for one tenant or the one for all.
    open lapsed for execute $query$
        select r.tenant, r.turn from sendonce.runs r
        where r.state = 'running' and ($1 is null or r.tenant = $1)
          and (select l.ends_at from sendonce.leases l where l.tenant = r.tenant and l.turn = r.turn) <= $2
        order by r.started_at
    $query$ using only_tenant, clock_timestamp();
    while max > 0 loop
        fetch lapsed into tenant, turn;
        exit when not found;
        run := sendonce.take_over(tenant, turn);
        if run.token is not null then
            return query select run.tenant, run.turn, run.input, run.token, run.attempt;
            max := max - 1;
        end if;
    end loop;
    close lapsed;
end $$;

-- Gives a turn that was set aside a fresh round of attempts, starting at the next `recover_turns`.
create function sendonce.retry_turn(turn text, tenant text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    update sendonce.runs r set state = 'running', attempts_left = r.max_attempts, error = null
    where r.tenant = tenant and r.turn = turn and r.state = 'set_aside';
    if found then
        update sendonce.leases l set ends_at = now() where l.tenant = tenant and l.turn = turn;
    end if;
    return found;
end $$;

create function sendonce.dismiss_turn(turn text, tenant text default null) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    update sendonce.runs r set state = 'finished', finished_at = clock_timestamp(), error = 'dismissed: ' || r.error
    where r.tenant = tenant and r.turn = turn and r.state = 'set_aside';
    return found;
end $$;

create function sendonce.recall(turn text, name text, tenant text default null) returns jsonb
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off set jit = off as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    return (select m.value from sendonce.memories m where m.tenant = tenant and m.turn = turn and m.name = name);
end $$;

-- It takes no token: a value from a superseded run is as good as any, so long as every run goes on with the same one.
create function sendonce.remember(turn text, name text, value jsonb, tenant text default null) returns jsonb
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_variable
begin
    tenant := sendonce.required_tenant(tenant);
    perform sendonce.refuse(coalesce(
        sendonce.check_id('tenant', tenant), sendonce.check_id('turn', turn), sendonce.check_id('name', name),
        sendonce.check_size('value', value), case when value is null then 'value is null' end));
    insert into sendonce.memories (tenant, turn, name, value) values (tenant, turn, name, value) on conflict do nothing;
    return case when found then value else sendonce.recall(turn, name, tenant) end;
end $$;

-- The owner's ---------------------------------------------------------------------------------------------------------

-- One small batch of turn data that has been kept long enough. Gives its size.
-- What was remembered goes after its turn's input, or by its own age if the turn was never begun.
create function sendonce.erase_old_turns(keep_for interval) returns int
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    turns int := 0;
    memories int;
    old record;
begin
    for old in
        select r.tenant, r.turn from sendonce.runs r
        where r.state = 'finished' and r.input is not null and r.finished_at <= now() - keep_for
        order by r.finished_at limit 500 for update skip locked
    loop
        update sendonce.runs r set input = null where r.tenant = old.tenant and r.turn = old.turn;
        -- A renewal that is still open may hold the lease. The relay must not wait for it, and the row tells nothing.
        delete from sendonce.leases where ctid = (
            select ctid from sendonce.leases l where l.tenant = old.tenant and l.turn = old.turn for update skip locked);
        turns := turns + 1;
    end loop;

    delete from sendonce.memories where ctid = any (array(
        select m.ctid from sendonce.memories m
        where m.created_at <= now() - keep_for
          and (select r.input is not null from sendonce.runs r where r.tenant = m.tenant and r.turn = m.turn) is not true
        order by m.created_at limit 500 for update skip locked));
    get diagnostics memories = row_count;
    return turns + memories;
end $$;

-- Erases the input and the memories of one tenant's turns, and gives how many turns had an input.
-- Their names stay. An unfinished turn could not be run again, so it ends here.
create function sendonce.erase_turns(tenant text) returns bigint language sql as $$
    select from sendonce.leases l where l.tenant = $1 for update;
    with erased as (
        update sendonce.runs r set input = null, token = null, state = 'finished', finished_at = coalesce(r.finished_at, now()),
            error = case when r.state = 'finished' then r.error else 'erased before it finished' end
        where r.tenant = $1 and r.input is not null returning r.turn
    ), released as (
        delete from sendonce.leases l where l.tenant = $1
    ), forgotten as (
        delete from sendonce.memories m where m.tenant = $1
    )
    select count(*) from erased;
$$;

-- Sets every running turn aside, and gives their number. After a restore, any of them may have finished in the lost time.
create function sendonce.set_turns_aside() returns bigint language sql as $$
    select from sendonce.leases l join sendonce.runs r using (tenant, turn) where r.state = 'running' for update of l;
    select count(*) from (select tenant, turn from sendonce.runs where state = 'running' for update) r,
        sendonce.set_aside(r.tenant, r.turn, 'the database was restored while it ran')
$$;
