//! Whose fault it is: a reply speaks for its message, a run of failures for its tenant, and little else for all.

use std::collections::HashSet;
use std::future::pending;

use async_trait::async_trait;
use fastrand::Rng;
use sendonce::config::Config;
use sendonce::effect::Outcome;
use sendonce::kinds::{Family, Kind, Message, Parcel, Prepared, Rendered, Sender};

use crate::rig::*;

const STATES: &str = "select string_agg(state || ' ' || n, ', ' order by state)
                      from (select state, count(*) n from sendonce.all_effects group by 1) s";
const HELD: &str = "select string_agg(tenant, ' ') from sendonce.breakers where down_since is not null";
const STOPS_EVERYBODY: &str = "select probe_delay is not null from sendonce.destinations";

/// The receiver answers each message with the status that it names, and otherwise with 200.
async fn install(settings: &str) -> (Rig, Receiver) {
    let hook = Receiver::start().await;
    hook.answer(|request| {
        let status = serde_json::from_slice::<Value>(&request.body).ok().and_then(|body| body["status"].as_u64());
        Reply::status(status.unwrap_or(200) as u16)
    });
    (Rig::new(&(hook.destination("crm", "0s") + settings)).await, hook)
}

fn answered(status: u16) -> Effect {
    effect("crm", json!({"status": status}))
}

fn spread(effect: Effect, tenants: usize) -> impl Iterator<Item = Effect> {
    (0..).map(move |n| effect.clone().with("tenant", n % tenants).with("slot", n))
}

fn posts(hook: &Receiver) -> usize {
    hook.requests().iter().filter(|request| request.method == "POST").count()
}

#[tokio::test]
async fn twenty_tenants_bad_messages_back_off_and_hold_up_nobody() {
    let (rig, hook) = install("").await;
    rig.enqueue_all(spread(answered(404), 20).take(20)).await;
    let _sendonce = rig.spawn("run");
    let backed_off = "select count(*) from sendonce.queue where attempts >= 3 and due_at > now() + interval '1s'";
    rig.until_sql(&format!("select ({backed_off}) > 0 and min(attempts) >= 2 from sendonce.queue"), "t").await;
    assert_eq!([rig.sql(STOPS_EVERYBODY).await, rig.sql(HELD).await], ["f", ""]);

    for key in rig.enqueue_all(spread(answered(200), 21).take(21)).await {
        rig.until_state(&key, "sent").await;
        assert_eq!(hook.count(&key), 1);
    }
}

#[tokio::test]
async fn while_only_one_tenants_effects_fail_only_that_tenants_wait() {
    let test = async |status| {
        let (rig, hook) = install("").await;
        rig.enqueue_many(500, answered(status).with("tenant", "globex")).await;
        let _sendonce = rig.spawn("run");
        rig.until_sql(HELD, "globex").await;
        for _ in 0..3 {
            assert_eq!(rig.sql(STOPS_EVERYBODY).await, "f");
            rig.send_one("crm").await;
        }
        assert_eq!(rig.sql(HELD).await, "globex", "another's success proves nothing about it");
        let tried: HashSet<_> = hook.keys().into_iter().collect();
        assert!(tried.len() < 100, "{} were tried, for {status}", tried.len());
    };
    tokio::join!(test(500), test(401), test(502));
}

#[tokio::test]
async fn a_wrong_secret_fails_fifty_whatever_the_words_and_the_rest_go_once_it_is_mended() {
    let test = async |tenants| {
        let (rig, hook) = install("concurrency = 64").await;
        hook.answer(|request| Reply::status(400).body(request.key()));
        rig.enqueue_all(spread(answered(200), tenants).take(300)).await;
        let _sendonce = rig.spawn("run");
        rig.until_sql("select count(*) > 1 from sendonce.all_attempts where event = 'retry'", "t").await;
        rig.run("status --check").await.fails_with("HTTP 400");
        hook.script([]);
        rig.until_sql(STATES, "failed 50, sent 250").await;
        rig.run("status --check").await.ok();
    };
    tokio::join!(test(1), test(100));
}

