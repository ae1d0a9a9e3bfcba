"""Paths, commands and a small HTTP client."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from http.client import HTTPConnection
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryFile

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CONSIGN = os.environ.get("CONSIGN", str(ROOT / "target/debug/consign"))
# The caller's own settings and secrets must not reach what is checked.
BARE_ENV = {"PATH": os.environ["PATH"]}


def run(*command, env=None, stdin="", status=0):
    done = subprocess.run(command, env=BARE_ENV | (env or {}), input=stdin, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


@cache
def node():
    """The Node.js that has the packages of package.json."""
    return subprocess.check_output([ROOT / "scripts/lint-js", "install"], text=True).strip()


def wait_for(what, condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return found


def three_free_ports():
    """The first of them. They are below the ephemeral range, so no outgoing connection takes one meanwhile."""
    for first in random.sample(range(10000, 15000), 100):
        with ExitStack() as held:
            try:
                for port in range(first, first + 3):
                    held.enter_context(socket.create_server(("127.0.0.1", port)))
            except OSError:
                continue
            return first
    raise AssertionError("found no free ports")


class Background:
    """A command in a process group of its own, as a terminal would run it. Leaving the block kills the group."""

    def __init__(self, *command, env, cwd=None):
        self.files = TemporaryFile(), TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            # A test run that was itself started in the background would pass on an ignored SIGINT.
            ["env", "--default-signal=INT", *command],
            env=env,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=self.files[0],
            stderr=self.files[1],
            start_new_session=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, _kind, error, _trace):
        if error:
            error.add_note(f"{self.process.args} printed:\n{self.stdout}{self.stderr}")
        with suppress(ProcessLookupError):
            self.signal(signal.SIGKILL)
        self.process.wait()
        for file in self.files:
            file.close()

    @property
    def stdout(self):
        return os.pread(self.files[0].fileno(), 1 << 24, 0).decode(errors="replace")

    @property
    def stderr(self):
        return os.pread(self.files[1].fileno(), 1 << 24, 0).decode(errors="replace")

    def signal(self, number):
        os.killpg(self.process.pid, number)

    def wait(self):
        return self.process.wait(60)

    def wait_for(self, what, condition, seconds=60):
        """Fails as soon as the command has ended without it."""

        def met():
            ended = self.process.poll() is not None
            found = condition()
            assert found or not ended, f"it exited with {self.process.returncode} before {what}"
            return found

        return wait_for(what, met, seconds)


@dataclass
class Gateway:
    address: str
    secrets: dict[str, str]

    def connect(self):
        return HTTPConnection(self.address, timeout=30)

    def request(self, token, method, path, body=None, headers=None):
        headers = {"Authorization": f"Bearer {self.secrets[token]}"} | (headers or {})
        with closing(self.connect()) as connection:
            connection.request(method, path, body, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body, headers=None):
        status, text = self.request("app", "POST", path, body, headers)
        assert status in (200, 201), text
        return json.loads(text)

    def pass_through(self, body, headers):
        """Publishes a message, and gives it as a consumer gets it."""
        queue = "/v1/queues/orders"
        published = self.post(f"{queue}/messages", body, headers)
        [message] = self.post(f"{queue}/pull", json.dumps({"wait": "20s"}))["messages"]
        self.post(f"{queue}/ack", json.dumps({"receipts": [message["receipt"]]}))
        assert message["id"] == published["id"]
        return message


@contextmanager
def serving(broker_url, folder, **variables):
    """A gateway on the Compose deployment's config."""
    secrets = {name: token_hex(32) for name in ("app", "admin", "monitor")}
    env = BARE_ENV | variables
    env |= {
        "CONSIGN__LISTEN": "127.0.0.1:0",
        "CONSIGN__JOURNAL__DIR": str(folder / "journal"),
        "CONSIGN__BROKERS__DEFAULT__URLS": broker_url,
    }
    env |= {f"CONSIGN__TOKENS__{n}__SECRETS": f'["{secret}"]' for n, secret in enumerate(secrets.values())}
    command, log = [CONSIGN, "serve", "--config", DEPLOY / "compose/config/consign.toml"], folder / "log"

    def listening():
        assert process.poll() is None, log.read_text()
        return re.search(r'"listening".*"address":"([^"]+)"', log.read_text())

    with log.open("w") as output, subprocess.Popen(command, env=env, stderr=output) as process:
        try:
            gateway = Gateway(wait_for("the gateway's address", listening)[1], secrets)
            wait_for("the broker's links", lambda: gateway.request("admin", "GET", "/readyz?broker=default")[0] == 200)
            yield gateway
            process.terminate()
            assert process.wait(40) == 0, log.read_text()
        finally:
            process.kill()
