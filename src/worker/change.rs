//! Plans an attempt of an edit, a deletion, a draft or a stream's final text.
//!
//! Each makes a message's pieces show a text, which for a deletion is none. An attempt compares the two afresh and does
//! one step, so it does not matter how far an earlier attempt got, or with which text.

use std::collections::BTreeMap;

use serde_json::value::{RawValue, to_raw_value};
use uuid::Uuid;

use super::plan::Plan;
use super::render::Renderer;
use crate::db::attempts::{Change, Piece, Sort, Step};
use crate::effect::{Part, PartState, fingerprint, piece_key};
use crate::kinds::{Action, Message, Rendered, chat};

/// A piece of the message, and which of the rendered payloads belongs there. With none, it must go.
type Row = (Piece, Option<usize>);

/// Fills in the plan's next step, and gives the parts as it has laid them out.
pub async fn pack(
    plan: &mut Plan,
    renderer: &Renderer<'_>,
    change: Change,
    message: Message,
) -> Result<Vec<Part>, String> {
    let destination = renderer.destination;
    let (message, payloads) = match change.sort {
        _ if !destination.sender.edits() => {
            return Err(format!("a {} destination cannot edit or delete a message", destination.kind.name));
        }
        Sort::Nothing => return Ok(Vec::new()),
        Sort::Delete => (message, Vec::new()),
        Sort::Draft | Sort::Text => {
            let message = if change.sort == Sort::Draft { chat::draft(&message)? } else { message };
            (message.clone(), pieces(renderer, message).await?)
        }
    };
    let mut rows = lay_out(change.parts, &payloads, change.sort);

    if let Some(part) = next_step(&rows) {
        let (piece, number) = &mut rows[part];
        let mut shows = number.map(|number| fingerprint(&payloads[number]));
        let action = match (&piece.part.receipt, *number) {
            (Some(receipt), _) if receipt.get("id").or(receipt.get("file")).is_none() => {
                return Err(format!("the provider's id of {} is not known", piece.part.name));
            }
            (Some(receipt), Some(number)) => {
                (plan.parcel.key, plan.parcel.payload) = (Uuid::new_v4(), payloads[number].clone().into());
                plan.parcel.action = Action::Edit(receipt.clone());
                "edit"
            }
            (Some(receipt), None) => {
                plan.parcel.key = Uuid::new_v4();
                plan.parcel.action = Action::Delete { to: chat_of(&message)?, receipt: receipt.clone() };
                "delete"
            }
            (None, number) => {
                // An unanswered post may have had another text, and a provider that dedupes keeps the first.
                shows = shows.filter(|_| piece.file || piece.part.state != PartState::Checking);
                pack_post(plan, renderer, piece, (part, number), &message).await?;
                "post"
            }
        };
        piece.shows = None;
        (plan.parts, plan.attempt.step) = (vec![part], Some(Step { part, action, shows }));
    }
    let parts = rows.iter().map(|(piece, _)| piece.part.clone()).collect();
    plan.attempt.plan = Some(rows.into_iter().map(|(piece, _)| piece).collect());
    Ok(parts)
}

