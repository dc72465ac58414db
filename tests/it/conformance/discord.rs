//! The endpoints of Discord that sendonce calls, after its OpenAPI specification.

use std::time::Duration;

use super::files::read_form;
use super::{Api, Inbox, Meaning, Recovery, answer};
use crate::rig::*;

/// The least that "a few minutes" can mean.
const NONCE_WINDOW: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Discord;

pub fn error(status: u16, code: u32, message: &str) -> Reply {
    answer(status, json!({"code": code, "message": message}))
}

pub fn rate_limited(global: bool) -> Reply {
    answer(429, json!({"code": 0, "message": "You are being rate limited.", "retry_after": 2.05, "global": global}))
}

impl Api for Discord {
    const RECOVERY: Recovery = Recovery::Dedupe;
    const SECRET: &str = "mock-discord_token";

    fn settings() -> String {
        format!("kind = 'discord'\ntoken = 'MTIzNA.time.{}'", Self::SECRET)
    }

    fn message(text: &str) -> Value {
        json!({"to": 1234567890123456789_u64, "text": text})
    }

    fn errors() -> Vec<(Meaning, Reply)> {
        vec![
            (Meaning::Refused, error(404, 10003, "Unknown Channel")),
            (Meaning::Refused, error(403, 50013, "Missing Permissions")),
            (Meaning::Refused, error(400, 200000, "Message was blocked by automatic moderation")),
            (Meaning::Wait, rate_limited(false)),
            (Meaning::Wait, rate_limited(true)),
            (Meaning::Broken, error(401, 0, &format!("401: Unauthorized: {}", Self::SECRET))),
            (Meaning::Broken, error(404, 0, "404: Not Found")),
            (Meaning::Unknown, error(500, 0, "500: Internal Server Error")),
        ]
    }

    fn is_send(request: &Request) -> bool {
        request.method != "GET"
    }

    fn serve(&mut self, request: &Request, inbox: &mut Inbox) -> Reply {
        if !request.header("user-agent").starts_with("DiscordBot (") {
            return error(403, 40333, "internal network error");
        }
        if request.header("authorization") != format!("Bot MTIzNA.time.{}", Self::SECRET) {
            return error(401, 0, "401: Unauthorized");
        }
        match request.uri.path().split('/').collect::<Vec<_>>()[1..] {
            ["api", "v10", "users", "@me"] => answer(200, json!({"id": "1234", "bot": true})),
            ["api", "v10", "channels", channel, "messages"] => {
                let (body, text) = match read_form(request, "files[0]") {
                    Some((fields, file)) => {
                        (serde_json::from_str(fields["payload_json"].as_str().unwrap()).unwrap(), Ok(file.text()))
                    }
                    None => (request.json(), shown(&request.json())),
                };
                let number = match (text, body["nonce"].as_str()) {
                    (Err(why), _) => return error(400, 50035, &why),
                    (_, Some(nonce)) if nonce.len() > 25 => return error(400, 50035, "the nonce is too long"),
                    (Ok(text), Some(nonce)) if body["enforce_nonce"] == true => {
                        inbox.accept_once(request, text, nonce.into(), NONCE_WINDOW)
                    }
                    (Ok(text), _) => inbox.accept(request, text),
                };
                answer(200, json!({"id": number.to_string(), "channel_id": channel}))
            }
            ["api", "v10", "channels", channel, "messages", id] => {
                let number = id.parse().unwrap();
                let is_here = |path: &str| path.split('/').nth(4) == Some(channel);
                if !inbox.find(number).is_some_and(|message| is_here(message.request.uri.path())) {
                    return error(404, 10008, "Unknown Message");
                }
                if request.method == "DELETE" {
                    inbox.delete(number);
                    return Reply::status(204);
                }
                match shown(&request.json()) {
                    Ok(text) if request.method == "PATCH" => drop(inbox.edit(number, request, text)),
                    Ok(_) => return error(405, 0, "405: Method Not Allowed"),
                    Err(why) => return error(400, 50035, &why),
                }
                answer(200, json!({"id": id, "channel_id": channel}))
            }
            _ => error(404, 0, "404: Not Found"),
        }
    }
}

/// What the recipient reads, or why Discord would not show it as one message that pings nobody.
pub fn shown(body: &Value) -> Result<String, String> {
    let content = body["content"].as_str().filter(|content| !content.trim().is_empty()).ok_or("an empty message")?;
    if content.encode_utf16().count() > 2000 || body["allowed_mentions"]["parse"] != json!([]) {
        return Err("too long, or open to mentions".into());
    }
    read(content).map(|text| text.replace('\u{200b}', "")).ok_or_else(|| format!("stray markup in {content:?}"))
}

/// Reads Discord's Markdown strictly: every character that can be markup must be escaped, or close again.
fn read(mut rest: &str) -> Option<String> {
    let (mut text, mut open, mut quoted, mut at_margin) = (String::new(), [0; 3], false, true);
    while let Some(first) = rest.chars().next() {
        let between = |start, end| rest.strip_prefix(start).and_then(|rest: &str| rest.split_once(end));
        let (shown, after) = if let Some((block, after)) = between("```", "```") {
            let code = block.split_once('\n')?.1;
            text += &if quoted { format!("\n{code}").replace("\n> ", "\n") } else { code.into() };
            ("", after)
        } else if let Some(found) = between("``", "``").or(between("`", "`")) {
            found
        } else if let Some((_, after)) = between("](<", ">)") {
            open[2] -= 1;
            ("", after)
        } else if rest.starts_with("<http") || rest.starts_with("<@") {
            between("<", ">")?
        } else if rest.starts_with("http://") || rest.starts_with("https://") {
            let ends = |c: char| c.is_whitespace() || c == '<' || c == '*' && open[0] > 0 || c == '~' && open[1] > 0;
            let end = rest.find(ends).unwrap_or(rest.len());
            rest.split_at(rest[..end].find("](").filter(|_| open[2] > 0).unwrap_or(end))
        } else if at_margin && rest.starts_with("> ") {
            quoted = true;
            ("", &rest[2..])
        } else {
            let (character, after) = rest.split_at(first.len_utf8());
            match first {
                '\\' => after.starts_with(|c: char| c.is_ascii_punctuation()).then(|| after.split_at(1))?,
                '*' | '~' | '[' => {
                    open["*~[".find(first)?] += 1;
                    ("", after)
                }
                '_' | '`' | '|' | ']' | '<' => return None,
                '#' | '>' | '-' if at_margin => return None,
                _ => (character, after),
            }
        };
        text += shown;
        (rest, at_margin, quoted) = (after, first == '\n', quoted && first != '\n');
    }
    (open[0] % 2 == 0 && open[1] % 4 == 0 && open[2] == 0).then_some(text)
}
