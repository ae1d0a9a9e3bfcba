#!/usr/bin/env python3
"""Works through a queue, several messages at a time. SIGTERM or Ctrl-C stops it after the current ones.

Usage: subscribe.py QUEUE
"""

import asyncio
import json
import os
import signal
import sys
import time
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

import grpc
from consign.v1 import consume_pb2 as pb
from consign.v1.consume_pb2_grpc import ConsumeServiceStub

URL = urlsplit(os.environ.get("CONSIGN_URL", "http://127.0.0.1:8470"))
TOKEN = os.environ.get("CONSIGN_TOKEN")
METADATA = [("authorization", f"Bearer {TOKEN}")] if TOKEN else []
VISIBILITY = int(os.environ.get("VISIBILITY", "30"))  # seconds until a dead worker's message comes again
LEASE = timedelta(seconds=VISIBILITY)
AT_ONCE = 4
TRANSIENT = {"CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "UNKNOWN"}


class BadMessageError(Exception):
    """No further attempt could succeed."""


async def handle(key: str, body: bytes) -> None:
    """Your work goes here. Any message can come twice, so record `key` in the same transaction as the effect.

    Do not block the event loop, because the leases are extended on it. `asyncio.to_thread` runs blocking code.
    """
    try:
        job = json.loads(body)
    except ValueError as error:
        raise BadMessageError("the body is not JSON") from error
    print("started", key, flush=True)
    await asyncio.sleep(job.get("seconds", 0))
    if job.get("fail"):
        raise RuntimeError("the job failed")
    print("finished", key, flush=True)


def is_transient(error: grpc.aio.AioRpcError) -> bool:
    print(f"{error.code().name}: {error.details()}", file=sys.stderr)
    return error.code().name in TRANSIENT


async def call(method: Any, request: object) -> bool:
    """Says whether it took effect. Repeating a settle is safe. So is giving up: the message then comes again."""
    deadline = time.monotonic() + VISIBILITY + 60  # A lease goes on while its gateway restarts.
    while True:
        try:
            await method(request, metadata=METADATA, timeout=VISIBILITY / 4)
            return True
        except grpc.aio.AioRpcError as error:
            if not is_transient(error) or time.monotonic() > deadline:
                return False
        await asyncio.sleep(1)


async def keep_leased(stub: ConsumeServiceStub, queue: str, receipts: list[str]) -> None:
    """If the lease is lost, the work still runs to its end."""
    await asyncio.sleep(VISIBILITY / 4)
    while await call(stub.Extend, pb.ExtendRequest(queue=queue, receipts=receipts, visibility=LEASE)):
        await asyncio.sleep(VISIBILITY / 4)


async def process(stub: ConsumeServiceStub, queue: str, message: pb.LeasedMessage) -> None:
    receipts = [message.receipt]
    extending = asyncio.create_task(keep_leased(stub, queue, receipts))
    try:
        try:
            if not (key := message.idempotency_key or message.message_id):
                raise BadMessageError("it has no key or message_id to tell a repeat by")
            await handle(key, message.body)
        finally:
            extending.cancel()
    except BadMessageError as error:
        print(f"failed: {error!r}", file=sys.stderr)
        await call(stub.Reject, pb.RejectRequest(queue=queue, receipts=receipts, reason=repr(error)[:1024]))
    except Exception as error:
        print(f"failed: {error!r}", file=sys.stderr)
        await call(stub.Nack, pb.NackRequest(queue=queue, receipts=receipts, reason=repr(error)[:1024]))
    else:
        await call(stub.Ack, pb.AckRequest(queue=queue, receipts=receipts))


async def subscribe(stub: ConsumeServiceStub, queue: str, working: set[asyncio.Task[None]]) -> None:
    """Returns only if trying again cannot help. Leases outlive the stream, so work goes on while it is reopened."""
    request = pb.SubscribeRequest(queue=queue, max_outstanding=AT_ONCE, visibility=LEASE)
    while True:
        try:
            async for response in stub.Subscribe(request, metadata=METADATA):
                for message in response.messages:
                    task = asyncio.create_task(process(stub, queue, message))
                    working.add(task)
                    task.add_done_callback(working.discard)
        except grpc.aio.AioRpcError as error:
            if not is_transient(error):
                return
        await asyncio.sleep(1)


def connect() -> grpc.aio.Channel:
    options = [
        ("grpc.max_receive_message_length", 32 << 20),
        ("grpc.max_reconnect_backoff_ms", 5000),
        # Without pings, a dead connection looks like an empty queue.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.http2.max_pings_without_data", 0),
    ]
    if URL.scheme == "https":
        return grpc.aio.secure_channel(URL.netloc, grpc.ssl_channel_credentials(), options)
    return grpc.aio.insecure_channel(URL.netloc, options)


async def work(queue: str) -> int:
    working: set[asyncio.Task[None]] = set()
    async with connect() as channel:
        stub = ConsumeServiceStub(channel)  # type: ignore[no-untyped-call]
        reading = asyncio.create_task(subscribe(stub, queue, working))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, reading.cancel)
        await asyncio.wait([reading])
        await asyncio.gather(*working)
    if reading.cancelled():
        return 0
    reading.result()
    return 1


if __name__ == "__main__":
    sys.exit(asyncio.run(work(sys.argv[1])) if len(sys.argv) == 2 else __doc__)
