"""Compares what each listener heard with what was broadcast."""

from collections import defaultdict
from collections.abc import Iterator

from .history import Announced, Heard


def _spans(heard: list[Heard]) -> Iterator[list[Heard]]:
    """What one listener heard from each start or notice to the next. The first of each is that start or notice."""
    by_gateway: defaultdict[str, list[list[Heard]]] = defaultdict(list)
    for event in heard:
        if event.serial is None:
            by_gateway[event.gateway].append([])
        by_gateway[event.gateway][-1].append(event)
    for spans in by_gateway.values():
        yield from spans


def wrong_broadcasts(announced: list[Announced], heard: list[Heard]) -> Iterator[str]:
    """A listener must not hear one twice. Nor may it miss one, and hear a later one with no notice in between."""
    confirmed = {it.serial: it for it in announced}
    for start, *messages in _spans(heard):
        serials = [it.serial for it in messages if it.serial is not None]
        seen = set(serials)
        if len(seen) < len(serials):
            yield f"the listener at {start.gateway} heard a broadcast twice"
        # One is published only after the answer to the one before.
        for serial in range(min(seen, default=0), max(seen, default=0)):
            if serial not in seen and serial in confirmed and confirmed[serial].start > start.at:
                yield f"the listener at {start.gateway} missed broadcast {serial}, and was not told"
