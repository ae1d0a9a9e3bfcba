"""Counts the broken promises in a history."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from .broadcast_checker import wrong_broadcasts
from .catalog_checker import wrong_entries
from .delivery_checker import exceeded_limits, lost, wrong_occurrences
from .excuses import CLEAN_STOPS, Excuses
from .ledger import Lease, Ledger, Story
from .messages import VISIBILITY
from .order_checker import by_group, out_of_order

LOST = "lost"
GHOSTS = "ghosts"
CORRUPT = "corrupt"
OVERLAPS = "overlapping leases"
NEW_IDS = "repeats under a new id"
STUCK = "stuck"
WRONG_CATALOG = "wrong catalog entries"
OUT_OF_ORDER = "out of order"
CANCELLED_DELIVERED = "cancelled and delivered"
UNEXPLAINED_REPEATS = "unexplained duplicates"
WRONG_REPLIES = "wrong replies"
WRONG_BROADCASTS = "wrong broadcasts"
EXCEEDED_LIMITS = "exceeded limits"
WRONG_OCCURRENCES = "wrong occurrences"
COUNTS = (
    LOST,
    GHOSTS,
    CORRUPT,
    OVERLAPS,
    UNEXPLAINED_REPEATS,
    NEW_IDS,
    STUCK,
    WRONG_CATALOG,
    OUT_OF_ORDER,
    CANCELLED_DELIVERED,
    WRONG_REPLIES,
    WRONG_BROADCASTS,
    EXCEEDED_LIMITS,
    WRONG_OCCURRENCES,
)
SLOW_RETURN = 45
SLOW_RETURNS = f"redeliveries after over {SLOW_RETURN} s"

MAX_EXAMPLES = 3


@dataclass
class Example:
    count: str
    text: str
    story: Story | None


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    excused: Counter[str] = field(default_factory=Counter)
    examples: list[Example] = field(default_factory=list)
    accepted: int = 0
    # From the end of a lease with no ack to the next one. A later fault can free a stranded message and so hide it.
    slowest_return: float = 0
    repeats_by_kind: Counter[str] = field(default_factory=Counter)
    # How much the two rules with wide excuses had to work on.
    undisturbed: int = 0
    persisted_in_faults: int = 0
    keys_resent: int = 0
    keys_resent_with_no_excuse: int = 0
    failed_in_clean_stops: int = 0

    def add(self, count: str, text: str, story: Story | None = None, number: int = 1) -> None:
        self.counts[count] += number
        if sum(example.count == count for example in self.examples) < MAX_EXAMPLES:
            self.examples.append(Example(count, text, story))

    @property
    def violations(self) -> dict[str, int]:
        return {count: self.counts[count] for count in COUNTS if self.counts[count]}


def check(ledger: Ledger) -> Findings:
    findings, excuses = Findings(), Excuses(ledger.faults)
    owners: dict[str, int] = {}
    for serial, story in ledger.stories.items():
        name = f"message {serial}"
        if not story.attempts:
            findings.add(CORRUPT, f"{name} was never published", story)
            continue
        by_id = story.leases_by_id()
        ids = story.told_ids | by_id.keys()
        findings.accepted += story.accepted
        shared = [
            f"shares the id {id} with message {owners[id]}" for id in ids if owners.setdefault(id, serial) != serial
        ]
        for count, texts in (
            (LOST, _lost(story, by_id)),
            (GHOSTS, _ghosts(story)),
            (CANCELLED_DELIVERED, _cancelled(story)),
            (CORRUPT, [*_damage(story), *shared]),
        ):
            if text := next(iter(texts), None):
                findings.add(count, f"{name} {text}", story)
        _check_ids(findings, excuses, name, story, ids)
        for leases in by_id.values():
            _check_leases(findings, excuses, name, story, leases)
        if story.leases:
            findings.undisturbed += not excuses.second_copy(story, max(lease.end for lease in story.leases))
    _check_leftovers(findings, excuses, ledger, owners)
    for messages in by_group(ledger.stories).values():
        for text, story, overtaken in out_of_order(messages):
            if all(excuses.unannounced(earlier, story) for earlier in overtaken):
                findings.excused[OUT_OF_ORDER] += 1
            else:
                findings.add(OUT_OF_ORDER, text, story)
    for text in wrong_entries(ledger.changes, ledger.catalog_views):
        findings.add(WRONG_CATALOG, text)
    for call in ledger.calls:
        if not call.code and call.reply != call.expected:
            findings.add(
                WRONG_REPLIES, f"a caller at {call.gateway} expected {call.expected!r}, and got {call.reply!r}"
            )
    for count, wrong in (
        (WRONG_BROADCASTS, wrong_broadcasts(ledger.announced, ledger.heard)),
        (LOST, lost(ledger.fed, ledger.pushed, ledger.limited_pulls)),
        (EXCEEDED_LIMITS, exceeded_limits(ledger.limited_pulls)),
        (WRONG_OCCURRENCES, wrong_occurrences(ledger.ticking, ledger.ticks)),
    ):
        for text in wrong:
            findings.add(count, text)
    findings.failed_in_clean_stops = sum(
        any(fault.kind in CLEAN_STOPS for fault in excuses.during(failure.start, failure.end))
        for failure in ledger.gave_up
    )
    return findings


def _lost(story: Story, by_id: dict[str, list[Lease]]) -> Iterator[str]:
    if not story.leases and any(cancel.outcome != "refused" for cancel in story.cancels):
        return
    if story.accepted and not story.leases:
        yield "was accepted and never seen"
    for id in story.told_ids - by_id.keys():
        yield f"was accepted as {id} and never seen under that id"
    for id, leases in by_id.items():
        if not any(lease.verb == "ack" and lease.result != "gone" for lease in leases):
            yield f"was seen as {id}, and vanished without an ack"


def _cancelled(story: Story) -> Iterator[str]:
    if story.leases and any(cancel.outcome == "done" for cancel in story.cancels):
        yield "was cancelled, and arrived"


def _ghosts(story: Story) -> Iterator[str]:
    refused = {publish.attempt for publish, sent in story.attempts if sent.outcome == "refused"}
    for lease in story.leases:
        if lease.seen.attempt in refused:
            yield f"arrived from attempt {lease.seen.attempt}, which was refused"


def _damage(story: Story) -> Iterator[str]:
    _, sent = story.attempts[0]
    rejected = any(lease.verb == "reject" for lease in story.leases)
    for lease in story.leases:
        if lease.seen.digest != sent.digest:
            yield "arrived with another body, header, content type or key"
        if all(publish.attempt != lease.seen.attempt for publish, _ in story.attempts):
            yield "arrived with another correlation id"
        if lease.delivery.queue != sent.queue and not (rejected and lease.delivery.queue == f"{sent.queue}.dlq"):
            yield f"arrived in {lease.delivery.queue} instead of {sent.queue}"


def _check_ids(findings: Findings, excuses: Excuses, name: str, story: Story, ids: set[str]) -> None:
    if len(story.attempts) == 1 and len(ids) <= 1:
        return
    # One request makes one message, whatever else happens.
    excused = sum(sent.outcome != "refused" for _, sent in story.attempts) >= len(ids) and excuses.new_id(story)
    if story.accepted:
        findings.keys_resent += 1
        findings.keys_resent_with_no_excuse += not excused
    if len(ids) > 1 and excused:
        findings.excused[NEW_IDS] += 1
    elif len(ids) > 1:
        findings.add(NEW_IDS, f"{name} has the ids {', '.join(sorted(ids))}", story)


def _check_leases(findings: Findings, excuses: Excuses, name: str, story: Story, leases: list[Lease]) -> None:
    findings.persisted_in_faults += sum(excuses.was_persisted_in_a_fault(story, lease) for lease in leases)
    for first, second in combinations(leases, 2):
        if second.delivery.at < first.end and second.delivery.at <= second.end:
            if excuses.overlap(story, first, second):
                findings.excused[OVERLAPS] += 1
            else:
                findings.add(OVERLAPS, f"{name} was under leases {first.seen.lease} and {second.seen.lease}", story)
    for first, second in pairwise(leases):
        # A dead letter waits for as long as the drill leaves it.
        if (first.verb != "ack" or first.result == "gone") and second.delivery.queue == first.delivery.queue:
            wait = second.delivery.at - first.end
            findings.slowest_return = max(findings.slowest_return, wait)
            if wait > SLOW_RETURN:
                findings.add(SLOW_RETURNS, f"{name} came again {wait:.0f} s after lease {first.seen.lease}", story)
    for repeat in _repeats(leases):
        if fault := excuses.second_copy(story, repeat.delivery.at):
            findings.repeats_by_kind[fault.kind] += 1
        else:
            findings.add(UNEXPLAINED_REPEATS, f"{name} was acked, and also came as lease {repeat.seen.lease}", story)


def _repeats(leases: list[Lease]) -> list[Lease]:
    """Those that were acked besides the first, or were asked for after that ack."""
    first = next((lease for lease in leases if lease.acked), None)
    if first is None:
        return []
    assert first.settled
    acked_at = first.settled.at
    # A paused consumer records a delivery late, so the time of the delivery would prove nothing.
    return [it for it in leases if it is not first and (it.acked or it.delivery.until - VISIBILITY > acked_at)]


def _check_leftovers(findings: Findings, excuses: Excuses, ledger: Ledger, owners: dict[str, int]) -> None:
    for left in ledger.leftovers:
        story = ledger.stories[owners[left.id]] if left.id in owners else None
        if left.state == "overdue" and story and excuses.overdue(story.leases_by_id().get(left.id, [])):
            findings.excused[STUCK] += 1
        else:
            findings.add(STUCK, f"{left.place} holds {left.id or left.number} as {left.state}", story, left.number)
