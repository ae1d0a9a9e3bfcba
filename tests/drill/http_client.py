"""Publishing and consuming over HTTP."""

import json
from base64 import b64decode, b64encode
from typing import Any

import aiohttp

from . import messages
from .history import ChangeOutcome, Result, Verb, Verdict
from .messages import CONTENT_TYPE, COPY_HEADER, HEADER, NO_ANSWER, Message, Received, Request
from .settings import CLIENT_SECRET, EXCHANGE, url

FAILURES = (aiohttp.ClientError, TimeoutError)


def session(secret: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {secret}"},
        timeout=aiohttp.ClientTimeout(total=messages.PATIENCE),
        connector=aiohttp.TCPConnector(limit=0),
    )


class HttpClient:
    def __init__(self) -> None:
        self._session = session(CLIENT_SECRET)

    async def close(self) -> None:
        await self._session.close()

    async def publish_one(self, gateway: str, request: Request) -> list[Verdict]:
        (message,) = request.messages
        query = _options(message, request)
        headers = {"Content-Type": CONTENT_TYPE, "Consign-Headers": json.dumps(messages.headers(message, request))}
        if message.key:
            headers["Idempotency-Key"] = message.key
        path = f"/v1/queues/{message.queue}/messages"
        if message.routing_key:
            path, query["routing_key"] = f"/v1/exchanges/{EXCHANGE}/messages", message.routing_key
        return await self._publish(url(gateway) + path, request, query, headers, message.body)

    async def publish_batch(self, gateway: str, request: Request) -> list[Verdict]:
        body = json.dumps({"messages": [_batch_item(message, request) for message in request.messages]})
        return await self._publish(url(gateway) + "/v1/publish", request, {}, {}, body.encode())

    async def _publish(
        self, address: str, request: Request, query: dict[str, str], headers: dict[str, str], body: bytes
    ) -> list[Verdict]:
        query["timeout"] = f"{messages.CONFIRM_TIMEOUT}s"
        if request.respond_async:
            headers["Prefer"] = "respond-async"
        try:
            async with self._session.post(address, params=query, headers=headers, data=body) as response:
                answer = await response.json()
        except aiohttp.ClientConnectorError:
            return [Verdict("refused", code="not-connected")] * len(request.messages)
        except FAILURES:
            return [NO_ANSWER] * len(request.messages)
        return [
            messages.verdict(item.get("state", ""), item.get("id", ""), _code(item), item.get("duplicate", False))
            for item in answer.get("results") or [answer] * len(request.messages)
        ]

    async def cancel(self, gateway: str, id: str) -> ChangeOutcome:
        try:
            async with self._session.delete(f"{url(gateway)}/v1/messages/{id}") as response:
                code = _code(await response.json())
        # aiohttp repeats a DELETE whose connection is lost, so even a refused connection may follow a first try.
        except FAILURES:
            return "unknown"
        # A replica that fails while it runs a forwarded cancel is reported as unavailable.
        return "done" if not code else "unknown" if code in ("outcome-unknown", "peer-unavailable") else "refused"

    async def pull(self, gateway: str, queue: str, max_per_group: int | None) -> list[Received]:
        body = {"max": messages.PULL_MAX, "wait": f"{messages.PULL_WAIT}s", "visibility": f"{messages.VISIBILITY}s"}
        runs = {"max_per_group": max_per_group} if max_per_group else {}
        answer = await self._consume(gateway, queue, "pull", body | runs)
        return [_received(item) for item in answer.get("messages", [])]

    async def settle(self, gateway: str, queue: str, verb: Verb, receipts: list[str]) -> list[Result]:
        body: dict[str, object] = {"receipts": receipts}
        if verb == "extend":
            body["visibility"] = f"{messages.VISIBILITY}s"
        if verb == "nack":
            body["delay"] = f"{messages.NACK_DELAY_MS}ms"
        answer = await self._consume(gateway, queue, verb, body)
        return [messages.result(_code(item)) for item in answer.get("results") or [answer] * len(receipts)]

    async def _consume(self, gateway: str, queue: str, action: str, body: object) -> dict[str, Any]:
        try:
            async with self._session.post(f"{url(gateway)}/v1/queues/{queue}/{action}", json=body) as response:
                return dict(await response.json())
        except FAILURES:
            return {"code": NO_ANSWER.code}


def _code(item: dict[str, Any]) -> str:
    return str(item.get("error", item).get("code", ""))


def _options(message: Message, request: Request) -> dict[str, str]:
    options = {"message_id": str(message.serial), "correlation_id": str(request.attempt)}
    options |= {"group": message.group} if message.group else {}
    return options | ({"delay": f"{message.delay_ms}ms"} if message.delay_ms else {})


def _batch_item(message: Message, request: Request) -> dict[str, object]:
    routed = {"exchange": EXCHANGE, "routing_key": message.routing_key}
    return {
        **(routed if message.routing_key else {"queue": message.queue}),
        **_options(message, request),
        "body": b64encode(message.body).decode(),
        "body_encoding": "base64",
        "content_type": CONTENT_TYPE,
        "headers": messages.headers(message, request),
        "idempotency_key": message.key or None,
    }


def _received(item: dict[str, Any]) -> Received:
    body = b64decode(item["body"]) if item["body_encoding"] == "base64" else item["body"].encode()
    serial, copy = item["headers"].get(HEADER), item["headers"].get(COPY_HEADER, "")
    digest = messages.digest(body, serial, item.get("content_type", ""), item.get("idempotency_key", ""))
    id, message_id, correlation_id, group = (item.get(it, "") for it in ("id", "message_id", "correlation_id", "group"))
    return Received(item["receipt"], id, *messages.identity(message_id, correlation_id, serial, copy), digest, group)
