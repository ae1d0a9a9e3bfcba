"""What is published and received, whatever the protocol."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from .history import Result, Verb, Verdict

CONFIRM_TIMEOUT = 3
# A client gives up on an answer after this long.
PATIENCE = 6
PULL_WAIT = 1
PULL_MAX = 200
VISIBILITY = 5
NACK_DELAY_MS = 300
CONTENT_TYPE = "application/x-drill"
HEADER = "Drill-Serial"
COPY_HEADER = "Drill-Copy"

NO_ANSWER = Verdict("unknown", code="no-answer")


def key_of(serial: int) -> str:
    return f"key-{serial}"


def digest(body: bytes, header: object, content_type: str, key: str) -> int:
    return zlib.crc32(body, zlib.crc32(f"{header!r} {content_type} {key}".encode()))


@dataclass(frozen=True, slots=True)
class Message:
    serial: int
    queue: str
    routing_key: str  # If set, it goes through the exchange.
    body: bytes
    key: str
    delay_ms: int
    group: str = ""
    content_type: str = CONTENT_TYPE  # Empty if it is sent over SQS.

    @property
    def digest(self) -> int:
        return digest(self.body, self.serial, self.content_type, self.key)


class Request(NamedTuple):
    messages: Sequence[Message]
    attempt: int
    respond_async: bool


class Received(NamedTuple):
    receipt: str
    id: str
    message_id: str
    correlation_id: str
    digest: int
    group: str


class Copy(NamedTuple):
    """The properties that SQS cannot send or show, as every message has them in a header."""

    attempt: str = ""
    content_type: str = ""
    key: str = ""

    @classmethod
    def parse(cls, header: str) -> "Copy":
        return cls(*header.split(",", 2))


def headers(message: Message, request: Request) -> dict[str, int | str]:
    copy = Copy(str(request.attempt), message.content_type, message.key)
    return {HEADER: message.serial, COPY_HEADER: ",".join(copy)}


def identity(message_id: str, correlation_id: str, serial: object, copy_header: str) -> tuple[str, str]:
    """A message's serial and attempt. They come from its headers only if it was sent over SQS."""
    copy = Copy.parse(copy_header)
    return (message_id, correlation_id) if copy.content_type else (str(serial), copy.attempt)


class Consuming(Protocol):
    async def pull(self, gateway: str, queue: str, max_per_group: int | None) -> list[Received]: ...

    async def settle(self, gateway: str, queue: str, verb: Verb, receipts: list[str]) -> list[Result]: ...


def verdict(state: str, id: str, code: str, duplicate: bool = False) -> Verdict:
    """Who keeps a message, by the rules of the API."""
    code = code or ("duplicate" if duplicate else "")
    if code == "outcome-unknown":
        return Verdict("unknown", code=code)
    if state in ("pending", "parked") or code == "confirm-timeout":
        return Verdict("pending", id, code)
    if state in ("confirmed", "overdue", "consumed", "dead"):
        return Verdict("confirmed", id, code)
    return Verdict("refused", code=code)


def result(code: str) -> Result:
    return "ok" if not code else "gone" if code == "lease-expired" else "unknown"