/// Matches the pieces that are there with the payloads, texts first and then files. A piece that is right is `sent`.
fn lay_out(pieces: Vec<Piece>, payloads: &[String], sort: Sort) -> Vec<Row> {
    let is_file = |piece: &Piece| piece.file || piece.part.receipt.as_ref().is_some_and(|it| it.get("file").is_some());
    // One that is only planned can be planned anew.
    let counts = |piece: &Piece| piece.part.receipt.is_some() || piece.part.state != PartState::Pending;
    let (files, texts) = pieces.into_iter().filter(|piece| !piece.deleted && counts(piece)).partition(is_file);
    let text_count = payloads.iter().take_while(|payload| !chat::is_file(payload.as_bytes())).count();

    let mut rows = Vec::new();
    for (pieces, numbers, file) in [(texts, 0..text_count, false), (files, text_count..payloads.len(), true)] {
        let (mut pieces, mut numbers): (std::vec::IntoIter<Piece>, _) = (Vec::into_iter(pieces), numbers);
        while let piece = pieces.next()
            && let number = if piece.as_ref().is_some_and(|piece| piece.maybe_deleted) { None } else { numbers.next() }
            && (piece.is_some() || number.is_some())
        {
            let mut piece = Piece { file, ..piece.unwrap_or_default() };
            piece.part.name = format!("piece {}", rows.len() + 1);
            if piece.part.receipt.is_some() {
                let is_right = match number {
                    _ if file => sort != Sort::Delete,
                    Some(number) => piece.shows == Some(fingerprint(&payloads[number])),
                    None => false,
                };
                piece.part.state = if is_right { PartState::Sent } else { PartState::Pending };
            }
            rows.push((piece, number));
        }
    }
    rows
}

/// An unanswered post is settled first, since its key depends on its place. Nothing goes past a piece in doubt.
fn next_step(rows: &[Row]) -> Option<usize> {
    let state = |part: &usize| rows[*part].0.part.state;
    let unanswered = (0..rows.len()).find(|part| state(part) == PartState::Checking);
    let first_wrong = (0..rows.len()).find(|part| state(part) != PartState::Sent);
    unanswered.or(first_wrong.filter(|part| state(part) == PartState::Pending))
}

/// A text may shrink and grow again, so a later piece gets a new key each time, unless its last post went unanswered.
async fn pack_post(
    plan: &mut Plan,
    renderer: &Renderer<'_>,
    piece: &mut Piece,
    (part, number): (usize, Option<usize>),
    message: &Message,
) -> Result<(), String> {
    let fresh = || if part == 0 && !piece.file { message.key } else { Uuid::new_v4() };
    let base = piece.key.filter(|_| piece.part.state == PartState::Checking).unwrap_or_else(fresh);
    piece.key = Some(base);
    plan.parcel.key = piece_key(base, number.unwrap_or(part));
    // A payload may hold its key, so it is rendered again under that.
    let payload = match number {
        Some(number) => pieces(renderer, Message { key: base, ..message.clone() }).await?.swap_remove(number),
        // The text no longer reaches this far. Only the provider's answer gives the id by which to delete the piece.
        None => pieces(renderer, placeholder(message, plan.parcel.key)?).await?.swap_remove(0),
    };
    plan.parcel.payload = payload.into();
    Ok(())
}

async fn pieces(renderer: &Renderer<'_>, message: Message) -> Result<Vec<String>, String> {
    match renderer.render(message).await? {
        Rendered::Whole(payload) => Ok(vec![String::from_utf8_lossy(&payload).into_owned()]),
        Rendered::Pieces(pieces) if !pieces.is_empty() => Ok(pieces),
        _ => Err("only a chat message can be changed".into()),
    }
}

fn fields(message: &Message) -> Result<BTreeMap<&str, &RawValue>, String> {
    serde_json::from_slice(&message.json).map_err(|error| error.to_string())
}

/// A message's `to`. A number keeps its digits.
fn chat_of(message: &Message) -> Result<String, String> {
    let to = fields(message)?.get("to").ok_or("bad chat message: missing field `to`")?.get();
    Ok(serde_json::from_str(to).unwrap_or_else(|_| to.to_owned()))
}

/// A message to the same place that says nothing.
fn placeholder(message: &Message, key: Uuid) -> Result<Message, String> {
    let text = to_raw_value("…").map_err(|error| error.to_string())?;
    let mut fields = fields(message)?;
    fields.retain(|name, _| ["to", "thread"].contains(name));
    fields.insert("text", &text);
    let json = serde_json::to_vec(&fields).map_err(|error| error.to_string())?;
    Ok(Message { key, json: json.into(), ..*message })
}
