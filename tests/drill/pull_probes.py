"""Probes that time the recovery of pulls. Each gateway has a queue of each kind, so that none takes another's messages.

A message's body is the time at which it was sent. A gateway that has lost the broker can still lease what it holds in
memory, so a pull shows only that pulls have worked since its newest message was sent.
"""

import asyncio
from itertools import cycle
from time import monotonic

from .gateway import Gateway
from .messages import CONFIRM_TIMEOUT, PULL_MAX, PULL_WAIT
from .recovery import ORDERED_PULLS, PULLS, Successes
from .settings import ORDERED_PROBE_QUEUES, PROBE_QUEUES

SEND_EVERY = 0.4
# A lease is open for most of the time, so that a fault finds messages in the gateway's hands.
WORK_SECONDS = 0.4
# A lease whose ack was lost holds up an ordered queue for this long.
VISIBILITY = 2


class PullProbes:
    def __init__(self, gateways: list[Gateway], successes: Successes, has_ordered_queues: bool) -> None:
        self._gateways = gateways
        self._successes = successes
        self._queues = {PULLS: PROBE_QUEUES} | ({ORDERED_PULLS: ORDERED_PROBE_QUEUES} if has_ordered_queues else {})
        for service, queues in self._queues.items():
            successes.expect(service, queues)

    async def send(self) -> None:
        """Sends through each gateway in turn, until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for gateway in cycle(self._gateways):
                batch = {"messages": self._messages()}
                tasks.create_task(gateway.ask("POST", f"/v1/publish?timeout={CONFIRM_TIMEOUT}s", batch))
                await asyncio.sleep(SEND_EVERY)

    async def pull(self) -> None:
        """Pulls until it is cancelled."""
        async with asyncio.TaskGroup() as tasks:
            for service, queues in self._queues.items():
                for gateway in self._gateways:
                    tasks.create_task(self._keep_pulling(service, gateway, queues[gateway.name]))

    def _messages(self) -> list[dict[str, str]]:
        # With one group, a new message comes only after those that the fault caught.
        return [
            {"queue": queue, "body": str(monotonic())} | ({"group": queue} if service == ORDERED_PULLS else {})
            for service, queues in self._queues.items()
            for queue in queues.values()
        ]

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
                self._successes.add(service, gateway.name, sent_at, pulled_at)
