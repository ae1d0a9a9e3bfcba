//! How far this gateway has read each source, and where it has gaps.

use std::{
    collections::BTreeMap,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::{Position, Source};
use crate::message::MessageId;

/// A gateway that keeps crashing makes a source each time. Beyond this many, the quietest are forgotten early.
const MAX_SOURCES: usize = 4096;

#[derive(Default)]
pub struct Positions(BTreeMap<Source, Progress>);

struct Progress {
    merged: u64,
    latest: u64,
    /// The newest unbroken run of batches beyond a gap. Their events are merged already.
    beyond_gap: Option<RangeInclusive<u64>>,
    /// Since when `merged` has stood still below `latest`. `None` also for a gap that is from an earlier run.
    behind_since: Option<Instant>,
    quiet_for: Duration,
}

pub struct Gap {
    pub source: Source,
    pub merged: u64,
    pub latest: u64,
    /// `None` if it is from an earlier run.
    pub since: Option<Instant>,
    /// No batch of the source has ever reached this gateway. Only another gateway has named it.
    pub is_unknown_source: bool,
}

impl Progress {
    fn raise(&mut self, merged: u64, latest: u64, quiet_for: Duration, now: Instant) {
        let before = (self.merged, self.latest);
        self.merged = self.merged.max(merged);
        if let Some(run) = self.beyond_gap.take_if(|run| *run.start() <= self.merged.saturating_add(1)) {
            self.merged = self.merged.max(*run.end());
        }
        self.latest = self.latest.max(latest).max(self.merged);
        if self.merged == self.latest {
            self.behind_since = None;
        } else if self.merged > before.0 || (self.latest > before.1 && self.behind_since.is_none()) {
            self.behind_since = Some(now);
        }
        if (self.merged, self.latest) != before {
            self.quiet_for = self.quiet_for.min(quiet_for);
        }
    }
}

impl Positions {
    pub fn restore(stored: Vec<Position>) -> Self {
        let progress = |Position { source, merged, latest, quiet_for }| {
            (source, Progress { merged, latest, beyond_gap: None, behind_since: None, quiet_for })
        };
        Self(stored.into_iter().map(progress).collect())
    }

    fn of(&mut self, source: Source) -> &mut Progress {
        let quiet_for = Duration::MAX;
        self.0.entry(source).or_insert(Progress {
            merged: 0,
            latest: 0,
            beyond_gap: None,
            behind_since: None,
            quiet_for,
        })
    }

    pub fn merged(&self, source: Source) -> u64 {
        self.0.get(&source).map_or(0, |progress| progress.merged)
    }

    /// The events of this batch have been merged.
    pub fn add_batch(&mut self, source: Source, number: u64, now: Instant) {
        let progress = self.of(source);
        let is_next = number <= progress.merged.saturating_add(1);
        progress.beyond_gap = match progress.beyond_gap.take() {
            run if is_next => run,
            Some(run) if number <= run.end().saturating_add(1) => Some(*run.start()..=number.max(*run.end())),
            _ => Some(number..=number),
        };
        progress.raise(if is_next { number } else { 0 }, number, Duration::ZERO, now);
    }

    /// All that a gateway with this position had has been merged.
    pub fn add_all(&mut self, Position { source, merged, latest, quiet_for }: &Position, now: Instant) {
        self.of(*source).raise(*merged, *latest, *quiet_for, now);
    }

    /// Takes note of the batches that another gateway has heard of.
    pub fn hear_of(&mut self, Position { source, latest, quiet_for, .. }: &Position, now: Instant) {
        self.of(*source).raise(0, *latest, *quiet_for, now);
    }

    pub fn gaps(&self) -> impl Iterator<Item = Gap> {
        self.0.iter().filter(|(_, it)| it.merged < it.latest).map(|(source, it)| Gap {
            source: *source,
            merged: it.merged,
            latest: it.latest,
            since: it.behind_since,
            is_unknown_source: it.merged == 0 && it.beyond_gap.is_none(),
        })
    }

    /// Whether a journal other than `own` has sent anything within `time`.
    pub fn has_other_journal(&self, own: MessageId, time: Duration) -> bool {
        self.0.iter().any(|(source, progress)| source.journal != own && progress.quiet_for < time)
    }

    pub fn all(&self) -> impl Iterator<Item = Position> {
        self.0.iter().map(|(source, progress)| Position {
            source: *source,
            merged: progress.merged,
            latest: progress.latest,
            quiet_for: progress.quiet_for,
        })
    }

    /// Counts the time of one heartbeat, and forgets the sources that have been quiet for `time`.
    pub fn age(&mut self, heartbeat: Duration, mut time: Duration) {
        self.0.values_mut().for_each(|progress| progress.quiet_for = progress.quiet_for.saturating_add(heartbeat));
        if self.0.len() > MAX_SOURCES {
            let mut times: Vec<_> = self.0.values().map(|progress| progress.quiet_for).collect();
            time = time.min(*times.select_nth_unstable(MAX_SOURCES).1);
        }
        self.0.retain(|_, progress| progress.quiet_for < time);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    const SOURCE: Source = Source { journal: MessageId::MIN, run: 1 };

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_never_claims_a_batch_that_it_lacks(steps in prop::collection::vec((any::<bool>(), 1..12u64), 0..30)) {
            let (mut positions, mut has, now) = (Positions::default(), BTreeSet::new(), Instant::now());
            for (is_snapshot, number) in steps {
                if is_snapshot {
                    has.extend(1..=number);
                    positions.add_all(&Position { source: SOURCE, merged: number, latest: number, quiet_for: Duration::ZERO }, now);
                } else {
                    has.insert(number);
                    positions.add_batch(SOURCE, number, now);
                }
                prop_assert!((1..=positions.merged(SOURCE)).all(|number| has.contains(&number)));
                prop_assert_eq!(positions.gaps().count() == 0, has.last() == Some(&positions.merged(SOURCE)));
            }
        }

        #[test]
        fn one_snapshot_closes_a_gap_however_many_batches_came_meanwhile(first in 2..9u64, more in 0..9u64, taken_after in 0..9u64) {
            let (mut positions, now) = (Positions::default(), Instant::now());
            (first..=first + more).for_each(|number| positions.add_batch(SOURCE, number, now));
            let merged = first - 1 + taken_after.min(more);
            positions.add_all(&Position { source: SOURCE, merged, latest: merged, quiet_for: Duration::ZERO }, now);
            prop_assert_eq!(positions.merged(SOURCE), first + more);
        }
    }
}
