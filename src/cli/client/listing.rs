//! Filters and pages, for the journal's messages and for dead letters.

use clap::Args;
use serde::Serialize;
use serde_json::{Value, json};
use serde_with::skip_serializing_none;

use super::remote::{Remote, SEARCH_TIMEOUT, items};
use crate::{
    cli::{
        Exit, Failure, note,
        terminal::{print_json, print_table},
    },
    message::time::Rfc3339Time,
};

pub const LARGEST_PAGE: usize = 1000;

#[skip_serializing_none]
#[derive(Args, Serialize)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only those with this message id.
    #[arg(long, value_name = "TEXT")]
    message_id: Option<String>,
    /// Only those with this correlation id.
    #[arg(long, value_name = "TEXT")]
    correlation_id: Option<String>,
    /// Only those with this idempotency key.
    #[arg(long = "key", value_name = "KEY")]
    idempotency_key: Option<String>,
    /// Only those with this header.
    #[arg(long, short = 'H', value_name = "NAME=VALUE", value_parser = parse_header)]
    #[serde(flatten)]
    header: Option<Header>,
    /// Only those since this RFC 3339 time, or since this long ago, as in 2h.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<jiff::Timestamp>,
    /// Only those until this time, or until this long ago.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<jiff::Timestamp>,
}

impl Filter {
    pub fn has_an_id(&self) -> bool {
        self.message_id.is_some() || self.correlation_id.is_some() || self.idempotency_key.is_some()
    }
}

#[derive(Clone, Serialize)]
pub struct Header {
    #[serde(rename = "header")]
    pub name: String,
    #[serde(rename = "header_value")]
    pub value: String,
}

/// Takes `NAME=VALUE`, and `NAME: VALUE` as curl does.
pub fn parse_header(text: &str) -> Result<Header, &'static str> {
    let with_colon = text.split_once(": ").filter(|(name, _)| !name.contains('='));
    let (name, value) =
        with_colon.or(text.split_once('=')).filter(|(name, _)| !name.is_empty()).ok_or("write NAME=VALUE")?;
    Ok(Header { name: name.into(), value: value.into() })
}

fn parse_time(text: &str) -> Result<jiff::Timestamp, &'static str> {
    let ago = super::parse_duration(text).ok().and_then(|ago| jiff::Timestamp::now().checked_sub(ago).ok());
    let time = ago.or_else(|| Rfc3339Time::try_from(text.to_owned()).ok().map(|time| time.0));
    time.ok_or("write a time with an offset, like 2030-01-31T09:00:00Z, or a duration, like 2h")
}

/// The body of a request that acts on the messages with `ids` that pass `filter`, or on all.
pub fn selection(filter: &impl Serialize, ids: &[String], all: bool) -> Result<Value, Failure> {
    let mut body = json!(filter);
    if !ids.is_empty() {
        body["ids"] = ids.into();
    }
    match (all, body == json!({})) {
        (true, true) => Ok(json!({ "all": true })),
        (false, false) => Ok(body),
        (true, false) => Err(Exit::Usage.with("--all cannot go with ids or a filter")),
        (false, true) => Err(Exit::Usage.with("say which messages: give ids, a filter, or --all")),
    }
}

/// Messages on their way to a table, or to standard output as they come.
pub struct ListPrinter<'a, const N: usize> {
    /// The last title is left out if no row fills that column.
    pub head: [&'static str; N],
    pub row: &'a dyn Fn(&Value) -> [String; N],
    pub max: u32,
    pub json: bool,
}

impl<const N: usize> ListPrinter<'_, N> {
    /// Follows the pages of each query in turn.
    pub async fn print(mut self, remote: &Remote, path: &[&str], queries: &[Value]) -> Result<(), Failure> {
        let (mut rows, mut left, mut more, mut sized) = (Vec::new(), self.max as usize, false, true);
        let mut total = None;
        for query in queries {
            let mut cursor = Value::Null;
            while !more {
                let paging = json!({ "cursor": cursor, "max": sized.then_some(LARGEST_PAGE.min(left + 1)) });
                let page = match remote.get(path).query(query).query(&paging).within(SEARCH_TIMEOUT).read().await {
                    // The gateway's limit on a page may be lower. Its default never is.
                    Err(failure) if sized && failure.exit() == Exit::Usage => {
                        sized = false;
                        continue;
                    }
                    page => page?,
                };
                if page["truncated"] == true {
                    note!("the gateway stopped before the end of the dead letters, so there may be more that match");
                }
                total = page["total"].as_u64();
                let messages = items(&page["messages"]);
                for message in messages.iter().take(left) {
                    if self.json { print_json(message)? } else { rows.push((self.row)(message)) }
                }
                (more, left, cursor) =
                    (messages.len() > left, left.saturating_sub(messages.len()), page["next"].clone());
                if cursor.is_null() {
                    break;
                }
            }
        }
        if rows.iter().all(|row| row[N - 1].is_empty()) {
            self.head[N - 1] = "";
        }
        print_table(self.head, rows)?;
        if more {
            let total = total.map(|total| format!(" of {total}")).unwrap_or_default();
            note!("these are the first {}{total}; raise --max for more", self.max);
        } else if left == self.max as usize && !self.json {
            note!("there are none");
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_header_splits_at_its_first_separator(name in "[a-zé-]{1,5}(:[a-z])?", separator in "=|: ", value in "[a-z=: é]{0,9}") {
            let header = parse_header(&format!("{name}{separator}{value}")).unwrap();
            prop_assert_eq!((header.name, header.value), (name, value));
        }

        #[test]
        fn a_duration_is_a_time_in_the_past(minutes in 1..500_000_i64) {
            let (before, time, after) = (jiff::Timestamp::now(), parse_time(&format!("{minutes}m")), jiff::Timestamp::now());
            prop_assert!((before..=after).contains(&(time.unwrap() + jiff::SignedDuration::from_mins(minutes))));
        }
    }
}
