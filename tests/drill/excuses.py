"""Which faults excuse which violations. Each rule is a limit that docs/guarantees.md states.

Only five counts have excuses:

- Unexplained duplicates: `second_copy`.
- Overlapping leases: `overlap`.
- Repeats under a new id: `new_id`.
- Out of order: `unannounced`.
- Stuck: `overdue`, for the retained copy of an overdue message.

A gateway is *disturbed* when it may lose a channel or a confirm. The broker may then requeue a message, or receive one
twice. Each fault in faults.py names the gateways that it disturbs:

- A gateway is disturbed by its own kill, pause, power cut or link fault, and by a full disk that makes it exit.
- All three are disturbed by a broker's kill, loss, pause, restart or partition, and by a deleted exchange.
- Alarms, a deleted binding, clock steps and consumer faults excuse nothing by themselves.
- A clean stop excuses nothing, whether or not the gateway's journal returns.

A fault cannot repeat a message that was first published after its `harm_ends`. That is when the gateway died, when
publishing resumed without a stopped broker node, or when a lasting or silent partition was healed.

The checkers do not count these at all, because no promise covers them:

- A message that was or may have been cancelled, and does not arrive.
- A change to the catalog with no known outcome, whether it applied or not.
- A queue that a refused `PUT` left in the broker alone.
"""

from bisect import bisect_left
from collections.abc import Iterator
from hashlib import sha256
from itertools import accumulate

from .history import Fault, Publish
from .ledger import Lease, Story
from .messages import PATIENCE, key_of
from .network import GATEWAYS
from .settings import CLIENT, ORDERED

ROLLING_RESTART = "rolling-restart"
REPLACEMENT = "replacement"
CLEAN_STOPS = (ROLLING_RESTART, REPLACEMENT)
PEER_PARTITION = "peer-partition"
# These keep the journal or the broker from taking a lease.
HINDERING = ("full-disk", "memory-alarm", "disk-alarm")
# The shared log brings a key to the other replicas within this time.
KEYS_SHARED_WITHIN = 1
# `consume.persist_after`, and the time that the three steps may take. The same goes for a new try after a failure.
PERSISTED_WITHIN = 3.5


def home(serial: int) -> str:
    """The gateway that looks after a message's key, as src/cluster/rendezvous.rs finds it."""
    return max(GATEWAYS, key=lambda node: sha256(f"{node}\0{CLIENT}\0{key_of(serial)}".encode()).digest())


