"""The outbox relay publishes each committed row once, against a private PostgreSQL."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psycopg
import pytest

from support import BARE_ENV, ROOT, Background, wait_for
from test_examples import Case

EXAMPLE = ROOT / "examples/python-outbox"
INSERT = "INSERT INTO outbox (queue, body) VALUES (%s, %s) RETURNING id"


@pytest.fixture(scope="module")
def database_url():
    programs = max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    # PostgreSQL refuses to run as root.
    user = "nobody" if os.geteuid() == 0 else None
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        options = {"user": user, "cwd": folder, "env": BARE_ENV, "stdout": subprocess.DEVNULL}
        create = ["-D", "data", "--username=app", "--auth=trust", "--encoding=UTF8", "--no-sync"]
        subprocess.run([programs / "initdb", *create], check=True, **options)
        with subprocess.Popen([programs / "postgres", "-D", "data", "-h", "", "-k", folder], **options) as server:
            try:
                is_ready = [programs / "pg_isready", "-h", folder, "-U", "app", "-d", "postgres"]
                wait_for("PostgreSQL", lambda: subprocess.run(is_ready, **options).returncode == 0)
                yield f"host={folder} user=app dbname=postgres"
            finally:
                server.send_signal(signal.SIGINT)


class Outbox(Case):
    def __init__(self, gateway, database_url):
        super().__init__(gateway, EXAMPLE, "relay.py")
        self.env["DATABASE_URL"] = database_url
        self.database = self.enter_context(psycopg.connect(database_url, autocommit=True))
        self.database.execute("DROP TABLE IF EXISTS outbox")
        self.database.execute((EXAMPLE / "schema.sql").read_text())

    def start(self):
        return self.enter_context(Background(sys.executable, EXAMPLE / "relay.py", env=BARE_ENV | self.env))

    def insert(self, body, queue=None):
        return str(self.database.execute(INSERT, (queue or self.queue, body)).fetchone()[0])

    def errors(self):
        return [error for (error,) in self.database.execute("SELECT last_error FROM outbox")]

    def published(self):
        messages = []
        while pulled := self.pull():
            messages += pulled
        return messages


@pytest.fixture
def outbox(gateway, database_url):
    with Outbox(gateway, database_url) as outbox:
        yield outbox


def test_two_relays_publish_what_is_committed_even_late_and_nothing_else(outbox, database_url):
    relays = outbox.start(), outbox.start()
    with ExitStack() as stack:
        late, undone = (stack.enter_context(psycopg.connect(database_url)) for _ in range(2))
        late.execute(INSERT, (outbox.queue, '"Åsa"'))
        undone.execute(INSERT, (outbox.queue, '"undone"'))
        for number in range(100):
            outbox.insert(str(number))
        relays[0].wait_for("the later rows", lambda: not outbox.errors())
        undone.rollback()
    relays[0].wait_for("the late row", lambda: not outbox.errors())
    assert sorted(it["body"] for it in outbox.published()) == sorted(['"Åsa"', *map(str, range(100))])
    for relay in relays:
        relay.signal(signal.SIGTERM)
        assert relay.wait() == 0


def test_a_relay_that_is_killed_before_it_deletes_a_row_makes_no_second_message(outbox):
    key, killed = outbox.insert("{}"), []
    relay = outbox.relay(key, lambda: killed)
    first = outbox.start()
    first.wait_for("the publish", lambda: outbox.counts()[0] == 1)
    first.signal(signal.SIGKILL)
    killed.append(first.wait())
    outbox.start().wait_for("the delete", lambda: not outbox.errors())
    assert len(relay.times) == 2
    assert [it["idempotency_key"] for it in outbox.published()] == [key]


def test_a_refused_row_stays_with_its_error_and_holds_up_no_other(outbox):
    outbox.insert("1", queue="missing")
    outbox.insert("2")
    outbox.start().wait_for("the other row", lambda: len(outbox.errors()) == 1)
    assert "queue-not-found" in outbox.errors()[0]
    assert [it["body"] for it in outbox.published()] == ["2"]
