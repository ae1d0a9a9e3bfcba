"""The checker finds each kind of violation, and a fault excuses only what it can cause."""

from pathlib import Path

import pytest

from . import history, report
from .checker import (
    CANCELLED_DELIVERED,
    CORRUPT,
    GHOSTS,
    LOST,
    NEW_IDS,
    OVERLAPS,
    SLOW_RETURNS,
    STUCK,
    UNEXPLAINED_REPEATS,
    Findings,
    check,
)
from .excuses import PEER_PARTITION, REPLACEMENT, ROLLING_RESTART, home
from .history import (
    Absence,
    Cancel,
    ChangeOutcome,
    Copied,
    Delivery,
    Event,
    Fault,
    GaveUp,
    Leftover,
    Listing,
    Outcome,
    Problem,
    Publish,
    Recorder,
    Result,
    Seen,
    Sent,
    Settled,
    Settling,
    Verb,
)
from .ledger import CANCELLED, LISTED_OFTEN, MANY_LISTINGS, Ledger
from .network import GATEWAYS
from .settings import ORDERED

DIGEST = 7
HOME = home(0)
AWAY, THIRD = (name for name in GATEWAYS if name != HOME)


def publish(
    outcome: Outcome = "confirmed",
    *,
    at: float = 10,
    id: str = "x",
    attempt: int = 1,
    keyed: bool = False,
    gateway: str = "a",
    serial: int = 0,
) -> Publish:
    sent = Sent(serial, "work", DIGEST, False, outcome, id if outcome in history.ACCEPTED else "", "")
    return Publish(at, at + 0.1, gateway, "http batch", attempt, keyed, [sent])


def delivery(
    lease: int = 1,
    *,
    at: float = 11,
    id: str = "x",
    attempt: int = 1,
    digest: int = DIGEST,
    queue: str = "work",
    serial: int = 0,
) -> Delivery:
    return Delivery(at, at + 5, "b", "http pull", queue, [Seen(lease, serial, attempt, digest, id)])


def settle(lease: int = 1, verb: Verb = "ack", result: Result = "ok", *, at: float = 11.5) -> list[Event]:
    return [Settling(at, verb, [lease]), Settled(at + 0.1, verb, False, [lease], [result], at + 5)]


def fault(
    start: float, end: float, *, kind: str = "gateway-kill", disturbed: str = "", absent: str = "", harm_ends: float = 0
) -> Fault:
    absences = [Absence(absent, start, end)] if absent else []
    return Fault(kind, "", start, end, list(disturbed), harm_ends or end, "", {}, absences)


def findings(*events: Event) -> Findings:
    return check(Ledger(events))


def failures(*events: Event, enforce_targets: bool = False) -> list[str]:
    ledger = Ledger([fault(0, 1), *events])
    ledger.exercised.update([*report.MUST_EXERCISE, *report.OVER_SQS, CANCELLED])
    return report.failures(ledger, check(ledger), enforce_targets)


SOUND = [publish(), delivery(), *settle()]
OVERLAP = [publish(), delivery(), delivery(2, at=12), *settle(2, at=12.5), *settle(result="gone", at=13)]
TWO_IDS = [
    publish(keyed=True, gateway=AWAY),
    publish(keyed=True, gateway=AWAY, at=20, id="y", attempt=2),
    delivery(),
    *settle(),
    delivery(2, at=21, id="y", attempt=2),
    *settle(2, at=22),
]
OVERDUE = Leftover("gateway a", "overdue", "x", 1)

VIOLATIONS: dict[str, tuple[str, list[Event]]] = {
    "confirmed and never seen": (LOST, [publish()]),
    "pending and never seen": (LOST, [publish("pending")]),
    "released and never seen again": (LOST, [publish(), delivery(), *settle(verb="release")]),
    "expired and never seen again": (LOST, [publish(), delivery(), *settle(result="gone", at=17)]),
    "refused and seen": (GHOSTS, [publish("refused"), delivery(), *settle()]),
    "seen from the refused attempt of two": (
        GHOSTS,
        [publish("refused", keyed=True), publish(keyed=True, attempt=2), delivery(), *settle()],
    ),
    "another body": (CORRUPT, [publish(), delivery(digest=8), *settle()]),
    "another queue": (CORRUPT, [publish(), delivery(queue="routed"), *settle()]),
    "a dead letter that nobody rejected": (CORRUPT, [publish(), delivery(queue="work.dlq"), *settle()]),
    "another correlation id": (CORRUPT, [publish(), delivery(attempt=9), *settle()]),
    "never published": (CORRUPT, [delivery(), *settle()]),
    "two messages with one id": (CORRUPT, [*SOUND, publish(serial=1), delivery(2, serial=1), *settle(2)]),
    "left in a journal": (STUCK, [*SOUND, Leftover("gateway a", "pending", "", 1)]),
    "left in a queue": (STUCK, [*SOUND, Leftover("queue work", "unacked", "", 1)]),
    "overdue after an answered ack": (STUCK, [*SOUND, OVERDUE]),
    "two ids from one request": (NEW_IDS, [*SOUND, delivery(2, id="y"), *settle(2)]),
}


