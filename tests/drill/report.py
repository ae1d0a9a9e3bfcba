"""Says what a run showed, and whether it passed."""

from collections import Counter
from collections.abc import Iterator
from statistics import median

from .catalog import ACTIONS
from .checker import COUNTS, SLOW_RETURNS, Findings
from .excuses import CLEAN_STOPS, Excuses
from .history import Fault
from .ledger import ANSWERED, CANCELLED, HEARD, LIMITED_PULL, LISTED_OFTEN, OCCURRED, REFUSED, TAKEN, Ledger, Story
from .recovery import PUBLISHES, SERVICES, described, late_recoveries

# Seconds from the fault's start until every gateway confirms a publish.
TARGETS = {"broker-kill": 5, "black-hole": 15}

# A run in which one of these never succeeded proves too little.
DURING_LOAD = (
    *("http publish", "http batch", "grpc publish", "grpc batch", "grpc stream"),
    *("confirmed", "pending", "duplicate", "unroutable", "delayed"),
    *("http pull", "grpc pull", "grpc subscribe", "ack", "nack", "release", "reject", "extend", "forwarded"),
    *(f"queue {action}" for action in ACTIONS),
    *(LISTED_OFTEN, ANSWERED, HEARD, TAKEN, REFUSED, LIMITED_PULL, OCCURRED),
)
MUST_EXERCISE = (*DURING_LOAD, "dead letters pulled")
OVER_SQS = ("sqs send", "sqs batch", "sqs pull", "sqs ack", "sqs nack", "sqs extend")


def never_succeeded(ledger: Ledger, names: tuple[str, ...]) -> list[str]:
    """Those of `names`, and of the SQS requests."""
    return [name for name in names + OVER_SQS if not ledger.exercised[name]]


def failures(ledger: Ledger, findings: Findings, enforce_targets: bool) -> list[str]:
    reasons = [f"{count}: {number:,}" for count, number in findings.violations.items()] + ledger.problems
    reasons += late_recoveries(ledger.faults)
    if findings.failed_in_clean_stops:
        reasons.append("a clean stop failed clients that retried with a key")
    if missing := never_succeeded(ledger, MUST_EXERCISE):
        reasons.append(f"the load never had: {', '.join(missing)}")
    if not ledger.exercised[CANCELLED]:
        reasons.append("no scheduled message was cancelled")
    if not ledger.faults:
        reasons.append("no fault was injected")
    if enforce_targets:
        reasons += [
            f"publishing took over {target} s to resume after {kind}"
            for kind, target in TARGETS.items()
            if max(_times(ledger.faults, kind), default=0) > target
        ]
    return reasons


def lines(ledger: Ledger, findings: Findings) -> Iterator[str]:
    yield f"{findings.accepted:,} messages accepted, {len(ledger.faults):,} faults\n"
    for count in COUNTS:
        excused = f"  ({findings.excused[count]:,} more excused by a fault)" if findings.excused[count] else ""
        yield f"  {count:<24}{findings.counts[count]:>8,}{excused}"
    yield ""
    yield f"Duplicates under the same id that a fault explains: {findings.repeats_by_kind.total():,}"
    yield f"Slowest redelivery: {findings.slowest_return:.1f} s; {findings.counts[SLOW_RETURNS]:,} {SLOW_RETURNS}"
    yield f"Messages for which no overlap would have been excused: {findings.undisturbed:,}"
    yield f"Persisted leases that met a fault at their holder, with no excuse: {findings.persisted_in_faults:,}"
    yield (
        f"Keys sent more than once: {findings.keys_resent:,}, "
        f"{findings.keys_resent_with_no_excuse:,} where no new id would have been excused"
    )
    restarts = sum(fault.kind in CLEAN_STOPS for fault in ledger.faults)
    yield (
        f"Requests with keys that ran out of retries: {len(ledger.gave_up):,}, "
        f"{findings.failed_in_clean_stops:,} during the {restarts} rolling restarts and replacements"
    )
    yield f"Broadcasts: {len(ledger.announced):,} confirmed; the listeners together heard {ledger.exercised[HEARD]:,}"
    yield f"Answers: {_listed(ledger.answers)}"
    changes = Counter(f"{change.outcome} {change.code}".strip() for change in ledger.changes)
    yield f"Changes to the catalog: {_listed(changes)}; read on {len(ledger.catalog_views)} gateways"
    yield f"Requests: {_listed(Counter(call.code or 'answered' for call in ledger.calls))}"
    yield f"Exercised: {_listed(ledger.exercised)}\n"
    yield from _recovery(ledger.faults, findings.repeats_by_kind)
    origin, excuses = min((fault.start for fault in ledger.faults), default=0), Excuses(ledger.faults)
    for example in sorted(findings.examples, key=lambda example: example.count not in COUNTS):
        yield f"\n{example.count}: {example.text}"
        if example.story:
            yield from _timeline(example.story, excuses, origin)


