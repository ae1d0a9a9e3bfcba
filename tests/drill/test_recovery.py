"""Only a probe that began after a fault shows a recovery, and a late recovery fails the run."""

from math import inf
from pathlib import Path

import pytest

from . import history, report
from .checker import check
from .history import Fault, Recorder
from .ledger import Ledger
from .recovery import CHANGES, PUBLISHES, PULLS, SERVICES, Successes
from .test_checker import failures, fault


def recovering(kind: str, service: str, seconds: float) -> Fault:
    """All else resumes in a second."""
    resumed = {each: {"a": 1.0, "b": seconds if each == service else 1.0} for each in SERVICES}
    return fault(2, 30, kind=kind)._replace(basis="start", resumed=resumed)


@pytest.fixture
def successes() -> Successes:
    successes = Successes()
    successes.expect(PULLS, "ab")
    successes.expect(CHANGES, "a")
    return successes


def test_a_probe_that_began_before_the_fault_shows_nothing(successes: Successes) -> None:
    successes.add(PULLS, "a", 9, 11)
    assert successes.seconds(PULLS, "a", 10) == inf
    successes.add(PULLS, "a", 10.5, 17)
    successes.add(PULLS, "a", 12, 14)
    assert successes.seconds(PULLS, "a", 10) == 4


def test_each_gateway_must_give_each_service_that_it_has(successes: Successes) -> None:
    successes.add(PULLS, "a", 11, 12)
    assert successes.missing(10) == ["pulls at b", "catalog changes at a"]
    assert successes.missing(10, [PULLS]) == ["pulls at b"]
    successes.add(PULLS, "b", 11, 12)
    successes.add(CHANGES, "a", 11, 12)
    assert successes.missing(10) == []
    successes.clear()
    assert len(successes.missing(10)) == 3


def test_a_service_that_stops_again_counts_with_its_longer_wait(successes: Successes) -> None:
    successes.add(PULLS, "a", 10, 11)
    successes.add(PULLS, "a", 59, 60)
    successes.add(PULLS, "b", 10, 11)
    assert successes.longest([10, 20])[PULLS] == {"a": 40, "b": inf}
    assert successes.longest([]) == {}


@pytest.mark.parametrize("kind", ["broker-loss", "lasting-partition", "gateway-kill"])
@pytest.mark.parametrize("service", SERVICES)
def test_over_30_seconds_at_one_gateway_fail_the_run(kind: str, service: str) -> None:
    assert failures(recovering(kind, service, 30)) == []
    for seconds, shown in (30.1, "30.1 s"), (inf, "never"):
        reason = f"{service} took over 30 s to resume after {kind}, at b ({shown})"
        assert failures(recovering(kind, service, seconds)) == [reason]


@pytest.mark.parametrize(("service", "limit"), list(zip(SERVICES, [30, 30, 105, 105], strict=True)))
def test_only_what_needs_a_lock_may_wait_for_the_broker_to_notice_silence(service: str, limit: int) -> None:
    assert failures(recovering("silent-partition", service, limit)) == []
    assert len(failures(recovering("silent-partition", service, limit + 1))) == 1


@pytest.mark.parametrize(("kind", "target"), [("broker-kill", 5), ("black-hole", 15)])
def test_late_publishing_fails_the_run_when_targets_are_enforced(kind: str, target: int) -> None:
    late = recovering(kind, PUBLISHES, target + 0.1)
    assert failures(recovering(kind, PUBLISHES, target), enforce_targets=True) == failures(late) == []
    assert failures(recovering(kind, PULLS, target + 0.1), enforce_targets=True) == []
    assert failures(late, enforce_targets=True) == [f"publishing took over {target} s to resume after {kind}"]


def test_a_kept_history_is_reported_with_the_slowest_gateway_of_each_fault(tmp_path: Path) -> None:
    recorder = Recorder(tmp_path, "one")
    for seconds in 2, 7, inf:
        recorder.record(recovering("broker-loss", PULLS, seconds))
    ledger = Ledger(history.read(tmp_path))
    (row,) = (line for line in report.lines(ledger, check(ledger)) if "broker-loss" in line)
    assert " ".join(row.split()) == "broker-loss 3 0 start 1.0 s, 1.0 s 7.0 s, never 1.0 s, 1.0 s 1.0 s, 1.0 s"
