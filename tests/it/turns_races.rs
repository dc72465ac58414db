//! Turns when transactions overlap.

use std::collections::BTreeSet;

use futures_util::future::join_all;

use crate::rig::*;
use crate::turns::{GONE, RECOVER, STATUS, begin, finish, renew, session};

/// Waits until `count` of this test's connections wait for a lock.
pub async fn until_blocked(rig: &Rig, count: u32) {
    let mut admin = rig.superuser().await;
    let sql = "select count(*) from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
    until_eq("a wait for a lock", count.to_string(), async || admin.sql(sql).await).await;
}

/// Runs `sql` on `waiter`, sees it wait, and ends `holder`'s transaction with `end`.
async fn behind(rig: &Rig, holder: &mut Session, end: &str, waiter: &mut Session, sql: &str) -> sqlx::Result<String> {
    let release = async {
        until_blocked(rig, 1).await;
        holder.sql(end).await;
    };
    tokio::join!(waiter.try_sql(sql), release).0
}

#[tokio::test]
async fn a_superseded_run_with_an_open_transaction_keeps_nothing() {
    let hook = Receiver::start().await;
    let rig = Rig::new(&hook.destination("crm", "0s")).await;
    for (level, cause) in [("read committed", "was taken over"), ("repeatable read", "could not serialize")] {
        let (mut old, mut new) = (session(&rig, "acme").await, session(&rig, "acme").await);
        let reply = |text| format!("select outcome from {}", effect("crm", json!(text)).with("turn", level));
        let stale = begin(&mut old, level, GONE).await;
        old.sql(&format!("begin isolation level {level}; {}", reply("old"))).await;

        let token = within("recovery", new.sql("select token from sendonce.recover_turns()")).await;
        let whole_run = format!("{}; {}", finish(level, &token), reply("new"));
        let (outcome, error) = tokio::join!(new.sql(&whole_run), async {
            until_blocked(&rig, 1).await;
            old.error(&finish(level, &stale)).await
        });
        assert!(error.contains(cause), "{error}");
        assert_eq!(outcome.trim(), "created");
    }
    assert_eq!(rig.sql("select distinct message from sendonce.all_effects").await, r#""new""#);
}

#[tokio::test]
async fn renewals_from_another_connection_neither_wait_for_the_turn_nor_fail_it() {
    let rig = Rig::new("").await;
    let (mut work, mut heartbeat) = (session(&rig, "acme").await, session(&rig, "acme").await);
    for level in ["read committed", "repeatable read", "serializable"] {
        let token = begin(&mut work, level, "1 hour").await;
        work.sql(&format!("begin isolation level {level}; select sendonce.remember('{level}', 'plan', '1')")).await;
        within("a renewal", heartbeat.sql(&renew(level, &token))).await;
        work.sql(&finish(level, &token)).await;
        within("a renewal", heartbeat.sql(&renew(level, &token))).await;
        work.sql("commit").await;
    }
    assert_eq!(work.sql("select count(*) from sendonce.turns where state = 'finished'").await, "3");
}

#[tokio::test]
async fn a_turn_that_is_being_finished_or_renewed_is_passed_over() {
    let rig = Rig::new("").await;
    let (mut holder, mut other) = (session(&rig, "acme").await, session(&rig, "acme").await);
    let token = begin(&mut holder, "t", GONE).await;
    for call in [finish("t", &token), renew("t", &token)] {
        holder.sql(&format!("begin; {call}")).await;
        assert_eq!(within("recovery", other.sql(RECOVER)).await, "");
        assert_eq!(within("a second begin", other.sql(STATUS)).await, "running|");
        holder.sql("rollback").await;
    }
    assert_eq!(other.sql(RECOVER).await, r#"acme|t|"t"|2"#);
}

#[tokio::test]
async fn a_takeover_counts_only_if_it_commits() {
    let rig = Rig::new("").await;
    let (mut holder, mut recoverer) = (session(&rig, "acme").await, session(&rig, "acme").await);
    for (turn, call) in [("renewed", renew as fn(&str, &str) -> String), ("finished", finish)] {
        for end in ["rollback", "commit"] {
            let turn = format!("{turn}-{end}");
            let token = begin(&mut holder, &turn, GONE).await;
            assert!(recoverer.sql(&format!("begin; {RECOVER}")).await.contains(&turn));
            let result = behind(&rig, &mut recoverer, end, &mut holder, &call(&turn, &token)).await;
            match result {
                Ok(_) => assert_eq!(end, "rollback"),
                Err(error) => assert!(end == "commit" && error.to_string().contains("was taken over"), "{error}"),
            }
        }
    }
}

#[tokio::test]
async fn a_recoverer_with_an_old_snapshot_does_not_take_a_renewed_turn() {
    let rig = Rig::new("").await;
    let (mut holder, mut recoverer) = (session(&rig, "acme").await, session(&rig, "acme").await);
    let token = begin(&mut holder, "t", GONE).await;
    recoverer.sql("begin isolation level repeatable read; select 1").await;
    holder.sql(&renew("t", &token)).await;
    assert!(recoverer.error(RECOVER).await.contains("could not serialize"));
    holder.sql(&finish("t", &token)).await;
}

#[tokio::test]
async fn racing_recoverers_get_each_turn_exactly_once() {
    let rig = Rig::new("").await;
    let mut app = session(&rig, "acme").await;
    app.sql("select count(sendonce.begin_turn(n::text, '1', '1 hour')) from generate_series(1, 600) n").await;
    rig.sql("update sendonce.leases set ends_at = now()").await;

    let recoverer = async |_| {
        let (mut app, mut got) = (session(&rig, "acme").await, Vec::new());
        loop {
            match app.sql("select turn from sendonce.recover_turns(7)").await {
                turns if turns.is_empty() => return got,
                turns => got.extend(turns.lines().map(String::from)),
            }
        }
    };
    let got = join_all((0..6).map(recoverer)).await.concat();
    assert_eq!((got.len(), got.iter().collect::<BTreeSet<_>>().len()), (600, 600));
}

#[tokio::test]
async fn of_two_that_begin_or_remember_at_once_the_first_to_commit_wins() {
    let rig = Rig::new("").await;
    let (mut first, mut second) = (session(&rig, "acme").await, session(&rig, "acme").await);
    for (end, status, value) in [("commit", "running", "1"), ("rollback", "started", "2")] {
        let begin = format!("select status from sendonce.begin_turn('{end}')");
        first.sql(&format!("begin; {begin}")).await;
        assert_eq!(behind(&rig, &mut first, end, &mut second, &begin).await.unwrap(), status);

        let remember = |value| format!("select sendonce.remember('{end}', 'plan', '{value}')");
        first.sql(&format!("begin; {}", remember(1))).await;
        assert_eq!(behind(&rig, &mut first, end, &mut second, &remember(2)).await.unwrap(), value);
        assert_eq!(first.sql(&format!("select sendonce.recall('{end}', 'plan')")).await, value);
    }
}

#[tokio::test]
async fn the_owners_functions_do_not_deadlock_with_a_run_that_renews_and_finishes() {
    let rig = Rig::new("").await;
    let (mut holder, mut owner) = (session(&rig, "acme").await, rig.session("owner").await);
    for (turn, call, count) in
        [("a", crate::turns::SET_ALL_ASIDE, "0"), ("b", "select sendonce.erase_turns('acme')", "2")]
    {
        let token = begin(&mut holder, turn, "1 hour").await;
        holder.sql(&format!("begin; {}", renew(turn, &token))).await;
        let (end, call) = (format!("{}; commit", finish(turn, &token)), call.to_owned());
        assert_eq!(behind(&rig, &mut holder, &end, &mut owner, &call).await.unwrap(), count);
    }
}
