"""Everything that runs: the brokers, the gateways and the consumers."""

import asyncio
import secrets
import shutil
import sys
from itertools import count
from pathlib import Path

import aiohttp

from . import network, stubs
from .broker import Broker
from .gateway import BINARY, CONFIG_FILE, Gateway
from .settings import CONFIG, ORDERED, ORDERED_PROBE_QUEUES, TRACK, TRACKED
from .system import DrillError, until

CONSUMERS = 3
# After a long partition, RabbitMQ can take over two minutes to bring one member of a queue up to date.
REJOIN_SECONDS = 300


class Rig:
    def __init__(self, folder: Path, seed: int, operator: aiohttp.ClientSession) -> None:
        cookie = secrets.token_hex(16)
        self.brokers = {name: Broker(name, cookie, folder) for name in network.BROKERS}
        self.gateways = {name: Gateway(name, operator, folder) for name in network.GATEWAYS}
        self.consumers: dict[int, asyncio.subprocess.Process] = {}
        self._folder, self._seed = folder, seed
        self._starts = count()

    async def start(self, binary: Path, policy: str | None, connection_limit: int | None) -> None:
        shutil.copy(binary, BINARY)
        CONFIG_FILE.write_text(CONFIG)
        await network.build()
        await asyncio.gather(
            stubs.generate(),
            *(broker.start() for broker in self.brokers.values()),
            *(gateway.volume.create() for gateway in self.gateways.values()),
        )
        # A queue that is declared before all nodes have joined gets too few members.
        await until("the broker nodes form a cluster", self._brokers_are_whole)
        broker = next(iter(self.brokers.values()))
        if policy:
            await broker.set_policy(policy)
        if connection_limit:
            await broker.limit_connections(connection_limit)
        self._restrictions = await broker.restrictions()
        await asyncio.gather(
            *(gateway.start() for gateway in self.gateways.values()),
            *(self.start_consumer(slot) for slot in range(CONSUMERS)),
        )
        await self.wait_until_whole()
        gateway = next(iter(self.gateways.values()))
        await gateway.demand("PUT", f"/v1/queues/{TRACKED}", {"track": TRACK})
        await gateway.demand("PUT", f"/v1/queues/{ORDERED}", {"ordered": True})
        # A backoff after an expired lease would count as time without service.
        settings = {"ordered": True, "backoff": {"initial": "100ms", "max": "100ms"}}
        for queue in ORDERED_PROBE_QUEUES.values():
            await gateway.demand("PUT", f"/v1/queues/{queue}", settings)

    async def start_consumer(self, slot: int) -> None:
        number = next(self._starts) * CONSUMERS + slot
        arguments = self._folder, number, slot, self._seed
        command = [sys.executable, "-m", "drill.consumer", *map(str, arguments)]
        with (self._folder / "consumers.log").open("ab") as log:
            process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE, stderr=log)
        self.consumers[slot] = process
        assert process.stdout
        if await asyncio.wait_for(process.stdout.readline(), 60) != b"ready\n":
            raise DrillError("a consumer did not start; see consumers.log")

    def consumer(self, slot: int) -> asyncio.subprocess.Process:
        if self.consumers[slot].returncode is not None:
            raise DrillError("a consumer exited by itself; see consumers.log")
        return self.consumers[slot]

    async def stop_consumer(self, slot: int) -> None:
        self.consumer(slot).kill()
        await self.consumers[slot].wait()

    async def wait_until_whole(self) -> None:
        await until("every broker node has rejoined its queues", self._brokers_are_whole, REJOIN_SECONDS)
        await self.wait_for_gateways()

    async def check_restrictions(self) -> None:
        """A run would prove too little if a restart had lifted the policy or the limit."""
        for broker in self.brokers.values():
            if await broker.restrictions() != self._restrictions:
                raise DrillError(f"broker node {broker.name} no longer has the policy and limits that it started with")

    async def wait_for_gateways(self) -> None:
        for gateway in self.gateways.values():
            await until(f"gateway {gateway.name} has its links and peers", gateway.is_whole)

    async def _brokers_are_whole(self) -> bool:
        return all(await asyncio.gather(*(broker.is_whole() for broker in self.brokers.values())))
