"""Consumers at each gateway that want more of the limited queue than its limits allow."""

import asyncio
from random import Random
from time import monotonic

from .gateway import Gateway
from .history import LimitedPull, Recorder
from .settings import LIMITED, MAX_IN_FLIGHT, MAX_RATE

PATH = f"/v1/queues/{LIMITED}"
CONSUMERS_EACH = 2
# A short wait says closely when a lease began.
PULL = {"max": 10, "wait": "200ms", "visibility": "5s"}
# A few leases last long enough to be persisted.
LONG_WORK_SECONDS = 3


class LimitedConsumers:
    def __init__(self, gateways: list[Gateway], recorder: Recorder, seed: int) -> None:
        self._gateways, self._recorder = gateways, recorder
        self._random = Random(f"{seed} limited consumers")
        self._is_limited = True

    async def prepare(self) -> None:
        await self._gateways[0].demand("PUT", PATH, {"max_rate": MAX_RATE, "max_in_flight": MAX_IN_FLIGHT})

    async def lift_limits(self) -> None:
        """For the drain."""
        self._is_limited = False
        await self._gateways[0].demand("PATCH", PATH, {"max_rate": None, "max_in_flight": None})

    async def pull(self) -> None:
        """Pulls until it is cancelled."""
        await asyncio.gather(*(self._keep_pulling(gateway) for gateway in self._gateways * CONSUMERS_EACH))

    async def _keep_pulling(self, gateway: Gateway) -> None:
        while True:
            start = monotonic()
            pulled = await gateway.ask("POST", f"{PATH}/pull", PULL)
            end = monotonic()
            if pulled is None:
                await asyncio.sleep(0.2)
            elif messages := pulled["messages"]:
                is_long = self._is_limited and self._random.random() < 0.02
                await asyncio.sleep(LONG_WORK_SECONDS if is_long else self._random.uniform(0, 0.5))
                acking_at, receipts = monotonic(), {"receipts": [message["receipt"] for message in messages]}
                acked = await self._random.choice(self._gateways).ask("POST", f"{PATH}/ack", receipts)
                serials = [int(message["body"]) for message in messages]
                self._recorder.record(LimitedPull(start, end, acking_at if acked else None, self._is_limited, serials))