#[tokio::test]
async fn a_good_message_passes_its_own_tenants_backlog_of_bad_ones() {
    let (rig, _hook) = install("").await;
    rig.enqueue_many(1000, answered(400)).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql(HELD, "acme").await;
    rig.send_one("crm").await;
    assert_eq!(rig.sql("select count(*) < 200 from sendonce.all_effects where state = 'failed'").await, "t");
}

#[tokio::test]
async fn unknown_users_all_fail_at_once_and_a_missing_login_fails_nobody() {
    let test = async |reply, states| {
        let sink = Sink::with(&["-f", "RCPT", "-B", reply]).await;
        let rig = Rig::new(&sink.destination("mail")).await;
        rig.enqueue_many(300, effect("mail", json!({"to": "ana@example.com", "subject": "Hi", "text": "Hi"}))).await;
        let _sendonce = rig.spawn("run");
        rig.until_sql(&format!("select ({HELD}) is not null or not exists (select from sendonce.queue)"), "t").await;
        assert_eq!(rig.sql(STATES).await.replace("sending", "pending"), states);
    };
    tokio::join!(
        test("550 5.1.1 no such user", "failed 300"),
        test("554 5.7.1 <ana@example.com>: Relay access denied", "pending 300")
    );
}

#[tokio::test]
async fn a_gateways_outage_leaves_only_the_sends_in_flight_in_doubt() {
    let test = async |tenants| {
        let (rig, hook) = install("").await;
        hook.answer(|_| Reply::status(502));
        rig.enqueue_all(spread(answered(200), tenants).take(200)).await;
        let mut sendonce = rig.spawn("run");
        let until_probes = async |delay| {
            let sql = format!("select probe_delay > {delay} from sendonce.destinations");
            rig.until_sql(&sql, "t").await;
        };
        until_probes(1).await;
        let in_doubt = posts(&hook);
        assert!(in_doubt <= 18, "{in_doubt} were in flight");
        sendonce.terminate().await.ok();
        let _sendonce = rig.spawn("run");
        until_probes(2).await;
        assert_eq!(posts(&hook), in_doubt, "a new worker probes too");

        hook.script([]);
        rig.until_sql(STATES, &format!("in_doubt {in_doubt}, sent {}", 200 - in_doubt)).await;
    };
    tokio::join!(test(1), test(40));
}

#[tokio::test]
async fn a_gateway_that_answers_probes_itself_costs_few_effects_more() {
    let (rig, hook) = install("").await;
    hook.answer(|request| Reply::status(if request.method == "HEAD" { 200 } else { 502 }));
    rig.enqueue_all(spread(answered(200), 4).take(200)).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql("select count(*) from sendonce.breakers where probe_delay > 2", "4").await;
    assert!(posts(&hook) <= 18 + 5, "{} are in doubt", posts(&hook));

    hook.script([]);
    rig.send_one("crm").await;
    rig.until_drained().await;
    assert_eq!(posts(&hook), 201);
}

#[tokio::test]
async fn a_refusal_does_not_put_a_tenant_behind_one_whose_sends_get_no_answer() {
    let (rig, _hook) = install("").await;
    rig.enqueue_many(50, answered(502).with("tenant", "globex")).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql("select count(*) from sendonce.breakers where probe_delay > 1", "1").await;
    for (status, state) in [(422, "failed"), (422, "failed"), (422, "failed"), (200, "sent")] {
        let key = rig.enqueue(answered(status)).await;
        assert_eq!(rig.until_state(&key, state).await["attempts"], 1);
    }
}

#[tokio::test]
async fn a_tenants_backlog_of_450s_holds_up_no_other_tenant() {
    let greylist = "smtpd_recipient_restrictions = check_recipient_access inline:{grey@example.com=defer}";
    let postfix = Postfix::with(greylist).await;
    let rig = Rig::new(&postfix.destination("mail")).await;
    let mail = |to| effect("mail", json!({"to": to, "subject": "Hi", "text": "Hi"}));
    rig.enqueue_many(500, mail("grey@example.com").with("tenant", "globex")).await;
    let _sendonce = rig.spawn("run");
    postfix.until_logged("450 4.").await;
    for _ in 0..3 {
        let key = rig.enqueue(mail("ana@example.com")).await;
        rig.until_state(&key, "sent").await;
        assert_eq!(rig.sql(STOPS_EVERYBODY).await, "f");
    }
    assert_eq!(rig.sql("select count(*) from sendonce.queue").await, "500", "they wait, and none has failed");
}

