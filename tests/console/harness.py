"""Gateways for the console to look at, and a browser's page on one."""

import json
import re
import ssl
import subprocess
import time
from contextlib import contextmanager
from http.client import HTTPSConnection
from secrets import token_hex
from urllib.parse import quote, urlencode

from support import BARE_ENV, CONSIGN, Gateway, wait_for

# Each token's secret is its name.
TOKENS = {
    "admin": "admin = true",
    "monitor": "monitor = true",
    "reader": 'grants = [{ queue = "shared-*", allow = ["inspect"] }]',
    "team": 'grants = [{ queue = "*", allow = ["inspect"] }, { queue = "own-*", allow = ["manage", "publish"] }]',
}

# Spares most tests the sign-in form: it moves the token from the address to where the console keeps it.
SIGN_IN = """if (location.search.startsWith("?as=")) {
    sessionStorage.setItem("consign-token /console", location.search.slice(4));
    history.replaceState(null, "", location.pathname + location.hash);
}"""


def unique(name):
    return f"{name}-{token_hex(4)}"


class Api(Gateway):
    """What the services and the broker would do while the operator watches."""

    scheme = "http"

    def call(self, method, path, body=None, headers=None):
        status, text = self.request("admin", method, path, body and json.dumps(body), headers)
        assert status < 300, text
        return json.loads(text)

    def on_queue(self, queue, method, rest="", body=None):
        return self.call(method, f"/v1/queues/{quote(queue, safe='')}{rest}", body)

    def new_queue(self, name="queue", **settings):
        """It is classic, because the broker makes those much faster."""
        return self.on_queue(unique(name), "PUT", body={"type": "classic"} | settings)["name"]

    def publish(self, *messages, headers=None):
        return [it["id"] for it in self.call("POST", "/v1/publish", {"messages": messages}, headers)["results"]]

    def pull(self, queue, count=1):
        pulled = []

        def has_all():
            pulled.extend(self.on_queue(queue, "POST", "/pull", {"max": count - len(pulled), "wait": "1s"})["messages"])
            return len(pulled) == count

        wait_for("the messages", has_all)
        return pulled

    def settle(self, queue, verb, count=1, **more):
        self.on_queue(queue, "POST", f"/{verb}", {"receipts": [it["receipt"] for it in self.pull(queue, count)]} | more)

    def has(self, queue, **counts):
        wait_for(f"{queue} to have {counts}", lambda: counts.items() <= self.on_queue(queue, "GET").items())

    def bury(self, queue, *messages, reason="no such customer"):
        before = self.on_queue(queue, "GET")["dead"]
        ids = self.publish(*({"queue": queue} | it for it in messages))
        self.settle(queue, "reject", len(ids), reason=reason)
        self.has(queue, dead=before + len(ids))
        return ids

    def becomes(self, state, *ids):
        wait_for(state, lambda: all(self.call("GET", f"/v1/messages/{it}")["state"] == state for it in ids))

    def park(self, *messages):
        """Sends them to a new exchange with no bindings. Gives its name and their ids."""
        exchange = unique("exchange")
        self.call("PUT", f"/v1/exchanges/{exchange}", {"type": "fanout"})
        ids = self.publish(*({"exchange": exchange} | it for it in messages), headers={"Prefer": "respond-async"})
        self.becomes("parked", *ids)
        return exchange, ids


class SecureApi(Api):
    scheme = "https"

    def connect(self):
        return HTTPSConnection(self.address, timeout=30, context=ssl._create_unverified_context())


@contextmanager
def serving(folder, broker_url, toml="", port=0, tokens=TOKENS, broker="default", client=Api):
    """Gives a gateway's API and its process."""
    folder.mkdir(exist_ok=True)
    config, log = folder / "consign.toml", folder / "log"
    entries = "".join(f'[[tokens]]\nname = "{name}"\nsecrets = ["{name}"]\n{rest}\n' for name, rest in tokens.items())
    config.write_text(f"""
        listen = "127.0.0.1:{port}"
        journal.dir = "{folder}/journal"
        publish.max_attempts = 1
        brokers.{broker}.urls = ["{broker_url}"]
        {toml}
        {entries}""")
    with log.open("w") as output:
        process = subprocess.Popen([CONSIGN, "serve", "--config", config], env=BARE_ENV, stderr=output)
    try:
        found = wait_for(
            "its address", lambda: re.search(r"listening.*(127\.0\.0\.1:\d+)", log.read_text()) or process.poll()
        )
        assert process.poll() is None, log.read_text()
        api = client(found[1], {name: name for name in TOKENS})
        wait_for("its links", lambda: api.request("admin", "GET", f"/readyz?broker={broker}")[0] == 200)
        yield api, process
    finally:
        process.kill()
        process.wait()


