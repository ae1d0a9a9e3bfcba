"""What the console says while something is wrong, and that it stops saying so afterwards."""

import re
import signal

from playwright.sync_api import expect

from harness import TOKENS, serving
from network import Relay
from support import wait_for

RATES = "Publishes a second"
BACKLOG = "Backlog in the queues"
NO_FIGURE = "\N{EN DASH}"


def test_an_outage_of_a_lone_broker_shows_on_every_view_until_it_ends(vhost_url, tmp_path, console):
    tokens = {"admin": TOKENS["admin"]}
    with Relay(vhost_url) as relay, serving(tmp_path, relay.url, tokens=tokens, broker="eu") as (api, _):
        queue = api.new_queue()
        api.publish({"queue": queue, "body": ""})
        exchange, [parked] = api.park({"body": ""})
        api.call("PUT", "/v1/bindings", {"exchange": exchange, "queue": queue})
        console.provoked.add("503")
        console.open(api, "queues")
        console.says(queue)
        expect(console.field("Broker")).to_have_count(0)
        console.go("Overview")
        console.poll_until("the backlog", lambda: console.figure(BACKLOG, "ready") == "1")

        relay.cut()
        console.poll_until("no backlog", lambda: console.figure(BACKLOG, "ready") == NO_FIGURE)
        console.go("Journal")
        console.poll_until("the outage", console.main.get_by_text("Broker eu is not ready").count)
        expect(console.rows.locator("[data-title=Reason]")).to_have_text(["the broker is unavailable"])
        console.link(parked).click()
        console.button("Retry").click()
        console.answer(f"Retry message {parked}?", "Retry")
        console.says("Not sent yet", "Pending", "The broker is unavailable")
        expect(console.main).not_to_contain_text("Retried")

        queues = console.another_tab()
        queues.provoked.add("503")
        queues.open(api, "find", q=parked)
        queues.says("The search is incomplete", "not searched")
        queues.go("Queues")
        queues.says("The broker is unavailable")

        relay.mend()
        console.poll_until("the confirm", console.main.get_by_text("Taken by the broker").count)
        console.poll_until("the link", lambda: not console.main.get_by_text("Broker eu is not ready").count())
        queues.poll_until("the list", queues.rows.count)
        queues.check()
        queues.page.close()
        console.leave()


def test_what_the_journal_keeps_in_an_outage_is_scheduled_and_pending(vhost_url, tmp_path, console):
    with Relay(vhost_url) as relay, serving(tmp_path, relay.url) as (api, _):
        queue = api.new_queue()
        console.open(api)
        relay.cut()

        def plots_a_kept_publish():
            assert api.request("admin", "POST", f"/v1/queues/{queue}/messages?timeout=1ms", "x")[0] == 504
            return console.figure(RATES, "pending") not in (NO_FIGURE, "0")

        console.poll_until("the rate", plots_a_kept_publish)
        assert console.figure(RATES, "failed") == "0"

        [later] = api.publish({"queue": queue, "body": "", "delay": "1h"}, headers={"Prefer": "respond-async"})
        console.visit("scheduled", by="queue", value=queue)
        expect(console.rows).to_contain_text([later])
        console.says("not in the broker yet", "Broker default is not ready", "Showing 1 of 1 message")
        console.field(f"Select {later}").check()
        console.button("Cancel").click()
        console.answer("Cancel 1 scheduled message?", "Cancel for good")
        console.says("Cancelled 1 message")
        console.leave()


