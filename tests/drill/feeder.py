"""Numbered messages for one queue, through any gateway."""

import asyncio
from itertools import count
from random import Random

from .gateway import Gateway
from .history import Fed, Recorder
from .messages import CONFIRM_TIMEOUT

FEED_EVERY = 2


async def feed(queue: str, size: int, gateways: list[Gateway], recorder: Recorder, seed: int) -> None:
    """Publishes batches of that size until it is cancelled. Each body is its message's number."""
    random = Random(f"{seed} {queue}")
    for first in count(step=size):
        serials = list(range(first, first + size))
        batch = {"messages": [{"queue": queue, "body": str(serial)} for serial in serials]}
        if await random.choice(gateways).ask("POST", f"/v1/publish?timeout={CONFIRM_TIMEOUT}s", batch):
            recorder.record(Fed(queue, serials))
        await asyncio.sleep(FEED_EVERY)
