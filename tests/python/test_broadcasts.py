"""Stock clients listen through a proxy that closes idle connections."""

import select
import socket
import threading
from contextlib import suppress
from secrets import token_hex

import pytest

from support import BARE_ENV, ROOT, Background, node

IDLE_SECONDS = 3


@pytest.fixture
def proxy(gateway):
    host, port = gateway.address.split(":")

    def relay(client):
        with suppress(OSError), client, socket.create_connection((host, int(port))) as server:
            while ready := select.select([client, server], [], [], IDLE_SECONDS)[0]:
                if not (data := ready[0].recv(65536)):
                    break
                (server if ready[0] is client else client).sendall(data)

    def accept():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[listener.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)


def test_heartbeats_keep_a_listener_open_and_one_that_is_cut_off_is_told(gateway, proxy):
    path, secret = f"/v1/exchanges/news-{token_hex(4)}", gateway.secrets["admin"]
    assert gateway.request("admin", "PUT", path, '{"broadcast": true}')[0] == 201
    url, env = f"http://{proxy}{path}/events?heartbeat=", BARE_ENV | {"CONSIGN_TOKEN": secret}
    event_source = node(), ROOT / "tests/node/listen.mjs"
    with (
        Background("curl", "-sN", "-H", f"Authorization: Bearer {secret}", f"{url}1s", env=env) as curl,
        Background(*event_source, f"{url}1s", env=env) as kept,
    ):
        curl.wait_for("its start", lambda: "listening" in curl.stdout)
        kept.wait_for("its start", lambda: "open" in kept.stdout)
        with Background(*event_source, f"{url}1h", env=env) as cut:
            cut.wait_for("the notice", lambda: cut.stdout.startswith("open\nopen\nmissed: reconnected\n"))
        assert gateway.request("admin", "POST", f"{path}/messages", "two\nlines")[0] == 201
        kept.wait_for("the message", lambda: kept.stdout == "open\ntwo\nlines\n")
        curl.wait_for("the message", lambda: r'"body":"two\nlines"' in curl.stdout)
