"""What the console says while something is wrong, and that it stops saying so afterwards."""

import signal

from playwright.sync_api import expect

from harness import TOKENS, Relay, serving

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


def test_a_missing_queue_is_a_problem_and_a_refusal_ends_with_its_cause(vhost_url, tmp_path, console):
    toml, tokens = 'queues = [{ name = "theirs", declare = false }]', TOKENS | {"late": TOKENS["reader"]}
    with serving(tmp_path, vhost_url, toml, tokens=tokens) as (api, process):
        console.provoked.add("403")
        console.open(api, token="late")
        console.says("Not allowed")
        with (tmp_path / "consign.toml").open("a") as config:
            config.write("monitor = true\n")
        process.send_signal(signal.SIGHUP)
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
