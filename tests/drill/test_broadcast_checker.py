"""The checks of replies and broadcasts count what is wrong, and nothing else."""

import pytest

from .broadcast_checker import wrong_broadcasts
from .checker import WRONG_REPLIES, check
from .history import Announced, Called, Heard
from .ledger import Ledger

ANNOUNCED = [Announced(serial, serial + 0.5, serial) for serial in (1, 2, 3, 5)]


@pytest.mark.parametrize(
    ("serials", "complaint"),
    [
        ([1, 2, 3, 5], None),
        ([2, 3], None),
        ([1, None, 3, 5], None),
        ([1, 3], "missed broadcast 2"),
        ([1, 2, 2], "twice"),
    ],
)
def test_a_gap_needs_a_notice(serials, complaint):
    heard = [Heard(0, "a", None), *(Heard(at + 1.6, "a", serial) for at, serial in enumerate(serials))]
    found = list(wrong_broadcasts(ANNOUNCED, heard))
    assert [complaint in text for text in found] == ([True] if complaint else [])


def test_only_another_callers_reply_is_wrong():
    calls = [Called(0, "a", "1", "1", ""), Called(0, "a", "2", "", "reply-timeout"), Called(0, "a", "3", "1", "")]
    assert check(Ledger(calls)).violations == {WRONG_REPLIES: 1}
