#!/usr/bin/env python3
"""Publishes the rows of the table in schema.sql, and deletes each once the broker has confirmed it.

Usage: DATABASE_URL=postgresql:///shop relay.py
"""

import json
import os
import signal
import sys
import threading
from http.client import HTTPException
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

import psycopg

URL = os.environ.get("CONSIGN_URL", "http://127.0.0.1:8470").rstrip("/")
TOKEN = os.environ.get("CONSIGN_TOKEN")
POLL_EVERY = 0.2  # seconds

# It keeps no position, so a transaction that commits late is not skipped. The lock keeps other relays off the row.
NEXT = "SELECT id, queue, body::text FROM outbox WHERE send_at <= now() ORDER BY send_at LIMIT 1 FOR UPDATE SKIP LOCKED"
POSTPONE = "UPDATE outbox SET send_at = clock_timestamp() + interval '5 seconds', last_error = %s WHERE id = %s"


def publish(queue: str, key: str, body: str) -> str | None:
    """Gives the problem, unless the broker has the message. With the key, trying again is safe after any of them."""
    headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
    if TOKEN:
        headers["Authorization"] = f"Bearer {TOKEN}"
    request = Request(f"{URL}/v1/queues/{quote(queue, safe='')}/messages", body.encode(), headers)
    try:
        with urlopen(request, timeout=30) as response:
            return None if response.status == 201 and json.load(response)["id"] else f"HTTP {response.status}"
    except HTTPError as error:
        return f"HTTP {error.code}: {error.read(1000)!r}"
    except (OSError, HTTPException, ValueError) as error:
        return f"no answer: {error}"


def relay_one(database: psycopg.Connection) -> bool:
    """Gives whether a row was published. One that fails is postponed, so that it holds up no other."""
    with database.transaction():
        if not (row := database.execute(NEXT).fetchone()):
            return False
        key, queue, body = row
        if problem := publish(queue, str(key), body):
            print(f"row {key} is postponed: {problem}", file=sys.stderr)
            database.execute(POSTPONE, (problem, key))
        else:
            database.execute("DELETE FROM outbox WHERE id = %s", (key,))
        return not problem


def main() -> None:
    stopping = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopping.set())
    with psycopg.connect(os.environ.get("DATABASE_URL", ""), autocommit=True) as database:
        while not stopping.is_set():
            if not relay_one(database):
                stopping.wait(POLL_EVERY)


if __name__ == "__main__":
    main()
