//! The state machine, as tables. Nothing runs but the SQL.

use crate::rig::*;

/// `plain` cannot settle an unknown outcome, and `dedupes` can.
async fn install() -> Rig {
    let hook = Receiver::start().await;
    Rig::new(&(hook.destination("plain", "0s") + &hook.destination("dedupes", "1h"))).await
}

/// Makes a new effect go through `events`, and gives its state.
async fn state_after(db: &mut Session, destination: &str, events: &str) -> String {
    let new = effect(destination, json!(1)).with("needs_approval", events.starts_with("ask"));
    let key = db.sql(&format!("select key from {new}")).await;
    let row = format!("from sendonce.queue q where key = '{key}'");
    for event in events.split_whitespace() {
        let sql = match event.split_once(':') {
            Some(("answer", outcome)) => {
                let result = json!({"part": 0, "outcome": outcome, "receipt": (outcome == "sent").then(|| json!({}))});
                format!("select sendonce.conclude(q, null, jsonb_strip_nulls('[{result}]')) {row}")
            }
            Some(("do", action)) => format!("select sendonce.act_for('acme', '{key}', '{action}', 'ana')"),
            _ => match event {
                "ask" => continue,
                "claim" => format!("update sendonce.queue set claim = 1, claimed_at = now() where key = '{key}'"),
                "expire" => format!(
                    "update sendonce.ledger set expires_at = now() where key = '{key}'; select sendonce.expire(q) {row}"
                ),
                "late_receipt" => format!(
                    r#"select sendonce.record_late(id, null, '[{{"part": 0, "outcome": "sent", "receipt": {{}}}}]')
                       from sendonce.ledger where key = '{key}'"#
                ),
                unknown => panic!("no such event: {unknown}"),
            },
        };
        db.sql(&sql).await;
    }
    db.sql(&format!("select state from sendonce.all_effects where key = '{key}'")).await
}

#[tokio::test]
async fn each_action_moves_only_the_states_that_allow_it() {
    const ACTIONS: [&str; 7] = ["cancel", "approve", "reject", "retry", "sent", "resend", "dismiss"];
    // How to reach a state, and what each action makes of it. `-` leaves it as it is.
    let table = [
        ("awaiting_approval", "ask", "cancelled pending cancelled - - - -"),
        ("pending", "", "cancelled - - - - - -"),
        ("sending", "claim", "- - - - - - -"),
        ("sent", "claim answer:sent", "- - - - - - -"),
        ("in_doubt", "claim answer:unknown", "- - - - sent pending dismissed"),
        ("failed", "claim answer:refused", "- - - pending - - dismissed"),
        ("cancelled", "do:cancel", "- - - - - - -"),
        ("expired", "expire", "- - - - - - -"),
        ("dismissed", "claim answer:unknown do:dismiss", "- - - - - - -"),
    ];
    let rig = install().await;
    let mut db = rig.session("owner").await;
    for (state, way, results) in table {
        assert_eq!(state_after(&mut db, "plain", way).await, state);
        for (action, result) in ACTIONS.iter().zip(results.split(' ')) {
            let found = state_after(&mut db, "plain", &format!("{way} do:{action}")).await;
            assert_eq!(found, if result == "-" { state } else { result }, "{action} on {state}");
        }
    }
}

#[tokio::test]
async fn only_proof_or_a_person_settles_an_unknown_attempt() {
    let rig = install().await;
    let mut db = rig.session("owner").await;
    // What happens, and the state at a destination that does not dedupe and at one that does.
    for (events, plain, dedupes) in [
        ("claim answer:retry", "pending", "pending"),
        ("claim answer:broken", "pending", "pending"),
        ("claim answer:wait", "pending", "pending"),
        ("claim answer:unsent", "pending", "pending"),
        ("claim answer:retry expire", "expired", "expired"),
        ("claim answer:retry do:cancel", "cancelled", "cancelled"),
        ("ask expire", "expired", "expired"),
        ("claim answer:unknown", "in_doubt", "pending"),
        ("claim answer:unknown claim answer:sent", "in_doubt", "sent"),
        ("claim answer:unknown claim answer:refused", "in_doubt", "in_doubt"),
        ("claim answer:unknown answer:unsettled", "in_doubt", "in_doubt"),
        ("claim answer:unknown expire", "in_doubt", "in_doubt"),
        ("claim answer:unknown do:cancel", "in_doubt", "pending"),
        ("claim answer:unknown late_receipt", "sent", "sent"),
        ("claim answer:unknown do:resend late_receipt", "sent", "sent"),
        ("claim answer:unknown do:dismiss late_receipt", "sent", "sent"),
    ] {
        let found = [state_after(&mut db, "plain", events).await, state_after(&mut db, "dedupes", events).await];
        assert_eq!(found, [plain, dedupes], "{events}");
    }
}

#[tokio::test]
async fn parts_make_the_effects_state() {
    let rig = install().await;
    let mut db = rig.session("owner").await;
    // The parts' states, and the effect's if they are recipients and if they are pieces.
    for (parts, recipients, pieces) in [
        ("sent sent", "sent", "sent"),
        ("sent pending", "pending", "pending"),
        ("sent checking", "pending", "pending"),
        ("sent unknown", "in_doubt", "in_doubt"),
        ("sent failed", "failed", "failed"),
        ("failed pending", "pending", "failed"),
        ("unknown pending", "pending", "in_doubt"),
        ("failed unknown", "in_doubt", "failed"),
    ] {
        for (split, expected) in [("names", recipients), ("pieces", pieces)] {
            let states = json!(parts.split(' ').collect::<Vec<_>>());
            let state = format!(
                r#"select sendonce.state_of(jsonb_agg(part || jsonb_build_object('state', '{states}'::jsonb -> n::int - 1)))
                   from jsonb_array_elements(sendonce.split('{{"{split}": ["a@example.com", "b@example.com"]}}'))
                       with ordinality p (part, n)"#
            );
            assert_eq!(db.sql(&state).await, expected, "{parts} as {split}");
        }
    }
}
