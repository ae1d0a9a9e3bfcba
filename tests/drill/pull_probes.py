"""Probes that time the recovery of pulls. Each gateway has a queue of each kind, so that none takes another's messages.

A message's body is the time at which it was sent. A gateway that has lost the broker can still lease what it holds in
memory, so a pull shows only that pulls have worked since its newest message was sent.
"""

import asyncio
from collections import defaultdict
from itertools import cycle
from time import monotonic

from .gateway import Gateway
from .messages import CONFIRM_TIMEOUT, PULL_MAX, PULL_WAIT
from .recovery import ORDERED_PULLS, PULLS, Successes
from .settings import ORDERED_PROBE_QUEUES, PROBE_QUEUES

SEND_EVERY = 0.4
# A queue that is this far behind gets fewer messages. A group's pending messages are sent one at a time, so the probes'
# own backlog would count as time without service.
STALLED_AFTER = 5
STALLED_SEND_EVERY = 3
# A lease is open for most of the time, so that a fault finds messages in the gateway's hands.
WORK_SECONDS = 0.4
# A lease whose ack was lost holds up an ordered queue for this long.
VISIBILITY = 2


class PullProbes:
    def __init__(self, gateways: list[Gateway], successes: Successes) -> None:
        self._gateways = gateways
        self._successes = successes
        self._queues = {PULLS: PROBE_QUEUES, ORDERED_PULLS: ORDERED_PROBE_QUEUES}
        # For each queue, when its newest message was sent, and when the newest that has been acked was.
        self._last_sent: defaultdict[str, float] = defaultdict(float)
        self._last_acked: defaultdict[str, float] = defaultdict(float)
        for service, queues in self._queues.items():
            successes.expect(service, queues)

    async def send(self) -> None:
        """Sends through each gateway in turn, until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for gateway in cycle(self._gateways):
                if messages := self._next_messages():
                    path = f"/v1/publish?timeout={CONFIRM_TIMEOUT}s"
                    tasks.create_task(gateway.ask("POST", path, {"messages": messages}))
                await asyncio.sleep(SEND_EVERY)

    async def pull(self) -> None:
        """Pulls until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for service, queues in self._queues.items():
                for gateway in self._gateways:
                    tasks.create_task(self._keep_pulling(service, gateway, queues[gateway.name]))

    def _next_messages(self) -> list[dict[str, str]]:
        now = monotonic()
        messages = []
        for service, queues in self._queues.items():
            for queue in queues.values():
                if self._is_due(queue, now):
                    self._last_sent[queue] = now
                    # With one group, a new message comes only after those that the fault caught.
                    group = {"group": queue} if service == ORDERED_PULLS else {}
                    messages.append({"queue": queue, "body": str(now)} | group)
        return messages

    def _is_due(self, queue: str, now: float) -> bool:
        is_flowing = now - self._last_acked[queue] < STALLED_AFTER
        return is_flowing or self._last_sent[queue] < max(now - STALLED_SEND_EVERY, self._successes.wanted_since)

    async def _keep_pulling(self, service: str, gateway: Gateway, queue: str) -> None:
        request: dict[str, object] = {"max": PULL_MAX, "wait": f"{PULL_WAIT}s", "visibility": f"{VISIBILITY}s"}
        if service == ORDERED_PULLS:
            request["max_per_group"] = PULL_MAX
        while True:
            pulled = await gateway.ask("POST", f"/v1/queues/{queue}/pull", request)
            pulled_at = monotonic()
            await asyncio.sleep(WORK_SECONDS)
            if not pulled or not (messages := pulled["messages"]):
                continue
            receipts = [message["receipt"] for message in messages]
            acked = await gateway.ask("POST", f"/v1/queues/{queue}/ack", {"receipts": receipts})
            if acked and not any("error" in result for result in acked["results"]):
                sent_at = max(float(message["body"]) for message in messages)
                self._last_acked[queue] = max(self._last_acked[queue], sent_at)
                self._successes.add(service, gateway.name, sent_at, pulled_at)