class Excuses:
    def __init__(self, faults: list[Fault]) -> None:
        self._faults = sorted(faults, key=lambda fault: fault.start)
        self._latest_end = list(accumulate((fault.end for fault in self._faults), max))

    def during(self, start: float, end: float) -> Iterator[Fault]:
        for index in range(bisect_left(self._latest_end, start), len(self._faults)):
            fault = self._faults[index]
            if fault.start > end:
                return
            if fault.end >= start:
                yield fault

    def second_copy(self, story: Story, by: float) -> Fault | None:
        """The first fault that can have requeued or repeated the message by then.

        It must have disturbed a gateway that may have held the message, after the message's first publish.
        """
        born = min(publish.start for publish, _ in story.attempts)
        faults = [fault for fault in self.during(born, by) if fault.disturbed and born <= fault.harm_ends]
        return next((fault for fault in faults if not self._handlers(story, by).isdisjoint(fault.disturbed)), None)

    def overlap(self, story: Story, first: Lease, second: Lease) -> bool:
        """A persisted lease is excused only by a second copy that a fault made before it was persisted.

        No later fault excuses it, because such a lease must outlast faults. A lease on the ordered queue is never
        persisted, so any second copy excuses it.
        """
        if (persisted_at := self._persisted_at(first)) is not None:
            return self.second_copy(story, min(persisted_at, second.delivery.at)) is not None
        return self.second_copy(story, second.delivery.at) is not None

    def was_persisted_in_a_fault(self, story: Story, lease: Lease) -> bool:
        """Whether a fault hit the holder of an open lease, and no overlap of that lease would be excused."""
        persisted_at, holder = self._persisted_at(lease), lease.delivery.gateway
        if persisted_at is None:
            return False
        stopped = any(fault.kind in CLEAN_STOPS for fault in self._absent(holder, lease.delivery.at, lease.end))
        hit = persisted_at < lease.end and any(holder in it.disturbed for it in self.during(persisted_at, lease.end))
        return (stopped or hit) and not self.second_copy(story, min(persisted_at, lease.end))

    def _persisted_at(self, lease: Lease) -> float | None:
        """By when it is persisted, unless a fault disturbs its holder first. None if it never is.

        The time counts from the pull, or from the end of an alarm or a full disk that falls within it.
        """
        if lease.delivery.queue == ORDERED:
            return None
        at = lease.delivery.at + PERSISTED_WITHIN
        while ends := [
            fault.end + PERSISTED_WITHIN
            for fault in self.during(lease.delivery.at, at)
            if fault.kind in HINDERING and fault.end + PERSISTED_WITHIN > at
        ]:
            at = max(ends)
        return at

    def new_id(self, story: Story) -> bool:
        """Whether a replica can have taken the key, and been out of reach before it could tell the others.

        That takes a request which was not refused, and began before another had ended. The key's owner must have been
        killed, paused or cut off during it or just after it, or the gateway that received it been cut off.
        """
        taken = [publish for publish, sent in story.attempts if publish.keyed and sent.outcome != "refused"]
        earlier = (it for it in taken if any(other is not it and it.start < other.end for other in taken))
        return any(self._may_have_strayed(story, it) for it in earlier)

    def _may_have_strayed(self, story: Story, publish: Publish) -> bool:
        _, sent = story.attempts[0]
        # The key of a grouped message is wherever the group is.
        owners = GATEWAYS if sent.group else [home(sent.serial)]
        return any(
            absence.gateway in owners or (fault.kind == PEER_PARTITION and absence.gateway == publish.gateway)
            for fault in self.during(publish.start, publish.end + KEYS_SHARED_WITHIN)
            for absence in fault.absences
            if fault.kind not in CLEAN_STOPS and absence.end >= publish.start
        )

    def overdue(self, leases: list[Lease]) -> bool:
        """Whether a fault at the holder hid each ack of a tracked message.

        Tracking can miss an ack that got no response, and during which the holder was disturbed. Any other ack must
        have been reported, so it voids the excuse, except for an SQS delete whose lease may have ended first.
        """
        acks = [lease for lease in leases if lease.verb == "ack" and lease.result != "gone"]
        hidden = [lease for lease in acks if lease.result == "unknown" and self._ack_interrupted(lease)]
        return bool(hidden) and all(lease in hidden or self._may_have_missed(lease) for lease in acks)

    def unannounced(self, earlier: Story, later: Story) -> bool:
        """Whether the earlier message was answered as pending while the replicas could not tell each other of it.

        In a `peer-partition`, the later message can then go through another replica first.
        """
        pending = [publish for publish, sent in earlier.attempts if sent.outcome == "pending"]
        is_confirmed = any(
            sent.outcome == "confirmed" and publish.end <= later.attempts[0][0].start
            for publish, sent in earlier.attempts
        )
        faults = (fault for publish in pending for fault in self.during(publish.start, publish.end))
        return not is_confirmed and any(fault.kind == PEER_PARTITION for fault in faults)

    def _may_have_missed(self, lease: Lease) -> bool:
        """Whether it is an SQS delete whose lease may have ended first. That succeeds, and may find no message."""
        if lease.result != "unproven":
            return False
        assert lease.settled
        holder = lease.delivery.gateway
        start, end = lease.delivery.at, lease.settled.at
        return end > lease.until or any(holder in fault.disturbed for fault in self.during(start, end))

    def _ack_interrupted(self, lease: Lease) -> bool:
        assert lease.settling
        start = lease.settling.at
        end = lease.settled.at if lease.settled else start + PATIENCE
        return any(lease.delivery.gateway in fault.disturbed for fault in self.during(start, end))

    def _absent(self, gateway: str, start: float, end: float) -> Iterator[Fault]:
        """The faults that kept a gateway from its peers for some of that time."""
        for fault in self.during(start, end):
            if any(each.gateway == gateway and each.start <= end and each.end >= start for each in fault.absences):
                yield fault

    def _handlers(self, story: Story, by: float) -> set[str]:
        """The gateways that can have held the message by then."""
        publish, sent = story.attempts[0]
        earlier = [lease for lease in story.leases if lease.delivery.at <= by]
        # Any gateway may move a message that waits, stand in for a home, or hold the window of an ordered queue.
        waited = sent.delayed or any(lease.verb == "nack" and lease.end < by for lease in earlier)
        if waited or sent.group or any(it.keyed and self._may_have_strayed(story, it) for it, _ in story.attempts):
            return set(GATEWAYS)
        senders = {home(sent.serial)} if publish.keyed else {publish.gateway}
        # No client sees that a gateway has fetched a message ahead of a pull. Only its log can show that.
        return senders | story.copied_by | {lease.delivery.gateway for lease in earlier}
