-- Who a message is for, in the one form that search, suppression, deliveries and erasure compare.

-- An address without its name, quotes or capitals.
create or replace function sendonce.address(written text) returns text language sql immutable parallel safe
return lower(replace(btrim(split_part(written, '<', -1), '> '), '"', ''));

-- What all spellings of such an address have in common: of a phone number, its digits from the country code on.
-- A copied number may bring odd spaces, dashes and direction marks. A leading minus makes a group's id, not a number.
create or replace function sendonce.person(address text) returns text language sql immutable parallel safe
return case when address not like '%@%' and address ~ replace(
        '^(tel:|sms:|whatsapp:)?[+(SPACE]*[0-9][0-9SPACE()./\u2010-\u2015-]{6,}$',
        'SPACE', ' \t\u00a0\u200e\u200f\u202a-\u202f')
    then regexp_replace(regexp_replace(address, '[^0-9]', '', 'g'), '^00', '')
    else address
end;

-- These are stored, so neither this nor the two functions above may ever change.
create or replace function sendonce.person_digest(salt text, address text) returns bigint language sql stable
return sendonce.short_hash(salt, sendonce.person(address));

-- Whether a text may quote an address, in whatever spelling.
create or replace function sendonce.quotes(words text, address text) returns boolean language sql immutable
return strpos(lower(words), address) > 0
    or strpos(regexp_replace(words, '[^0-9]', '', 'g'), sendonce.person(address)) > 0;

-- A string with several addresses fails its mail, and must be found by each of them all the same.
create or replace function sendonce.list_addresses(message jsonb) returns text[] language plpgsql immutable as $$
begin
    return array(
        select distinct sendonce.address(coalesce(several[1], one))
        from sendonce.addressees(message) one, regexp_replace(left(one, 32768), '"[^"]*"\s*<', '<', 'g') unnamed
        left join regexp_matches(unnamed, '[^\s<>,;]+@[^\s<>,;]+', 'g') several on unnamed like '%@%@%');
end $$;

-- The distinct addresses in `to`, `cc` and `bcc`. Most messages have one, and take the first branch, which is cheap.
create or replace function sendonce.addresses(message jsonb) returns text[] language sql immutable
return case
    when jsonb_typeof(message -> 'to') in ('string', 'number') and not message ?| '{cc,bcc}'
        and message ->> 'to' not like '%@%@%'
    then array[sendonce.address(message ->> 'to')]
    else sendonce.list_addresses(message)
end;

-- As much of a stored message as holds its recipients. `jsonb` writes short keys first, so a large message, which would
-- take a while to read, is cut after the last key of three letters.
create or replace function sendonce.head(message text) returns jsonb language sql immutable
return case when octet_length(message) > 65536
    then coalesce(rtrim(substring(substr(message, 1, 81920) from replace(
        '^\{(?:"\w{1,3}": (?:STRING|[\w.-]+|\[(?:STRING|[\w., -])*\]), )*', 'STRING', '"(?:[^"\\]|\\.)*"')), ', '), '{')
        || '}'
    else message
end::jsonb;

-- The addresses of a mail or a chat message, until it is erased.
create or replace function sendonce.addresses_of(tenant text, effect bigint) returns text[]
language plpgsql stable as $$
begin
    return (
        select sendonce.addresses(l.head)
        from (select sendonce.head(e.message) from sendonce.ledger e where e.tenant = $1 and e.id = $2 offset 0) l);
end $$;

-- Takes an effect out of the index.
create or replace function sendonce.unindex(tenant text, effect bigint, addresses text[]) returns void
language plpgsql as $$
begin
    delete from sendonce.recipient_index i where i.tenant = $1 and i.id = $2
        and i.person = any (array(select sendonce.person_digest('', one) from unnest($3) one));
end $$;

