//! Each kind's speed: sending with its rates lifted, and rendering long texts.

use std::time::Instant;

use anyhow::{Error, Result};
use sendonce::config::Settings;
use sendonce::kinds::{BUILT_IN, Destination, Family, Message, net::Net};
use serde_json::json;

use crate::drain::{CONCURRENCY, Drain, SMTP, backlog, race, replying};
use crate::fill::{Fill, MAIL};
use crate::measure::{Goal, Quiet, Samples, compare, milliseconds_since, report};
use crate::receiver::Protocol;

const ROUND: u64 = 20_000;
/// 10,000 conversations, each of which is a lane.
const CHAT: Fill = Fill {
    message: r#"'{"to": "' || 1 + n % 10000 || '", "text": "Your order is on its way."}'"#,
    lane: "'out:' || 1 + n % 10000",
    ..backlog(ROUND)
};
const ROOMS: Fill = Fill {
    message: r#"'{"to": "!' || 1 + n % 10000 || ':example.com", "text": "Your order is on its way."}'"#,
    ..CHAT
};
const MAILS: Fill = Fill { message: MAIL, ..backlog(ROUND) };

/// Each kind's settings, its provider's answer, and a backlog.
const KINDS: [(&str, Protocol, Fill); 6] = [
    (
        "kind = 'telegram'\ntoken = '1:bench'",
        replying(r#"{"ok":true,"result":{"message_id":1,"chat":{"id":1}}}"#),
        CHAT,
    ),
    ("kind = 'slack'\ntoken = 'xoxb-bench'", replying(r#"{"ok":true,"ts":"1700000000.000100","channel":"C1"}"#), CHAT),
    ("kind = 'discord'\ntoken = 'bench.bench'", replying(r#"{"id":"1"}"#), CHAT),
    ("kind = 'matrix'\ntoken = 'bench'", replying(r#"{"event_id":"$1","user_id":"@a:b","device_id":"D"}"#), ROOMS),
    ("kind = 'resend'\ntoken = 're_bench'\nfrom = 'no-reply@acme.example'", replying(r#"{"id":"1"}"#), MAILS),
    (SMTP, Protocol::Smtp, MAILS),
];

fn name(settings: &str) -> &str {
    settings.split('\'').nth(1).unwrap_or_default()
}

pub async fn drains() -> Result<()> {
    let mut webhook = Drain::webhooks().await?.with(backlog(ROUND)).await?;
    let mut drains = Vec::new();
    for (settings, protocol, fill) in KINDS {
        let settings = format!("{settings}\nrate = 'none'\nrate_per_recipient = 'none'");
        drains.push(Drain::new(protocol, &settings, CONCURRENCY).await?.with(fill).await?);
    }
    race([&mut webhook].into_iter().chain(&mut drains).collect(), ROUND).await?;
    for ((settings, ..), drain) in KINDS.into_iter().zip(drains) {
        let goal = if settings == SMTP { Goal::None } else { Goal::AtLeast(0.5) };
        compare(&format!("{} against webhook", name(settings)), &drain.rates, &webhook.rates, goal);
        drain.finish().await?;
    }
    webhook.finish().await
}

pub async fn rendering() -> Result<()> {
    const SIZES: [usize; 2] = [200_000, 1_600_000];
    let texts = [
        ("prose", "plain", "Your order is on its way, and Zoë will bring it before noon. "),
        ("one word", "plain", "aé<&"),
        (
            "markdown",
            "markdown",
            "## Plan\n\n- **Call** [Ana](https://example.com/a) about `it`\n\n```sh\nls <dir>\n```\n\n",
        ),
    ];
    let _quiet = Quiet::begin().await?;
    for (settings, ..) in KINDS {
        let scheme = if settings == SMTP { "smtp" } else { "http" };
        let values = toml::from_str(&format!("{settings}\nurl = '{scheme}://127.0.0.1'"))?;
        let out = Destination::open("out", Settings::new("out", values), BUILT_IN, &Net::default())?;
        for (shape, format, sample) in texts {
            let [short, long] = SIZES.map(|size| {
                let text = sample.repeat(size / sample.len());
                let json = match out.kind.family {
                    Family::Mail => json!({"to": "ana@example.com", "subject": "Hello", "text": text}),
                    _ if out.kind.name == "matrix" => json!({"to": "!1:example.com", "text": text, "format": format}),
                    _ => json!({"to": "1", "text": text, "format": format}),
                };
                fastest_rendering(&out, json.to_string())
            });
            let (short, long) = (short?, long?);
            let growth = (long / SIZES[1] as f64) / (short / SIZES[0] as f64);
            let what = format!("{}, {shape}: time a byte, at 8 times the text", out.kind.name);
            report(&what, growth, "x", Goal::AtMost(1.5), &format!("{short:.2} ms, then {long:.1} ms"));
        }
        if out.kind.family == Family::Chat {
            let what = format!("{}, 60 kB of nothing but marks", out.kind.name);
            report(&what, densest_rendering(&out)?, "ms", Goal::AtMost(16.0), "the worst of five texts");
        }
    }
    Ok(())
}

/// What it costs to render 60 kB that is nothing but marks, for the worst of several such texts.
fn densest_rendering(out: &Destination) -> Result<f64> {
    let to = if out.kind.name == "matrix" { "!1:example.com" } else { "1" };
    let times = ["**a** ", "*a* ", "`a`b", "*a* **b** `c` ~~d~~ ", "[a](https://e.io/x) "].map(|unit| {
        let message = json!({"to": to, "text": unit.repeat(60_000 / unit.len()), "format": "markdown"});
        fastest_rendering(out, message.to_string())
    });
    times.into_iter().try_fold(0.0, |worst, time| Ok(time?.max(worst)))
}

fn fastest_rendering(destination: &Destination, json: String) -> Result<f64> {
    let message = Message { key: uuid::Uuid::new_v4(), created_at: chrono::Utc::now(), json: json.into() };
    let time = |_| {
        let began = Instant::now();
        std::hint::black_box(destination.sender.render(&message).map_err(Error::msg)?);
        Ok(milliseconds_since(began))
    };
    Ok((0..5).map(time).collect::<Result<Samples>>()?.least())
}
