"""Requests through any gateway, and a server at each that replies through any."""

import asyncio
from itertools import count
from random import Random
from time import monotonic

from . import http_client
from .gateway import Gateway
from .history import Called, Recorder
from .messages import CONFIRM_TIMEOUT, PULL_MAX, PULL_WAIT
from .settings import CALLED, CLIENT_SECRET, url

CALLERS = 4
PAUSE = 0.3
# Those that a caller gives up on, and that a server leaves to expire.
HANG_UP_SHARE = 0.05
IGNORED_SHARE = 0.02
VISIBILITY = 2


def reply_for(body: str) -> str:
    return f"reply to {body}"


class Calls:
    def __init__(self, gateways: list[Gateway], recorder: Recorder, seed: int) -> None:
        self._gateways, self._recorder = gateways, recorder
        self._random = Random(f"{seed} calls")
        self._serials = count()

    async def call(self) -> None:
        """Calls until it is cancelled."""
        await asyncio.gather(*(self._keep_calling() for _ in range(CALLERS)))

    async def serve(self) -> None:
        """Serves until it is cancelled."""
        await asyncio.gather(*(self._keep_serving(gateway) for gateway in self._gateways))

    async def _keep_calling(self) -> None:
        # All callers choose the same correlation id.
        query = {"timeout": f"{CONFIRM_TIMEOUT}s", "correlation_id": "1"}
        async with http_client.session(CLIENT_SECRET) as session:
            while True:
                gateway, body = self._random.choice(self._gateways).name, f"call {next(self._serials)}"
                patience = self._random.uniform(0, 0.02) if self._random.random() < HANG_UP_SHARE else None
                address, start = f"{url(gateway)}/v1/queues/{CALLED}/request", monotonic()
                try:
                    async with asyncio.timeout(patience), session.post(address, params=query, data=body) as answer:
                        reply, code = (await answer.text(), "") if answer.ok else ("", (await answer.json())["code"])
                except http_client.FAILURES:
                    reply, code = "", "no-answer"
                self._recorder.record(Called(start, gateway, reply_for(body), reply, code))
                await asyncio.sleep(self._random.uniform(0, 2 * PAUSE))

    async def _keep_serving(self, gateway: Gateway) -> None:
        pull = {"max": PULL_MAX, "wait": f"{PULL_WAIT}s", "visibility": f"{VISIBILITY}s"}
        async with asyncio.TaskGroup() as tasks:
            while True:
                pulled = await gateway.ask("POST", f"/v1/queues/{CALLED}/pull", pull)
                if not pulled:
                    await asyncio.sleep(PAUSE)
                    continue
                for request in pulled["messages"]:
                    if self._random.random() >= IGNORED_SHARE:
                        reply = {"receipt": request["receipt"], "body": reply_for(request["body"])}
                        through = self._random.choice(self._gateways)
                        tasks.create_task(through.ask("POST", f"/v1/queues/{CALLED}/reply", reply))
