"""The system's Firefox, driven over WebDriver BiDi. Playwright needs a build of its own, which it would download."""

import asyncio
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count

import aiohttp

from support import BARE_ENV, Background, wait_for

# It must not look for updates or a network. The gateway has a numeric address.
PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
}
ENTER = "\ue007"


class Firefox:
    """One tab. `faults` has the errors and warnings that its pages logged."""

    def __init__(self, run, socket):
        self.run, self.socket, self.ids, self.faults = run, socket, count(), []
        self.call("session.new", capabilities={})
        self.call("session.subscribe", events=["log.entryAdded"])
        self.context = self.call("browsingContext.create", type="tab")["context"]

    def call(self, method, **params):
        self.run(self.socket.send_json({"id": next(self.ids), "method": method, "params": params}))
        while (answer := self.run(self.socket.receive_json(timeout=60)))["type"] == "event":
            if answer["params"]["level"] in ("error", "warn"):
                self.faults.append(answer["params"]["text"])
        assert answer["type"] == "success", answer
        return answer["result"]

    def open(self, url):
        self.call("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def evaluate(self, expression):
        answer = self.call(
            "script.evaluate", expression=expression, target={"context": self.context}, awaitPromise=True
        )
        assert answer["type"] == "success", answer
        return answer["result"].get("value")

    def says(self, text):
        wait_for(text, lambda: text in self.evaluate("document.body.innerText"), 20)

    def perform(self, kind, actions):
        self.call(
            "input.performActions", context=self.context, actions=[{"type": kind, "id": kind, "actions": actions}]
        )

    def click(self, selector, text="", times=1):
        """Clicks the first element that has this text, once there is one."""
        centre = f"""{{
            const all = [...document.querySelectorAll({json.dumps(selector)})];
            const found = all.find((it) => !it.disabled && it.textContent.includes({json.dumps(text)}));
            found?.scrollIntoView({{ block: "center" }});
            const box = found?.getBoundingClientRect();
            box && `${{Math.round(box.x + box.width / 2)}} ${{Math.round(box.y + box.height / 2)}}`;
        }}"""
        x, y = map(int, wait_for(f"{selector} {text}", lambda: self.evaluate(centre), 20).split())
        press = [{"type": it, "button": 0} for it in ("pointerDown", "pointerUp")]
        self.perform("pointer", [{"type": "pointerMove", "x": x, "y": y}, *press * times])

    def type(self, name, text):
        self.click(f"[name={name}]")
        self.perform("key", [{"type": it, "value": key} for key in text for it in ("keyDown", "keyUp")])


@contextmanager
def running(profile):
    program = os.environ.get("FIREFOX") or shutil.which("firefox-esr") or shutil.which("firefox")
    assert program, "install firefox-esr, or set FIREFOX to its path"
    (profile / "user.js").write_text(
        "".join(f'user_pref("{it}", {json.dumps(on)});\n' for it, on in PREFERENCES.items())
    )
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]

    async def new_session():
        return aiohttp.ClientSession()

    with Background(*command, env=BARE_ENV | {"HOME": str(profile)}) as process, in_thread() as run:
        address = process.wait_for("its address", lambda: re.search(r"listening on (ws://\S+)\n", process.stderr))[1]
        session = run(new_session())
        try:
            yield Firefox(run, run(session.ws_connect(f"{address}/session")))
        finally:
            run(session.close())


@contextmanager
def in_thread():
    """Gives a function that runs an awaitable. Playwright has this thread's event loop, so it takes another thread."""

    async def awaited(awaitable):
        return await awaitable

    with ThreadPoolExecutor(1) as thread, closing(asyncio.new_event_loop()) as loop:
        yield lambda awaitable: thread.submit(loop.run_until_complete, awaited(awaitable)).result()