class Console:
    """A page that notes every error, policy violation and request."""

    def __init__(self, page):
        self.page, self.main = page, page.get_by_role("main")
        self.health = page.locator("#health")
        self.rows = self.main.locator(".card:not(.reasons, .places) tbody tr:not(.details)")
        self.scope = page.get_by_role("dialog").locator("dt, dd")
        self.faults, self.requests, self.unanswered, self.origin = [], [], set(), ""
        # The browser logs each request that fails. These are the failures that the test provokes.
        self.provoked = set()
        page.clock.install()
        page.add_init_script("{ let seed = 8470; Math.random = () => (seed = seed * 48271 % 2147483647) / 2147483647 }")
        page.add_init_script("addEventListener('securitypolicyviolation', (it) => console.error(it.violatedDirective))")
        page.add_init_script(SIGN_IN)
        page.on("console", lambda it: it.type in ("error", "warning") and self.faults.append(it.text))
        page.on("pageerror", lambda it: self.faults.append(str(it)))
        page.on("dialog", lambda it: (self.faults.append(f"a script opened {it.message}"), it.dismiss()))
        page.on("request", lambda it: (self.requests.append(it.url), self.unanswered.add(it)))
        for end in ("requestfinished", "requestfailed"):
            page.on(end, lambda it: self.unanswered.discard(it))

    def open(self, api, view="", token="admin", **query):
        self.origin = f"{api.scheme}://{api.address}"
        self.page.goto(f"{self.origin}/console{f'?as={token}' if token else ''}#/{view}?{urlencode(query)}")
        if token:
            self.page.locator("#sign-out").wait_for()

    def leave(self):
        """Stops the page's polling, and forgets its token and the test's routes."""
        self.page.unroute_all(behavior="ignoreErrors")
        if self.page.url != "about:blank":
            self.page.evaluate("sessionStorage.clear()")
            self.page.goto("about:blank")

    def reset(self):
        for notes in self.faults, self.requests, self.unanswered, self.provoked:
            notes.clear()
        self.page.clock.set_system_time(time.time())
        self.page.set_viewport_size({"width": 1280, "height": 720})

    def visit(self, view, **query):
        self.page.goto(f"{self.origin}/console#/{view}?{urlencode(query)}")

    def another_tab(self, **options):
        return Console(self.page.context.browser.new_page(**options))

    def find(self, text):
        self.field("Id or words").fill(text)
        self.button("Find").click()

    def asked(self, part):
        """How many requests had this in their address."""
        return sum(part in it for it in self.requests)

    def sign_in(self, token):
        self.provoked.add("401")
        self.page.get_by_label("Token").fill(token)
        self.page.keyboard.press("Enter")

    def go(self, view):
        self.page.get_by_role("navigation", name="Views").get_by_role("link", name=view).click()

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def link(self, name):
        return self.main.get_by_role("link", name=name, exact=True)

    def field(self, label):
        return self.main.get_by_label(label, exact=True)

    def card(self, title):
        return self.main.get_by_role("region", name=title, exact=True)

    def answer(self, question, answer):
        dialog = self.page.get_by_role("dialog", name=question, exact=True)
        dialog.get_by_role("button", name=answer, exact=True).click()

    def says(self, *texts):
        """It looks often, where `expect` would back off for up to a second."""
        has_all = "(texts) => texts.every((it) => document.querySelector('main')?.textContent.includes(it))"
        try:
            wait_for(f"the page to say {texts}", lambda: self.page.evaluate(has_all, texts), 20)
        except AssertionError as error:
            error.add_note(self.main.inner_text())
            raise

    def poll_until(self, what, condition):
        """Moves the page's clock on between its polls, but not during one, which would time out."""
        wait_for(what, lambda: condition() or self.page.clock.run_for(0 if self.unanswered else 1000))

    def figure(self, plot, line):
        return self.card(plot).locator(".legend > div", has_text=line).locator("dd").inner_text()

    def check(self):
        def is_provoked(fault):
            return fault.startswith("Failed to load resource") and any(it in fault for it in self.provoked)

        assert [it for it in self.faults if not is_provoked(it)] == [], self.faults
        assert [it for it in self.requests if not it.startswith(f"{self.origin}/")] == []