def test_a_sound_history_passes() -> None:
    assert findings(*SOUND).accepted == 1
    assert failures(*SOUND) == []


@pytest.mark.parametrize("name", VIOLATIONS)
def test_a_violation_is_counted_whatever_the_faults(name: str) -> None:
    count, events = VIOLATIONS[name]
    storm = [fault(0, 99, disturbed="abc", absent=gateway) for gateway in GATEWAYS]
    assert findings(*events).violations == {count: 1}
    assert findings(*events, *storm).violations == {count: 1}
    assert failures(*events) == [f"{count}: 1"]


@pytest.mark.parametrize("outcome", ["refused", "unknown"])
def test_a_message_that_was_not_accepted_need_not_arrive(outcome: Outcome) -> None:
    assert findings(publish(outcome)).violations == {}


def test_a_message_with_an_unknown_outcome_may_arrive() -> None:
    assert findings(publish("unknown"), delivery(), *settle()).violations == {}


def test_a_rejected_message_arrives_as_a_dead_letter() -> None:
    dead = [delivery(2, at=12, queue="work.dlq"), *settle(2, at=13)]
    assert findings(publish(), delivery(), *settle(verb="reject"), *dead).violations == {}


def test_a_lease_may_follow_one_that_expired_but_not_one_that_was_extended() -> None:
    second = [delivery(2, at=17), *settle(2, at=18)]
    assert findings(publish(), delivery(), *second).violations == {}
    assert findings(publish(), delivery(), *settle(verb="extend", at=14), *second).violations == {OVERLAPS: 1}


@pytest.mark.parametrize(
    ("cause", "excused"),
    [
        (fault(11.2, 14, disturbed="b"), True),  # At the holder.
        (fault(10.05, 14, disturbed="a"), True),  # At the sender.
        (fault(11.2, 14, kind=ROLLING_RESTART, absent="b"), False),
        (fault(11.2, 14, kind=ROLLING_RESTART, absent="a"), False),
        (fault(11.2, 14, disturbed="c"), False),
        (fault(11.2, 14, kind="consumer-pause"), False),
        (fault(5, 9, disturbed="abc"), False),
        (fault(12.1, 14, disturbed="abc"), False),
        (fault(5, 14, disturbed="abc", harm_ends=9), False),
    ],
)
def test_an_overlap_needs_a_fault_at_a_gateway_that_held_the_message(cause: Fault, excused: bool) -> None:
    found = findings(*OVERLAP, cause)
    assert (found.excused[OVERLAPS], found.violations) == ((1, {}) if excused else (0, {OVERLAPS: 1}))


@pytest.mark.parametrize(
    ("cause", "excused"),
    [
        (fault(9, 12, absent=HOME), True),
        (fault(11, 25, absent=HOME), True),
        (fault(19, 25, absent=HOME), False),
        (fault(9, 25, kind=ROLLING_RESTART, absent=HOME), False),
        (fault(9, 25, kind=REPLACEMENT, absent=HOME), False),
        (fault(9, 25, kind=PEER_PARTITION, absent=AWAY), True),
        (fault(9, 25, kind=PEER_PARTITION, absent=THIRD), False),
        (fault(9, 25, kind="gateway-pause", absent=AWAY), False),
        (fault(9, 25, absent=THIRD), False),
        (fault(12, 19, absent=HOME), False),
        (fault(0, 99, kind="broker-kill", disturbed="abc"), False),
    ],
)
def test_a_new_id_needs_a_home_that_was_out_of_reach(cause: Fault, excused: bool) -> None:
    found = findings(*TWO_IDS, cause)
    assert (found.excused[NEW_IDS], found.violations) == ((1, {}) if excused else (0, {NEW_IDS: 1}))


def test_a_refused_request_excuses_no_new_id() -> None:
    refused = publish("refused", keyed=True, at=15, attempt=3)
    assert findings(*TWO_IDS, refused, fault(12, 19, absent=HOME)).violations == {NEW_IDS: 1}


