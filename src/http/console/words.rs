//! Numbers, times and names as people read them.

use std::borrow::Borrow;
use std::fmt::{self, Display, Write};
use std::time::Duration;

use askama::filters::{Escaper, Html, Safe};
use chrono::{DateTime, SecondsFormat, Utc};

use crate::brief::brief;

/// `1234567` as `1,234,567`.
pub fn count(count: impl Display) -> String {
    let digits = count.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// `1 effect`, `2 effects`.
pub fn some(number: impl Display, noun: &str) -> String {
    let number = count(number);
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub fn span(seconds: impl Borrow<f64>) -> String {
    brief(Duration::from_secs(seconds.borrow().abs() as u64))
}

/// `3m ago`, with the exact time on hovering.
pub fn when(at: &DateTime<Utc>) -> Safe<String> {
    let ago = (Utc::now() - at).as_seconds_f64();
    let words = match ago {
        ..-1.0 => format!("in {}", span(ago)),
        ..1.0 => "just now".into(),
        _ => format!("{} ago", span(ago)),
    };
    let stamp = at.to_rfc3339_opts(SecondsFormat::Millis, true);
    Safe(format!(r#"<time datetime="{stamp}" title="{}">{words}</time>"#, exactly(at)))
}

/// `2026-12-31 23:59`, in UTC.
pub fn minute(at: &DateTime<Utc>) -> String {
    at.format("%Y-%m-%d %H:%M").to_string()
}

pub fn exactly(at: &DateTime<Utc>) -> String {
    at.format("%Y-%m-%d %H:%M:%S%.3f UTC").to_string()
}

pub fn size(bytes: usize) -> String {
    indicatif::HumanBytes(bytes as u64).to_string()
}

/// `in_doubt` as `In doubt`.
pub fn label(name: impl Display) -> String {
    let name = name.to_string().replace('_', " ");
    let mut letters = name.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// The start of a long text, and how much is left out.
pub fn cut(text: &str, most: usize) -> String {
    match text.len() <= most {
        true => text.into(),
        false => format!("{}… ({} in all)", &text[..text.floor_char_boundary(most)], size(text.len())),
    }
}

/// Whether this changes the order in which what follows is shown, so that `\u{202e}fdp.exe` reads as `exe.pdf`.
pub fn reorders_text(letter: char) -> bool {
    matches!(letter, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// How the templates escape all text: as HTML, with each character that reorders text spelled out.
/// A form's value must come back unchanged, so it takes the filter `e("xml")` instead.
#[derive(Clone, Copy)]
pub struct Literal;

impl Escaper for Literal {
    fn write_escaped_str<W: Write>(&self, mut page: W, text: &str) -> fmt::Result {
        for run in text.split_inclusive(reorders_text) {
            Html.write_escaped_str(&mut page, run.trim_end_matches(reorders_text))?;
            if let Some(letter) = run.chars().next_back().filter(|letter| reorders_text(*letter)) {
                write!(page, "[U+{:04X}]", u32::from(letter))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_read_well() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!([some(1, "part"), some(1001, "part")], ["1 part", "1,001 parts"]);
        assert_eq!(cut("ééé", 3), "é… (6 B in all)");
    }
}