#[tokio::test]
async fn a_receiver_that_is_gone_is_left_alone_until_it_is_resumed() {
    let (rig, hook) = install("concurrency = 1").await;
    hook.script([Reply::status(410)]);
    rig.enqueue_many(5, answered(200)).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql("select count(*) from sendonce.queue where attempts = 1 and txid is not null", "1").await;
    let status = rig.run("status").await.ok();
    assert!(status.contains("paused") && status.contains("410"), "{status}");
    assert_eq!(hook.requests().len(), 1);
    rig.run("resume crm").await.ok();
    rig.until_sql(STATES, "sent 5").await;
}

#[tokio::test]
async fn a_receiver_that_is_gone_for_one_tenant_serves_the_others() {
    let (rig, _hook) = install("").await;
    let _sendonce = rig.spawn("run");
    rig.send_one("crm").await;
    rig.until_sql("select count(*) from sendonce.totals", "1").await;
    rig.enqueue(answered(410).with("tenant", "globex")).await;
    rig.until_sql(HELD, "globex").await;
    rig.send_one("crm").await;

    let gone = "select gone from sendonce.destinations";
    rig.enqueue(answered(410).with("tenant", "initech")).await;
    rig.until_sql("select attempts > 1 from sendonce.queue where tenant = 'initech'", "t").await;
    assert_eq!(rig.sql(gone).await, "f", "there was a success between the two");
    rig.enqueue(answered(410)).await;
    rig.until_sql(gone, "t").await;
}

#[tokio::test]
async fn a_receiver_that_asks_one_tenant_to_wait_serves_the_others() {
    let (rig, hook) = install("").await;
    let limited = |request: &Request| request.body != "{}";
    hook.answer(
        move |it| if limited(it) { Reply::status(429).header("retry-after", "3600") } else { Reply::status(200) },
    );
    let _sendonce = rig.spawn("run");
    rig.send_one("crm").await;
    rig.until_sql("select count(*) from sendonce.totals", "1").await;
    rig.enqueue(answered(429).with("tenant", "globex")).await;
    rig.until_sql(HELD, "globex").await;
    let waiting = rig.enqueue(effect("crm", json!({})).with("tenant", "globex")).await;
    rig.send_one("crm").await;
    assert_eq!(hook.count(&waiting), 0);

    rig.enqueue(answered(429).with("tenant", "initech")).await;
    rig.until_sql("select wait_until > now() + '50 minutes' from sendonce.destinations", "t").await;
}

#[tokio::test]
async fn sends_that_were_in_flight_do_not_end_a_tenants_wait() {
    for was_open in [false, true] {
        let (rig, hook) = install("").await;
        let _sendonce = rig.spawn("run");
        rig.send_one("crm").await;
        rig.until_sql("select count(*) from sendonce.totals", "1").await;
        if was_open {
            // The relay does not hear of this, as if it had opened while the sends were in flight.
            rig.sql(
                "insert into sendonce.breakers (destination, tenant, strikes, down_since, probe_delay, wait_until)
                 select id, 'globex', 100, now(), 1, now() from sendonce.destinations",
            )
            .await;
        }
        let limited = Reply::status(429).header("retry-after", "3600");
        hook.script([Reply::status(200).held(), Reply::status(500).held(), limited]);
        for requests in 2..=4 {
            rig.enqueue(effect("crm", json!({})).with("tenant", "globex")).await;
            hook.until_requests(requests).await;
        }
        let waits = "select error from sendonce.breakers where wait_until > now() + '50 minutes'";
        rig.until_sql(waits, "HTTP 429 Too Many Requests").await;
        hook.release();
        rig.until_sql("select count(*) || ' ' || count(claim) from sendonce.queue", "2 0").await;
        assert_eq!(rig.sql(waits).await, "HTTP 429 Too Many Requests");
    }
}