def test_each_id_that_a_publisher_was_told_must_arrive() -> None:
    assert findings(*TWO_IDS[:5], fault(9, 25, absent=HOME)).violations == {LOST: 1}


def test_a_spare_may_be_overdue_only_if_a_fault_at_the_holder_interrupted_its_ack() -> None:
    events = [publish(), delivery(), *settle(result="unknown"), OVERDUE]
    assert findings(*events, fault(11.5, 14, disturbed="b")).violations == {}
    assert findings(*events, fault(11.5, 14, disturbed="a")).violations == {STUCK: 1}
    assert findings(*events, fault(12, 14, disturbed="b")).violations == {STUCK: 1}


@pytest.mark.parametrize("outcome", ["done", "unknown"])
def test_a_cancel_leaves_nothing_overdue(outcome: ChangeOutcome) -> None:
    assert findings(publish(), Cancel(10.5, "a", 0, outcome), OVERDUE).violations == {STUCK: 1}


@pytest.mark.parametrize("kind", [ROLLING_RESTART, REPLACEMENT])
def test_a_clean_stop_excuses_no_overlap_on_the_ordered_queue(kind: str) -> None:
    events = [it._replace(queue=ORDERED) if isinstance(it, Delivery) else it for it in OVERLAP]
    assert findings(*events, fault(11.2, 14, kind=kind, absent="b")).counts[OVERLAPS] == 1


@pytest.mark.parametrize("ending", [settle(2, at=21), settle(2, result="unproven", at=21), []])
@pytest.mark.parametrize(
    ("cause", "explained"),
    [
        (fault(12, 14, disturbed="b"), True),
        (fault(12, 14, disturbed="c"), False),
        (fault(12, 14, kind="memory-alarm"), False),
        (fault(12, 14, kind=ROLLING_RESTART, absent="b"), False),
        (fault(5, 14, disturbed="abc", harm_ends=9), False),
        (fault(22, 24, disturbed="abc"), False),
    ],
)
def test_a_duplicate_fails_the_run_unless_a_fault_explains_it(
    ending: list[Event], cause: Fault, explained: bool
) -> None:
    events = [*SOUND, delivery(2, at=20), *ending, cause]
    assert failures(*events) == ([] if explained else [f"{UNEXPLAINED_REPEATS}: 1"])
    assert findings(*events).repeats_by_kind == ({cause.kind: 1} if explained else {})


def test_a_gateway_that_leased_nothing_explains_only_the_messages_that_it_copied(tmp_path: Path) -> None:
    line = '2027-01-01T08:28:46Z  INFO copying a stranded message queue="work" id="x"\n'
    (tmp_path / "gateway-c.log").write_text(line)
    events = [*SOUND, delivery(2, at=20), *settle(2, at=21)]
    cut = fault(12, 14, kind="cut-link", disturbed="c")
    assert failures(*events, cut, *history.read(tmp_path)) == []
    assert failures(*events, cut, Copied("c", "y")) == [f"{UNEXPLAINED_REPEATS}: 1"]
    assert failures(*events, Copied("c", "x")) == [f"{UNEXPLAINED_REPEATS}: 1"]


def test_an_expired_lease_that_a_paused_consumer_records_late_is_no_duplicate() -> None:
    recorded_late = delivery(at=11)._replace(at=19)
    assert failures(publish(), delivery(2, at=17), *settle(2, at=17.5), recorded_late) == []


def test_a_slow_redelivery_is_reported() -> None:
    found = findings(publish(), delivery(), *settle(result="gone", at=12), delivery(2, at=72), *settle(2, at=73))
    assert (found.slowest_return, found.counts[SLOW_RETURNS], found.violations) == (60, 1, {})


def test_a_client_that_gives_up_during_a_rolling_restart_fails_the_run() -> None:
    assert failures(*SOUND, GaveUp(10, 40, [5]), fault(20, 30)) == []
    (reason,) = failures(*SOUND, GaveUp(10, 40, [5]), fault(20, 30, kind=ROLLING_RESTART))
    assert "clean stop" in reason


def test_a_run_that_did_too_little_or_had_a_problem_fails() -> None:
    ledger = Ledger([*SOUND, Problem("it crashed")])
    problem, idle, _, calm = report.failures(ledger, check(ledger), False)
    assert (problem, calm) == ("it crashed", "no fault was injected")
    assert "grpc pull" in idle and "http pull" not in idle


