//! What a sequence is made of. A step picks its message among those that it suits, so any part of a sequence is valid too.

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use super::system::Variant;

#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub action: Action,
    /// Chooses the gateway, the message or the group.
    pub gateway: usize,
    pub pick: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Publish(usize),
    /// For longer than any run.
    Delay,
    Pull(usize),
    /// Pulls a message and gives it back. Another group must then have its turn.
    TakeTurns,
    Settle(Verb),
    /// With the last receipt of a message whose lease has ended.
    AckLate,
    ExtendLate,
    /// Starts a short wait, interrupts it, and lets it run out.
    Wait(Timer, Option<Upheaval>),
    Upheaval(Upheaval),
    Purge,
    Pause,
    /// Acks every lease, pauses, and purges while the gateway is still giving back what it has fetched.
    PauseAndPurge,
    Resume,
    /// Sets or resets `max_in_flight` and `max_rate`.
    Limit(Option<u64>, Option<u64>),
    Cancel,
    Find,
    ListDead,
    /// Pulls and rejects messages while a search looks through the dead letters.
    RejectDuringSearch,
    /// Leases dead letters as their own queue's messages, and gives them back.
    PullDead,
    Redrive,
    ChangeDeadLetterQueue,
    ListGroups,
    RetryGroup,
    RejectGroup,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Ack,
    Extend,
    Release,
    Reject,
    /// With no backoff.
    Nack,
    /// With one that is longer than any run.
    BackOff,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Timer {
    Delay,
    Backoff,
    Lease,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Upheaval {
    PurgeAll,
    Recreate,
    Restart,
    /// By a replica with an empty journal.
    Replace,
}

pub fn generate(seed: u64, variant: Variant) -> impl Iterator<Item = Step> {
    use Action::*;
    let mut random = StdRng::seed_from_u64(seed);
    std::iter::repeat_with(move || {
        let upheavals =
            [self::Upheaval::PurgeAll, self::Upheaval::Recreate, self::Upheaval::Restart, self::Upheaval::Replace];
        let upheaval = *upheavals.choose(&mut random).unwrap();
        let timer = *[Timer::Delay, Timer::Backoff, Timer::Lease, Timer::Lease].choose(&mut random).unwrap();
        let (plain, ordered) = (usize::from(!variant.is_ordered), usize::from(variant.is_ordered));
        let max_in_flight = random.random_bool(0.6).then(|| random.random_range(1..5));
        let max_rate = random.random_bool(0.4).then(|| random.random_range(3..20));
        let weights = [
            (Publish(random.random_range(1..6)), 14),
            (Delay, 4 * plain),
            (Pull(random.random_range(1..5)), 20),
            (TakeTurns, 2 * ordered),
            (Settle(Verb::Ack), 4),
            (Settle(Verb::Extend), 2),
            (Settle(Verb::Release), 3),
            (Settle(Verb::Reject), 6),
            (Settle(Verb::Nack), 6),
            (Settle(Verb::BackOff), 6),
            (AckLate, 2),
            (ExtendLate, 2),
            (Wait(timer, None), 4),
            (Wait(timer, Some(upheaval)), 3),
            (Upheaval(upheaval), 3),
            (Purge, 2),
            (Pause, 2),
            (PauseAndPurge, 1),
            (Resume, 7),
            (Limit(max_in_flight, max_rate), 4),
            (Cancel, 2 * plain),
            (Find, 5),
            (ListDead, 2),
            (RejectDuringSearch, 1),
            (PullDead, 3),
            (Redrive, 3),
            (ChangeDeadLetterQueue, 1),
            (ListGroups, 2 * ordered),
            (RetryGroup, 2 * ordered),
            (RejectGroup, 2 * ordered),
        ];
        let action = weights.choose_weighted(&mut random, |(_, weight)| *weight).unwrap().0;
        Step { action, gateway: random.random_range(0..variant.gateways), pick: random.random_range(0..60) }
    })
}
