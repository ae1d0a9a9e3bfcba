"""One private broker and one gateway, shared by all tests."""

import subprocess
from contextlib import contextmanager

import pytest

from support import ROOT, serving, three_free_ports


@contextmanager
def running_broker(folder):
    port = three_free_ports()
    command = [ROOT / "scripts/rabbitmq", "run", folder, str(port)]
    # Leaving the block closes its input, which stops the node.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        assert node.stdout.readline() == "ready\n", "the broker did not start"
        yield f"amqp://guest:guest@127.0.0.1:{port}/%2f"
        (folder / "discard").touch()


@pytest.fixture(scope="session")
def broker_url(tmp_path_factory):
    with running_broker(tmp_path_factory.mktemp("broker", numbered=False)) as url:
        yield url


@pytest.fixture(scope="session")
def gateway(broker_url, tmp_path_factory):
    with serving(broker_url, tmp_path_factory.mktemp("gateway")) as gateway:
        yield gateway
