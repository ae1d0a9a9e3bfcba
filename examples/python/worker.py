#!/usr/bin/env python3
"""Works through a queue, one message at a time. SIGTERM or Ctrl-C stops it after the current one.

Usage: worker.py QUEUE
"""

import json
import os
import signal
import sys
import threading
import time
from base64 import b64decode
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

URL = os.environ.get("CONSIGN_URL", "http://127.0.0.1:8470").rstrip("/")
TOKEN = os.environ.get("CONSIGN_TOKEN")
VISIBILITY = int(os.environ.get("VISIBILITY", "30"))  # seconds until a dead worker's message comes again

Json = dict[str, Any]


class BadMessageError(Exception):
    """No further attempt could succeed."""


def handle(key: str, body: bytes) -> None:
    """Your work goes here. Any message can come twice, so record `key` in the same transaction as the effect."""
    try:
        job = json.loads(body)
    except ValueError as error:
        raise BadMessageError("the body is not JSON") from error
    print("started", key, flush=True)
    time.sleep(job.get("seconds", 0))
    if job.get("fail"):
        raise RuntimeError("the job failed")
    print("finished", key, flush=True)


def call(queue: str, verb: str, fields: Json, timeout: float) -> tuple[Json, int]:
    """Gives the gateway's answer, which has `code` if it failed, and the seconds to wait before another try."""
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {TOKEN}"} if TOKEN else {})
    request = Request(f"{URL}/v1/queues/{quote(queue, safe='')}/{verb}", json.dumps(fields).encode(), headers)
    try:
        try:
            response = urlopen(request, timeout=timeout)
        except HTTPError as error:
            response = error
        with response:
            answer = json.load(response)
            if not isinstance(answer, dict) or not answer.keys() & {"messages", "results", "retryable"}:
                raise ValueError(f"HTTP {response.status} is not from the gateway")
            pause = int(response.headers.get("Retry-After", 1))
    except (OSError, HTTPException, ValueError) as error:
        answer, pause = {"code": "no-answer", "detail": str(error), "retryable": True}, 1
    if "code" in answer:
        print(f"{verb}: {answer['code']}: {answer['detail']}", file=sys.stderr)
    return answer, pause


def keep_leased(queue: str, receipt: str, done: threading.Event) -> None:
    """Extends early enough to survive one lost request. If the lease is lost, the work still runs to its end."""
    while not done.wait(VISIBILITY / 4):
        answer, _ = call(queue, "extend", {"receipts": [receipt], "visibility": f"{VISIBILITY}s"}, VISIBILITY / 4)
        if "code" in answer and not answer["retryable"]:
            return


def settle(queue: str, verb: str, receipt: str, **fields: str) -> None:
    """Repeating a settle is safe. So is giving up, or `lease-expired`: the message then comes again."""
    deadline = time.monotonic() + VISIBILITY + 60  # A lease goes on while its gateway restarts.
    while True:
        answer, pause = call(queue, verb, {"receipts": [receipt], **fields}, VISIBILITY / 4)
        if not answer.get("retryable") or time.monotonic() > deadline:
            return
        time.sleep(pause)


def process(queue: str, message: Json) -> None:
    receipt, done = message["receipt"], threading.Event()
    threading.Thread(target=keep_leased, args=(queue, receipt, done), daemon=True).start()
    try:
        key = message.get("idempotency_key") or message.get("message_id")
        if not key:
            raise BadMessageError("it has no key or message_id to tell a repeat by")
        handle(key, b64decode(message["body"]))
        verb, fields = "ack", {}
    except Exception as error:
        print(f"failed: {error!r}", file=sys.stderr)
        verb, fields = "reject" if isinstance(error, BadMessageError) else "nack", {"reason": str(error)[:1024]}
    finally:
        done.set()
    settle(queue, verb, receipt, **fields)


def work(queue: str) -> int:
    stopping = False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    while not stopping:
        # A stop waits for the pull: hanging up could strand a lease that is on its way.
        pull = {"wait": "5s", "visibility": f"{VISIBILITY}s", "body_encoding": "base64"}
        answer, pause = call(queue, "pull", pull, 30)
        if "code" in answer:
            if not answer["retryable"]:
                return 1
            time.sleep(pause)
        for message in answer.get("messages", []):
            if stopping:
                settle(queue, "release", message["receipt"])
            else:
                process(queue, message)
    return 0


if __name__ == "__main__":
    sys.exit(work(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
