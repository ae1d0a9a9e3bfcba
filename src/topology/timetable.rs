//! When a schedule occurs: a cron expression in a time zone. The zones' rules are part of the binary.

use croner::{
    Cron, CronError,
    parser::{CronParser, FixedTimeRule, Year},
};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};

use crate::error::{Error, Result, quoted};

const MAX_CRON_BYTES: usize = 500;
/// Each field's name, what it takes, and how many values that is.
const FIELDS: [(&str, &str, u32); 6] = [
    ("second", "0-59", 60),
    ("minute", "0-59", 60),
    ("hour", "0-23", 24),
    ("day of the month", "1-31 or L", 31),
    ("month", "1-12 or jan-dec", 12),
    ("day of the week", "0-7 or sun-sat", 7),
];

/// It keeps the expression as text, because a parsed one takes kilobytes.
#[derive(Clone, Debug, PartialEq)]
pub struct Timetable {
    cron: String,
    zone: TimeZone,
}

impl Timetable {
    /// An empty zone is UTC.
    pub fn new(cron: &str, zone: &str) -> Result<Self> {
        let name = Some(zone.trim()).filter(|name| !name.is_empty()).unwrap_or("UTC");
        let zone = TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some()).ok_or_else(|| {
            Error::invalid(format!(
                "timezone: {} is not an IANA zone, such as \"Europe/Paris\" or \"UTC\"",
                quoted(name)
            ))
        })?;
        if cron.len() > MAX_CRON_BYTES {
            return Err(Error::invalid(format!("cron: it has over {MAX_CRON_BYTES} bytes")));
        }
        let fields: Vec<&str> = cron.split_whitespace().collect();
        let (cron, count) = (fields.join(" "), fields.len());
        let refuse = |cause: &str| Error::invalid(format!("cron: {} {cause}", quoted(&cron)));
        let is_nickname = count == 1 && cron.starts_with('@');
        if !is_nickname && !matches!(count, 5 | 6) {
            return Err(refuse(&format!(
                "has {count} fields; give minute, hour, day of the month, month and day of the week, and perhaps the second first"
            )));
        }
        if !cron.bytes().all(|byte| byte == b' ' || byte.is_ascii_graphic()) {
            return Err(refuse("has a character that is not ASCII"));
        }
        if let Some(cause) = wrong_field(&fields).filter(|_| !is_nickname) {
            return Err(refuse(&cause));
        }
        parse(&cron).map_err(|error| refuse(&format!("is not valid: {error}")))?;
        Ok(Self { cron, zone })
    }

    pub fn cron(&self) -> &str {
        &self.cron
    }

    pub fn zone(&self) -> &str {
        self.zone.iana_name().unwrap_or_default()
    }

    pub fn check_occurs(&self, now: Timestamp) -> Result<()> {
        let never = || Error::invalid(format!("cron: {} never occurs: no date matches it", quoted(&self.cron)));
        self.after(now).next().map(drop).ok_or_else(never)
    }

    /// The occurrences that are later than `time`, in order.
    pub fn after(&self, time: Timestamp) -> impl Iterator<Item = Timestamp> {
        let (cron, mut last) = (parse(&self.cron).ok(), time);
        std::iter::from_fn(move || {
            last = self.next(cron.as_ref()?, last)?;
            Some(last)
        })
    }

    /// The last occurrence that is later than `start`, and not later than `end`.
    pub fn last_between(&self, start: Timestamp, end: Timestamp) -> Option<Timestamp> {
        let cron = parse(&self.cron).ok()?;
        let next = |time| self.next(&cron, time).filter(|next| *next <= end);
        // There is none after `high`. Halving keeps an outage of a year as cheap as one of a minute.
        let (mut last, mut high) = (next(start)?, end);
        while high.duration_since(last) >= SignedDuration::from_secs(1) {
            let middle = last + high.duration_since(last) / 2;
            match next(middle) {
                Some(later) => last = later,
                None => high = middle,
            }
        }
        Some(last)
    }

    fn next(&self, cron: &Cron, time: Timestamp) -> Option<Timestamp> {
        let start = Timestamp::from_second(time.as_second()).ok()?.to_zoned_datetime(self.zone.clone());
        cron.find_next_occurrence(&start, false).ok().map(|next| next.timestamp()).filter(|next| *next > time)
    }
}

