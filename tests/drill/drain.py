"""After the load: lets everything that was accepted arrive, and finds what stays behind."""

import asyncio
from pathlib import Path
from time import monotonic

from . import history
from .checker import LOST, check
from .gateway import Gateway
from .history import Leftover
from .ledger import Ledger
from .rig import Rig
from .settings import EXCHANGE, ROUTED, UNBOUND_KEY
from .system import within

# It ends when nothing is left, or when the amount has not fallen for this long, which is over `publish.resend_after`.
# A broker channel that was waiting for a leader when that was cut off keeps its deliveries for 65 s.
STALL_SECONDS = 90
LONGEST_SECONDS = 600
MAX_PAGES = 100
# A gateway keeps its reply queue for a minute after the last request, and the broker keeps a lost one as long.
TEMPORARY_SECONDS = 150
# A lease of a lost gateway ends `consume.holder_timeout` late, and its waiting copy comes by at least every 128 s.
WAITING_COPY_SECONDS = 60 + 128


async def drain(rig: Rig, folder: Path) -> list[Leftover]:
    async def has_everything_arrived() -> bool:
        await asyncio.sleep(1)
        return not await asyncio.to_thread(lambda: check(Ledger(history.read(folder))).counts[LOST])

    # Unroutable messages that became pending are the gateway's to keep. With a binding they must arrive too.
    binding = {"exchange": EXCHANGE, "queue": ROUTED, "routing_key": UNBOUND_KEY}
    await next(iter(rig.gateways.values())).demand("PUT", "/v1/bindings", binding)
    held = await _until_empty(rig)
    # The message of a lost gateway's lease is only in a wait queue. So the history must show if one is still to come.
    if not held and not await has_everything_arrived():
        await within(WAITING_COPY_SECONDS, has_everything_arrived)
        held = await _until_empty(rig)
    temporary = await _temporary_leftovers(rig)
    # This comes last, because a message that is consumed during any of the waits is no longer overdue.
    overdue = [left for gateway in rig.gateways.values() for left in await _overdue(gateway)]
    return held + temporary + overdue


async def _until_empty(rig: Rig) -> list[Leftover]:
    """What the journals and queues still hold at the end."""
    start = progress = monotonic()
    least, empty_looks = float("inf"), 0
    # A message can be on its way from one place to another during a look, so one empty look is not enough.
    while empty_looks < 3 and monotonic() < min(progress + STALL_SECONDS, start + LONGEST_SECONDS):
        await asyncio.sleep(0.3)
        held = await _held(rig)
        if any(left.state == "parked" for left in held):
            for gateway in rig.gateways.values():
                await gateway.demand("POST", "/v1/messages/retry", {"state": "parked", "exchange": EXCHANGE})
        amount = sum(left.number for left in held)
        empty_looks = 0 if amount else empty_looks + 1
        if amount < least:
            least, progress = amount, monotonic()
    return held


async def _temporary_leftovers(rig: Rig) -> list[Leftover]:
    """The queues of replies and listeners that outlast their use."""
    names: list[str] = []

    async def are_gone() -> bool:
        names[:] = await next(iter(rig.brokers.values())).temporary_queues()
        return not names

    await within(TEMPORARY_SECONDS, are_gone)
    return [Leftover("the broker", "a temporary queue", name, 1) for name in names]


async def _held(rig: Rig) -> list[Leftover]:
    held = []
    for gateway in rig.gateways.values():
        status = await gateway.status()
        (broker,) = status["brokers"]
        numbers = {
            "pending": broker["pending"],
            "parked": broker["parked"],
            "tracked": broker["tracked"],
            "scheduled": broker["scheduled"],
            "leased": status["leases"],
            "away": len(status["away"]),
        }
        held += [Leftover(f"gateway {gateway.name}", state, "", number) for state, number in numbers.items()]
    for queue, ready, unacked in await next(iter(rig.brokers.values())).depths():
        # The copies of ended leases wait for minutes. A message that stays in a wait queue counts as lost.
        if queue.startswith("consign.wait."):
            continue
        held += [Leftover(f"queue {queue}", "ready", "", ready), Leftover(f"queue {queue}", "unacked", "", unacked)]
    return [left for left in held if left.number]


async def _overdue(gateway: Gateway) -> list[Leftover]:
    place, cursor = f"gateway {gateway.name}", ""
    found: list[Leftover] = []
    for _ in range(MAX_PAGES):
        page = await gateway.demand("GET", f"/v1/messages?state=overdue&local=true&max=1000{cursor}")
        found += [Leftover(place, "overdue", message["id"], 1) for message in page["messages"]]
        if not page.get("next"):
            return found
        cursor = f"&cursor={page['next']}"
    return [*found, Leftover(place, "overdue beyond the last page read", "", 1)]
