//! Filters and pages, for the journal's messages and for dead letters.

use clap::Args;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    answer::Answer,
    remote::{Remote, SEARCH_TIMEOUT},
};
use crate::{
    cli::{
        Exit, Failure, note,
        terminal::{print_json, print_table},
    },
    message::{Filter, time::Rfc3339Time},
};

pub const LARGEST_PAGE: usize = 1000;

#[derive(Args, Clone)]
#[command(next_help_heading = "Filters")]
pub struct FilterOptions {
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
    header: Option<Header>,
    /// Only those since this RFC 3339 time, or since this long ago, as in 2h.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<jiff::Timestamp>,
    /// Only those until this time, or until this long ago.
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<jiff::Timestamp>,
}

impl From<FilterOptions> for Filter {
    fn from(options: FilterOptions) -> Self {
        let FilterOptions { message_id, correlation_id, idempotency_key, header, since, until } = options;
        let (header, header_value) = header.map(|Header { name, value }| (name, value)).unzip();
        Self { ids: None, message_id, correlation_id, idempotency_key, header, header_value, since, until }
    }
}

impl FilterOptions {
    pub fn is_empty(&self) -> bool {
        Filter::from(self.clone()) == Filter::default()
    }

    pub fn has_an_id(&self) -> bool {
        self.message_id.is_some() || self.correlation_id.is_some() || self.idempotency_key.is_some()
    }
}

#[derive(Clone)]
pub struct Header {
    pub name: String,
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

/// The `all` of a request that acts on many messages. `is_filtered` says whether it has ids or a filter.
pub fn all_or_filtered(all: bool, is_filtered: bool) -> Result<Option<bool>, Failure> {
    match (all, is_filtered) {
        (true, true) => Err(Exit::Usage.with("--all cannot go with ids or a filter")),
        (false, false) => Err(Exit::Usage.with("say which messages: give ids, a filter, or --all")),
        _ => Ok(all.then_some(true)),
    }
}

/// A query whose answer is one page of a list.
pub trait ListQuery: Serialize {
    type Item;
    type Page: DeserializeOwned;

    fn ask_for(&mut self, cursor: String, max: Option<u32>);
    fn read(page: Self::Page) -> Page<Self::Item>;
}

pub struct Page<T> {
    pub items: Vec<Answer<T>>,
    pub next: Option<String>,
    pub total: Option<usize>,
    pub is_truncated: bool,
}

/// Messages on their way to a table, or to standard output as they come.
pub struct ListPrinter<'a, T, const N: usize> {
    /// The last title is left out if no row fills that column.
    pub head: [&'static str; N],
    pub row: &'a dyn Fn(&T) -> [String; N],
    pub max: u32,
    pub json: bool,
}

impl<T, const N: usize> ListPrinter<'_, T, N> {
    /// Follows the pages of each query in turn.
    pub async fn print<Q: ListQuery<Item = T>>(
        mut self,
        remote: &Remote,
        path: &[&str],
        queries: Vec<Q>,
    ) -> Result<(), Failure> {
        let mut rows = Vec::new();
        let mut left = self.max as usize;
        let mut more = false;
        let mut sized = true;
        let mut total = None;
        for mut query in queries {
            let mut cursor = String::new();
            while !more {
                query.ask_for(cursor.clone(), sized.then_some(LARGEST_PAGE.min(left + 1) as u32));
                let page = match remote.get(path).query(&query).within(SEARCH_TIMEOUT).read().await {
                    // The gateway's limit on a page may be lower. Its default never is.
                    Err(failure) if sized && failure.exit() == Exit::Usage => {
                        sized = false;
                        continue;
                    }
                    page => Q::read(page?),
                };
                if page.is_truncated {
                    note!("the gateway stopped before the end of the dead letters, so there may be more that match");
                }
                total = page.total;
                for message in page.items.iter().take(left) {
                    if self.json { print_json(message)? } else { rows.push((self.row)(message)) }
                }
                more = page.items.len() > left;
                left = left.saturating_sub(page.items.len());
                let Some(next) = page.next else { break };
                cursor = next;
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
