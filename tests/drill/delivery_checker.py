"""Checks the pushed queue, the limited queue and the schedule. No fault excuses anything here."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from .history import Fed, LimitedPull, Pushed, Tick, Ticking
from .settings import LIMITED, MAX_IN_FLIGHT, MAX_RATE, PUSHED


def lost(fed: list[Fed], pushed: list[Pushed], pulls: list[LimitedPull]) -> Iterator[str]:
    arrived = {
        PUSHED: {request.serial for request in pushed if request.status == 200},
        LIMITED: {serial for pull in pulls for serial in pull.serials},
    }
    for batch in fed:
        for serial in set(batch.serials) - arrived[batch.queue]:
            yield f"message {serial} of {batch.queue} was accepted, and never taken"


def exceeded_limits(pulls: list[LimitedPull]) -> Iterator[str]:
    """It counts only what the clients' own times prove."""
    pulls = sorted((pull for pull in pulls if pull.is_limited), key=lambda pull: pull.start)
    starts = [pull.start for pull in pulls]
    for index, start in enumerate(starts):
        within = [pull for pull in pulls[index : bisect_right(starts, start + 1)] if pull.end <= start + 1]
        if (count := sum(len(pull.serials) for pull in within)) > MAX_RATE + 1:
            yield f"{count} deliveries in the second from {start:.3f}"
    opened = [(pull.end, len(pull.serials)) for pull in pulls if pull.acked_at]
    closed = [(pull.acked_at, -len(pull.serials)) for pull in pulls if pull.acked_at]
    changes = sorted(opened + closed)
    for (at, change), count in zip(changes, accumulate(change for _, change in changes), strict=True):
        if change > 0 and count > MAX_IN_FLIGHT:
            yield f"{count} open leases at {at:.3f}"


def wrong_occurrences(spans: list[Ticking], ticks: list[Tick]) -> Iterator[str]:
    """A repeat under one id is an ordinary duplicate."""
    ids: defaultdict[int, set[str]] = defaultdict(set)
    for tick in ticks:
        ids[tick.second].add(tick.id)
    for span in spans:
        yield from (f"occurrence {it} was missed" for it in range(span.first, span.last + 1) if it not in ids)
    yield from (f"occurrence {second} has the ids {sorted(it)}" for second, it in ids.items() if len(it) > 1)