def test_a_history_is_read_back_without_a_line_that_a_kill_cut_short(tmp_path: Path) -> None:
    events = [*TWO_IDS, fault(1, 2, absent="a"), OVERDUE]
    recorder = Recorder(tmp_path, "one")
    for event in events:
        recorder.record(event)
    with (tmp_path / "one.jsonl").open("a") as file:
        file.write('["Settling",1')
    assert list(history.read(tmp_path)) == events


def test_the_report_shows_the_story_of_a_violation() -> None:
    ledger = Ledger([*OVERLAP, fault(11.2, 14, disturbed="c")])
    text = "\n".join(report.lines(ledger, check(ledger)))
    assert "overlapping leases: message 0 was under leases 1 and 2" in text
    assert "ack of lease 1: gone" in text and "FAULT gateway-kill" in text


def test_a_run_must_list_the_same_dead_letter_many_times() -> None:
    def complains(ids: list[str]) -> bool:
        ledger = Ledger([Listing(at, "a", [id]) for at, id in enumerate(ids)])
        return any(LISTED_OFTEN in reason for reason in report.failures(ledger, check(ledger), False))

    assert complains(["x"] * (MANY_LISTINGS - 1) + ["y"])
    assert not complains(["x"] * MANY_LISTINGS)


def test_a_dead_letter_may_wait_for_the_drain_but_must_be_there() -> None:
    rejected: list[Event] = [publish(), delivery(), *settle(verb="reject"), Listing(12, "a", ["x"])]
    assert check(Ledger(rejected)).violations == {LOST: 1}
    assert not check(Ledger([*rejected, delivery(2, at=200, queue="work.dlq"), *settle(2, at=201)])).counts


@pytest.mark.parametrize(
    ("causes", "excused"),
    [
        ([fault(15, 17, disturbed="b")], False),
        ([fault(12, 17, disturbed="b")], True),
        ([fault(12, 14, kind="memory-alarm"), fault(15, 17, disturbed="b")], True),
        ([fault(12, 14, kind="memory-alarm")], False),
    ],
)
def test_no_fault_excuses_an_overlap_once_the_lease_is_persisted(causes: list[Event], excused: bool) -> None:
    second = [delivery(2, at=15.5), *settle(2, at=15.6), *settle(result="gone", at=15.9)]
    assert findings(publish(), delivery(), *second, *causes).violations == ({} if excused else {OVERLAPS: 1})


@pytest.mark.parametrize(
    ("outcome", "if_seen", "if_not"),
    [("done", {CANCELLED_DELIVERED: 1}, {}), ("unknown", {}, {}), ("refused", {}, {LOST: 1})],
)
def test_the_answer_to_a_cancel_says_whether_the_message_arrives(
    outcome: ChangeOutcome, if_seen: dict[str, int], if_not: dict[str, int]
) -> None:
    cancel = Cancel(10.5, "a", 0, outcome)
    assert (findings(*SOUND, cancel).violations, findings(publish(), cancel).violations) == (if_seen, if_not)


def test_an_sqs_delete_may_or_may_not_be_an_ack() -> None:
    leased: list[Event] = [publish(), delivery()]
    assert not findings(*leased, *settle(result="unproven")).violations
    late = [*leased, delivery(2, at=17), *settle(2, at=17.5), *settle(result="unproven", at=18)]
    assert not findings(*late).counts
    overlap = [*leased, delivery(2, at=12), *settle(2, at=12.5), *settle(result="unproven", at=13)]
    assert findings(*overlap).violations == {OVERLAPS: 1}
    answered_in_a_fault = [*leased, *settle(result="unproven"), fault(11, 12, disturbed="b"), OVERDUE]
    assert findings(*answered_in_a_fault).violations == {STUCK: 1}


@pytest.mark.parametrize(
    ("last_delete", "excused"),
    [
        (settle(2, result="unproven", at=21), False),
        ([*settle(2, result="unproven", at=21), fault(20.2, 20.5, disturbed="a")], False),
        ([*settle(2, result="unproven", at=21), fault(20.2, 20.5, disturbed="b")], True),
        (settle(2, result="unproven", at=26), True),
    ],
)
def test_an_sqs_delete_that_was_in_time_and_undisturbed_must_be_reported(
    last_delete: list[Event], excused: bool
) -> None:
    hidden = [publish(), delivery(), *settle(result="unknown", at=17), fault(16.5, 18, disturbed="b"), OVERDUE]
    assert findings(*hidden).violations == {}
    assert findings(*hidden, delivery(2, at=20), *last_delete).violations == ({} if excused else {STUCK: 1})


def test_sqs_must_succeed() -> None:
    assert report.never_succeeded(Ledger([]), ()) == list(report.OVER_SQS)
