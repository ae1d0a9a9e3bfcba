"""Which fault comes when. The seed fixes their order, targets and lengths, but not the timing of the system."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from random import Random

from .excuses import ROLLING_RESTART
from .faults import KINDS
from .history import Fault, Recorder
from .injection import Injection
from .load import Load
from .recovery import Successes
from .rig import Rig
from .system import DrillError, within

# These come first, so that a short run has them.
ESSENTIAL = ("power-cut", "broker-kill", ROLLING_RESTART, "gateway-kill")
CALM_SECONDS = (0.4, 1.2)
CALM_BESIDE_SECONDS = (4, 10)


def rounds(kinds: list[str], random: Random) -> Iterator[str]:
    """Every kind once, in a new order each round."""
    for number in count():
        order = random.sample(kinds, len(kinds))
        yield from sorted(order, key=lambda kind: kind not in ESSENTIAL) if number == 0 else order


class Schedule:
    def __init__(
        self,
        rig: Rig,
        load: Load,
        successes: Successes,
        recorder: Recorder,
        seed: int,
        announce: Callable[[Fault], None],
    ) -> None:
        self.healed: Counter[str] = Counter()
        self._successes = successes
        self._rig, self._load, self._recorder, self._seed, self._announce = rig, load, recorder, seed, announce

    async def run(self, kinds: list[str], finished: Callable[[], bool]) -> None:
        beside = [kind for kind in kinds if KINDS[kind].beside]
        alone = [kind for kind in kinds if kind not in beside]
        async with asyncio.TaskGroup() as tasks:
            if alone and beside:
                tasks.create_task(self._lane("beside", beside, CALM_BESIDE_SECONDS, finished))
            await self._lane("main", alone or beside, CALM_SECONDS, finished)

    async def _lane(self, name: str, kinds: list[str], calm: tuple[float, float], finished: Callable[[], bool]) -> None:
        """One fault after another."""

        async def over() -> bool:
            return finished()

        random = Random(f"{self._seed} {name}")
        for number, kind in enumerate(rounds(kinds, random)):
            if await within(random.uniform(*calm), over):
                return
            await self._inject(kind, number)

    async def _inject(self, kind: str, number: int) -> None:
        injection = Injection(kind, self._rig, self._load, self._successes, Random(f"{self._seed} {number} {kind}"))
        try:
            await KINDS[kind].inject(injection)
            if not KINDS[kind].beside:
                await injection.recovered()
        except DrillError as error:
            raise DrillError(f"{kind} {injection.target}: {error}") from error
        finally:
            if injection.start:
                self._recorder.record(fault := injection.record())
                self._announce(fault)
        self.healed[kind] += 1