def _listed(numbers: Counter[str]) -> str:
    return ", ".join(f"{name} {number:,}" for name, number in sorted(numbers.items()))


def _times(faults: list[Fault], kind: str, service: str = PUBLISHES) -> list[float]:
    """For each such fault, the time of the slowest gateway."""
    return [max(fault.resumed[service].values()) for fault in faults if fault.kind == kind and service in fault.resumed]


def _median_and_worst(times: list[float]) -> str:
    return f"{described(median(times))}, {described(max(times))}" if times else ""


def _recovery(faults: list[Fault], repeats: Counter[str]) -> Iterator[str]:
    yield "The median and the worst time until every gateway had resumed:"
    yield f"  {'Fault':<18}{'Times':>5}{'Repeats':>9}  {'From':<8}" + "".join(f"{it:>18}" for it in SERVICES)
    for kind, number in sorted(Counter(fault.kind for fault in faults).items()):
        figures = [
            f"  {basis:<8}" + "".join(f"{_median_and_worst(_times(timed, kind, it)):>18}" for it in SERVICES)
            for basis in ("start", "healing")
            if (timed := [fault for fault in faults if fault.kind == kind and fault.basis == basis])
        ]
        head = f"  {kind:<18}{number:>5}{repeats[kind]:>9,}"
        yield head + f"\n{'':<{len(head)}}".join(figures)
    yield ""
    for kind, target in TARGETS.items():
        times = _times(faults, kind)
        late = sum(seconds > target for seconds in times)
        outcome = "not tried" if not times else f"MISSED in {late} of {len(times)} faults" if late else "held"
        yield f"Target of {target} s after {kind}: {outcome}"


def _timeline(story: Story, excuses: Excuses, origin: float) -> Iterator[str]:
    """A message's events and the faults around them, in seconds from the first fault."""
    events = [
        (
            publish.start,
            f"attempt {publish.attempt}, {publish.via} at {publish.gateway} for {sent.queue}"
            f"{', keyed' * publish.keyed}{', delayed' * sent.delayed}: "
            f"{sent.outcome} {sent.id} {sent.code} after {publish.end - publish.start:.3f} s",
        )
        for publish, sent in story.attempts
    ]
    events += [(cancel.at, f"cancel at {cancel.gateway}: {cancel.outcome}") for cancel in story.cancels]
    for lease in story.leases:
        delivery, seen = lease.delivery, lease.seen
        how = f"{delivery.via} of {delivery.queue} at {delivery.gateway}"
        events.append((delivery.at, f"lease {seen.lease} on {seen.id} from attempt {seen.attempt}, {how}"))
        if lease.settling:
            events.append((lease.settling.at, f"{lease.verb} of lease {seen.lease}: {lease.result}"))
    for fault in excuses.during(min(events)[0] - 5, max(events)[0] + 5):
        events.append((fault.start, f"FAULT {fault.kind} {fault.target}, until {fault.end - origin:.3f}"))
    for at, text in sorted(events)[:40]:
        yield f"  {at - origin:9.3f}  {text}"