/// The library's errors name no field, and it reads `*/90` as every 60 minutes.
fn wrong_field(fields: &[&str]) -> Option<String> {
    let places = (0..FIELDS.len()).rev().zip(fields.iter().rev());
    places.rev().find_map(|(place, text)| {
        let ((name, values, count), mut alone) = (FIELDS[place], ["*"; FIELDS.len()]);
        alone[place] = text;
        let mut steps = text.split(',').filter_map(|part| part.split_once('/')?.1.parse::<u32>().ok());
        let cause = match parse(&alone.join(" ")) {
            _ if steps.any(|step| step > count) => format!("a step cannot be over {count}"),
            Err(_) => format!("it takes {values}, in lists, steps and ranges that go upwards"),
            Ok(_) => return None,
        };
        Some(format!("is refused, because its {name}, {}, is not valid: {cause}", quoted(text)))
    })
}

/// As in cron itself, only the hour decides whether a time that daylight saving skips or repeats is still run once.
fn parse(text: &str) -> Result<Cron, CronError> {
    let parse = |rule| {
        CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).fixed_time_rule(rule).build().parse(text)
    };
    let cron = parse(FixedTimeRule::SingleValue)?;
    let is_wildcard = text.rsplit(' ').nth(3).is_some_and(|hour| hour.starts_with('*'));
    if is_wildcard || cron.pattern.hours.values().len() == 24 { Ok(cron) } else { parse(FixedTimeRule::All) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_text_is_refused_or_gives_later_times(
            cron in r"([0-9]{1,2}|\*|\?|[*0-9]{0,2}/[0-9]{1,6}|[0-9]-[0-9]{1,2}|L|1W|5#[0-9]|mon|JAN|é|,|@daily)( ([0-9]|\*|\*|\*|\*/[0-9]|L|5L|W|\+1|-)){3,5}",
        ) {
            let now = Timestamp::from_second(1_800_000_000).unwrap();
            match Timetable::new(&cron, "") {
                Ok(timetable) => prop_assert!([now].into_iter().chain(timetable.after(now).take(3)).is_sorted_by(|a, b| a < b)),
                Err(error) => prop_assert!(error.detail.starts_with("cron: ")),
            }
        }

        #[test]
        fn spacing_and_letter_case_make_no_difference(gaps in prop::collection::vec("[ \t]{1,3}", 5), is_upper: bool) {
            let spaced = ["30", "9", "*", "jan", "mon-fri"].iter().zip(&gaps).map(|(field, gap)| format!("{gap}{field}"));
            let spell = |text: String| if is_upper { text.to_uppercase() } else { text };
            let typed = Timetable::new(&spell(spaced.collect::<String>() + "\r\n"), &spell(" europe/paris\n".into())).unwrap();
            let clean = Timetable::new("30 9 * 1 1-5", "Europe/Paris").unwrap();
            prop_assert!(typed.after(Timestamp::UNIX_EPOCH).take(9).eq(clean.after(Timestamp::UNIX_EPOCH).take(9)));
            prop_assert_eq!(typed.zone(), "Europe/Paris");
        }

        /// The times are around both changes of 2027, in New York and in Sydney.
        #[test]
        fn the_last_occurrence_is_the_one_that_stepping_forward_ends_at(
            cron in r"(30|0,30|\*/20|\*) (1|2|1-3|\*/2|\*) \* \* \*",
            (zone, change) in prop::sample::select(vec![
                ("America/New_York", "2027-03-14T07:00Z"), ("America/New_York", "2027-11-07T06:00Z"),
                ("Australia/Sydney", "2027-04-03T16:00Z"), ("Australia/Sydney", "2027-10-02T16:00Z"),
            ]),
            before in 0..10_000_000i64,
            after in -5_000_000..10_000_000i64,
        ) {
            let (timetable, change) = (Timetable::new(&cron, zone).unwrap(), change.parse::<Timestamp>().unwrap());
            let (start, end) = (change - SignedDuration::from_millis(before), change + SignedDuration::from_millis(after));
            prop_assert_eq!(timetable.last_between(start, end), timetable.after(start).take_while(|time| *time <= end).last());
        }
    }
}
