//! What the commands print with. `anstream`'s macros drop colour off a terminal, and take a closed pipe quietly.

use std::io::{IsTerminal, stdin};

use anstream::{eprint, println};
use anyhow::{Result, ensure};
use chrono::{DateTime, Utc};
use clap::builder::styling::{AnsiColor, Style};
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARN: Style = AnsiColor::Yellow.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const BOLD: Style = Style::new().bold();

/// Whether a character could move the cursor, command the terminal or reorder a line.
fn is_harmful(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Somebody else's text, made harmless and kept to one line.
pub fn plain(text: &str) -> String {
    text.chars().map(|one| if is_harmful(one) { one.escape_default().to_string() } else { one.into() }).collect()
}

/// At most `most` characters of `text`.
pub fn clip(text: &str, most: usize) -> String {
    match text.char_indices().nth(most) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.into(),
    }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    let mut json = String::new();
    // JSON itself escapes only the ASCII controls.
    for character in serde_json::to_string_pretty(value)?.chars() {
        match is_harmful(character) && character > '\u{1f}' {
            true => json += &format!("\\u{:04x}", character as u32),
            false => json.push(character),
        }
    }
    println!("{json}");
    Ok(())
}

/// Aligned columns, with every cell made harmless.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    let text = table.trim_fmt();
    let (header, rows) = text.split_at(text.find('\n').unwrap_or(text.len()));
    format!("{BOLD}{header}{BOLD:#}{rows}")
}

pub fn time(time: DateTime<Utc>) -> String {
    time.format("%F %TZ").to_string()
}

/// `1 effect`, `2 effects`.
pub fn count(count: impl TryInto<u64>, noun: &str) -> String {
    match count.try_into().unwrap_or_default() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}

/// A bar on standard error, if that is a terminal.
pub fn progress(doing: &'static str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {eta}").expect("a fixed template");
    ProgressBar::new(total).with_style(style).with_message(doing).with_finish(ProgressFinish::AndClear)
}

pub fn is_interactive() -> bool {
    stdin().is_terminal()
}

/// Fails unless the person at the terminal agrees.
pub fn confirm(question: &str) -> Result<()> {
    eprint!("{question} [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    ensure!(matches!(answer.trim(), "y" | "Y" | "yes"), "nothing was changed");
    Ok(())
}
