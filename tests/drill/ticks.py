"""A schedule that occurs every second, and the consumer of its messages."""

import asyncio
from datetime import datetime
from random import Random
from time import time

from .gateway import Gateway
from .history import Recorder, Tick, Ticking
from .settings import TICKS
from .system import within

PATH = "/v1/schedules/tick"
SETTINGS = {"cron": "* * * * * *", "message": {"queue": TICKS, "body": ""}}
PUT_EVERY = 5
CATCH_UP_SECONDS = 60


def _second(text: str) -> int:
    return int(datetime.fromisoformat(text).timestamp())


class Ticks:
    def __init__(self, gateways: list[Gateway], recorder: Recorder, seed: int) -> None:
        self._gateways, self._recorder = gateways, recorder
        self._random = Random(f"{seed} ticks")

    async def prepare(self) -> None:
        self._first = _second((await self._gateways[0].demand("PUT", PATH, SETTINGS))["next"][0])

    async def put_again(self) -> None:
        """Does as services do when they start, until it is cancelled."""
        while True:
            await asyncio.sleep(PUT_EVERY)
            await self._random.choice(self._gateways).ask("PUT", PATH, SETTINGS)

    async def pull(self) -> None:
        """Pulls until it is cancelled."""
        while True:
            gateway = self._random.choice(self._gateways)
            pulled = await gateway.ask("POST", f"/v1/queues/{TICKS}/pull", {"max": 100, "visibility": "5s"})
            if messages := pulled and pulled["messages"]:
                for message in messages:
                    self._recorder.record(
                        Tick(_second(message["idempotency_key"].removeprefix("tick@")), message["id"])
                    )
                await gateway.ask("POST", f"/v1/queues/{TICKS}/ack", {"receipts": [it["receipt"] for it in messages]})
            await asyncio.sleep(1)

    async def stop(self) -> None:
        last = int(time())

        async def has_caught_up() -> bool:
            shown = await self._gateways[0].demand("GET", PATH)
            return "last" in shown and _second(shown["last"]["time"]) >= last

        await within(CATCH_UP_SECONDS, has_caught_up)
        self._recorder.record(Ticking(self._first, last))
        await self._gateways[0].demand("POST", f"{PATH}/pause")
