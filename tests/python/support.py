"""Paths, commands and a small HTTP client."""

import json
import os
import subprocess
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DEPLOY = ROOT / "deploy"
CONSIGN = os.environ.get("CONSIGN", str(ROOT / "target/debug/consign"))
# The caller's own settings and secrets must not reach what is checked.
BARE_ENV = {"PATH": os.environ["PATH"]}


def run(*command, env=None, stdin="", status=0):
    done = subprocess.run(command, env=BARE_ENV | (env or {}), input=stdin, capture_output=True, text=True, timeout=60)
    assert done.returncode == status, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def wait_for(what, condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return found


@dataclass
class Gateway:
    address: str
    secrets: dict[str, str]

    def request(self, token, method, path, body=None, headers=None):
        headers = {"Authorization": f"Bearer {self.secrets[token]}"} | (headers or {})
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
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
