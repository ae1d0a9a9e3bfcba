"""Publishing and consuming over gRPC."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from grpc import StatusCode, aio

from . import messages, stubs
from .history import Result, Verb, Verdict
from .messages import CONTENT_TYPE, COPY_HEADER, HEADER, NO_ANSWER, Message, Received, Request
from .network import ADDRESSES, API_PORT, GATEWAYS
from .settings import CLIENT_SECRET, EXCHANGE

METADATA = (("authorization", f"Bearer {CLIENT_SECRET}"),)
CALL: dict[str, Any] = {"metadata": METADATA, "timeout": messages.PATIENCE}
OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 500),
)
CONFIRM_TIMEOUT = timedelta(seconds=messages.CONFIRM_TIMEOUT)
VISIBILITY = timedelta(seconds=messages.VISIBILITY)
SUBSCRIPTION_SECONDS = 8


class Failure(NamedTuple):
    """A failed call. The code is empty unless the gateway itself answered."""

    code: str
    facts: dict[str, str]
    response: bytes | None

    def item_codes(self, length: int) -> list[str]:
        """Each item's error code, or "" if it took effect."""
        lists = {key.removeprefix("items."): runs for key, runs in self.facts.items() if key.startswith("items.")}
        codes = ["" if lists else self.code or NO_ANSWER.code] * length
        for code, runs in lists.items():
            for first, _, last in (run.partition("-") for run in runs.split(",")):
                for position in range(int(first), int(last or first) + 1):
                    codes[position] = code
        return codes


