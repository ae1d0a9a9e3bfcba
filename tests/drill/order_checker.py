"""Finds the messages of an ordered queue that were leased before an earlier one of their group was finished."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from math import inf

from .history import ACCEPTED
from .ledger import Lease, Story
from .settings import ORDERED


def _leases(story: Story) -> list[Lease]:
    return [lease for lease in story.leases if lease.delivery.queue == ORDERED]


def _finished_at(story: Story) -> float:
    """When a consumer first began an ack or a reject that may have taken effect."""
    ends = (lease.settling for lease in _leases(story) if lease.verb in ("ack", "reject") and lease.result != "gone")
    return min((settling.at for settling in ends if settling), default=inf)


def _is_earlier(one: Story, other: Story) -> bool:
    """Whether it was accepted before the other was first sent, or by the request that first sent the other."""
    first_send = other.attempts[0][0]
    accepting = (publish for publish, sent in one.attempts if sent.outcome in ACCEPTED)
    return any(publish is first_send or publish.end <= first_send.start for publish in accepting)


def _is_ahead_in_run(story: Story, lease: Lease) -> bool:
    ahead = (other for other in story.leases if other.delivery is lease.delivery)
    return any(other.seen.lease < lease.seen.lease for other in ahead)


def by_group(stories: Mapping[int, Story]) -> dict[str, list[tuple[int, Story]]]:
    """Each group's messages, in the order in which they were made."""
    groups = defaultdict(list)
    for serial, story in sorted(stories.items()):
        if story.attempts and (group := story.attempts[0][1].group):
            groups[group].append((serial, story))
    return groups


def out_of_order(messages: list[tuple[int, Story]]) -> Iterator[tuple[str, Story, list[Story]]]:
    """Each message that is out of order, with a description and the messages that it overtook."""
    finished_at = {serial: _finished_at(story) for serial, story in messages}
    # The latest time at which any message up to each one was finished. It spares most comparisons.
    latest = -inf
    for index, (serial, story) in enumerate(messages):
        first = min(_leases(story), key=lambda lease: lease.delivery.at, default=None)
        if first and latest > first.delivery.at:
            unfinished = ((other, it) for other, it in messages[:index] if finished_at[other] > first.delivery.at)
            overtaken = {
                other: it for other, it in unfinished if _is_earlier(it, story) and not _is_ahead_in_run(it, first)
            }
            if overtaken:
                text = f"message {serial} was leased before message {min(overtaken)} of its group was finished"
                yield text, story, list(overtaken.values())
        if story.accepted:
            latest = max(latest, finished_at[serial])
