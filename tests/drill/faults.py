"""The faults. Each function injects one, holds it and heals it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from typing import NamedTuple

from .broker import Broker
from .excuses import PEER_PARTITION, REPLACEMENT, ROLLING_RESTART
from .gateway import CLOCK_LAG, STEPPABLE, Gateway
from .injection import LASTING_HOLD, SHORT_HOLD, Injection
from .messages import VISIBILITY
from .network import BLACK_HOLE, BROKERS, CUT, GATEWAYS, SLOW, broker_in_use, impaired
from .recovery import PUBLISHES, SILENT_PARTITION
from .rig import CONSUMERS
from .settings import BOUND_KEY, EXCHANGE, MIN_FREE, ROUTED
from .system import DrillError, until, within

BINDING = {"exchange": EXCHANGE, "queue": ROUTED, "routing_key": BOUND_KEY}
JOURNAL_FAILED = 74


def answers(fault: Injection, gateway: str, answer: str, number: int) -> Callable[[], Awaitable[bool]]:
    """The condition that a gateway has given an answer to that many more messages with no key."""
    goal = fault.load.answers[gateway, answer] + number

    async def reached() -> bool:
        return fault.load.answers[gateway, answer] >= goal

    return reached


async def gateway_kill(fault: Injection) -> None:
    gateway = fault.any_gateway()
    fault.begin(gateway.name, (gateway.name,))
    async with fault.absence(gateway.name):
        await gateway.stop(SIGKILL)
        fault.harm_is_done()
        await fault.hold(0.2, 2)
        fault.healing()
        await gateway.start()


async def gateway_pause(fault: Injection) -> None:
    gateway = fault.any_gateway()
    fault.begin(gateway.name, (gateway.name,))
    async with fault.absence(gateway.name):
        gateway.signal(SIGSTOP)
        # The long pause outlasts the patience of the broker and of the peers.
        await (fault.hold(16, 17) if fault.random.random() < 0.25 else fault.hold(1, 4))
        fault.healing()
        gateway.signal(SIGCONT)


async def power_cut(fault: Injection) -> None:
    """With its broker links cut first, so that the journal has the only copy of messages that were accepted."""
    gateway = fault.any_gateway()
    fault.begin(gateway.name, (gateway.name,))
    async with AsyncExitStack() as later:
        async with impaired(gateway.name, BROKERS, CUT):
            await until("the gateway holds pending messages", answers(fault, gateway.name, "pending", 30))
            await later.enter_async_context(fault.absence(gateway.name))
            await gateway.stop(SIGKILL)
            fault.harm_is_done()
            await gateway.volume.cut_power()
        fault.healing()
        await gateway.start()


async def full_disk(fault: Injection) -> None:
    """Either to below `journal.min_free`, or to the last byte, where a write can fail and end the gateway."""
    gateway, to_the_last_byte = fault.any_gateway(), fault.random.random() < 0.5
    refuses = answers(fault, gateway.name, "journal-full", 1)

    async def noticed() -> bool:
        return await refuses() or gateway.exit_status is not None

    fault.begin(gateway.name + (" to the last byte" if to_the_last_byte else ""))
    gateway.volume.fill(leave=0 if to_the_last_byte else MIN_FREE // 2)
    await until("the gateway notices its full disk", noticed)
    await fault.hold(1, 2)
    fault.healing()
    await gateway.volume.free()
    if to_the_last_byte and await gateway.ends_within(1) == JOURNAL_FAILED:
        fault.target, fault.disturbed = f"{fault.target}, which ended it", [gateway.name]
        fault.harm_is_done()
        async with fault.absence(gateway.name, since=fault.start):
            await gateway.start()


async def stop_cleanly(gateway: Gateway) -> None:
    if status := await gateway.stop(SIGTERM):
        raise DrillError(f"gateway {gateway.name} exited with {status} after SIGTERM")


async def rolling_restart(fault: Injection) -> None:
    drain = fault.random.random() < 0.5
    fault.begin("with a drain" if drain else "by SIGTERM alone")
    for gateway in fault.rig.gateways.values():
        if drain:
            await gateway.demand("POST", "/v1/drain")
            await within(VISIBILITY, gateway.is_drained)
        async with fault.absence(gateway.name):
            await stop_cleanly(gateway)
            fault.healing()
            await gateway.start()


async def replacement(fault: Injection) -> None:
    """Each gateway in turn stops for good, and one with an empty journal takes its place."""
    fault.begin("by SIGTERM alone")
    for gateway in fault.rig.gateways.values():
        async with fault.absence(gateway.name):
            await stop_cleanly(gateway)
            gateway.discard_journal()
            await fault.hold(0, 2 * VISIBILITY)
            fault.healing()
            await gateway.start()
        if away := (await gateway.status())["away"]:
            raise DrillError(f"gateway {gateway.name} did not hand everything over: {away}")


async def gateway_loss(fault: Injection) -> None:
    """A gateway is killed and loses its journal. Only the messages that the broker lacked are imported, much later."""
    gateway = fault.any_gateway()
    fault.begin(gateway.name, (gateway.name,))
    async with fault.absence(gateway.name):
        await gateway.stop(SIGKILL)
        fault.harm_is_done()
        lines = await gateway.export_unsent()
        gateway.discard_journal()
        await fault.hold(2 * VISIBILITY, 3 * VISIBILITY)
        fault.healing()
        await gateway.start()
        importer = fault.any_gateway()
        await importer.demand("POST", "/v1/journal/import", {"lines": "\n".join(lines)})
        if (await importer.status())["away"]:
            await importer.demand("DELETE", f"/v1/replicas/{gateway.name}")


async def peer_partition(fault: Injection) -> None:
    gateway = fault.any_gateway()
    fault.begin(gateway.name)
    async with fault.absence(gateway.name), impaired(gateway.name, GATEWAYS, BLACK_HOLE):
        await (fault.hold(12, 14) if fault.random.random() < 0.3 else fault.hold(1, 3))
        fault.healing()


async def hold_without_node(fault: Injection, longest: float) -> None:
    """Once all gateways publish without a node that has stopped, it cannot repeat a new message."""
    await fault.hold_until_resumed(longest, [PUBLISHES])
    fault.harm_is_done()
    await fault.hold_until_resumed(longest)


async def kill_node(fault: Injection, broker: Broker, longest: float) -> None:
    fault.begin(broker.name, GATEWAYS)
    broker.signal(SIGKILL)
    fault.took_hold()
    await asyncio.gather(broker.stopped(), hold_without_node(fault, longest))


async def broker_kill(fault: Injection) -> None:
    broker = await fault.busy_broker()
    await kill_node(fault, broker, SHORT_HOLD)
    await broker.start()


async def broker_loss(fault: Injection) -> None:
    broker = await fault.connected_broker()
    await kill_node(fault, broker, LASTING_HOLD)
    await fault.hold_while_served()
    await broker.start()


async def broker_restart(fault: Injection) -> None:
    broker = await fault.busy_broker()
    fault.begin(broker.name, GATEWAYS)
    broker.signal(SIGTERM)
    await broker.stopped()
    fault.took_hold()
    await hold_without_node(fault, SHORT_HOLD)
    await broker.start()


async def hold_silence(fault: Injection) -> None:
    """Either until the gateways get round a silent node, or for too short a time for that."""
    if fault.random.random() < 0.4:
        fault.took_hold()
        await fault.hold_until_resumed(SHORT_HOLD)
    else:
        await fault.hold(1, 4)
        fault.healing()


async def broker_pause(fault: Injection) -> None:
    broker = await fault.busy_broker()
    fault.begin(broker.name, GATEWAYS)
    broker.signal(SIGSTOP)
    await hold_silence(fault)
    broker.signal(SIGCONT)


async def partition(fault: Injection) -> None:
    broker = await fault.busy_broker()
    fault.begin(broker.name, GATEWAYS)
    async with impaired(broker.name, BROKERS, BLACK_HOLE):
        await hold_silence(fault)


async def cut_off_node(fault: Injection, action: str) -> None:
    """The gateways can still reach the node that is cut off, and it answers their heartbeats."""
    broker = await fault.connected_broker()
    fault.begin(broker.name, GATEWAYS)
    async with impaired(broker.name, BROKERS, action):
        fault.took_hold()
        await fault.hold_until_resumed(LASTING_HOLD)
        await fault.hold_while_served()
    fault.harm_is_done()


async def lasting_partition(fault: Injection) -> None:
    await cut_off_node(fault, CUT)


async def silent_partition(fault: Injection) -> None:
    await cut_off_node(fault, BLACK_HOLE)


async def hold_alarm(fault: Injection, target: str, switch: Callable[[bool], Awaitable[None]]) -> None:
    async def blocked() -> bool:
        return any([(await gateway.status())["brokers"][0]["alarm"] for gateway in fault.rig.gateways.values()])

    fault.begin(target)
    await switch(True)
    await until("a gateway reports the alarm", blocked)
    await fault.hold(1, 4)
    fault.healing()
    await switch(False)


async def memory_alarm(fault: Injection) -> None:
    broker = await fault.busy_broker()
    await hold_alarm(fault, broker.name, broker.set_memory_alarm)


async def disk_alarm(fault: Injection) -> None:
    broker = await fault.busy_broker()
    await hold_alarm(fault, broker.name, broker.set_disk_alarm)


async def break_link(fault: Injection, action: str) -> None:
    gateway = fault.any_gateway().name
    broker = await broker_in_use(gateway) or await broker_in_use(gateway)
    if broker is None:
        raise DrillError(f"gateway {gateway} sends nothing to the broker")
    fault.begin(f"{gateway} to {broker}", (gateway,))
    async with impaired(gateway, [broker], action):
        fault.took_hold()
        await fault.hold_until_resumed(SHORT_HOLD)


async def cut_link(fault: Injection) -> None:
    await break_link(fault, CUT)


async def black_hole(fault: Injection) -> None:
    await break_link(fault, BLACK_HOLE)


async def slow_link(fault: Injection) -> None:
    gateway = fault.any_gateway().name
    fault.begin(gateway, (gateway,))
    async with impaired(gateway, BROKERS, SLOW):
        await fault.hold(2, 4)
        fault.healing()


async def delete_binding(fault: Injection) -> None:
    gateway = fault.any_gateway()
    fault.begin(f"through {gateway.name}")
    await gateway.demand("DELETE", "/v1/bindings", BINDING)
    await fault.hold(0.5, 2)
    fault.healing()
    await gateway.demand("PUT", "/v1/bindings", BINDING)


async def delete_exchange(fault: Injection) -> None:
    broker, gateway = await fault.busy_broker(), fault.any_gateway()
    fault.begin(f"through {broker.name}", GATEWAYS)
    await broker.delete_exchange(EXCHANGE)
    await fault.hold(0.5, 2)
    fault.healing()
    await gateway.demand("PUT", f"/v1/exchanges/{EXCHANGE}", {"type": "direct"})
    await gateway.demand("PUT", "/v1/bindings", BINDING)


async def consumer_kill(fault: Injection) -> None:
    slot = fault.random.randrange(CONSUMERS)
    fault.begin(str(slot))
    await fault.rig.stop_consumer(slot)
    await fault.hold(0, 1)
    await fault.rig.start_consumer(slot)


async def consumer_pause(fault: Injection) -> None:
    slot = fault.random.randrange(CONSUMERS)
    fault.begin(str(slot))
    fault.rig.consumer(slot).send_signal(SIGSTOP)
    await fault.hold(1, VISIBILITY + 3)
    fault.rig.consumer(slot).send_signal(SIGCONT)


async def clock_step(fault: Injection) -> None:
    gateway, offset = fault.rig.gateways[STEPPABLE], fault.random.choice((-1, 1)) * fault.random.randint(6, 20)
    fault.begin(f"{gateway.name} by {offset:+} s")
    gateway.step_clock(offset)
    if offset > 0:
        await until("the gateway's clock has stepped", lambda: gateway.clock_is_ahead_by(offset))
    await fault.hold(2, 4)
    gateway.step_clock(0)
    await asyncio.sleep(CLOCK_LAG)


class Kind(NamedTuple):
    inject: Callable[[Injection], Awaitable[None]]
    # One that excuses nothing and does not hold up publishing runs beside the others.
    beside: bool = False


KINDS = {
    "gateway-kill": Kind(gateway_kill),
    "gateway-pause": Kind(gateway_pause),
    "power-cut": Kind(power_cut),
    "full-disk": Kind(full_disk),
    ROLLING_RESTART: Kind(rolling_restart),
    REPLACEMENT: Kind(replacement),
    "gateway-loss": Kind(gateway_loss),
    PEER_PARTITION: Kind(peer_partition),
    "broker-kill": Kind(broker_kill),
    "broker-loss": Kind(broker_loss),
    "broker-pause": Kind(broker_pause),
    "broker-restart": Kind(broker_restart),
    "partition": Kind(partition),
    "lasting-partition": Kind(lasting_partition),
    SILENT_PARTITION: Kind(silent_partition),
    "memory-alarm": Kind(memory_alarm),
    "disk-alarm": Kind(disk_alarm),
    "cut-link": Kind(cut_link),
    "black-hole": Kind(black_hole),
    "slow-link": Kind(slow_link),
    "delete-binding": Kind(delete_binding),
    "delete-exchange": Kind(delete_exchange),
    "consumer-kill": Kind(consumer_kill, beside=True),
    "consumer-pause": Kind(consumer_pause, beside=True),
    "clock-step": Kind(clock_step, beside=True),
}
