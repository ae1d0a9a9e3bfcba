"""Each kind of caller gets its reply from each kind of server, with no change on the AMQP side."""

import sys
from secrets import token_hex

import pytest

from support import BARE_ENV, CONSIGN, ROOT, Background, node, run


@pytest.mark.parametrize("server", ["pika", "amqplib", "consign"])
def test_every_caller_gets_its_reply(gateway, broker_url, server):
    queue = f"rpc-{token_hex(4)}"
    assert gateway.request("admin", "PUT", f"/v1/queues/{queue}", "{}")[0] == 201
    env = {"CONSIGN_URL": f"http://{gateway.address}", "CONSIGN_TOKEN": gateway.secrets["admin"]}
    peers = {
        "pika": [sys.executable, ROOT / "tests/python/pika_peer.py"],
        "amqplib": [node(), ROOT / "tests/node/amqp.mjs"],
    }
    servers = {name: [*peer, "serve", broker_url, queue] for name, peer in peers.items()}
    servers["consign"] = [CONSIGN, "work", queue, "--", "tr", "a-z", "A-Z"]
    callers = [
        [*peer, "call", broker_url, queue, style] for peer in peers.values() for style in ("direct", "exclusive")
    ]
    callers.append([CONSIGN, "request", "--timeout", "30s", "--queue", queue])
    with Background(*servers[server], env=BARE_ENV | env):
        for number, caller in enumerate(callers):
            assert run(*caller, f"call {number}", env=env).stdout == f"CALL {number}", caller
