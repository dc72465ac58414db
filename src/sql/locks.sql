-- Every advisory lock. The keys begin with "sendonc" in ASCII, which keeps them apart from an app's own.
--
-- One more is in src/db/schema/mod.rs, because `migrate` takes it before any function exists: ...6300, which lets one
-- `migrate` run at a time. And `lock_destinations` locks digests of the tenant and the name.
create or replace function sendonce.lock_key(name text) returns bigint language sql immutable parallel safe
return x'73656e646f6e6300'::bigint + case name
    when 'sleep' then 1     -- held by a relay that waits for a notification
    when 'lead' then 2      -- held by the leading relay
    when 'advance' then 3   -- relays make due effects ready one at a time
    when 'upgrade' then 4   -- held by `migrate` while it waits for sends to finish; no claim is made meanwhile
    when 'census' then 7    -- one session at a time counts a long queue
    when 'review' then 20   -- relays review blocked effects one at a time
    when 'drafts' then 21   -- one relay at a time lets drafts go
end;