-- Effects by id, if they are mails or chat messages. The ledger is ordered by tenant, so the ids come from
-- the other two tables, and a webhook costs no visit to it.
create or replace function sendonce.messages_between(after bigint, last bigint, only_tenant text default null)
returns table (tenant text, id bigint, message jsonb) language sql stable as $$
    select e.tenant, e.id,
           (select sendonce.head(l.message) from sendonce.ledger l where l.tenant = e.tenant and l.id = e.id)
    from (select tenant, id, destination from sendonce.queue
          union all select tenant, id, destination from sendonce.outcomes) e
    where e.id > $1 and e.id <= $2 and coalesce(e.tenant = $3, true)
      and e.destination in (select id from sendonce.destinations where family <> 'webhook')
    offset 0
$$;

-- The effects that are addressed to somebody and not erased: those in the index, and those that it has yet to reach.
create or replace function sendonce.addressed_to(address text, only_tenant text)
returns table (tenant text, id bigint) language plpgsql stable rows 100
set enable_seqscan = off set jit = off set plan_cache_mode = force_custom_plan as $$
declare
    wanted text := sendonce.person(sendonce.address(address));
    done bigint := coalesce((select i.done from sendonce.indexing i), 0);
begin
    return query
    select i.tenant collate "default", i.id from sendonce.recipient_index i
    where i.person = sendonce.person_digest('', sendonce.address(address))
      and (only_tenant is null or i.tenant = only_tenant)
    union all
    select m.tenant collate "default", m.id from sendonce.messages_between(done, 9223372036854775807, only_tenant) m
    where m.message is not null
      and exists (select from unnest(sendonce.addresses(m.message)) one where sendonce.person(one) = wanted);
end $$;

-- Takes this index, and that of destinations, one small step further. Gives whether there is more to do at once.
--
-- Ids are not handed out in commit order. But a transaction that draws one holds a lock on the sequence until it ends.
-- So once all who held that lock at some moment have ended, no effect can still appear with an id from before it.
create or replace function sendonce.fill_indexes() returns boolean
language plpgsql set enable_seqscan = off set jit = off as $$
declare
    i sendonce.indexing;
    drawn bigint := (select case when is_called then last_value else 0 end from sendonce.ids);
    drawers text[];
    last bigint;
begin
    if drawn <= coalesce((select done from sendonce.indexing), 0) then
        return false;
    end if;
    insert into sendonce.indexing default values on conflict do nothing;
    select * into i from sendonce.indexing for update skip locked;
    if not found then
        return false;
    end if;

    if i.done >= i.safe then
        drawers := array(
            select virtualtransaction from pg_locks
            where relation = 'sendonce.ids'::regclass and mode = 'RowExclusiveLock'
              and database = (select oid from pg_database where datname = current_database()));
        if i.drawers && drawers then
            return false;
        end if;
        i.safe := case when drawers = '{}' then drawn else i.drawn end;
        i.drawn := drawn;
        i.drawers := drawers;
    end if;

    -- From the next effect on, because a restore leaves billions of ids unused.
    last := least(i.safe, 1999 + least((select min(id) from sendonce.queue where id > i.done),
                                       (select min(id) from sendonce.outcomes where id > i.done)));
    insert into sendonce.recipient_index (person, id, tenant)
    select sendonce.person_digest('', address), m.id, m.tenant
    from sendonce.messages_between(i.done, last) m, unnest(sendonce.addresses(m.message)) address
    where m.message is not null
    on conflict do nothing;
    perform sendonce.index_destinations(i.done, last);
    -- The first release left addresses in the errors, lanes and receipts of what it erased.
    perform sendonce.erase(array(
        select o.id from sendonce.outcomes o
        where o.id > i.done and o.id <= last and o.erased
          and (o.logged or o.receipt <> sendonce.erased_receipt(o.receipt) or exists (
              select from sendonce.ledger l where l.tenant = o.tenant and l.id = o.id and l.lane is not null offset 0))
        for update));

    update sendonce.indexing set done = greatest(i.done, last), safe = i.safe, drawn = i.drawn, drawers = i.drawers;
    return last < i.safe;
end $$;
