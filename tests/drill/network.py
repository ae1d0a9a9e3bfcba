"""A namespace for each host, routed through the drill's own, where the clients run and the link faults are made."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

from .system import run

BROKERS = ("r1", "r2", "r3")
GATEWAYS = ("a", "b", "c")
ADDRESSES = {host: f"10.77.{subnet}.2" for subnet, host in enumerate(BROKERS + GATEWAYS, 1)}
AMQP_PORT = 5672
API_PORT = 8470

CUT = "meta l4proto tcp reject with tcp reset"
BLACK_HOLE = "drop"
SLOW = "limit rate over 16 kbytes/second burst 64 kbytes drop"

_tables = count()


def inside(host: str) -> list[str]:
    """The start of a command on that host. It yields to the clients, whose delays would distort what they record."""
    return ["nice", "-n5", "nsenter", f"--net=/run/netns/{host}"]


async def build() -> None:
    await run("ip", "link", "set", "lo", "up")
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
    for host, address in ADDRESSES.items():
        router = address.removesuffix("2") + "1"
        here = f"""netns add {host}
            link add to-{host} type veth peer name eth0 netns {host}
            address add {router}/24 dev to-{host}
            link set to-{host} up
        """
        there = f"""link set lo up
            address add {address}/24 dev eth0
            link set eth0 up
            route add 10.77.0.0/16 via {router}
        """
        await run("ip", "-batch", "-", stdin=here.rstrip() + "\n")
        await run(*inside(host), "ip", "-batch", "-", stdin=there.rstrip() + "\n")


@asynccontextmanager
async def impaired(host: str, others: Iterable[str], action: str) -> AsyncIterator[None]:
    """Applies an nftables action to the packets between a host and some others, in both directions."""
    table, near = f"fault{next(_tables)}", ADDRESSES[host]
    far = ", ".join(ADDRESSES[other] for other in others if other != host)
    rules = f"""table ip {table} {{
        chain links {{
            type filter hook forward priority 0
            ip saddr {near} ip daddr {{ {far} }} {action}
            ip daddr {near} ip saddr {{ {far} }} {action}
        }}
    }}
    """
    await run("nft", "-f", "-", stdin=rules)
    try:
        yield
    finally:
        await run("nft", "delete", "table", "ip", table)


async def broker_in_use(gateway: str) -> str | None:
    """The node at the end of the connection on which the gateway is sending most, which is the one that publishes."""
    before = await _bytes_sent(gateway)
    await asyncio.sleep(0.5)
    for (_, address), _ in (await _bytes_sent(gateway) - before).most_common(1):
        return next(host for host in BROKERS if ADDRESSES[host] == address)
    return None


async def broker_with_most_connections() -> str | None:
    addresses = Counter([address for gateway in GATEWAYS for _, address in await _bytes_sent(gateway)])
    return max(BROKERS, key=lambda host: addresses[ADDRESSES[host]]) if addresses else None


async def _bytes_sent(gateway: str) -> Counter[tuple[str, str]]:
    sockets = await run(*inside(gateway), "ss", "-HOtni", "state", "established", f"dport = :{AMQP_PORT}")
    found = re.findall(rf":(\d+) +([\d.]+):{AMQP_PORT}\b.* bytes_sent:(\d+)", sockets)
    return Counter({(port, address): int(sent) for port, address, sent in found})
