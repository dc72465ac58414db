//! What every kind that edits must do: an edit and a deletion meet each error and each cut, and neither ends in doubt.

use futures_util::future::join_all;

use super::discord::Discord;
use super::matrix::Matrix;
use super::slack::Slack;
use super::telegram::Telegram;
use super::{Api, Fault, Meaning, Mock, Provider};
use crate::rig::*;

async fn changes<A: Api>() {
    let mut errors = A::errors();
    errors.dedup_by_key(|(meaning, _)| *meaning);
    let mut faults = vec![(true, Fault::Cut), (true, Fault::AcceptAndCut), (true, Fault::AcceptAndStall)];
    faults.extend(errors.into_iter().filter_map(|(meaning, error)| match meaning {
        // What can be tried again for a new message, such as a group that has moved, may be final for an old one.
        Meaning::Retry => None,
        Meaning::Unknown => Some((true, Fault::AcceptAndAnswer(error))),
        _ => Some((meaning != Meaning::Refused, Fault::Answer(error))),
    }));
    let first = json!({"slot": "first"});
    let changes = [(json!({"edit": first, "text": "new"}), vec!["new"]), (json!({"delete": first}), vec![])];
    let cases: Vec<_> = changes.iter().flat_map(|change| faults.iter().map(move |fault| (change, fault))).collect();

    let mocks = join_all(cases.iter().map(|_| Mock::<A>::start())).await;
    let (mut config, mut effects) = (String::new(), Vec::new());
    for (case, (((change, _), (_, fault)), mock)) in cases.iter().zip(&mocks).enumerate() {
        let name = format!("case{case}");
        mock.script(vec![Fault::None, fault.clone()]);
        config += &(mock.destination(&name) + "timeout = '2s'\n");
        let slot = |slot, message| effect(&name, message).with("turn", &name).with("slot", slot);
        effects.extend([slot("first", A::message("old")), slot("change", change.clone())]);
    }
    let rig = Rig::new(&config).await;
    let _sendonce = rig.spawn("run");
    let keys = rig.enqueue_all(effects).await;
    rig.until_drained().await;

    for ((((_, changed), (succeeds, _)), mock), keys) in cases.into_iter().zip(mocks).zip(keys.chunks(2)) {
        let row = rig.effect(&keys[1]).await;
        let (state, shown) = if *succeeds { ("sent", &changed[..]) } else { ("failed", &["old"][..]) };
        assert_eq!(row["state"], state, "{row}");
        assert_eq!(mock.delivered(), shown, "{row}");
    }
}

#[tokio::test]
async fn discord_edits_and_deletes_through_any_fault() {
    changes::<Discord>().await;
}

#[tokio::test]
async fn matrix_edits_and_deletes_through_any_fault() {
    changes::<Matrix>().await;
}

#[tokio::test]
async fn slack_edits_and_deletes_through_any_fault() {
    changes::<Slack>().await;
}

#[tokio::test]
async fn telegram_edits_and_deletes_through_any_fault() {
    changes::<Telegram>().await;
}
