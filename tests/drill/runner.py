"""One run, from an empty namespace to a complete history."""

import asyncio
import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from time import monotonic

from . import history, http_client
from .calls import Calls
from .catalog import CatalogLoad
from .dead_letters import keep_listing, let_consumers_pull
from .drain import drain
from .endpoint import Endpoint
from .feeder import feed
from .history import Fault, Problem, Recorder
from .ledger import Ledger
from .limited import LimitedConsumers
from .listeners import Listeners
from .load import Load
from .network import ADDRESSES
from .options import Options
from .pull_probes import PullProbes
from .recovery import SERVICES, Successes, described
from .report import DURING_LOAD, never_succeeded
from .rig import Rig
from .schedule import Schedule
from .settings import LIMITED, MAX_RATE, OPERATOR_SECRET, PUSHED
from .system import make_private, within
from .ticks import Ticks

# After the last fault of a short run, the load goes on for up to this long, until each kind of request has succeeded.
EXERCISE_SECONDS = 120
SHORT_RUN_MESSAGES = 50_000


def say(folder: Path, text: str, ago: float = 0) -> None:
    """Shows progress, and keeps it with the time of day, which the logs use."""
    line = f"{datetime.now(UTC) - timedelta(seconds=ago):%H:%M:%S.%f}"[:-3] + f"  {text}"
    print(line, flush=True)
    with (folder / "progress.log").open("a") as log:
        print(line, file=log)


async def conduct(options: Options, folder: Path) -> None:
    await make_private(ADDRESSES)
    recorder = Recorder(folder, "drill")
    async with http_client.session(OPERATOR_SECRET) as operator:
        say(folder, f"starting three broker nodes and three gateways, with seed {options.seed}")
        rig = Rig(folder, options.seed, operator)
        await rig.start(Path(os.environ["CONSIGN"]), options.policy, options.connection_limit)
        successes = Successes()
        catalog = CatalogLoad(list(rig.gateways.values()), operator, recorder, successes, options.seed)
        await catalog.prepare()
        probes = PullProbes(list(rig.gateways.values()), successes)
        calls = Calls(list(rig.gateways.values()), recorder, options.seed)
        listeners = Listeners(list(rig.gateways.values()), recorder, options.seed)
        parts = list(rig.gateways.values()), recorder, options.seed
        endpoint, limited, ticks = Endpoint(recorder, options.seed), LimitedConsumers(*parts), Ticks(*parts)
        await limited.prepare()
        await ticks.prepare()
        async with asyncio.TaskGroup() as tasks:
            # The probes' queues must be drained too.
            consumers = probes.pull(), calls.serve(), endpoint.serve(), limited.pull(), ticks.pull()
            pulling = [tasks.create_task(it) for it in consumers]
            work = probes.send(), calls.call(), listeners.announce(), listeners.listen()
            more = feed(PUSHED, 20, *parts), feed(LIMITED, 2 * MAX_RATE, *parts), ticks.put_again()
            sending = [tasks.create_task(it) for it in (*work, *more)]
            await _load_and_faults(options, folder, rig, catalog, recorder, successes)
            for task in sending:
                task.cancel()
            await ticks.stop()
            await limited.lift_limits()
            await rig.check_restrictions()
            say(folder, "draining")
            let_consumers_pull()
            for leftover in await drain(rig, folder):
                recorder.record(leftover)
            for task in pulling:
                task.cancel()
        await catalog.record_views()
        for slot in rig.consumers:
            await rig.stop_consumer(slot)
        say(folder, "checking")


async def _load_and_faults(
    options: Options, folder: Path, rig: Rig, catalog: CatalogLoad, recorder: Recorder, successes: Successes
) -> None:
    def announce(fault: Fault) -> None:
        times = ", ".join(f"{service} {described(max(it.values()))}" for service, it in fault.resumed.items())
        resumed = f"; resumed from {fault.basis}: {times}" if times else ""
        text = f"{fault.kind} {fault.target}: {fault.end - fault.start:.1f} s{resumed}; {load.accepted:,} accepted"
        say(folder, text, ago=fault.end - fault.start)

    def reached() -> bool:
        has_rounds = all(schedule.healed[kind] >= options.rounds for kind in options.only)
        return load.accepted >= options.messages and schedule.healed.total() >= options.faults and has_rounds

    def finished() -> bool:
        return monotonic() - start >= (options.duration if reached() else options.limit)

    async def has_tried_everything() -> bool:
        # A long run has no need of this, and its history takes long to read.
        if load.accepted > SHORT_RUN_MESSAGES:
            return True
        await asyncio.sleep(1)
        return not never_succeeded(await asyncio.to_thread(Ledger, history.read(folder)), DURING_LOAD)

    load = Load(recorder, successes, options.seed, options.rate)
    start = monotonic()
    schedule = Schedule(rig, load, successes, recorder, options.seed, announce)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(load.run())
        tasks.create_task(catalog.run())
        listing = tasks.create_task(keep_listing(list(rig.gateways.values()), recorder))
        await successes.demand(SERVICES)
        await schedule.run(options.only, finished)
        await within(EXERCISE_SECONDS, has_tried_everything)
        listing.cancel()
        load.stop()
        catalog.stop()
    # A cancelled message that is delivered all the same must have the time to arrive.
    await asyncio.sleep(load.last_due - monotonic())
    if not reached():
        recorder.record(Problem("--messages, --faults or --rounds was not reached within --limit"))
