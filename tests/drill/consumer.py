"""A consumer process: `python -m drill.consumer HISTORY NUMBER SLOT SEED`. It runs until it is killed."""

import asyncio
import sys
from collections import defaultdict
from itertools import count
from pathlib import Path
from random import Random
from time import monotonic

from . import sqs_client
from .dead_letters import until_consumers_may_pull
from .grpc_client import GrpcClient
from .history import Delivery, Recorder, Result, Seen, Settled, Settling, Verb
from .http_client import HttpClient
from .messages import VISIBILITY, Consuming, Received
from .network import GATEWAYS
from .settings import ORDERED, QUEUES, WORK

# How often each thing is done with a lease. "extend" holds it for a while and then acks; None lets it expire.
TREATMENTS: dict[Verb | None, float] = {"ack": 94, "extend": 2.5, "nack": 1.5, "release": 1.5, "reject": 1, None: 0.2}
SETTLE_TRIES = 3
MAX_SETTLING = 400
MAX_HEARTBEATS = 5


class Consumer:
    def __init__(self, history: Path, number: int, seed: int, tasks: asyncio.TaskGroup) -> None:
        self._recorder = Recorder(history, f"consumer-{number}")
        self._random = Random(f"{seed} consumer {number}")
        self._leases = count(number * 10**9)
        self._grpc = GrpcClient()
        self._clients: dict[str, Consuming] = {"http": HttpClient(), "grpc": self._grpc, "sqs": sqs_client.SqsClient()}
        self._tasks = tasks
        self._room = asyncio.Semaphore(MAX_SETTLING)

    async def pull(self, queue: str, pause: float) -> None:
        while True:
            protocol, gateway = self._random.choice(list(self._clients)), self._random.choice(GATEWAYS)
            asked = monotonic()
            max_per_group = self._random.choice((1, 4)) if queue == ORDERED else None
            received = await self._clients[protocol].pull(gateway, queue, max_per_group)
            await self._take(received, asked + VISIBILITY, gateway, f"{protocol} pull", queue)
            many = sqs_client.MAX_ENTRIES if protocol == "sqs" else 50
            await asyncio.sleep(pause if len(received) < many else 0)

    async def pull_dead_letters(self, queue: str) -> None:
        await until_consumers_may_pull(queue)
        await self.pull(f"{queue}.dlq", pause=3)

    async def subscribe(self, queue: str) -> None:
        while True:
            gateway, asked = self._random.choice(GATEWAYS), monotonic()
            async for received in self._grpc.subscribe(gateway, queue):
                await self._take(received, asked + VISIBILITY, gateway, "grpc subscribe", queue)
            await asyncio.sleep(0.5)

    async def _take(self, received: list[Received], until: float, gateway: str, via: str, queue: str) -> None:
        if not received:
            return
        # A pull from an ordered queue is forwarded to its owner, which the receipts name.
        gateway = received[0].receipt.partition("~")[0].partition(".")[2]
        seen = [
            Seen(next(self._leases), _number(item.message_id), _number(item.correlation_id), item.digest, item.id)
            for item in received
        ]
        self._recorder.record(Delivery(monotonic(), until, gateway, via, queue, seen))
        by_verb: defaultdict[Verb | None, dict[int, str]] = defaultdict(dict)
        treatments = self._random.choices(list(TREATMENTS), list(TREATMENTS.values()), k=len(seen))
        of_run: dict[str, Verb | None] = {}
        for each, item, treatment in zip(seen, received, treatments, strict=True):
            # Failing one message of a run would end the leases on the rest, so all are treated alike.
            verb = of_run.setdefault(item.group or item.receipt, treatment)
            by_verb["ack" if queue.endswith(".dlq") else verb][each.lease] = item.receipt
        for verb, receipts in by_verb.items():
            if verb:
                await self._room.acquire()
                task = self._tasks.create_task(self._work(gateway, queue, verb, receipts))
                task.add_done_callback(lambda _: self._room.release())

    async def _work(self, holder: str, queue: str, verb: Verb, receipts: dict[int, str]) -> None:
        await asyncio.sleep(self._random.uniform(0, 0.1))
        await self._settle(holder, queue, verb, receipts)
        if verb == "extend":
            # A long job would hold up its group, and is not persisted there.
            for _ in range(0 if queue == ORDERED else self._random.randint(0, MAX_HEARTBEATS)):
                await asyncio.sleep(VISIBILITY / 3)
                await self._settle(holder, queue, verb, receipts)
            await asyncio.sleep(self._random.uniform(0.5, VISIBILITY - 1))
            await self._settle(holder, queue, "ack", receipts)

    async def _settle(self, holder: str, queue: str, verb: Verb, receipts: dict[int, str]) -> None:
        start, gateway = monotonic(), self._random.choice((holder, *GATEWAYS))
        self._recorder.record(Settling(start, verb, list(receipts)))
        results: dict[int, Result] = dict.fromkeys(receipts, "unknown")
        remaining = list(receipts)
        suits_sqs = verb in sqs_client.VERBS and len(receipts) <= sqs_client.MAX_ENTRIES
        for tries in range(SETTLE_TRIES):
            if tries:
                await asyncio.sleep(0.3)
                gateway = self._random.choice(GATEWAYS)
            protocol = self._random.choice([name for name in self._clients if name != "sqs" or suits_sqs])
            answers = await self._clients[protocol].settle(
                gateway, queue, verb, [receipts[lease] for lease in remaining]
            )
            for lease, answer in zip(remaining, answers, strict=True):
                # After an unanswered try, "gone" may mean that it took effect and the holder then restarted.
                results[lease] = "unknown" if tries and answer in ("gone", "unproven") else answer
            remaining = [lease for lease, answer in zip(remaining, answers, strict=True) if answer == "unknown"]
            if not remaining:
                break
        forwarded, until = gateway != holder, start + VISIBILITY
        self._recorder.record(
            Settled(monotonic(), verb, forwarded, list(results), list(results.values()), until, protocol)
        )


def _number(text: str) -> int:
    return int(text) if text.isdecimal() else -1


async def main(history: Path, number: int, slot: int, seed: int) -> None:
    async with asyncio.TaskGroup() as tasks:
        consumer = Consumer(history, number, seed, tasks)
        for queue in (*QUEUES, ORDERED):
            tasks.create_task(consumer.pull(queue, pause=0.15 if queue == ORDERED else 0.4))
            tasks.create_task(consumer.pull_dead_letters(queue))
        tasks.create_task(consumer.subscribe(WORK) if slot == 0 else consumer.pull(WORK, pause=1))
        if slot == 1:
            tasks.create_task(consumer.subscribe(ORDERED))
        print("ready", flush=True)


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1]), *map(int, sys.argv[2:])))
