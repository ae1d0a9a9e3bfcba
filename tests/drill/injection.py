"""One fault in progress: what it may use, and what it says of itself."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from random import Random
from time import monotonic
from typing import Literal

from . import network
from .broker import Broker
from .gateway import Gateway
from .history import Absence, Fault
from .load import Load
from .network import BROKERS, GATEWAYS
from .recovery import PUBLISHES, SERVICES, Successes
from .rig import Rig
from .settings import WORK
from .system import DrillError

# A fault that the gateways can work around is held until they have, but no longer than one of these.
SHORT_HOLD = 20
LASTING_HOLD = 90
# A gateway may go on for a moment before a lasting fault reaches it. So it is timed again after this long.
RECHECK_AFTER = 10


@dataclass
class Injection:
    kind: str
    rig: Rig
    load: Load
    successes: Successes
    random: Random
    target: str = ""
    start: float = 0
    disturbed: list[str] = field(default_factory=list)
    absences: list[Absence] = field(default_factory=list)
    _harm_ends: float | None = None
    _end: float | None = None
    _basis: Literal["start", "healing", ""] = ""
    _timed_from: list[float] = field(default_factory=list)

    def any_gateway(self) -> Gateway:
        return self.rig.gateways[self.random.choice(GATEWAYS)]

    async def busy_broker(self) -> Broker:
        """Mostly the node that leads the busiest queue, or one that a gateway publishes to."""
        dice, gateway, name = self.random.random(), self.random.choice(GATEWAYS), self.random.choice(BROKERS)
        if dice < 0.45:
            for broker in self.rig.brokers.values():
                if await broker.leads(WORK):
                    return broker
        elif dice < 0.9:
            name = await network.broker_in_use(gateway) or name
        return self.rig.brokers[name]

    async def connected_broker(self) -> Broker:
        """The node to which the gateways have the most connections."""
        if (name := await network.broker_with_most_connections()) is None:
            raise DrillError("no gateway is connected to the broker")
        return self.rig.brokers[name]

    def begin(self, target: str, disturbed: tuple[str, ...] = ()) -> None:
        self.target, self.disturbed, self.start = target, list(disturbed), monotonic()

    def harm_is_done(self) -> None:
        """From now on the fault excuses no repeat of a new message, although it is not healed yet."""
        self._harm_ends = monotonic()

    @asynccontextmanager
    async def absence(self, gateway: str, since: float | None = None) -> AsyncIterator[None]:
        """Its peers cannot reach a gateway from the start of the block until they say that they can."""
        start = since or monotonic()
        try:
            yield
            await self.rig.wait_for_gateways()
        finally:
            self.absences.append(Absence(gateway, start, monotonic()))

    async def hold(self, shortest: float, longest: float) -> None:
        await asyncio.sleep(self.random.uniform(shortest, longest))

    def took_hold(self) -> None:
        """Times the gateways from now, when a fault that they can work around has just begun."""
        self._start_timing("start")

    def healing(self) -> None:
        """Times the gateways from now, when the cause is about to go."""
        self._start_timing("healing")

    async def hold_until_resumed(self, longest: float, services: Sequence[str] = SERVICES) -> None:
        """Until every gateway gives these services, or the fault has lasted for `longest`."""
        await self.successes.wait_for(services, self._timed_from[0] + longest - monotonic())

    async def hold_while_served(self) -> None:
        """Goes on with a lasting fault that the gateways have worked around, to see that they stay in service."""
        if not self.successes.missing(self._timed_from[-1]):
            await asyncio.sleep(RECHECK_AFTER)
            self._timed_from.append(self.successes.want_from_now())
            await self.successes.wait_for(SERVICES, LASTING_HOLD)

    async def recovered(self) -> None:
        await self.rig.wait_until_whole()
        self.successes.want_from_now()
        await self.successes.demand([PUBLISHES])
        # The time that the other services take must not widen what the fault excuses.
        self._end = monotonic()
        await self.successes.demand(SERVICES)

    def record(self) -> Fault:
        end = self._end or monotonic()
        harm_ends = self._harm_ends or end
        resumed = self.successes.longest(self._timed_from)
        return Fault(
            self.kind, self.target, self.start, end, self.disturbed, harm_ends, self._basis, resumed, self.absences
        )

    def _start_timing(self, basis: Literal["start", "healing"]) -> None:
        self.successes.clear()
        self._basis = basis
        self._timed_from = [self.successes.want_from_now()]
