"""A gateway's process, disk and clock, and an operator's view of it."""

import asyncio
import json
import os
import shutil
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from signal import Signals
from time import time
from typing import Any

import aiohttp

from .network import ADDRESSES, API_PORT, inside
from .settings import url
from .system import SCRATCH, DrillError, run, until
from .volume import Volume

BINARY = SCRATCH / "consign"
CONFIG_FILE = SCRATCH / "consign.toml"
# libfaketime slows every reading of the clock, so only one gateway has it.
STEPPABLE = "c"
# The seconds for which it caches the offset.
CLOCK_LAG = 1


class Gateway:
    def __init__(self, name: str, operator: aiohttp.ClientSession, logs: Path) -> None:
        self.name = name
        self.volume = Volume(name)
        self._journal = self.volume.path / "journal"
        self._operator = operator
        self._log = logs / f"gateway-{name}.log"
        self._clock = SCRATCH / f"clock-{name}"
        self.step_clock(0)

    async def start(self) -> None:
        async def ready() -> bool:
            if self.exit_status is not None:
                raise DrillError(f"gateway {self.name} exited with {self.exit_status} as it started")
            return await self.ask("GET", "/readyz") is not None

        with self._log.open("ab") as log:
            command = [*inside(self.name), str(BINARY), "serve", "--config", str(CONFIG_FILE)]
            self._process = await asyncio.create_subprocess_exec(*command, env=self._env(), stdout=log, stderr=log)
        await until(f"gateway {self.name} is ready", ready)

    def _env(self) -> dict[str, str]:
        env = {
            "PATH": os.environ["PATH"],
            "RUST_BACKTRACE": "1",
            "CONSIGN__LISTEN": f"{ADDRESSES[self.name]}:{API_PORT}",
            "CONSIGN__JOURNAL__DIR": str(self._journal),
            "CONSIGN__CLUSTER__NODE": self.name,
        }
        if self.name == STEPPABLE:
            env |= {
                "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
                "FAKETIME_TIMESTAMP_FILE": str(self._clock),
                "FAKETIME_CACHE_DURATION": str(CLOCK_LAG),
                "FAKETIME_DONT_FAKE_MONOTONIC": "1",
                "FAKETIME_DISABLE_SHM": "1",
                "NO_FAKE_STAT": "1",
            }
        return env

    @property
    def exit_status(self) -> int | None:
        return self._process.returncode

    def signal(self, number: Signals) -> None:
        if self.exit_status is not None:
            raise DrillError(f"gateway {self.name} exited by itself with {self.exit_status}")
        self._process.send_signal(number)

    async def stop(self, number: Signals) -> int:
        self.signal(number)
        if (status := await self.ends_within(60)) is None:
            raise DrillError(f"gateway {self.name} did not stop within 60 s of {number.name}")
        return status

    async def ends_within(self, seconds: float) -> int | None:
        """Its exit status, if it has one by then."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), seconds)
        return self.exit_status

    async def export_unsent(self) -> list[str]:
        """The lines of its export that have pending and parked messages. It must have stopped."""
        _, *lines, _ = (await run(BINARY, "journal", "export", "--dir", self._journal)).splitlines()
        return [line for line in lines if json.loads(line)["progress"]["state"] in ("pending", "parked")]

    def discard_journal(self) -> None:
        shutil.rmtree(self._journal)

    def step_clock(self, offset: int) -> None:
        draft = self._clock.with_suffix(".new")
        draft.write_text(f"{offset:+}\n")
        draft.replace(self._clock)

    async def clock_is_ahead_by(self, offset: int) -> bool:
        """By the Date header, which is cached and so does not show a step back."""
        try:
            async with self._operator.get(url(self.name) + "/healthz") as answer:
                return parsedate_to_datetime(answer.headers["Date"]).timestamp() - time() > offset - 2.5
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def ask(self, method: str, path: str, body: object = None) -> dict[str, Any] | None:
        """The JSON of a successful answer."""
        try:
            async with self._operator.request(method, url(self.name) + path, json=body) as answer:
                if not answer.ok:
                    return None
                return dict(await answer.json()) if answer.content_type == "application/json" else {}
        except (aiohttp.ClientError, TimeoutError):
            return None

    async def demand(self, method: str, path: str, body: object = None) -> dict[str, Any]:
        """Repeats a request until it succeeds."""
        answers = []

        async def succeeds() -> bool:
            answers.append(await self.ask(method, path, body))
            return answers[-1] is not None

        await until(f"gateway {self.name} takes {method} {path}", succeeds)
        return answers[-1] or {}

    async def status(self) -> dict[str, Any]:
        return await self.demand("GET", "/v1/status")

    async def is_whole(self) -> bool:
        """Whether its links, topology and peers are all up."""
        if self.exit_status is not None:
            raise DrillError(f"gateway {self.name} exited by itself with {self.exit_status}")
        status = await self.ask("GET", "/v1/status")
        return (
            status is not None
            and all(peer["state"] == "up" for peer in status["peers"])
            and await self.ask("GET", "/readyz?broker=default") is not None
        )

    async def is_drained(self) -> bool:
        return bool((await self.status())["drained"])