def test_a_redrive_that_loses_the_broker_claims_no_more_than_it_did(vhost_url, tmp_path, console):
    with Relay(vhost_url) as relay, serving(tmp_path, relay.url) as (api, _):
        queue = api.new_queue()
        ids = api.bury(queue, *[{"body": "marker" + "." * 8000}] * 600)
        console.provoked |= {"502", "503", "504"}
        console.open(api, "dead", queue=queue)
        console.button("Redrive all").click()
        relay.cut_after(300, b"marker")
        console.answer(f"Redrive all 600 dead letters of {queue}?", "Redrive")
        console.go("Scheduled")
        outcome = console.main.locator(".outcome", has_text=f"Redrive all 600 dead letters of {queue}, at")
        expect(outcome).to_contain_text("consumers get them twice", timeout=60_000)
        claimed = int(re.search(r"Redrove at least (\d+)", outcome.inner_text())[1])
        console.button("Dismiss").click()
        expect(console.main).not_to_contain_text("Redrove")

        relay.mend()
        wait_for("the link", lambda: api.request("admin", "GET", "/readyz?broker=default")[0] == 200)
        assert claimed <= api.on_queue(queue, "GET")["ready"] < 600
        api.on_queue(queue, "POST", "/dead/redrive", {"all": True})
        assert {it["id"] for it in api.pull(queue, api.on_queue(queue, "GET")["ready"])} == set(ids)
        console.leave()


def test_during_an_alarm_a_send_is_pending_and_a_redrive_says_that_it_failed(vhost_url, tmp_path, alarm, console):
    with serving(tmp_path, vhost_url) as (api, _):
        queue = api.new_queue()
        api.bury(queue, {"body": ""})
        console.provoked |= {"503", "504"}
        console.open(api, "send", queue=queue)
        alarm(True)

        def is_noticed():
            api.publish({"queue": queue, "body": ""}, headers={"Prefer": "respond-async"})
            return api.call("GET", "/v1/status")["brokers"][0]["alarm"]

        wait_for("the alarm", is_noticed)
        console.button("Send").click()
        console.says("Pending", "do not send it again")
        console.go("Overview")
        console.says("Broker default has an alarm")
        console.visit("dead", queue=queue)
        console.field("Select all 1").check()
        console.button("Redrive").click()
        console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
        console.says("because the broker has a memory or disk alarm")
        expect(console.main).not_to_contain_text("Redrove 1")

        alarm(False)
        api.on_queue(queue, "POST", "/dead/redrive", {"all": True})
        console.go("Overview")
        console.poll_until("its end", lambda: console.health.inner_text() == "Healthy")
        console.leave()


def test_a_missing_queue_is_a_problem_and_a_refusal_ends_with_its_cause(vhost_url, tmp_path, console):
    toml, tokens = 'queues = [{ name = "theirs", declare = false }]', TOKENS | {"late": TOKENS["reader"]}
    with serving(tmp_path, vhost_url, toml, tokens=tokens) as (api, process):
        console.provoked.add("403")
        console.open(api, token="late")
        console.says("No queues to show")
        with (tmp_path / "consign.toml").open("a") as config:
            config.write("monitor = true\n")
        process.send_signal(signal.SIGHUP)
        console.poll_until("the right", console.page.get_by_role("link", name="Overview").count)
        console.go("Overview")
        console.poll_until("the alert", console.main.get_by_text("Queue theirs is missing").count)
        expect(console.main).not_to_contain_text("Nothing needs attention")
        console.leave()


def test_the_broker_box_and_the_list_agree(api, console):
    def with_two_brokers(route):
        route.fulfill(json=route.fetch().json() | {"brokers": ["eu", "us"]})

    def named_after_the_broker(route):
        route.fulfill(json={"queues": [], "total": 0, "note": f"on {route.request.url.split('broker=')[1][:2]}"})

    console.page.route("**/v1/access", with_two_brokers)
    console.page.route("**/v1/queues?*", named_after_the_broker)
    console.open(api, "queues")
    expect(console.field("Broker")).to_have_value("eu")
    console.says("on eu")
    console.field("Broker").select_option("us")
    console.says("on us")
    console.page.go_back()
    console.says("on eu")
    expect(console.field("Broker")).to_have_value("eu")
    console.page.unroute_all(behavior="wait")
