//! Which occurrence of a schedule is to be published next. It reads no clock.

use std::time::Duration;

use jiff::Timestamp;

use super::{STAGGER, TURNS};
use crate::{components::occurrences::CLAIM_LASTS, message::until, topology::Timetable};

/// An occurrence that is later than this counts as missed, even though this gateway was running.
const LONGEST_CATCH_UP: Duration = Duration::from_secs(5 * 60);

/// Another gateway can take this long to get to an occurrence, if it waits for its turn and for a claim to run out.
const LEFT_TO_OTHERS: Duration = STAGGER.saturating_mul(TURNS as u32).saturating_add(CLAIM_LASTS);

/// `done_until` is the time of the last one that was published, and `running_since` when this gateway could first have
/// published any. Of those that were missed, only the latest is.
pub fn next_occurrence(
    timetable: &Timetable,
    done_until: Timestamp,
    running_since: Timestamp,
    has_others: bool,
    now: Timestamp,
) -> Option<Timestamp> {
    let next = timetable.after(done_until).next()?;
    match until(now, next) > LONGEST_CATCH_UP {
        true => timetable.last_between(done_until, now),
        false if has_others && until(running_since, next) <= LEFT_TO_OTHERS => Some(next),
        false => timetable.last_between(done_until, running_since.min(now)).or(Some(next)),
    }
}

#[cfg(test)]
mod tests {
    use jiff::{SignedDuration, tz::TimeZone};
    use proptest::prelude::*;

    use super::*;

    /// Runs a schedule for some hours on a virtual clock, which jumps to each time that the scheduler would sleep until.
    fn run(cron: &str, zone: &str, start: &str, hours: i64) -> Vec<Timestamp> {
        let (timetable, start) = (Timetable::new(cron, zone).unwrap(), start.parse::<Timestamp>().unwrap());
        let (mut now, mut sent) = (start, Vec::new());
        for _wake in 0..=hours * 60 {
            let next = next_occurrence(&timetable, sent.last().copied().unwrap_or(start), start, false, now).unwrap();
            if next > start + SignedDuration::from_hours(hours) {
                return sent;
            }
            assert!(next > now, "it wakes again at once, at {now}");
            now = next + SignedDuration::from_millis(3);
            sent.push(next);
        }
        panic!("it woke more than once a minute");
    }

    fn local_times(cron: &str, zone: &str, start: &str) -> Vec<String> {
        let local =
            |time: Timestamp| time.to_zoned_datetime(TimeZone::get(zone).unwrap()).strftime("%d %H:%M %z").to_string();
        run(cron, zone, start, 48).into_iter().map(local).collect()
    }

    #[test]
    fn a_time_that_is_skipped_runs_at_the_end_of_the_gap() {
        assert_eq!(
            local_times("30 2 * * *", "America/New_York", "2027-03-13T20:00Z"),
            ["14 03:00 -0400", "15 02:30 -0400"]
        );
        assert_eq!(
            local_times("30 2 * * *", "Australia/Sydney", "2027-10-02T05:00Z"),
            ["03 03:00 +1100", "04 02:30 +1100"]
        );
        assert_eq!(
            local_times("0,30 2,3 14 * *", "America/New_York", "2027-03-13T20:00Z"),
            ["14 03:00 -0400", "14 03:30 -0400"]
        );
    }

    #[test]
    fn a_time_that_is_repeated_runs_once() {
        assert_eq!(
            local_times("30 1 * * *", "America/New_York", "2027-11-06T20:00Z"),
            ["07 01:30 -0400", "08 01:30 -0500"]
        );
        assert_eq!(
            local_times("30 2 * * *", "Australia/Sydney", "2027-04-03T05:00Z"),
            ["04 02:30 +1100", "05 02:30 +1000"]
        );
        // Lord Howe Island goes back by half an hour, from 02:00.
        assert_eq!(
            local_times("30 1 * * *", "Australia/Lord_Howe", "2027-04-03T05:00Z"),
            ["04 01:30 +1100", "05 01:30 +1030"]
        );
        assert_eq!(
            local_times("*/30 1 7 * *", "America/New_York", "2027-11-06T20:00Z"),
            ["07 01:00 -0400", "07 01:30 -0400"]
        );
    }

    #[test]
    fn a_wildcard_hour_runs_straight_through_both_changes() {
        for (zone, start) in [
            ("America/New_York", "2027-03-14T04:00Z"),
            ("America/New_York", "2027-11-07T03:00Z"),
            ("Australia/Sydney", "2027-04-03T13:00Z"),
            ("Australia/Sydney", "2027-10-02T13:00Z"),
        ] {
            for (cron, minutes) in [("* * * * *", 1), ("@hourly", 60), ("0 0-23 * * *", 60)] {
                let every = (1..=360 / minutes)
                    .map(|n| start.parse::<Timestamp>().unwrap() + SignedDuration::from_mins(n * minutes));
                assert_eq!(run(cron, zone, start, 6), every.collect::<Vec<_>>(), "{cron} in {zone} from {start}");
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_latest_missed_one_is_sent_unless_a_running_gateway_is_a_little_behind(
            seconds in prop_oneof![10..30i64, 10..400i64, 10..40_000_000i64],
            has_restarted: bool,
            has_others: bool,
        ) {
            let (timetable, time) = (Timetable::new("*/10 * * * * *", "").unwrap(), |it| Timestamp::from_second(it).unwrap());
            let next = next_occurrence(&timetable, time(0), time(if has_restarted { seconds } else { 0 }), has_others, time(seconds));
            let is_missed = (has_restarted && !(has_others && seconds <= 22)) || seconds > 310;
            prop_assert_eq!(next, Some(time(if is_missed { seconds / 10 * 10 } else { 10 })));
        }
    }
}
