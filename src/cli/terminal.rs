//! Terminal output. Text from messages and from the gateway is escaped here, so that it cannot control the terminal.

use std::io::{self, BufRead, IsTerminal, Read, Write};

use serde::Serialize;
use serde_json::{Value, json};
use unicode_width::UnicodeWidthStr;

use super::{Exit, Failure};

/// A line on standard error, escaped. Unlike `eprintln!`, it does not panic when nobody reads it.
macro_rules! note {
    ($($text:tt)*) => { $crate::cli::terminal::write_note(&format!($($text)*)) };
}
pub(super) use note;

pub fn write_note(text: &str) {
    let _ = io::stderr().write_all(format!("{}\n", escape_lines(text)).as_bytes());
}

/// Control characters, and those that reorder or break the text around them.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn replace(text: &str, kept: &[char], spell: fn(char) -> String) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut safe, character| {
        match is_unsafe(character) && !kept.contains(&character) {
            true => safe += &spell(character),
            false => safe.push(character),
        }
        safe
    })
}

/// Escapes the text onto one line.
pub fn escape(text: &str) -> String {
    replace(text, &[], |it| it.escape_default().collect())
}

/// Escapes the text, but keeps its line breaks and tabs.
pub fn escape_lines(text: &str) -> String {
    replace(text, &['\n', '\t'], |it| it.escape_default().collect())
}

/// JSON on one line, with its unsafe characters as `\u` escapes.
pub fn json_line(value: &Value) -> String {
    replace(&value.to_string(), &[], |it| format!("\\u{:04x}", u32::from(it)))
}

pub fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", json_line(&json!(value)))
}

/// A value without JSON's quotes; `-` if there is none.
pub fn plain(value: &impl Serialize) -> String {
    match json!(value) {
        Value::Null => "-".into(),
        Value::String(text) => escape(&text),
        other => json_line(&other),
    }
}

/// The start of a value that may be long.
pub fn brief(value: &impl Serialize, characters: usize) -> String {
    let text = plain(value);
    text.char_indices().nth(characters).map_or_else(|| text.clone(), |(end, _)| format!("{}…", &text[..end]))
}

/// A time to the second.
pub fn short_time(time: impl Into<Option<jiff::Timestamp>>) -> String {
    time.into().map_or("-".into(), |time| format!("{time:.0}"))
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Aligns cells that are escaped already.
pub fn print_rows<const N: usize>(rows: &[[String; N]]) -> io::Result<()> {
    let widths: [usize; N] = std::array::from_fn(|at| rows.iter().map(|row| row[at].width()).max().unwrap_or(0));
    let mut out = io::stdout().lock();
    rows.iter().try_for_each(|row| {
        let padded = row.iter().zip(widths).map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.width() + 2));
        writeln!(out, "{}", padded.collect::<String>().trim_end())
    })
}

/// Prints nothing if there are no rows.
pub fn print_table<const N: usize>(head: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let rows: Vec<_> = [head.map(String::from)].into_iter().chain(rows).collect();
    if rows.len() == 1 { Ok(()) } else { print_rows(&rows) }
}

/// Asks for confirmation of something that cannot be undone. `action` completes "This will …".
pub fn confirm(yes: bool, action: &str) -> Result<(), Failure> {
    if yes {
        return Ok(());
    }
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Err(Exit::Usage.with(format!("this would {}; add --yes to go ahead", escape(action))));
    }
    write!(io::stderr(), "This will {}. Go ahead? [y/N] ", escape(action))?;
    let mut answer = String::new();
    io::stdin().lock().take(4096).read_line(&mut answer)?;
    match answer.trim().to_lowercase().as_str() {
        "y" | "yes" => Ok(()),
        _ => Err(Failure::Run("nothing was changed".into())),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn nothing_that_is_shown_can_drive_a_terminal(text in "[\\x00-\\xa0\u{202e}\u{2066}é語]{0,30}", size in 0..40_usize) {
            let value = serde_json::json!({ text.clone(): [text.clone()] });
            for shown in [escape(&text), plain(&value), brief(&text, size)] {
                prop_assert!(!shown.contains(|it: char| it.is_control() || "\u{202e}\u{2066}".contains(it)), "{shown:?}");
            }
            prop_assert_eq!(serde_json::from_str::<Value>(&json_line(&value)).unwrap(), value);
        }
    }
}
