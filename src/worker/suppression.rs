//! Leaves suppressed recipients out of a plan. An attempt that nobody answered is still repeated as it was, since the
//! provider may have it already.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};

use super::plan::Plan;
use super::render::Renderer;
use crate::db::attempts::{PartResult, Suppressed};
use crate::effect::{Outcome, Part, PartState, fingerprint, piece_key};
use crate::evidence::spellings;
use crate::kinds::mail::{Mail, Senders};
use crate::kinds::{Message, Rendered};

/// For a message that goes to all its recipients or to none.
pub fn stops_all(suppressed: &[Suppressed], stored: &[Part]) -> bool {
    !suppressed.is_empty() && !stored.iter().any(is_repeat)
}

/// Like [`Plan::pack`], for a mail that may have to go to only some of its recipients.
pub async fn pack_mail(
    plan: &mut Plan,
    renderer: &Renderer<'_>,
    message: Message,
    stored: &[Part],
    suppressed: &[Suppressed],
) -> Result<(), String> {
    let hint = &renderer.hint;
    let payload = match renderer.render(message.clone()).await? {
        split @ Rendered::Recipients { .. } => {
            plan.pack(hint, split, stored)?;
            leave_out(plan, stored, suppressed);
            return Ok(());
        }
        Rendered::Whole(payload) if stored.len() != 1 => payload,
        _ if stops_all(suppressed, stored) => return Err(reason(&suppressed[0])),
        split => return plan.pack(hint, split, stored),
    };

    // The kind sends a mail as one part. Here each recipient becomes a part, and those that go share a mail.
    let anybody = Senders::anybody();
    let mail = Mail::read(&message.json, &anybody)?;
    let addresses: Vec<_> = mail.recipients().map(|mailbox| mailbox.email.to_string()).collect();
    let everybody = addresses.len();
    plan.pack(hint, Rendered::Recipients { from: String::new(), addresses, payload }, stored)?;
    leave_out(plan, stored, suppressed);
    if stored.iter().any(is_repeat) {
        plan.parts.retain(|part| is_repeat(&stored[*part]));
    }
    plan.parcel.recipients.clear();
    if (1..everybody).contains(&plan.parts.len()) {
        let json = narrow(&message, &mail, &plan.parts).map_err(|error| error.to_string())?.into();
        let Rendered::Whole(payload) = renderer.render(Message { json, ..message.clone() }).await? else {
            return Err("the mail cannot be sent to only some of its recipients".into());
        };
        // Other recipients make another mail, which a provider would refuse under the same key.
        plan.parcel.key = piece_key(hint.key, fingerprint(&format!("{:?}", plan.parts)) as usize);
        plan.parcel.payload = payload;
    }
    Ok(())
}

fn leave_out(plan: &mut Plan, stored: &[Part], suppressed: &[Suppressed]) {
    let (parts, recipients) = (std::mem::take(&mut plan.parts), std::mem::take(&mut plan.parcel.recipients));
    for (part, address) in parts.into_iter().zip(recipients) {
        let spellings = spellings(&address.replace('"', "").to_lowercase());
        match suppressed.iter().find(|it| spellings.contains(&it.address.to_lowercase())) {
            Some(it) if !stored.get(part).is_some_and(is_repeat) => {
                plan.results.push(PartResult::without_signal(part, Outcome::Refused(reason(it))));
            }
            _ => {
                plan.parts.push(part);
                plan.parcel.recipients.push(address);
            }
        }
    }
}

/// The message with only the recipients at `places`. If nobody is left in `to`, those in `cc` move there.
fn narrow(message: &Message, mail: &Mail, places: &[usize]) -> serde_json::Result<Vec<u8>> {
    let mut place = 0..;
    let [mut to, mut cc, bcc] = [&mail.to, &mail.cc, &mail.bcc].map(|list| {
        let kept = list.iter().zip(&mut place).filter(|(_, place)| places.contains(place));
        kept.map(|(mailbox, _)| mailbox.to_string()).collect::<Vec<_>>()
    });
    if to.is_empty() {
        to.append(&mut cc);
    }
    let mut fields: BTreeMap<String, Box<RawValue>> = serde_json::from_slice(&message.json)?;
    for (name, list) in [("to", to), ("cc", cc), ("bcc", bcc)] {
        fields.insert(name.into(), to_raw_value(&list)?);
    }
    serde_json::to_vec(&fields)
}

fn is_repeat(part: &Part) -> bool {
    part.state == PartState::Checking
}

pub fn reason(Suppressed { address, reason }: &Suppressed) -> String {
    format!("{address} is suppressed{}", reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default())
}
