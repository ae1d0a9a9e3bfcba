"""What the clients were told and what was done to the system, as JSON lines.

Times are seconds on the monotonic clock, which all processes share.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

Outcome = Literal["confirmed", "pending", "refused", "unknown"]
Verb = Literal["ack", "nack", "release", "reject", "extend"]
# "unproven" is the success of an SQS delete, which is also the answer when the lease is gone.
Result = Literal["ok", "gone", "unknown", "unproven"]
ChangeOutcome = Literal["done", "refused", "unknown"]
Fields = dict[str, Any]

ACCEPTED = ("confirmed", "pending")


class Verdict(NamedTuple):
    outcome: Outcome
    id: str = ""
    code: str = ""  # An error's code, or "duplicate".


class Sent(NamedTuple):
    serial: int
    queue: str  # Where it should arrive.
    digest: int
    delayed: bool
    outcome: Outcome
    id: str
    code: str
    group: str = ""


class Publish(NamedTuple):
    """One request. Its messages carry `attempt`, so a delivery names the request that brought it."""

    start: float
    end: float
    gateway: str
    via: str
    attempt: int
    keyed: bool
    items: list[Sent]


class GaveUp(NamedTuple):
    """A publisher with keys ran out of time to retry."""

    start: float
    end: float
    serials: list[int]


class Seen(NamedTuple):
    lease: int
    serial: int
    attempt: int
    digest: int
    id: str


class Delivery(NamedTuple):
    """Leases that a consumer received. Left alone, they last at least to `until`."""

    at: float
    until: float
    gateway: str
    via: str
    queue: str
    items: list[Seen]


class Settling(NamedTuple):
    """Written before the request, so that it is known even if the consumer is killed."""

    at: float
    verb: Verb
    leases: list[int]


class Settled(NamedTuple):
    at: float
    verb: Verb
    forwarded: bool
    leases: list[int]
    results: list[Result]
    until: float  # For an extension, how long the leases now last at least.
    protocol: str = ""  # Of the last try.


class Cancel(NamedTuple):
    """One request to cancel a scheduled message."""

    at: float
    gateway: str
    serial: int
    outcome: ChangeOutcome


class Listing(NamedTuple):
    """The oldest dead letters that a gateway listed."""

    at: float
    gateway: str
    ids: list[str]


class Absence(NamedTuple):
    """A time in which a gateway was dead, paused or cut off from its peers, or they did not yet know it was back."""

    gateway: str
    start: float
    end: float


class Fault(NamedTuple):
    """It lasts from just before the injection until all nodes are back, and every gateway confirms publishes."""

    kind: str
    target: str
    start: float
    end: float
    disturbed: list[str]  # Gateways that may have lost a channel or a confirm.
    harm_ends: float  # It cannot repeat a message that is first published after this.
    basis: Literal["start", "healing", ""]  # What `resumed` counts from.
    resumed: dict[str, dict[str, float]]  # For each service, the seconds until each gateway gave it again.
    absences: list[Absence]


class Copied(NamedTuple):
    """A gateway's log says that it held a message when it lost its node, and so published a copy."""

    gateway: str
    id: str


class Leftover(NamedTuple):
    """What was still held after the drain."""

    place: str
    state: str
    id: str
    number: int


class Change(NamedTuple):
    """One request to change the catalog. It gives each of a queue's `fields` a value, or with None removes it."""

    start: float
    end: float
    gateway: str
    action: str
    queue: str
    fields: Fields
    outcome: ChangeOutcome
    code: str


class CatalogView(NamedTuple):
    """The fields of each queue, as one gateway showed them after the drain."""

    gateway: str
    queues: dict[str, Fields]


class Called(NamedTuple):
    """One request, and its reply or its error's code."""

    at: float
    gateway: str
    expected: str
    reply: str
    code: str


class Announced(NamedTuple):
    """A broadcast that the broker has confirmed."""

    start: float
    end: float
    serial: int


class Heard(NamedTuple):
    """A listener's event. With no serial, it has connected or was told that it may have missed messages."""

    at: float
    gateway: str
    serial: int | None


class Fed(NamedTuple):
    """Messages that were accepted for the pushed or the limited queue."""

    queue: str
    serials: list[int]


class Pushed(NamedTuple):
    """One request that the endpoint has answered."""

    serial: int
    status: int


class LimitedPull(NamedTuple):
    """Leases on the limited queue that began between `start` and `end`. They were open until any `acked_at`."""

    start: float
    end: float
    acked_at: float | None
    is_limited: bool
    serials: list[int]


class Ticking(NamedTuple):
    """The schedule had an occurrence in each of these seconds since 1970."""

    first: int
    last: int


class Tick(NamedTuple):
    """A message of the schedule."""

    second: int
    id: str


class Problem(NamedTuple):
    """Anything else that fails the run, such as a gateway that crashed."""

    text: str


Event = (
    Publish
    | GaveUp
    | Cancel
    | Delivery
    | Settling
    | Settled
    | Listing
    | Fault
    | Copied
    | Leftover
    | Change
    | CatalogView
    | Called
    | Announced
    | Heard
    | Fed
    | Pushed
    | LimitedPull
    | Ticking
    | Tick
    | Problem
)

_EVENTS: dict[str, Any] = {kind.__name__: kind for kind in Event.__args__}
_ITEMS: dict[str, Any] = {"Publish": Sent, "Delivery": Seen, "Fault": Absence}
_COPIED = re.compile(r'copying a stranded message queue="[^"]*" id="([^"]*)"')


class Recorder:
    """Appends with no buffer, so that `kill -9` loses nothing that was recorded."""

    def __init__(self, folder: Path, name: str) -> None:
        self._file = (folder / f"{name}.jsonl").open("ab", buffering=0)

    def record(self, event: Event) -> None:
        line = json.dumps([type(event).__name__, *event], separators=(",", ":")).encode() + b"\n"
        if self._file.write(line) != len(line):
            raise OSError("the history could not be written in full")


def read(folder: Path) -> Iterator[Event]:
    """Every event, in the order of recording for each process."""
    for path in sorted(folder.glob("*.jsonl")):
        with path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):
                    break  # Its writer was killed, and so never acted on it.
                kind, *fields = json.loads(line)
                if kind in _ITEMS:
                    fields[-1] = [_ITEMS[kind](*item) for item in fields[-1]]
                yield _EVENTS[kind](*fields)
    for path in sorted(folder.glob("gateway-*.log")):
        for id in _COPIED.findall(path.read_text(errors="replace")):
            yield Copied(path.stem.removeprefix("gateway-"), id)
