-- One row for each flaw that `sendonce doctor` can see from the owner's connection.
with tables as (
    select oid, oid::regclass as name, relrowsecurity, relpersistence from pg_class
    where relnamespace = 'sendonce'::regnamespace and relkind = 'r'
), granted as (
    select g.*, r.oid, r.rolsuper or r.rolbypassrls or pg_has_role(r.oid, current_user, 'member') as skips
    from sendonce.roles g left join pg_roles r on r.rolname = g.name
), guarded as (
    select name from sendonce.tenant_tables() name
)
select 'roles' as subject, false as grave, format('role %I was granted access, but does not exist', name) as problem,
       'create it, and run `sendonce migrate`' as fix
from granted where oid is null
union all
select 'roles', true, format('role %I skips row-level security', name),
       format('alter role %I nosuperuser nobypassrls, and revoke its membership of %I', name, current_user)
from granted where skips and not system
union all
select 'roles', true, format('role %I can write sendonce''s tables, or read those that have no policy', name),
       'run `sendonce migrate`, and revoke what the role inherits from others'
from granted g where not skips and exists (
    select from tables t where has_table_privilege(g.oid, t.oid, 'insert, update, delete, truncate')
        or has_table_privilege(g.oid, t.oid, 'select') and t.oid not in (select name from guarded))
union all
select 'roles', true, format('role %I has lost its privileges', name), 'run `sendonce migrate`'
from granted
where not has_table_privilege(oid, 'sendonce.effects', 'select') or not has_schema_privilege(oid, 'sendonce', 'usage')
union all
select 'roles', true, 'every role may call sendonce''s functions', 'run `sendonce migrate`'
where exists (select from pg_proc where pronamespace = 'sendonce'::regnamespace
              and has_function_privilege('public', oid, 'execute'))
union all
select 'policies', true, format('row-level security is off on %s', name), 'run `sendonce migrate`'
from tables where not relrowsecurity
union all
select 'policies', true, format('%s has lost its policy', name), 'run `sendonce migrate`'
from guarded where name not in (select polrelid from pg_policy where polname = 'current_tenant')
union all
select 'policies', true,
       format('policy %I on %s is not sendonce''s, and may show other tenants'' rows', polname, t.name),
       format('drop policy %I on %s', polname, t.name)
from pg_policy join tables t on t.oid = polrelid
where polpermissive and (pg_get_expr(polqual, polrelid)
    ~ '^\(tenant = \( SELECT (sendonce\.)?current_tenant\(\) AS current_tenant\)\)$') is not true
union all
select 'durability', true, format('%s is off, so a power cut can lose claims and cause duplicates', name),
       format('alter system set %s = on; select pg_reload_conf()', name)
from pg_settings where name in ('fsync', 'full_page_writes') and setting = 'off'
union all
select 'durability', false,
       'synchronous_commit is off, so a crash can lose effects whose commit the app saw; claims are safe',
       'set synchronous_commit = on, at least in transactions that enqueue'
where (select reset_val from pg_settings where name = 'synchronous_commit') = 'off'
union all
select 'durability', true, format('%s is unlogged, so a crash empties it', name),
       format('alter table %s set logged', name)
from tables where relpersistence <> 'p' and name <> 'sendonce.drafts'::regclass
union all
select 'writes', true, 'this server is a standby', 'point SENDONCE_DATABASE_URL at the primary'
where pg_is_in_recovery()
union all
select 'writes', true, 'the database is read-only',
       'turn default_transaction_read_only off; a full disk may have set it'
where current_setting('transaction_read_only')::boolean and not pg_is_in_recovery()
union all
select 'durability', false, 'replication is asynchronous, so after a failover the backlog may be held',
       'set synchronous_standby_names'
where current_setting('synchronous_standby_names') = '' and exists (select from pg_stat_replication)
union all
select 'restore', true, format('%s, so %s effects and %s turns are held', h ->> 'reason', h -> 'effects', h -> 'turns'),
       'run `sendonce restored`, with --nothing-lost only if nothing has run since the copy was made'
from sendonce.held(null) h where h is not null
union all
select 'statements', true, format('%s keeps failing: %s', process, error), 'mend the cause; it recovers by itself'
from sendonce.faults where broker is null and seen_at > now() - interval '5 seconds'
union all
select 'vacuum', true, 'autovacuum is off, so the queue will grow and slow down',
       'alter system set autovacuum = on; select pg_reload_conf()'
where current_setting('autovacuum') = 'off'
union all
select 'vacuum', false,
       format('a snapshot has been open for %s, and the queue cannot be cleaned meanwhile',
              date_trunc('second', now() - since)),
       'end the transaction that is first in: select pid, usename from pg_stat_activity '
       'order by greatest(age(backend_xmin), age(backend_xid)) desc nulls last'
from sendonce.oldest_snapshot() where since < now() - interval '15 minutes'
