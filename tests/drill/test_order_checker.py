"""A message is out of order only if it was leased while one that is known to be earlier was unfinished."""

from .checker import OUT_OF_ORDER, check
from .history import Delivery, Event, Outcome, Publish, Seen, Sent
from .ledger import Ledger
from .settings import ORDERED
from .test_checker import DIGEST, fault, settle


def publish(at: float, *serials: int, outcome: Outcome = "confirmed", group: str = "g") -> Publish:
    items = [Sent(serial, ORDERED, DIGEST, False, outcome, str(serial), "", group) for serial in serials]
    return Publish(at, at + 0.1, "a", "http batch", 1, False, items)


def delivery(at: float, *serials: int, first_lease: int) -> Delivery:
    items = [Seen(lease, serial, 1, DIGEST, str(serial)) for lease, serial in enumerate(serials, first_lease)]
    return Delivery(at, at + 5, "a", "http pull", ORDERED, items)


def count(*events: Event) -> int:
    return check(Ledger(events)).counts[OUT_OF_ORDER]


def test_a_lease_must_follow_the_ack_or_reject_of_each_earlier_message() -> None:
    start = (publish(1, 0), publish(2, 1), delivery(3, 0, first_lease=1), delivery(5, 1, first_lease=2))
    assert count(*start, *settle(1, "ack", at=4)) == 0
    assert count(*start, *settle(1, "reject", "unknown", at=4)) == 0
    assert count(*start, *settle(1, "ack", at=6)) == 1
    assert count(*start, *settle(1, "nack", at=4)) == 1
    assert count(*start, *settle(1, "ack", "gone", at=4)) == 1


def test_a_run_must_be_in_order() -> None:
    assert count(publish(1, 0, 1, 2), delivery(3, 0, 1, 2, first_lease=1)) == 0
    assert count(publish(1, 0, 1, 2), delivery(3, 0, 2, 1, first_lease=1)) == 1


def test_only_an_accepted_message_of_the_same_group_is_earlier() -> None:
    second_only = (publish(2, 1), delivery(3, 1, first_lease=1))
    assert count(publish(1, 0, outcome="pending"), *second_only) == 1
    assert count(publish(1, 0, outcome="unknown"), *second_only) == 0
    assert count(publish(1, 0, group="other"), *second_only) == 0
    assert count(publish(1.95, 0), *second_only) == 0


def test_only_a_partition_of_the_replicas_excuses_overtaking_a_pending_message() -> None:
    second_only = (publish(2, 1), delivery(3, 1, first_lease=1))
    kill = fault(0.5, 4, disturbed="a")
    partition = kill._replace(kind="peer-partition")
    assert count(publish(1, 0, outcome="pending"), *second_only, partition) == 0
    assert count(publish(1, 0, outcome="pending"), *second_only, kill) == 1
    assert count(publish(1, 0), *second_only, partition) == 1
