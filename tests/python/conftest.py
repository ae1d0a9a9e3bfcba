"""One private broker and one gateway, shared by all tests."""

import random
import re
import socket
import subprocess
from contextlib import ExitStack
from secrets import token_hex

import pytest

from support import BARE_ENV, CONSIGN, DEPLOY, ROOT, Gateway, wait_for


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


@pytest.fixture(scope="session")
def broker_url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("broker"), three_free_ports()
    command = [ROOT / "scripts/rabbitmq", "run", folder, str(port)]
    # Leaving the block closes its input, which stops the node.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        assert node.stdout.readline() == "ready\n", "the broker did not start"
        yield f"amqp://guest:guest@127.0.0.1:{port}/%2f"
        (folder / "discard").touch()


@pytest.fixture(scope="session")
def gateway(broker_url, tmp_path_factory):
    """It runs on the Compose deployment's config."""
    folder = tmp_path_factory.mktemp("gateway")
    secrets = {name: token_hex(32) for name in ("app", "admin", "monitor")}
    env = BARE_ENV | {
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
