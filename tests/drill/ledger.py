"""A history, arranged by message."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .history import (
    ACCEPTED,
    Announced,
    Called,
    Cancel,
    CatalogView,
    Change,
    Copied,
    Delivery,
    Event,
    Fault,
    Fed,
    GaveUp,
    Heard,
    Leftover,
    LimitedPull,
    Listing,
    Problem,
    Publish,
    Pushed,
    Result,
    Seen,
    Sent,
    Settled,
    Settling,
    Tick,
    Ticking,
    Verb,
)

# Enough to pass a delivery limit of 3.
MANY_LISTINGS = 5
CANCELLED = "cancelled"
ANSWERED, HEARD = "request answered", "broadcast heard"
TAKEN, REFUSED, LIMITED_PULL, OCCURRED = "push taken", "push refused", "limited pull", "occurrence"
LISTED_OFTEN = f"dead letters listed {MANY_LISTINGS} times"


@dataclass(slots=True)
class Lease:
    delivery: Delivery
    seen: Seen
    until: float
    settling: Settling | None = None
    settled: Settled | None = None
    result: Result = "unknown"

    @property
    def verb(self) -> Verb | None:
        return self.settling.verb if self.settling else None

    @property
    def acked(self) -> bool:
        return self.verb == "ack" and self.result == "ok"

    @property
    def end(self) -> float:
        """The time up to which the consumer could rely on it."""
        if self.settling is None:
            return self.until
        return self.settling.at if self.result == "ok" else min(self.settling.at, self.until)


@dataclass(slots=True)
class Story:
    """All that is known of one message."""

    attempts: list[tuple[Publish, Sent]] = field(default_factory=list)
    leases: list[Lease] = field(default_factory=list)
    cancels: list[Cancel] = field(default_factory=list)
    copied_by: set[str] = field(default_factory=set)

    @property
    def accepted(self) -> bool:
        return any(sent.outcome in ACCEPTED for _, sent in self.attempts)

    @property
    def told_ids(self) -> set[str]:
        return {sent.id for _, sent in self.attempts if sent.outcome in ACCEPTED and sent.id}

    def leases_by_id(self) -> dict[str, list[Lease]]:
        groups = defaultdict(list)
        for lease in sorted(self.leases, key=lambda lease: lease.delivery.at):
            groups[lease.seen.id].append(lease)
        return groups


class Ledger:
    def __init__(self, events: Iterable[Event]) -> None:
        self.stories: defaultdict[int, Story] = defaultdict(Story)
        self.faults: list[Fault] = []
        self.gave_up: list[GaveUp] = []
        self.leftovers: list[Leftover] = []
        self.changes: list[Change] = []
        self.catalog_views: list[CatalogView] = []
        self.calls: list[Called] = []
        self.announced: list[Announced] = []
        self.heard: list[Heard] = []
        self.fed: list[Fed] = []
        self.pushed: list[Pushed] = []
        self.limited_pulls: list[LimitedPull] = []
        self.ticking: list[Ticking] = []
        self.ticks: list[Tick] = []
        self.problems: list[str] = []
        self.answers: Counter[str] = Counter()
        self.exercised: Counter[str] = Counter()
        self._leases: dict[int, Lease] = {}
        self._listings: Counter[str] = Counter()
        self._copiers: defaultdict[str, set[str]] = defaultdict(set)
        for event in events:
            self._add(event)
        for story in self.stories.values():
            story.copied_by.update(*(self._copiers.get(lease.seen.id, ()) for lease in story.leases))
        self.faults.sort(key=lambda fault: fault.start)

    def _add(self, event: Event) -> None:
        match event:
            case Publish():
                self._add_publish(event)
            case Cancel():
                self.stories[event.serial].cancels.append(event)
                self.exercised[CANCELLED] += event.outcome == "done"
            case Delivery():
                self.exercised[event.via] += len(event.items)
                if event.queue.endswith(".dlq"):
                    self.exercised["dead letters pulled"] += len(event.items)
                for seen in event.items:
                    lease = self._leases[seen.lease] = Lease(event, seen, event.until)
                    self.stories[seen.serial].leases.append(lease)
            case Settling():
                if event.verb != "extend":
                    for number in event.leases:
                        self._leases[number].settling = event
            case Settled():
                self._add_settled(event)
            case Listing():
                self._listings.update(set(event.ids))
                self.exercised[LISTED_OFTEN] += sum(self._listings[id] == MANY_LISTINGS for id in set(event.ids))
            case Fault():
                self.faults.append(event)
            case Copied():
                self._copiers[event.id].add(event.gateway)
            case GaveUp():
                self.gave_up.append(event)
            case Leftover():
                self.leftovers.append(event)
            case Change():
                self.changes.append(event)
                self.exercised[f"queue {event.action}"] += event.outcome == "done"
            case CatalogView():
                self.catalog_views.append(event)
            case Called():
                self.calls.append(event)
                self.exercised[ANSWERED] += not event.code
            case Announced():
                self.announced.append(event)
            case Heard():
                self.heard.append(event)
                self.exercised[HEARD] += event.serial is not None
            case Fed():
                self.fed.append(event)
            case Pushed():
                self.pushed.append(event)
                self.exercised[TAKEN if event.status == 200 else REFUSED] += 1
            case LimitedPull():
                self.limited_pulls.append(event)
                self.exercised[LIMITED_PULL] += len(event.serials) * event.is_limited
            case Ticking():
                self.ticking.append(event)
            case Tick():
                self.ticks.append(event)
                self.exercised[OCCURRED] += 1
            case Problem():
                self.problems.append(event.text)

    def _add_publish(self, publish: Publish) -> None:
        for sent in publish.items:
            self.stories[sent.serial].attempts.append((publish, sent))
            self.answers[f"{sent.outcome} {sent.code}".strip()] += 1
            if sent.code in ("duplicate", "unroutable"):
                self.exercised[sent.code] += 1
            if sent.outcome in ACCEPTED:
                self.exercised[publish.via] += 1
                self.exercised[sent.outcome] += 1
                self.exercised["delayed"] += sent.delayed
                self.exercised["grouped"] += bool(sent.group)

    def _add_settled(self, settled: Settled) -> None:
        for number, result in zip(settled.leases, settled.results, strict=True):
            lease = self._leases[number]
            if settled.verb != "extend":
                lease.settled, lease.result = settled, result
            elif result == "ok":
                lease.until = settled.until
            if settled.protocol == "sqs":
                self.exercised[f"sqs {settled.verb}"] += result in ("ok", "unproven")
            if result == "ok":
                self.exercised[settled.verb] += 1
                self.exercised["forwarded"] += settled.forwarded
