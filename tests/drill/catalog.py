"""Changes the catalog throughout the load, and reads it at the end."""

import asyncio
from itertools import count
from math import inf
from random import Random
from time import monotonic
from typing import Any

import aiohttp

from .catalog_checker import CATALOGED, EXISTS
from .gateway import Gateway
from .history import CatalogView, Change, ChangeOutcome, Fields, Problem, Recorder
from .messages import PATIENCE
from .recovery import CHANGES, Successes
from .settings import CHANGED_PREFIX, MAX_DELIVERIES, url
from .system import within

ACTIONS = ("create", "delete", "update", "pause", "resume")
# Several requests at a time change these, and none deletes them.
LASTING = [f"{CHANGED_PREFIX}lasting-{number}" for number in range(3)]
UPDATERS = 2
# With many tags, most updates are never replaced, so the loss of one still shows at the end.
TAGS = 45
TEMPORARY_AT_ONCE = 3
AGREEMENT_SECONDS = 90
PROBE_EVERY = 0.2
# On a busy machine, a probe that gave up as soon as the other clients might never have its turn.
PROBE_PATIENCE = 15


class CatalogLoad:
    def __init__(
        self,
        gateways: list[Gateway],
        operator: aiohttp.ClientSession,
        recorder: Recorder,
        successes: Successes,
        seed: int,
    ) -> None:
        self._successes = successes
        self._gateways, self._operator, self._recorder = gateways, operator, recorder
        self._random = Random(f"{seed} catalog")
        self._values = count(MAX_DELIVERIES + 1)
        self._temporary: list[str] = []
        self._stopping = False
        self._odd_codes: set[str] = set()

    async def prepare(self) -> None:
        """Makes the lasting queues before any fault."""
        self._successes.expect(CHANGES, [gateway.name for gateway in self._gateways])
        for queue in LASTING:
            await self._create(queue)

    async def run(self) -> None:
        """Makes changes until `stop`, and then waits for the requests in progress."""
        probes = (self._probe(gateway.name) for gateway in self._gateways)
        await asyncio.gather(self._create_and_delete(), *(self._update() for _ in range(UPDATERS)), *probes)

    def stop(self) -> None:
        self._stopping = True

    async def record_views(self) -> None:
        views: list[CatalogView] = []

        async def settled() -> bool:
            views[:] = [CatalogView(gateway.name, await self._read(gateway)) for gateway in self._gateways]
            first = views[0].queues
            return all(view.queues == first for view in views) and all(EXISTS in it for it in first.values())

        await within(AGREEMENT_SECONDS, settled)
        for view in views:
            self._recorder.record(view)

    async def _read(self, gateway: Gateway) -> dict[str, Fields]:
        listed = await gateway.demand("GET", f"/v1/queues?prefix={CHANGED_PREFIX}")
        queues = {queue["name"]: queue for queue in listed["queues"]}
        # A list leaves out a queue that only the broker has.
        for name in self._temporary:
            if name not in queues and (queue := await gateway.ask("GET", f"/v1/queues/{name}")):
                queues[name] = queue
        return {name: _fields(queue) for name, queue in queues.items()}

    async def _update(self) -> None:
        random = self._random
        while not self._stopping:
            queue, value, dice = random.choice(LASTING), next(self._values), random.random()
            tag = f"t{random.randrange(TAGS)}"
            if dice < 0.3:
                action = "pause" if dice < 0.15 else "resume"
                await self._send(action, queue, "POST", f"/{action}", None, {"paused": action == "pause" or None})
            elif dice < 0.6:
                body = {"max_deliveries": value, "tags": {tag: str(value)}}
                await self._send("update", queue, "PATCH", "", body, {"max_deliveries": value, tag: str(value)})
            else:
                text = str(value) if dice < 0.9 else None
                await self._send("update", queue, "PATCH", "", {"tags": {tag: text}}, {tag: text})
            await asyncio.sleep(random.uniform(0.2, 1))

    async def _probe(self, gateway: str) -> None:
        """Times the gateway's recovery. All changes take turns, so it makes one only while a success is wanted."""
        while not self._stopping:
            if self._successes.seconds(CHANGES, gateway, self._successes.wanted_since) == inf:
                start = monotonic()
                tags = {f"probe-{gateway}": str(next(self._values))}
                outcome, _ = await self._send("update", LASTING[0], "PATCH", "", {"tags": tags}, tags, probed=gateway)
                if outcome == "done":
                    self._successes.add(CHANGES, gateway, start, monotonic())
            await asyncio.sleep(PROBE_EVERY)

    async def _create_and_delete(self) -> None:
        alive: list[str] = []
        while not self._stopping:
            if len(alive) >= TEMPORARY_AT_ONCE:
                fields = dict.fromkeys((CATALOGED, EXISTS, "max_deliveries"))
                outcome, code = await self._send("delete", alive[0], "DELETE", "", None, fields)
                if outcome == "done" or code == "queue-not-found":
                    alive.pop(0)
            else:
                deleted = [name for name in self._temporary[-TEMPORARY_AT_ONCE - 1 :] if name not in alive]
                if not deleted or self._random.random() < 0.75:
                    deleted = [f"{CHANGED_PREFIX}temporary-{len(self._temporary)}"]
                    self._temporary += deleted
                alive.append(deleted[-1])
                await self._create(alive[-1])
            await asyncio.sleep(self._random.uniform(0.5, 1.5))

    async def _create(self, queue: str) -> None:
        body = {"max_deliveries": next(self._values)}
        await self._send("create", queue, "PUT", "", body, {CATALOGED: True, EXISTS: True, **body})

    async def _send(
        self, action: str, queue: str, method: str, suffix: str, body: object, fields: Fields, probed: str = ""
    ) -> tuple[ChangeOutcome, str]:
        gateway = probed or self._random.choice(self._gateways).name
        address = f"{url(gateway)}/v1/queues/{queue}{suffix}"
        timeout = aiohttp.ClientTimeout(total=PROBE_PATIENCE if probed else PATIENCE)
        start = monotonic()
        outcome: ChangeOutcome = "unknown"
        try:
            async with self._operator.request(method, address, json=body, timeout=timeout) as answer:
                code = (problem := await answer.json()).get("code", "")
                if code != "outcome-unknown":
                    outcome = "done" if answer.ok else "refused"
                is_expected = answer.status == 503 or (action, code) == ("delete", "queue-not-found")
                if outcome == "refused" and not is_expected and code not in self._odd_codes:
                    self._odd_codes.add(code)
                    self._recorder.record(Problem(f"gateway {gateway} refused to {action} {queue}: {problem}"))
        except aiohttp.ClientConnectorError:
            # The client repeats a PUT or a DELETE by itself if the connection that it reused was lost.
            outcome, code = "unknown" if method in ("PUT", "DELETE") else "refused", "not-connected"
        except (aiohttp.ClientError, TimeoutError):
            code = "no-answer"
        self._recorder.record(Change(start, monotonic(), gateway, action, queue, fields, outcome, code))
        return outcome, code


def _fields(queue: dict[str, Any]) -> Fields:
    """Those that are not at their defaults."""
    fields = {name: True for name in (CATALOGED, EXISTS, "paused") if queue[name]} | queue["tags"]
    deliveries = queue["policy"]["max_deliveries"]
    return dict(fields) | ({} if deliveries == MAX_DELIVERIES else {"max_deliveries": deliveries})
