"""Signing in, grants, and what a message can do to the page."""

from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from playwright.sync_api import Error, expect

from harness import serving, unique
from support import ROOT

MARKUP = """<img id=planted src=/x onerror=alert(1)>"'><script>alert(2)</script>&amp;"""


def test_the_files_need_no_token_and_nothing_beside_them_is_open(api):
    files = {f"/console/{it.name}": it for it in (ROOT / "src/console/assets").iterdir()}
    files["/console"] = files.pop("/console/index.html")
    del files["/console/types.js"], files["/console/policy-fields.d.ts"]
    for path, file in files.items():
        with urlopen(f"http://{api.address}{path}") as answer:
            assert answer.read() == file.read_bytes(), f"{path} is not as built"
            assert answer.headers["Content-Security-Policy"].startswith("default-src 'none';")
            assert answer.headers["X-Content-Type-Options"] == "nosniff"
    for path in ["/console/none.js", "/consoles", "/console/../v1/status"]:
        with pytest.raises(HTTPError, match="401"):
            urlopen(f"http://{api.address}{path}")


def test_a_token_lasts_for_the_tab_until_signing_out(api, console):
    page = console.page
    console.open(api, "send", token=None)
    console.sign_in("wrong")
    console.says("The gateway does not know that token")
    console.sign_in(" admin ")
    console.says("Send a test message")
    page.reload()
    console.says("Send a test message")
    assert page.evaluate("[localStorage.length, document.cookie]") == [0, ""]
    assert not any("admin" in url for url in console.requests)

    console.button("Sign out").click()
    expect(page.get_by_label("Token")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_gateway_without_tokens_asks_for_none(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url, tokens={}) as (api, _):
        console.open(api, "send", token=None, queue=api.new_queue())
        console.button("Send").click()
        console.says("Confirmed")
        expect(console.button("Sign out")).to_be_hidden()
        console.leave()


def test_a_token_with_few_grants_sees_its_own_and_is_told_what_it_lacks(api, console):
    shared, private = api.new_queue("shared"), api.new_queue("private")
    api.bury(shared, {"body": "visible"})
    console.provoked.add("403")
    console.open(api, token="reader")
    expect(console.rows).to_have_count(1)
    expect(console.main.locator(".bad")).to_have_count(0)
    expect(console.health).to_have_text("Health unknown")
    expect(console.page.locator("#nav [aria-current]")).to_have_text("Queues")
    expect(console.page.locator("#nav")).not_to_contain_text("Overview")
    console.link("1").click()
    console.says("visible")
    expect(console.main.get_by_role("checkbox")).to_have_count(0)
    expect(console.page.locator("#nav")).not_to_contain_text("Send")

    console.field("Queue").fill(private)
    console.button("Search").click()
    console.says("has no grant to inspect")
    console.visit("send")
    console.says("needs a token with a grant to publish")


def test_buttons_are_offered_only_where_the_token_may_use_them(api, console):
    own, other, word = api.new_queue("own"), api.new_queue("other"), unique("word")
    for queue in own, other:
        api.bury(queue, {"body": "", "correlation_id": word})
    mine, _ = api.publish(*({"queue": it, "body": "", "delay": "1h", "message_id": word} for it in (own, other)))
    console.provoked.add("403")
    console.open(api, "find", token="team", q=word)
    expect(console.rows.filter(has=console.button("Details"))).to_have_count(2)
    expect(console.rows.filter(has=console.button("Redrive"))).to_contain_text([own])
    console.visit("scheduled", by="message_id", value=word)
    expect(console.rows).to_have_count(2)
    expect(console.rows.filter(has=console.page.get_by_role("checkbox"))).to_contain_text([mine])
    for queue, buttons in (own, ["Refresh", "Pause", "Delete", "Add a tag", "Save"]), (other, ["Refresh"]):
        console.visit("queue", name=queue)
        console.says(queue, "Bindings")
        expect(console.main.get_by_role("button")).to_have_text(buttons)
        expect(console.link("Send a test")).to_have_count(int(queue == own))


def test_a_monitor_sees_the_health_and_no_messages(api, console):
    console.provoked.add("403")
    console.open(api, token="monitor")
    expect(console.card("Brokers")).to_contain_text("default")
    expect(console.page.locator("#nav a")).to_have_text(["Overview"])
    console.visit("journal")
    console.says("Not for this token")


def test_markup_is_shown_as_text(api, console):
    page, queue = console.page, api.new_queue(MARKUP + "/#?%")
    message = {"body": MARKUP, "headers": {MARKUP: MARKUP, "nested": [MARKUP]}, "content_type": "text/html"}
    message |= dict.fromkeys(["message_id", "correlation_id", "type", "reply_to"], MARKUP)
    api.bury(queue, message, reason=MARKUP)
    _, [parked] = api.park(message | {"routing_key": MARKUP})

    def shows_it(times):
        expect(console.main.get_by_text(MARKUP)).to_have_count(times)
        assert page.locator("#planted, body script, main img").count() == 0

    console.open(api, "queues", q=queue)
    shows_it(1)
    api.on_queue(queue, "PATCH", body={"tags": {MARKUP: MARKUP}})
    api.call("PUT", "/v1/bindings", {"exchange": "amq.direct", "queue": queue, "routing_key": MARKUP})
    console.link(queue).click()
    expect(console.field("Tag value")).to_have_value(MARKUP)
    shows_it(2)
    console.go("Overview")
    alert = console.main.locator(".notice", has_text=f"Dead letters in {queue}")
    console.poll_until("the alert", alert.count)
    shows_it(1)
    alert.get_by_role("link").click()
    console.button("Details").click()
    # The title, the reason twice, the destination, four properties, the header's name and value, and the body.
    shows_it(11)
    with page.expect_download() as saving:
        console.button("Save the body").click()
    assert Path(saving.value.path()).read_text() == MARKUP
    assert saving.value.suggested_filename.endswith(".bin")
    console.field("Select all 1").check()
    console.button("Discard").click()
    console.answer(f"Discard 1 dead letter of {queue}?", "Discard")
    console.says("Discarded 1 dead letter")

    console.visit("find", q=MARKUP)
    console.says("Parked, for the queues of exchange")
    assert page.locator("#planted, body script, main img").count() == 0

    console.go("Journal")
    console.field("Exact value").fill(MARKUP)
    console.button("Search").click()
    expect(console.rows).to_have_count(1)
    console.link(parked).click()
    expect(console.card("Body").locator("pre")).to_have_text(MARKUP)
    assert page.locator("#planted").count() == 0


def test_the_policy_stops_a_string_from_becoming_markup(api, console):
    console.open(api)
    console.check()
    with pytest.raises(Error, match="TrustedHTML"):
        console.page.evaluate("document.body.innerHTML = '<b>'")
    console.poll_until("the report", lambda: "require-trusted-types-for" in console.faults)
    console.leave()
    console.faults.clear()
