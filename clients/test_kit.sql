-- The database's half of the test kits. `scripts/kit-sql` adds the function `sendonce_test.schema()`.

-- `reset` deletes everything, so it must never come to stand beside real effects.
do $$ begin
    if to_regproc('sendonce_test.reset') is null and to_regclass('sendonce.ledger') is not null then
        if exists (select from sendonce.ledger) then
            raise invalid_parameter_value using
                message = 'sendonce: this database holds effects, so the test kit does not take it for a test database';
        end if;
    end if;
end $$;

-- Installs the schema unless there is one, or anew if another version of the kit made it.
-- `destinations` maps each name to `mail`, `chat`, `webhook` or `http`, and replaces those of an earlier call.
create or replace function sendonce_test.install(destinations jsonb) returns void language plpgsql as $$
declare
    mark text := 'Installed by the test kit ' || md5(sendonce_test.schema());
    found_mark text;
begin
    perform pg_advisory_xact_lock(hashtext('sendonce_test'));
    found_mark := obj_description(to_regnamespace('sendonce'), 'pg_namespace');
    if found_mark <> mark and starts_with(found_mark, 'Installed by the test kit') then
        drop schema sendonce cascade;
    end if;
    if to_regclass('sendonce.ledger') is null then
        execute sendonce_test.schema();
        execute format('comment on schema sendonce is %L', mark);
    end if;

    perform sendonce.refuse(format('destination "%s" is one of mail, chat, webhook and http, not %s', key, value))
    from jsonb_each_text(destinations) where (value in ('mail', 'chat', 'webhook', 'http')) is not true;
    update sendonce.destinations d set removed = true
    where d.tenant is null and d.kind = 'test' and not d.removed
      and d.family is distinct from replace(destinations ->> d.name, 'http', 'webhook');
    insert into sendonce.destinations (name, kind, family, edits, concurrency, give_up_after, recovers)
    select key, 'test', replace(value, 'http', 'webhook'), value = 'chat', 1, '72 hours', false
    from jsonb_each_text(destinations) on conflict do nothing;
end $$;

-- Forgets every effect and turn, and keeps the set-up. `truncate` would take longer, and wait for idle transactions.
create or replace function sendonce_test.reset() returns void language plpgsql as $$
begin
    execute (
        select 'with ' || string_agg(format('%I as (delete from %s)', relname, oid::regclass), ', ') || ' select'
        from pg_class where relnamespace = 'sendonce'::regnamespace and relkind = 'r'
          and relname <> all ('{destinations,sealed_settings,roles,tokens,processes,origin,bookkeeping}'));
end $$;

create or replace function sendonce_test.enqueued(tenant text default null, turn text default null)
returns setof jsonb language plpgsql as $$
begin
    return query select to_jsonb(e) from sendonce.all_effects e
    where e.tenant = coalesce($1, e.tenant) and e.turn = coalesce($2, e.turn) order by e.id;
end $$;

-- Lets what follows in this transaction behave as a later one would. Otherwise `enqueue` takes a replay in other words
-- for a programming error.
create or replace function sendonce_test.pretend_commit() returns void language plpgsql as $$
begin
    update sendonce.ledger set created_at = created_at - interval '1 microsecond' where created_at = now();
    perform set_config('sendonce.tenant', '', true);
end $$;

-- Leaves a turn as a crash just before its end would, so that `begin_turn` starts another run.
create or replace function sendonce_test.pretend_crash(tenant text, turn text) returns void language plpgsql as $$
begin
    perform sendonce_test.pretend_commit();
    update sendonce.runs r set state = 'running', finished_at = null, attempts_left = greatest(r.attempts_left, 1)
    where r.tenant = $1 and r.turn = $2;
    update sendonce.leases l set ends_at = '-infinity' where l.tenant = $1 and l.turn = $2;
end $$;
