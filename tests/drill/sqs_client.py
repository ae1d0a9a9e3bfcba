"""Publishing and consuming over the JSON protocol of SQS."""

import hmac
import json
from base64 import b64decode, b64encode
from datetime import UTC, datetime
from hashlib import sha256
from typing import Any, NamedTuple

import aiohttp

from . import messages
from .history import Result, Verb, Verdict
from .http_client import FAILURES
from .messages import COPY_HEADER, HEADER, NO_ANSWER, Message, Received, Request
from .settings import CLIENT, CLIENT_SECRET, url

MAX_ENTRIES = 10
VERBS = ("ack", "nack", "extend")
BODY_ENCODING = "Consign.BodyEncoding"
NOT_CONNECTED = "not-connected"
UNAVAILABLE = "ServiceUnavailable"
EXPIRED = "InvalidParameterValue"
# `outcome-unknown` comes as InternalError.
UNCERTAIN = (NO_ANSWER.code, "InternalError", "MessagePending")


class Answer(NamedTuple):
    code: str  # Of an error for the whole request.
    body: dict[str, Any]
    state: str = ""

    def entries(self, length: int) -> list[dict[str, Any]]:
        """A batch's results, in the order of the request. A failed one has a `Code`."""
        if self.code:
            return [{"Code": self.code}] * length
        by_id = {entry["Id"]: entry for entry in self.body["Successful"] + self.body["Failed"]}
        return [by_id[str(index)] for index in range(length)]


class SqsClient:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            timeout=aiohttp.ClientTimeout(total=messages.PATIENCE), connector=aiohttp.TCPConnector(limit=0)
        )

    async def close(self) -> None:
        await self._session.close()

    async def publish_one(self, gateway: str, request: Request) -> list[Verdict]:
        (message,) = request.messages
        answer = await self._call(gateway, message.queue, "SendMessage", _fields(message, request))
        return [_verdict({"Code": answer.code} if answer.code else answer.body, answer.state)]

    async def publish_batch(self, gateway: str, request: Request) -> list[Verdict]:
        (queue,) = {message.queue for message in request.messages}
        batch = [_fields(message, request) for message in request.messages]
        answer = await self._call(gateway, queue, "SendMessageBatch", _batch(batch))
        # If every entry fails, the request gets the error of just one. Another's outcome may be unknown.
        if answer.code == UNAVAILABLE and len(batch) > 1:
            return [Verdict("unknown", code=answer.code)] * len(batch)
        return [_verdict(entry, answer.state) for entry in answer.entries(len(batch))]

    async def pull(self, gateway: str, queue: str, max_per_group: int | None) -> list[Received]:
        """SQS has no `max_per_group`: a run can fill the answer."""
        fields = {
            "MaxNumberOfMessages": MAX_ENTRIES,
            "WaitTimeSeconds": messages.PULL_WAIT,
            "VisibilityTimeout": messages.VISIBILITY,
            "MessageAttributeNames": [HEADER, COPY_HEADER],
            "MessageSystemAttributeNames": ["MessageGroupId"],
        }
        answer = await self._call(gateway, queue, "ReceiveMessage", fields)
        return [_received(item) for item in answer.body.get("Messages", [])]

    async def settle(self, gateway: str, queue: str, verb: Verb, receipts: list[str]) -> list[Result]:
        action = "DeleteMessageBatch" if verb == "ack" else "ChangeMessageVisibilityBatch"
        extra = {"ack": {}, "nack": {"VisibilityTimeout": 0}, "extend": {"VisibilityTimeout": messages.VISIBILITY}}
        # A whole handle outlasts its lease, so its success would not show that the lease was extended or ended.
        handles = receipts if verb == "ack" else [receipt.partition("~")[0] for receipt in receipts]
        batch = _batch([{"ReceiptHandle": handle, **extra[verb]} for handle in handles])
        answer = await self._call(gateway, queue, action, batch)
        results: dict[str, Result] = {"": "unproven" if verb == "ack" else "ok", EXPIRED: "gone"}
        return [results.get(entry.get("Code", ""), "unknown") for entry in answer.entries(len(receipts))]

    async def _call(self, gateway: str, queue: str, action: str, fields: dict[str, Any]) -> Answer:
        address = url(gateway)
        body = json.dumps({"QueueUrl": f"{address}/000000000000/{queue}", **fields}).encode()
        headers = _signed(address.removeprefix("http://"), action, body)
        try:
            async with self._session.post(f"{address}/", headers=headers, data=body) as response:
                answer = await response.json(content_type="application/x-amz-json-1.0")
        except aiohttp.ClientConnectorError:
            return Answer(NOT_CONNECTED, {})
        except FAILURES:
            return Answer(NO_ANSWER.code, {})
        code = "" if response.ok else response.headers["x-amzn-query-error"].partition(";")[0]
        return Answer(code, answer, response.headers.get("consign-state", ""))


def _signed(host: str, action: str, body: bytes) -> dict[str, str]:
    """The headers of a POST to `/`, with signature version 4."""
    now = f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}"
    # The signature takes them in the order of their names.
    headers = {
        "content-type": "application/x-amz-json-1.0",
        "host": host,
        "x-amz-date": now,
        "x-amz-target": f"AmazonSQS.{action}",
    }
    names, scope = ";".join(headers), f"{now[:8]}/us-east-1/sqs/aws4_request"
    lines = "".join(f"{name}:{value}\n" for name, value in headers.items())
    request = f"POST\n/\n\n{lines}\n{names}\n{sha256(body).hexdigest()}"
    mac = f"AWS4{CLIENT_SECRET}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{sha256(request.encode()).hexdigest()}"):
        mac = hmac.digest(mac, part.encode(), "sha256")
    signature = f"AWS4-HMAC-SHA256 Credential={CLIENT}/{scope}, SignedHeaders={names}, Signature={mac.hex()}"
    return headers | {"authorization": signature}


def _batch(entries: list[dict[str, Any]]) -> dict[str, Any]:
    return {"Entries": [{"Id": str(index), **entry} for index, entry in enumerate(entries)]}


def _fields(message: Message, request: Request) -> dict[str, Any]:
    attributes = {**messages.headers(message, request), BODY_ENCODING: "base64"}
    fields = {
        "MessageBody": b64encode(message.body).decode(),
        "MessageAttributes": {
            name: {"DataType": "Number" if isinstance(value, int) else "String", "StringValue": str(value)}
            for name, value in attributes.items()
        },
        "DelaySeconds": message.delay_ms // 1000,
        "MessageGroupId": message.group,
        "MessageDeduplicationId": message.key,
    }
    return {name: value for name, value in fields.items() if value}


def _verdict(entry: dict[str, Any], state: str) -> Verdict:
    """In a batch, `state` is pending if any entry is."""
    if code := entry.get("Code"):
        return Verdict("unknown" if code in UNCERTAIN else "refused", code=code)
    return messages.verdict(state, entry["MessageId"], "")


def _received(item: dict[str, Any]) -> Received:
    attributes = {name: it["StringValue"] for name, it in item.get("MessageAttributes", {}).items()}
    body = b64decode(item["Body"]) if attributes.get(BODY_ENCODING) == "base64" else item["Body"].encode()
    serial, copy = attributes.get(HEADER, ""), messages.Copy.parse(attributes.get(COPY_HEADER, ""))
    digest = messages.digest(body, int(serial) if serial.isdecimal() else None, copy.content_type, copy.key)
    group = item.get("Attributes", {}).get("MessageGroupId", "")
    return Received(item["ReceiptHandle"], item["MessageId"], serial, copy.attempt, digest, group)
