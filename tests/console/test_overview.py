"""Health and plots, for one gateway and for replicas."""

import socket
from itertools import cycle
from urllib.parse import urlsplit

from playwright.sync_api import expect

from harness import serving
from python.conftest import three_free_ports
from support import wait_for

RATES = "Publishes a second"
NO_FIGURE = "\N{EN DASH}"


def test_it_follows_a_gateway_from_healthy_to_gone(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url) as (api, process):
        console.open(api)
        console.says("Nothing needs attention")
        expect(console.health).to_have_text("Healthy")
        queue = api.new_queue()

        def plots_traffic():
            api.publish({"queue": queue, "body": ""})
            figures = console.figure(RATES, "confirmed"), console.figure("Confirm latency", "median")
            return not {NO_FIGURE, "0"} & set(figures)

        console.poll_until("a rate and a latency", plots_traffic)
        api.park({"body": ""})
        console.poll_until("the backlog", lambda: console.figure("Backlog in the journal", "parked") == "1")
        console.says("1 parked message")
        expect(console.page).to_have_title("1 problem · Consign")

        console.provoked.add("net::ERR_")
        process.kill()
        console.poll_until("the loss", lambda: console.health.inner_text() == "No status")
        console.says("The gateway does not answer", "What follows is the last answer")
        console.go("Queues")
        expect(console.button("Try again")).to_be_visible()

    with serving(tmp_path, vhost_url, port=api.address.split(":")[1]):
        console.poll_until("the list", console.link(queue).count)
        console.go("Overview")
        console.poll_until("the new process", lambda: console.figure(RATES, "confirmed") != NO_FIGURE)
        assert console.figure(RATES, "confirmed") == "0"
        console.leave()


def test_a_broker_that_is_down_is_named_and_its_messages_are_pending(vhost_url, tmp_path, console):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        toml = f'brokers.eu.urls = ["amqp://127.0.0.1:{deaf.getsockname()[1]}"]'
        with serving(tmp_path, vhost_url, toml) as (api, _):
            sent = api.call("POST", "/v1/queues/orders/messages?broker=eu", headers={"Prefer": "respond-async"})
            console.provoked.add("503")
            console.open(api)
            console.says("Broker eu is not ready")
            console.link("See pending").click()
            expect(console.rows).to_contain_text([sent["id"]])
            console.page.goto(f"{console.origin}/console#/dead?queue=orders&broker=eu")
            console.says("The broker is unavailable")
            console.leave()


def test_deleting_a_queue_plots_no_negative_rate(api, console):
    queue = api.new_queue()
    api.publish(*[{"queue": queue, "body": ""}] * 50)
    api.settle(queue, "ack", 50)
    console.open(api)
    line = console.card("Deliveries a second").locator("path.blue")
    console.poll_until("a point", lambda: line.get_attribute("d"))
    api.on_queue(queue, "DELETE")
    wait_for("its counters to go", lambda: queue not in api.request("admin", "GET", "/metrics")[1])
    points = line.get_attribute("d").count("L")
    console.poll_until("more points", lambda: line.get_attribute("d").count("L") >= points + 2)
    assert {point.split()[1].removesuffix("h0") for point in line.get_attribute("d").split("L")} == {"100.00"}


def test_replicas_behind_a_load_balancer_keep_their_own_figures(vhost_url, tmp_path, console):
    port = three_free_ports()

    def replica(node, own):
        peers = [f"http://127.0.0.1:{it}" for it in (port, port + 1)]
        toml = (
            f'alerts.link_after = "1s"\ncluster = {{ node = "{node}", secret = "the-cluster-secret", peers = {peers} }}'
        )
        return serving(tmp_path / node, vhost_url, toml, own)

    with replica("a", port) as (a, _), replica("b", port + 1) as (b, process):
        b.publish(*[{"queue": b.new_queue(), "body": ""}] * 50)
        _, [parked] = b.park({"body": ""})
        console.open(a)
        console.poll_until("its peer", lambda: console.health.inner_text() == "Healthy: 1 of 2 seen")
        console.says("Nothing needs attention on a", "This page has not reached b")
        console.link("See the journal").click()
        expect(console.rows).to_contain_text([parked])
        console.visit("find", q=parked)
        console.says("Parked", 'replica "a"', 'replica "b"')
        queue = b.new_queue()
        [leased] = b.publish({"queue": queue, "body": ""})
        b.pull(queue)
        console.find(leased)
        console.says(f"A consumer is working on it, from {queue}", "on replica b")
        console.go("Overview")

        turns = cycle([a, b])

        def balance(route):
            route.fulfill(response=route.fetch(url=f"http://{next(turns).address}{urlsplit(route.request.url).path}"))

        console.page.route(lambda url: url.endswith(("/v1/status", "/metrics")), balance)
        console.poll_until("both", console.link("b").count)
        console.says("b: 1 parked message")
        for node, count in ("b", "1"), ("a", "0"):
            console.link(node).click()
            console.says(f"Showing replica {node}")
            line = console.card(RATES).locator("path.blue")
            console.poll_until("some points", lambda line=line: line.get_attribute("d").count("L") >= 3)
            assert console.figure("Backlog in the journal", "parked") == count
            # Mixing the two replicas' counters would show as a rate of 50 messages a poll.
            heights = {point.split()[1].removesuffix("h0") for point in line.get_attribute("d").split("L")}
            assert heights == {"100.00"}

        console.page.unroute_all(behavior="wait")
        console.provoked.add("503")
        process.kill()
        console.poll_until("the loss", console.main.get_by_text("Replica b is unreachable").count)
        console.poll_until("its report to lapse", lambda: not console.main.get_by_text("b: 1 parked message").count())
        a.call("POST", "/v1/drain")
        console.poll_until("the drain", console.main.get_by_text("a: Drained").count)
        console.go("Journal")
        console.link("Show one replica's messages").click()
        console.says("Only one replica's messages", "No parked messages")
        console.go("Scheduled")
        console.link("Show those that the broker has").click()
        console.says("Only those that the broker has", "No scheduled messages")
        console.visit("find", q=parked)
        console.says("The search is incomplete", "not searched", "a place that the search missed")
        console.leave()
