-- The circuit breaker: what attempts say about their destination.

-- Clears the record of destinations that have just answered properly.
create or replace function sendonce.mark_up(ids int[]) returns void language plpgsql as $$
begin
    update sendonce.destinations set strikes = 0, down_since = null, wait_until = null, error = null
    where id = any (array(
        select id from sendonce.destinations
        where id = any (ids) and error is not null and (down_since is not null or coalesce(wait_until < now(), true))
        for update skip locked));
end $$;

-- What an attempt says about its destination. Gives whether the destination now takes no sends, or only probes.
--
-- Twenty strikes put it down. An effect that has failed before adds none, as the fault may be its own,
-- but once the destination is down its try is a probe like any other.
create or replace function sendonce.judge(destination int, results jsonb, first_failure boolean) returns boolean
language plpgsql as $$
declare
    r record;
    closed boolean;
begin
    select * into r from sendonce.read_results(results)
    order by array_position('{sent,broken,wait,refused,unknown,retry}', outcome) limit 1;
    if r.outcome in ('sent', 'refused') then
        perform sendonce.mark_up(array[destination]);
    elsif r.outcome = 'wait' and r.everybody then
        update sendonce.destinations
        set wait_until = greatest(wait_until, now() + make_interval(secs => r.wait)), error = r.reason
        where id = destination returning true into closed;
    elsif r.outcome = 'broken' or r.outcome in ('unknown', 'retry')
        and (first_failure or (select down_since is not null from sendonce.destinations where id = destination)) then
        update sendonce.destinations
        set strikes = least(20, strikes + case r.outcome when 'broken' then 20 when 'unknown' then 4 else 1 end),
            error = r.reason
        where id = destination returning strikes = 20 into closed;
        -- Probes come a second apart at first, and never more than fifteen.
        update sendonce.destinations set down_since = coalesce(down_since, now()),
            wait_until = greatest(
                wait_until, now() + least(greatest((now() - down_since) / 2, '1 second'), '15 seconds'))
        where id = destination and closed;
    end if;
    return coalesce(closed, false);
end $$;