class GrpcClient:
    def __init__(self) -> None:
        self._publish = stubs.load("consign.v1.publish_pb2")
        self._consume = stubs.load("consign.v1.consume_pb2")
        self._status = stubs.load("rich_status_pb2")
        self._channels = {name: aio.insecure_channel(f"{ADDRESSES[name]}:{API_PORT}", OPTIONS) for name in GATEWAYS}
        publisher = stubs.load("consign.v1.publish_pb2_grpc").PublishServiceStub
        consumer = stubs.load("consign.v1.consume_pb2_grpc").ConsumeServiceStub
        self._publishers = {name: publisher(channel) for name, channel in self._channels.items()}
        self._consumers = {name: consumer(channel) for name, channel in self._channels.items()}

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()

    async def publish_one(self, gateway: str, request: Request) -> list[Verdict]:
        (message,) = request.messages
        call = self._publish.PublishRequest(message=_fields(message, request), **_manner(request))
        try:
            answer = await self._publishers[gateway].Publish(call, **CALL)
        except aio.AioRpcError as error:
            code, facts, _ = self._failure(error)
            return [messages.verdict(facts.get("state", ""), facts.get("id", ""), code) if code else NO_ANSWER]
        return [messages.verdict(answer.state, answer.id, "", answer.duplicate)]

    async def publish_batch(self, gateway: str, request: Request) -> list[Verdict]:
        batch = [_fields(message, request) for message in request.messages]
        call = self._publish.PublishBatchRequest(messages=batch, **_manner(request))
        try:
            answer = await self._publishers[gateway].PublishBatch(call, **CALL)
        except aio.AioRpcError as error:
            failure = self._failure(error)
            if not failure.code:
                return [NO_ANSWER] * len(batch)
            if failure.response is None:
                success = "pending" if request.respond_async else "confirmed"
                return [messages.verdict("" if code else success, "", code) for code in failure.item_codes(len(batch))]
            answer = self._publish.PublishBatchResponse.FromString(failure.response)
        return [_verdict(item) for item in answer.results]

    async def publish_stream(self, gateway: str, request: Request) -> list[Verdict]:
        calls = [
            self._publish.PublishStreamRequest(sequence=n, message=_fields(message, request), **_manner(request))
            for n, message in enumerate(request.messages)
        ]
        verdicts = [NO_ANSWER] * len(calls)
        try:
            async for answer in self._publishers[gateway].PublishStream(iter(calls), **CALL):
                verdicts[answer.sequence] = _verdict(answer)
        except aio.AioRpcError as error:
            # At its own deadline grpcio drops the verdicts that are unread, and still shows the gateway's trailers.
            if error.code() == StatusCode.UNAVAILABLE and (code := self._failure(error).code) == "shutting-down":
                return [Verdict("refused", code=code) if each is NO_ANSWER else each for each in verdicts]
        return verdicts

    async def pull(self, gateway: str, queue: str, max_per_group: int | None) -> list[Received]:
        wait = timedelta(seconds=messages.PULL_WAIT)
        call = self._consume.PullRequest(queue=queue, max=messages.PULL_MAX, wait=wait, visibility=VISIBILITY)
        call.max_per_group = max_per_group or 0
        try:
            return [_received(item) for item in (await self._consumers[gateway].Pull(call, **CALL)).messages]
        except aio.AioRpcError:
            return []

    async def subscribe(self, gateway: str, queue: str) -> AsyncIterator[list[Received]]:
        call = self._consume.SubscribeRequest(queue=queue, max_outstanding=messages.PULL_MAX, visibility=VISIBILITY)
        stream = self._consumers[gateway].Subscribe(call, metadata=METADATA, timeout=SUBSCRIPTION_SECONDS)
        with suppress(aio.AioRpcError):
            async for answer in stream:
                yield [_received(item) for item in answer.messages]

    async def settle(self, gateway: str, queue: str, verb: Verb, receipts: list[str]) -> list[Result]:
        extra = {
            "extend": {"visibility": VISIBILITY},
            "nack": {"delay": timedelta(milliseconds=messages.NACK_DELAY_MS)},
        }
        call = getattr(self._consume, f"{verb.title()}Request")(queue=queue, receipts=receipts, **extra.get(verb, {}))
        try:
            answer = await getattr(self._consumers[gateway], verb.title())(call, **CALL)
        except aio.AioRpcError as error:
            return [messages.result(code) for code in self._failure(error).item_codes(len(receipts))]
        return [messages.result(item.error.code) for item in answer.results]

    def _failure(self, error: aio.AioRpcError) -> Failure:
        trailer = (error.trailing_metadata() or aio.Metadata()).get("grpc-status-details-bin")
        if not trailer:
            return Failure("", {}, None)
        first, *rest = self._status.Status.FromString(trailer).details
        info = self._status.ErrorInfo.FromString(first.value)
        return Failure(info.reason, dict(info.metadata), rest[0].value if rest else None)


def _manner(request: Request) -> dict[str, object]:
    return {"timeout": CONFIRM_TIMEOUT, "respond_async": request.respond_async}


def _fields(message: Message, request: Request) -> dict[str, object]:
    routed = {"exchange": EXCHANGE, "routing_key": message.routing_key}
    return {
        **(routed if message.routing_key else {"queue": message.queue}),
        "body": message.body,
        "content_type": CONTENT_TYPE,
        "headers": {
            name: {"int_value" if isinstance(value, int) else "string_value": value}
            for name, value in messages.headers(message, request).items()
        },
        "message_id": str(message.serial),
        "correlation_id": str(request.attempt),
        "idempotency_key": message.key,
        "group": message.group,
        "delay": timedelta(milliseconds=message.delay_ms) if message.delay_ms else None,
    }


def _verdict(item: Any) -> Verdict:
    return messages.verdict(item.state, item.id, item.error.code, item.duplicate)


def _received(item: Any) -> Received:
    serial, copy = item.headers[HEADER].int_value, item.headers[COPY_HEADER].string_value
    identity = messages.identity(item.message_id, item.correlation_id, serial, copy)
    digest = messages.digest(item.body, serial, item.content_type, item.idempotency_key)
    return Received(item.receipt, item.id, *identity, digest, item.group)
