"""The publishers: a steady mix of requests, and probes that time the recovery of publishing."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import count
from math import ceil
from random import Random
from time import monotonic

from .grpc_client import GrpcClient
from .history import ACCEPTED, Cancel, GaveUp, Problem, Publish, Recorder, Sent, Verdict
from .http_client import HttpClient
from .messages import Message, Request, key_of
from .network import GATEWAYS
from .recovery import PUBLISHES, Successes
from .settings import BOUND_KEY, ORDERED, QUEUES, ROUTED, TRACKED, UNBOUND_KEY, WORK
from .sqs_client import MAX_ENTRIES, UNAVAILABLE, SqsClient

Send = Callable[[str, Request], Awaitable[list[Verdict]]]

MAX_REQUESTS = 256
RETRY_SECONDS = 30
PROBE_EVERY = 0.2
RETRYABLE = ("not-connected", "shutting-down", "peer-unavailable", "journal-full", "overloaded", "broker-refused")
SQS_WAYS = ("sqs send", "sqs batch")
MISROUTED = ("unroutable", "exchange-not-found")
# Above the numbers of a client's ordinary attempts.
REPEAT_ATTEMPT = 1000
# Each group has one publisher, which sends up to this many messages in a request.
LONGEST_RUN = 6
GROUP_PAUSE = 2.5
RATE_FOR_A_GROUP = 10
MAX_GROUPS = 40
# The broker times a message's first wait, of 8 s. A cancel ends within that, so a stepped clock cannot make it late.
SCHEDULE_AHEAD_MS = 10_000
CANCEL_WITHIN = 1.5
SCHEDULE_EVERY = 0.25


def _for_sqs(request: Request) -> Request:
    """Cuts it down to what SQS has: one queue, no empty body, delays in whole seconds, and keys only with groups."""
    messages = [
        replace(
            message,
            queue=request.messages[0].queue,
            routing_key="",
            body=message.body or b"\0",
            key=message.key if message.group else "",
            delay_ms=ceil(message.delay_ms / 1000) * 1000,
            content_type="",
        )
        for message in request.messages
    ]
    return Request(messages, request.attempt, False)


class Load:
    def __init__(self, recorder: Recorder, successes: Successes, seed: int, rate: float) -> None:
        self.accepted = 0
        self.last_due = 0.0  # Of the messages that it may have cancelled.
        self.answers: Counter[tuple[str, str]] = Counter()  # To messages with no key, by gateway and outcome or code.
        self._successes = successes
        successes.expect(PUBLISHES, GATEWAYS)
        self._recorder, self._rate = recorder, rate
        self._random, self._choices = Random(f"{seed} load"), Random(f"{seed} retries")
        self._groups = range(min(int(rate / RATE_FOR_A_GROUP) + 1, MAX_GROUPS))
        self._seed = seed
        self._serials = count()
        self._http, self._grpc, self._sqs = HttpClient(), GrpcClient(), SqsClient()
        self._ways: dict[str, tuple[Send, int]] = {
            "http publish": (self._http.publish_one, 1),
            "grpc publish": (self._grpc.publish_one, 1),
            "http batch": (self._http.publish_batch, 150),
            "grpc batch": (self._grpc.publish_batch, 80),
            "grpc stream": (self._grpc.publish_stream, 12),
            "sqs send": (self._sqs.publish_one, 1),
            "sqs batch": (self._sqs.publish_batch, MAX_ENTRIES),
        }
        self._stopping = False
        self._odd_codes: set[str] = set()

    async def run(self) -> None:
        """Publishes until `stop`, and then waits for the requests in progress."""
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._tasks.create_task(self._probe())
                self._tasks.create_task(self._schedule())
                for number in self._groups:
                    self._tasks.create_task(self._publish_group(f"group-{number}"))
                await self._publish()
        finally:
            await self._http.close()
            await self._grpc.close()
            await self._sqs.close()

    def stop(self) -> None:
        self._stopping = True

    async def _publish(self) -> None:
        room, due, random = asyncio.Semaphore(MAX_REQUESTS), monotonic(), self._random
        while not self._stopping:
            via = random.choice(list(self._ways))
            keyed, respond_async = random.random() < 0.5, random.random() < 0.25
            size = random.randint(1, self._ways[via][1])
            request = Request([self._message(keyed, respond_async) for _ in range(size)], 1, respond_async)
            if via in SQS_WAYS:
                request = _for_sqs(request)
            await room.acquire()
            job = self._job(via, random.choice(GATEWAYS), request)
            self._tasks.create_task(job).add_done_callback(lambda _: room.release())
            due = max(due + size / self._rate, monotonic() - 1)
            await asyncio.sleep(due - monotonic())

    async def _publish_group(self, group: str) -> None:
        """Publishes in bursts. Each request follows the answer to the last at once, through any gateway."""
        random = Random(f"{self._seed} {group}")
        while not self._stopping:
            via, keyed = random.choice(list(self._ways)), random.random() < 0.5
            serials = [next(self._serials) for _ in range(random.randint(1, min(self._ways[via][1], LONGEST_RUN)))]
            run = [Message(it, ORDERED, "", random.randbytes(40), key_of(it) * keyed, 0, group) for it in serials]
            send = self._retry if keyed else self._send
            gateway, request = random.choice(GATEWAYS), Request(run, 1, random.random() < 0.4)
            if via in SQS_WAYS:
                request = _for_sqs(request)
            await send(via, gateway, request)
            # Only here does SQS have keys, so only here can it repeat a request for no need.
            if via in SQS_WAYS and keyed and random.random() < 0.25:
                await self._send(via, self._other(gateway), request._replace(attempt=REPEAT_ATTEMPT))
            if random.random() < 0.5:
                await asyncio.sleep(random.uniform(0, 2 * GROUP_PAUSE))

    async def _schedule(self) -> None:
        """Schedules messages, and cancels most of them through any gateway."""
        random = Random(f"{self._seed} cancels")

        async def schedule_and_cancel(message: Message) -> None:
            start, request = monotonic(), Request([message], 1, random.random() < 0.3)
            (verdict,) = await self._send("http publish", random.choice(GATEWAYS), request)
            self.last_due = monotonic() + SCHEDULE_AHEAD_MS / 1000
            await asyncio.sleep(random.choice((0, random.uniform(0, CANCEL_WITHIN))))
            if verdict.id and monotonic() < start + CANCEL_WITHIN:
                at, gateway = monotonic(), random.choice(GATEWAYS)
                self._recorder.record(Cancel(at, gateway, message.serial, await self._http.cancel(gateway, verdict.id)))

        while not self._stopping:
            message = Message(next(self._serials), random.choice((WORK, TRACKED)), "", b"later", "", SCHEDULE_AHEAD_MS)
            self._tasks.create_task(schedule_and_cancel(message))
            await asyncio.sleep(SCHEDULE_EVERY)

    def _message(self, keyed: bool, respond_async: bool) -> Message:
        random, serial = self._random, next(self._serials)
        queue = random.choices((WORK, ROUTED, TRACKED), (6, 3, 1))[0]
        routing_key, delay = "", 0
        if queue == ROUTED:
            routing_key = UNBOUND_KEY if not respond_async and random.random() < 0.05 else BOUND_KEY
        elif random.random() < 0.03:
            delay = random.randint(100, 2000)
        size = random.randint(15_000, 70_000) if random.random() < 0.001 else random.randint(0, 400)
        return Message(serial, queue, routing_key, random.randbytes(size), key_of(serial) if keyed else "", delay)

    async def _job(self, via: str, gateway: str, request: Request) -> None:
        """Sends a request. One with keys is retried elsewhere as needed, and sometimes repeated for no need."""
        if not request.messages[0].key:
            await self._send(via, gateway, request)
            return
        repeat, dice = request._replace(attempt=REPEAT_ATTEMPT), self._choices.random()
        if dice < 0.1:
            await asyncio.gather(self._retry(via, gateway, request), self._send(via, self._other(gateway), repeat))
            return
        await self._retry(via, gateway, request)
        if dice < 0.25:
            await asyncio.sleep(self._choices.uniform(0, 4))
            await self._send(via, self._other(gateway), repeat)

    async def _retry(self, via: str, gateway: str, request: Request) -> None:
        start = monotonic()
        while True:
            verdicts = await self._send(via, gateway, request)
            remaining = [
                message
                for message, verdict in zip(request.messages, verdicts, strict=True)
                if verdict.outcome not in ACCEPTED and verdict.code not in MISROUTED
            ]
            if not remaining:
                return
            if monotonic() > start + RETRY_SECONDS:
                self._recorder.record(GaveUp(start, monotonic(), [message.serial for message in remaining]))
                return
            await asyncio.sleep(min(0.1 * 2**request.attempt, 2))
            gateway, request = self._other(gateway), Request(remaining, request.attempt + 1, request.respond_async)

    def _other(self, gateway: str) -> str:
        return self._choices.choice([name for name in GATEWAYS if name != gateway])

    async def _probe(self) -> None:
        async def probe(gateway: str) -> None:
            batch = [
                Message(next(self._serials), queue, BOUND_KEY if queue == ROUTED else "", b"probe", "", 0)
                for queue in QUEUES
            ]
            start = monotonic()
            verdicts = await self._send("http batch", gateway, Request(batch, 1, False))
            if all(verdict.outcome == "confirmed" for verdict in verdicts):
                self._successes.add(PUBLISHES, gateway, start, monotonic())

        while not self._stopping:
            for gateway in GATEWAYS:
                self._tasks.create_task(probe(gateway))
            await asyncio.sleep(PROBE_EVERY)

    async def _send(self, via: str, gateway: str, request: Request) -> list[Verdict]:
        start = monotonic()
        verdicts = await self._ways[via][0](gateway, request)
        items = [
            Sent(message.serial, message.queue, message.digest, message.delay_ms > 0, *verdict, message.group)
            for message, verdict in zip(request.messages, verdicts, strict=True)
        ]
        keyed = bool(request.messages[0].key)
        self._recorder.record(Publish(start, monotonic(), gateway, via, request.attempt, keyed, items))
        for outcome, _, code in verdicts:
            self.accepted += outcome in ACCEPTED and request.attempt != REPEAT_ATTEMPT
            self.answers[gateway, code if outcome == "refused" else outcome] += not keyed
            if (
                outcome == "refused"
                and code not in (*RETRYABLE, UNAVAILABLE, *MISROUTED)
                and code not in self._odd_codes
            ):
                self._odd_codes.add(code)
                self._recorder.record(Problem(f"gateway {gateway} refused a valid {via} with {code!r}"))
        return verdicts
