-- The first release listed its migrations in a table. A view of the same name takes its place.
drop table if exists sendonce._migrations;
drop function if exists sendonce.sleep_lock() cascade;
alter table sendonce.destinations alter txid set default pg_current_xact_id()::text::bigint;

create unique index bookkeeping_has_one_row on sendonce.bookkeeping ((true));
