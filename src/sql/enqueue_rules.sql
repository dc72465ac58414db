-- What `enqueue` and `enqueue_many` make of an effect's arguments. Each `check_` gives what is wrong, or null.
--
-- Most of these are single expressions, which Postgres inlines, so calling them costs nothing extra.

-- What a name may mean to a tenant: first its own destination, then the shared one. The first row counts.
create or replace function sendonce.destinations_for(tenant text, name text)
returns table (id int, family text, rate_per_recipient float8)
language sql stable as $$
    select id, family, rate_per_recipient from sendonce.destinations
    where name = $2 and tenant = $1 and not removed and not outranked
    union all
    select id, family, rate_per_recipient from sendonce.destinations
    where name = $2 and tenant is null and not removed and coalesce($1 = any (tenants), true)
$$;

create or replace function sendonce.report_destination(tenant text, name text) returns int language sql stable as $$
    select d.id from (select id from sendonce.destinations_for($1, $2) limit 1) f, sendonce.destinations d
    where d.id = f.id and d.family = 'webhook' and d.kind <> 'http'
$$;

create or replace function sendonce.check_ids(tenant text, turn text, slot text) returns text language sql immutable
return coalesce(sendonce.check_id('tenant', tenant), sendonce.check_id('turn', turn), sendonce.check_id('slot', slot));

create or replace function sendonce.check_message(destination text, destination_id int, body text) returns text
language sql stable return case
    when destination_id is null then format('unknown destination "%s"', left(destination, 255))
    when body is null then 'message is null'
    when octet_length(body) > 25 * 1024 * 1024
        then format('message is %s bytes; the limit is 25 MiB', octet_length(body))
end;

create or replace function sendonce.kept_for(keep_for interval) returns interval language sql immutable
return sendonce.span(keep_for, '1000 years');

create or replace function sendonce.check_options(
    priority text, send_at timestamptz, expires_at timestamptz, keep_for interval, report_to text, report_id int,
    traceparent text
) returns text language sql stable return case
    when priority not in ('normal', 'bulk') then 'priority is either normal or bulk'
    when report_to is not null and report_id is null
        then format('report_to "%s" is no webhook destination', left(report_to, 255))
    when keep_for is not null and sendonce.kept_for(keep_for) is null then 'keep_for is negative or over 1000 years'
    when send_at not between '0001-01-01Z' and '9999-12-31Z' then 'send_at is out of range'
    when expires_at not between '0001-01-01Z' and '9999-12-31Z' then 'expires_at is out of range'
    when octet_length(traceparent) > 255 then 'traceparent is over 255 bytes'
end;

create or replace function sendonce.count_addressees(message jsonb) returns bigint language plpgsql immutable as $$
begin
    return (select count(distinct one) from sendonce.addressees(message) one);
end $$;

-- A mail with one address in `to` and no other needs no counting.
create or replace function sendonce.check_addressing(family text, message jsonb, lane text) returns text
language sql immutable return case
    when family = 'mail' and (message ?| '{cc,bcc}' or jsonb_typeof(message -> 'to') = 'array')
        and sendonce.count_addressees(message) > 100 then 'a mail takes at most 100 recipients'
    when octet_length(lane) not between 1 and 255 then 'lane takes 1 to 255 bytes'
end;

-- Chat messages to one recipient share a lane, unless the app names another.
create or replace function sendonce.lane_for(family text, destination text, message jsonb, lane text) returns text
language sql immutable
return coalesce(lane, case when family = 'chat' then destination || ':' || left(message ->> 'to', 255) end);

-- What a new effect waits for: approval, a time, or nothing.
create or replace function sendonce.first_due(needs_approval boolean, send_at timestamptz) returns timestamptz
language sql return case when needs_approval then 'infinity' when send_at > clock_timestamp() then send_at end;

-- An effect that waits joins its lane only when it is ready.
create or replace function sendonce.first_place(id bigint, lane text, due_at timestamptz) returns bigint
language sql immutable return case when due_at is null and lane is not null then id end;
