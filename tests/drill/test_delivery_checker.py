"""The checks of push, limits and schedules count what is wrong, and nothing else."""

import pytest

from .checker import EXCEEDED_LIMITS, LOST, WRONG_OCCURRENCES, check
from .history import Fed, LimitedPull, Pushed, Tick, Ticking
from .ledger import Ledger


def pull(start, count, acked_at=None):
    return LimitedPull(start, start + 0.1, acked_at, True, list(range(count)))


@pytest.mark.parametrize(
    ("events", "violations"),
    [
        ([Fed("pushed", [1, 2]), Pushed(1, 503), Pushed(1, 200), Pushed(2, 500)], {LOST: 1}),
        ([Fed("limited", [0, 1, 2]), pull(0, 2)], {LOST: 1}),
        ([pull(0, 6), pull(0.8, 5), pull(1.75, 7)], {}),
        ([pull(0, 6), pull(0.8, 6)], {EXCEEDED_LIMITS: 1}),
        ([pull(0, 3, 5), pull(2, 1, 3), pull(3, 1, 4), pull(3, 2)], {}),
        ([pull(0, 3, 5), pull(2, 2, 3)], {EXCEEDED_LIMITS: 1}),
        ([Ticking(1, 2), Tick(1, "a"), Tick(1, "a"), Tick(2, "b")], {}),
        ([Ticking(1, 3), Tick(1, "a"), Tick(1, "b"), Tick(2, "c")], {WRONG_OCCURRENCES: 2}),
    ],
)
def test_each_violation_is_counted(events, violations):
    assert check(Ledger(events)).violations == violations