#[tokio::test]
async fn a_held_tenant_goes_on_although_its_probe_was_cancelled_while_everybody_waited() {
    let (rig, hook) = install("").await;
    let denied = rig.enqueue(answered(401)).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql(HELD, "acme").await;
    rig.sql("update sendonce.destinations set paused_at = now()").await;
    until("the cancel", async || rig.call("cancel", &denied).await == "cancelled").await;
    rig.until_sql("select wait_until < now() from sendonce.breakers", "t").await;

    let keys = rig.enqueue_many(3, answered(200)).await;
    let newest = rig.sql("select key from sendonce.queue order by id desc limit 1").await;
    // Nothing shows when the relay has picked its probe or noticed the cancel, but each takes under a second.
    rig.sql("select pg_sleep(1)").await;
    assert_eq!(rig.call("cancel", &newest).await, "cancelled");
    rig.sql("select pg_sleep(1)").await;
    // Unlike `resume`, this leaves the breaker open, as the end of a provider's wait does.
    rig.sql("update sendonce.destinations set paused_at = null").await;
    rig.until_sql(STATES, "cancelled 2, sent 2").await;
    assert_eq!(keys.iter().map(|key| hook.count(key)).sum::<usize>(), 2);
}

#[tokio::test]
async fn a_receiver_that_fails_every_head_is_tried_for_another_tenant_or_when_resumed() {
    let test = async |tenant| {
        let (rig, hook) = install("concurrency = 1").await;
        hook.answer(|request| Reply::status(if request.body == "{}" { 200 } else { 502 }));
        rig.enqueue_many(4, answered(502).with("tenant", "globex")).await;
        let _sendonce = rig.spawn("run");
        rig.until_sql(STOPS_EVERYBODY, "t").await;
        let key = rig.enqueue(effect("crm", json!({})).with("tenant", tenant)).await;
        if tenant == "globex" {
            rig.run("resume crm").await.ok();
        }
        rig.until_sql(&format!("select state from sendonce.all_effects where key = '{key}'"), "sent").await;
    };
    tokio::join!(test("acme"), test("globex"));
}

#[tokio::test]
async fn a_mail_whose_recipients_are_slow_to_check_stops_no_other() {
    let sink = Sink::with(&["-W", "RCPT:60"]).await;
    let rig = Rig::new(&(sink.destination("mail") + "timeout = '2s'")).await;
    rig.enqueue(effect("mail", json!({"to": "ana@example.com", "subject": "Hi", "text": "Hi"}))).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql("select error from sendonce.queue", "timed out before sending").await;
    assert_eq!(rig.sql(STOPS_EVERYBODY).await, "f");
}

#[tokio::test]
async fn a_destination_that_is_mended_shows_as_up_with_no_backlog_to_probe_with() {
    let (port, other) = (free_port(), Receiver::start().await);
    let rig = Rig::new(&other.destination("crm", "0s").replace(&other.url, &format!("http://127.0.0.1:{port}"))).await;
    let key = rig.enqueue(answered(200)).await;
    let _sendonce = rig.spawn("run");
    rig.until_sql(STOPS_EVERYBODY, "t").await;
    assert_eq!(rig.call("cancel", &key).await, "cancelled");
    let hook = Receiver::on(port).await;
    rig.until_sql("select down_since is null and error is null from sendonce.destinations", "t").await;
    assert_eq!(posts(&hook), 0);
}

struct Panics;

#[async_trait]
impl Sender for Panics {
    fn render(&self, message: &Message) -> Result<Rendered, String> {
        assert!(!message.json.starts_with(b"\"render"), "this test's panic");
        Ok(Rendered::Whole(message.json.clone()))
    }

    async fn prepare<'a>(&'a self, parcel: &'a Parcel) -> Prepared<'a> {
        assert!(parcel.payload != "\"prepare\"", "this test's panic");
        Prepared::Stopped(Outcome::Sent(json!({})))
    }

