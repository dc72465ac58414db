-- Times the index of recipients, a search by person and the intake of deliveries, on what history.sql has made.
--
--   psql "$SENDONCE_DATABASE_URL" -f benches/data/people.sql
\set ON_ERROR_STOP on
create temporary table reports as
select jsonb_agg(jsonb_build_object('key', key, 'status', 'delivered', 'recipient', array[message::jsonb ->> 'to'],
                                    'detail', '250 2.0.0 Ok')) as batch
from (select key, message, row_number() over () as n from sendonce.ledger
      where destination = 'history-mail' limit 50000) l
group by (n - 1) / 500;
\timing on

\echo Indexing everything, as a relay does when it has nothing to send:
do $$ begin while sendonce.fill_indexes() loop commit; end loop; end $$;

\echo One person among all tenants, and in the largest:
select count(*) from sendonce.find_for(null, null, null, null, null, null, null, null, 100, 'user4@example.com');
select count(*) from sendonce.find_for('t0', null, null, null, null, null, null, null, 100, 'user8@example.com');

\echo 50,000 deliveries, 500 to a commit:
do $$
declare
    r record;
begin
    for r in select batch from reports loop
        perform sendonce.take_deliveries(null, 'history-mail', r.batch, null);
        commit;
    end loop;
end $$;
select count(*) as taken from sendonce.delivery_log;
