//! A text that a model is still writing.

use pulldown_cmark::{Event, Parser, TagEnd};
use serde_json::{Map, Value};

use super::{bad, literal};
use crate::kinds::{Message, explain};

/// The message that shows a draft. Its half-written Markdown is closed; files and buttons wait for the final text.
pub fn draft(message: &Message) -> Result<Message, String> {
    let mut fields: Map<String, Value> = serde_json::from_slice(&message.json).map_err(|error| bad(explain(error)))?;
    fields.remove("attachments");
    fields.remove("buttons");
    if fields.get("format").is_some_and(|format| format == "markdown")
        && let Some(Value::String(text)) = fields.get_mut("text")
    {
        *text = close(text);
    }
    Ok(Message { json: Value::Object(fields).to_string().into(), ..*message })
}

/// Leaves out the markup that has only begun, and closes what is open, so that the reader sees none of it.
pub(super) fn close(text: &str) -> String {
    let (lines, line) = last_line(text.trim_end());
    // So far, such a line could become anything. A lone `-` would even make a heading of the line before it.
    let (lines, line) = match line.trim_start_matches(|c| "-=#>*+_~`|: \t".contains(c)) {
        "" if !lines.trim().is_empty() && !line.contains("```") && !line.contains("~~~") => last_line(lines.trim_end()),
        _ => (lines, line),
    };
    let text = &text[..lines.len() + line.len()];
    if ends_in_code_block(text) {
        // A fence alone would have nothing to show.
        return if lines.trim().is_empty() && line.starts_with("```") { "…" } else { text }.into();
    }
    let mut line = line.to_owned();
    if line.matches('`').count() % 2 == 1 {
        line = line.strip_suffix('`').map_or_else(|| format!("{line}`"), String::from);
    } else if let Some(start) = line.rfind('[').filter(|start| !line[*start..].contains('`')) {
        // Half an address would lead somewhere else.
        if let Some((words, _)) = line[start + 1..].split_once("](").filter(|(_, address)| !address.contains(')')) {
            line = [line[..start].trim_end_matches('!'), words].concat();
        }
    }
    if let Some(start) = line.rfind("<@").filter(|start| !line[*start..].contains(['>', ' ', '`'])) {
        line.truncate(start);
    }
    let line = line.trim_end_matches(['*', '_', '~', '\\', '(', '[', ' ']);
    Some([lines, line, &literal::closers(line)].concat())
        .filter(|closed| !closed.trim().is_empty())
        .unwrap_or(text.into())
}

fn last_line(text: &str) -> (&str, &str) {
    text.split_at(text.rfind('\n').map_or(0, |end| end + 1))
}

fn ends_in_code_block(text: &str) -> bool {
    let is_container =
        |event: &Event| matches!(event, Event::End(TagEnd::Item | TagEnd::List(_) | TagEnd::BlockQuote(_)));
    Parser::new(text).filter(|event| !is_container(event)).last() == Some(Event::End(TagEnd::CodeBlock))
}