    async fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

#[tokio::test]
async fn a_kind_that_panics_fails_that_effect_and_frees_its_lane() {
    let rig = Rig::new("").await;
    let config = Config::from_toml("destinations.own.kind = 'panics'").unwrap().with_database_url(rig.url("owner"));
    let kind = Kind { name: "panics", family: Family::Webhook, defaults: &[], open: |_, _| Ok(Box::new(Panics)) };
    let engine = sendonce::Engine::new(config).kind(kind);
    engine.migrate().await.unwrap();
    let messages = ["render", &"render ".repeat(20_000), "prepare", "fine"];
    let keys = rig.enqueue_all(messages.map(|message| effect("own", json!(message)).with("lane", "one"))).await;
    tokio::select! {
        ended = engine.run(pending()) => panic!("{ended:?}"),
        _ = rig.until_state(&keys[3], "sent") => {}
    }
    let panicked = "select count(*) from sendonce.all_effects where state = 'failed' and error like '%panicked%'";
    assert_eq!(rig.sql(panicked).await, "3");
}

/// Plays seeded attempts through `sendonce.next_breakers`, which is pure, and checks each step.
#[tokio::test]
async fn the_breakers_keep_their_rules_for_any_run_of_failures() {
    const PLAY: &str = "
        create function pg_temp.play(tenants int[], signals text[], firsts bool[]) returns void language plpgsql as $$
        declare
            d sendonce.destinations := (select d from sendonce.destinations d);
            breakers sendonce.breakers[] := array(select row(d.id, n, 0, 0, null, null, null, null, now(), null)
                                                  ::sendonce.breakers from generate_series(1, 5) n);
            b sendonce.breakers;
            at timestamptz := now();
            next record;
        begin
            for n in 1..cardinality(tenants) loop
                b := breakers[tenants[n]];
                at := greatest(at, d.wait_until, b.wait_until);
                select * into next from sendonce.next_breakers(d, b, signals[n], firsts[n], 'why', at);
                assert (next.d).probe_delay is null or 'broken' = any (signals[:n]) or (
                    select count(distinct t) >= 3 from unnest(tenants[:n], signals[:n]) e (t, s) where s = 'unanswered'
                ), 'everybody waits on what one or two tenants can cause';
                assert signals[n] <> 'broken' or (next.d).wait_until > at, 'a broken destination is tried on';
                assert signals[n] not in ('answered', 'refused', 'denied', 'failed') or (next.d).wait_until is null,
                    'everybody waits although the destination answers';
                assert firsts[n] or signals[n] = 'refused' or next.b is not distinct from b, 'an effect counts twice';
                assert signals[n] not in ('answered', 'broken') or next.b is not distinct from b, 'a tenant is blamed';
                assert (next.b).down_since is not null or (
                    select count(*) < 20 from unnest(tenants[:n], signals[:n], firsts[:n]) e (t, s, first)
                    where t = tenants[n] and first and s in ('failed', 'denied', 'unanswered')
                ), 'a failing backlog is used up';
                assert coalesce((next.d).wait_until <= at + '15s', true), 'a mended destination goes unnoticed';
                assert ((next.d).down_since is null or (next.d).error is not null), 'it is down and does not say why';
                d := next.d;
                breakers[tenants[n]] := next.b;
            end loop;
        end $$";
    let (rig, _hook) = install("").await;
    let mut db = rig.session("owner").await;
    db.sql(PLAY).await;
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut signals = ["answered", "refused", "failed", "denied", "unanswered", "broken"];
        rng.shuffle(&mut signals);
        let (tenants, sorts) = (rng.usize(1..=5), rng.usize(1..=3));
        let mut list = |one: &dyn Fn(&mut Rng) -> String| (0..80).map(|_| one(&mut rng)).collect::<Vec<_>>().join(",");
        let tenants = list(&|rng| rng.usize(1..=tenants).to_string());
        let signals = list(&|rng| signals[rng.usize(..sorts)].into());
        let firsts = list(&|rng| (rng.u8(..4) > 0).to_string());
        db.sql(&format!("select pg_temp.play('{{{tenants}}}', '{{{signals}}}', '{{{firsts}}}') -- seed {seed}")).await;
    }
}
