"""How long each gateway takes to give each service again after a fault."""

from collections.abc import Iterable, Iterator, Sequence
from math import inf
from time import monotonic

from .history import Fault
from .system import DrillError, within

PUBLISHES, PULLS, ORDERED_PULLS, CHANGES = SERVICES = ("publishes", "pulls", "ordered pulls", "catalog changes")
LONGEST_RECOVERY = 30
SILENT_PARTITION = "silent-partition"
# When packets are dropped, RabbitMQ keeps a lost node's consumers, and so its locks and windows, for up to 1.25 times
# its default `net_ticktime`. No client can take them sooner, so the services that need a lock get this much more.
NOTICING_SILENCE = 75
# With no fault in place, the drill gives up on a service that takes this long.
LONGEST_WAIT = 90


class Successes:
    """The probes that succeeded since the latest fault began to be timed."""

    def __init__(self) -> None:
        # Some probes run only while one that began after this is wanted.
        self.wanted_since = 0.0
        self._spans: dict[str, dict[str, list[tuple[float, float]]]] = {}

    def expect(self, service: str, gateways: Iterable[str]) -> None:
        self._spans[service] = {gateway: [] for gateway in gateways}

    def add(self, service: str, gateway: str, start: float, end: float) -> None:
        self._spans[service][gateway].append((start, end))

    def clear(self) -> None:
        for service, gateways in self._spans.items():
            self.expect(service, gateways)

    def seconds(self, service: str, gateway: str, since: float) -> float:
        """From then to the first success of a probe that began after it. Infinite if there is none yet."""
        return min((end - since for start, end in self._spans[service][gateway] if start >= since), default=inf)

    def missing(self, since: float, services: Sequence[str] = SERVICES) -> list[str]:
        """What has not succeeded since then."""
        return [
            f"{service} at {gateway}"
            for service in services
            for gateway in self._spans.get(service, ())
            if self.seconds(service, gateway, since) == inf
        ]

    def want_from_now(self) -> float:
        self.wanted_since = monotonic()
        return self.wanted_since

    async def wait_for(self, services: Sequence[str], seconds: float) -> bool:
        """Whether every gateway gives them within that time, to probes that began when they were wanted or later."""

        async def resumed() -> bool:
            return not self.missing(self.wanted_since, services)

        return await within(seconds, resumed)

    async def demand(self, services: Sequence[str]) -> None:
        if not await self.wait_for(services, LONGEST_WAIT):
            missing = self.missing(self.wanted_since, services)
            raise DrillError(f"waited {LONGEST_WAIT} s in vain for {', '.join(missing)}")

    def longest(self, moments: list[float]) -> dict[str, dict[str, float]]:
        """For each service and gateway, the longest wait that began at one of these moments."""
        return {
            service: {gateway: max(self.seconds(service, gateway, since) for since in moments) for gateway in gateways}
            for service, gateways in self._spans.items()
            if moments and gateways
        }


def described(seconds: float) -> str:
    return "never" if seconds == inf else f"{seconds:.1f} s"


def late_recoveries(faults: list[Fault]) -> Iterator[str]:
    for fault in faults:
        for service, times in fault.resumed.items():
            waits_for_broker = fault.kind == SILENT_PARTITION and service in (ORDERED_PULLS, CHANGES)
            limit = LONGEST_RECOVERY + (NOTICING_SILENCE if waits_for_broker else 0)
            if late := [f"{name} ({described(it)})" for name, it in times.items() if it > limit]:
                cause = f"{fault.kind} {fault.target}".strip()
                yield f"{service} took over {limit} s to resume after {cause}, at {', '.join(late)}"
