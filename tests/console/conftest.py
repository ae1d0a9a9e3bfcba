"""One broker, one gateway and one tab of Chromium for all tests. Each test loads the console afresh."""

import os
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from harness import Console, serving, unique
from python.conftest import broker_url  # noqa: F401
from support import ROOT

expect.set_options(timeout=20_000)


@pytest.fixture(scope="session")
def api(broker_url, tmp_path_factory):  # noqa: F811
    toml = '[[queues]]\nname = "tracked"\ntrack = "1s"'
    with serving(tmp_path_factory.mktemp("gateway"), broker_url, toml) as (api, _):
        yield api


@pytest.fixture
def vhost_url(broker_url, tmp_path_factory):  # noqa: F811
    """A new vhost, for a gateway that must not share the catalog of the others."""
    name = unique("vhost")
    vhost, everything = f'<<"{name}">>', ", ".join(['<<".*">>'] * 3)
    script = f"""rabbit_vhost:add({vhost}, <<"test">>),
        rabbit_auth_backend_internal:set_permissions(<<"guest">>, {vhost}, {everything}, <<"test">>)"""
    subprocess.run([ROOT / "scripts/rabbitmq", "eval", tmp_path_factory.getbasetemp() / "broker", script], check=True)
    return broker_url.replace("%2f", name)


@pytest.fixture
def alarm(broker_url, tmp_path_factory):  # noqa: F811
    """Raises or ends a memory alarm. The broker tells only a connection that publishes."""

    def switch(is_on):
        call = f"vm_memory_monitor:set_vm_memory_high_watermark({'0.000001' if is_on else '0.6'})"
        subprocess.run([ROOT / "scripts/rabbitmq", "eval", tmp_path_factory.getbasetemp() / "broker", call], check=True)

    yield switch
    switch(False)


@pytest.fixture(scope="session")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture(scope="session")
def tab(browser):
    """A new tab for each test would take longer than most of the tests."""
    with browser.new_page() as page:
        yield Console(page)


@pytest.fixture
def console(tab):
    """The test fails if the page logs an error, breaks its policy, or asks another origin for anything."""
    tab.reset()
    yield tab
    tab.leave()
    tab.check()
