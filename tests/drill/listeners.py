"""Broadcasts through any gateway, and a listener at each, which reconnects as a stock client does."""

import asyncio
import json
from contextlib import suppress
from itertools import count
from random import Random
from time import monotonic

import aiohttp

from . import http_client
from .gateway import Gateway
from .history import Announced, Heard, Recorder
from .messages import CONFIRM_TIMEOUT, PATIENCE
from .settings import BROADCAST, CLIENT_SECRET, url

ANNOUNCE_EVERY = 0.2
RECONNECT_AFTER = 0.3


class Listeners:
    def __init__(self, gateways: list[Gateway], recorder: Recorder, seed: int) -> None:
        self._gateways, self._recorder = gateways, recorder
        self._random = Random(f"{seed} broadcasts")

    async def announce(self) -> None:
        """Publishes until it is cancelled."""
        path = f"/v1/exchanges/{BROADCAST}/messages?timeout={CONFIRM_TIMEOUT}s"
        for serial in count():
            start = monotonic()
            if await self._random.choice(self._gateways).ask("POST", path, serial):
                self._recorder.record(Announced(start, monotonic(), serial))
            await asyncio.sleep(ANNOUNCE_EVERY)

    async def listen(self) -> None:
        """Listens until it is cancelled."""
        await asyncio.gather(*(self._keep_listening(gateway.name) for gateway in self._gateways))

    async def _keep_listening(self, gateway: str) -> None:
        address = f"{url(gateway)}/v1/exchanges/{BROADCAST}/events?heartbeat=1s"
        timeout = aiohttp.ClientTimeout(connect=PATIENCE, sock_read=PATIENCE)
        async with http_client.session(CLIENT_SECRET) as session:
            while True:
                with suppress(*http_client.FAILURES):
                    async with session.get(address, timeout=timeout) as answer:
                        if answer.ok:
                            await self._read(gateway, answer.content)
                await asyncio.sleep(RECONNECT_AFTER)

    async def _read(self, gateway: str, lines: aiohttp.StreamReader) -> None:
        self._recorder.record(Heard(monotonic(), gateway, None))
        is_message = True
        async for line in lines:
            if line.startswith(b"event:"):
                is_message = False
            elif line.startswith(b"data:") and line.endswith(b"\n"):
                serial = int(json.loads(line.removeprefix(b"data:"))["body"]) if is_message else None
                self._recorder.record(Heard(monotonic(), gateway, serial))
                is_message = True
