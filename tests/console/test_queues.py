"""Listing, creating, changing, pausing and deleting queues."""

import pika
from playwright.sync_api import expect

from harness import serving, unique


def test_the_list_has_pages_and_shows_no_number_that_it_does_not_know(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url, "limits.batch = 10") as (api, _):
        for name in [f"a-{number}" for number in range(10)] + ["b"]:
            api.on_queue(name, "PUT", body={"type": "classic"})
        api.on_queue("a-expiring", "PUT", body={"type": "classic", "arguments": {"x-expires": 600_000}})
        api.on_queue("a-0", "POST", "/pause")
        console.provoked.add("400")
        console.open(api, "queues", q="A-")
        console.says("Showing 10 of 11 queues")
        expect(console.rows.first).to_contain_text("a-0 paused")
        console.link("Next page").click()
        expect(console.rows.locator("td:is(.name, .number)")).to_have_text(["a-expiring", *"?000??"])
        console.link("Previous page").click()
        console.says("Showing 10 of 11 queues")
        console.page.go_back()

        console.link("a-expiring").click()
        console.says("counts as a use")
        console.requests.clear()

        def polls_thrice(times):
            console.poll_until("polls", lambda: sum("/v1/status" in it for it in console.requests) >= 3 * times)

        polls_thrice(1)
        console.go("Overview")
        polls_thrice(2)
        assert not any("/v1/queues" in it for it in console.requests)
        console.go("Dead letters")
        console.says("No queue on this page has dead letters", "Looked in 10 of 12 queues")
        console.leave()


def test_a_queue_is_created_paused_resumed_and_deleted(api, console):
    queue = unique("made")

    def create(**fields):
        console.go("Queues")
        console.link("New queue").click()
        console.button("Add a tag").click()
        for label, value in ({"Name": queue, "Tag name": "team", "Tag value": "shop"} | fields).items():
            console.field(label).fill(value)
        console.button("Create").click()

    console.open(api)
    create(**{"Max length": "9", "Max deliveries": "2", "First backoff": "3s"})
    expect(console.card("Settings")).to_contain_text("quorum")
    console.provoked.add("409")
    create()
    console.says("exists already")
    made = api.on_queue(queue, "GET")
    assert (made["max_length"], made["tags"]) == (9, {"team": "shop"})
    assert (made["policy"]["max_deliveries"], made["policy"]["backoff"]["initial"]) == (2, "3s")

    api.publish({"queue": queue, "body": ""})
    console.open(api, "queue", token=None, name=queue)
    console.button("Pause").click()
    console.answer(f"Pause {queue}?", "Pause")
    console.says("Paused by admin at 20")
    console.button("Resume").click()
    console.answer(f"Resume {queue}?", "Resume")
    console.says("Resumed")
    console.button("Delete").click()
    console.answer(f"Delete {queue}?", "Go back")
    api.has(queue, paused=False, ready=1)
    api.publish(*[{"queue": queue, "body": ""}] * 6, {"queue": queue, "body": "", "delay": "1h"})
    api.settle(queue, "nack", 2, delay="1h")
    api.pull(queue)
    api.has(queue, ready=4, leased=1, retrying=2)
    console.button("Delete").click()
    expect(console.scope).to_contain_text(["Ready", "4", "Leased", "1", "Retrying", "2", "Scheduled", "1"])
    console.answer(f"Delete {queue}?", "Delete")
    console.says("Deleted, with 4 ready messages")
    assert api.request("admin", "GET", f"/v1/queues/{queue}")[0] == 404


def test_the_delete_dialog_tells_of_an_amqp_consumer_and_of_what_the_journal_keeps(api, broker_url, console):
    queue = unique("queue")
    api.becomes("parked", *api.publish({"queue": queue, "body": ""}, headers={"Prefer": "respond-async"}))
    api.on_queue(queue, "PUT", body={})
    api.publish({"queue": queue, "body": ""})
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        next(connection.channel().consume(queue))
        api.has(queue, ready=0, consumers=1)
        console.open(api, "queue", name=queue)
        console.button("Delete").click()
        expect(console.scope).to_contain_text(
            ["Ready", "0", "Parked", "1, which stay in the journal", "Consumers", "1"]
        )
        expect(console.page.get_by_role("dialog")).to_contain_text("that AMQP consumers hold without an ack")
        console.answer(f"Delete {queue}?", "Go back")


def test_new_queue_refuses_one_that_only_the_broker_knows(api, broker_url, console):
    queue = unique("theirs")
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        connection.channel().queue_declare(queue, durable=True, arguments={"x-queue-type": "quorum"})
    console.provoked.add("409")
    console.open(api, "new-queue")
    console.field("Name").fill(queue)
    console.button("Create").click()
    console.says("exists already")
    assert not api.on_queue(queue, "GET")["cataloged"]


def test_only_changed_keys_are_sent_and_those_of_the_config_file_are_fixed(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url, 'queues = [{ name = "q", backoff.max = "1m", tags.a = "1" }]') as (api, _):
        api.on_queue("q", "PATCH", body={"visibility": "2m", "tags": {"b": "2", "c": "3"}})
        console.open(api, "queue", name="q")
        for control in console.field("Longest backoff"), console.field("Tag value").first:
            expect(control).not_to_be_editable()
        expect(console.main.get_by_text("Set by the config file")).to_have_count(2)
        console.button("Save").click()
        console.says("Nothing has changed")

        console.provoked.add("400")
        console.field("Visibility").fill("")
        console.button("Remove").first.click()
        console.button("Add a tag").click()
        console.field("Tag name").last.fill("c")
        console.button("Save").click()
        console.says("Two tags have the same name")
        console.field("Tag name").last.fill("__proto__")
        console.field("First backoff").fill("5")
        console.button("Save").click()
        console.says("has no unit")
        console.field("First backoff").fill("5s")
        console.go("Overview")
        console.page.go_back()
        console.says("This form has changes that are not saved")
        with console.page.expect_request(lambda it: it.method == "PATCH") as sent:
            console.button("Save").click()
        tags = {"b": None, "__proto__": ""}
        assert sent.value.post_data_json == {"visibility": None, "backoff": {"initial": "5s"}, "tags": tags}
        console.says("Saved")
        expect(console.field("Visibility")).to_have_value("30s")
        console.leave()


def test_alerts_lead_to_an_old_queue_and_to_shared_dead_letters_that_are_counted_once(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url, 'alerts.oldest_age = "1s"') as (api, _):
        for queue in "first", "second":
            api.on_queue(queue, "PUT", body={"dead_letter_queue": "failed"})
        api.bury("first", {"body": ""})
        api.publish({"queue": "second", "body": ""})
        console.open(api)
        for title in "Old messages in second", "Dead letters in failed":
            console.poll_until(title, console.main.get_by_text(title).count)
        console.poll_until("the count", lambda: console.figure("Backlog in the queues", "dead") == "1")
        console.link("See dead letters").click()
        expect(console.rows.locator("[data-title='Died in']")).to_have_text(["first"])
        console.go("Overview")
        console.link("See the queue").click()
        console.says("up to about", "shared")

        api.settle("second", "reject")
        api.has("failed", dead=2)
        console.visit("dead", queue="second")
        console.field("Select all 1").check()
        console.button("Redrive").click()
        console.answer("Redrive 1 dead letter of second?", "Redrive")
        console.says("Redrove 1 dead letter", "No dead letters")
        api.has("second", ready=1)
        console.visit("dead", queue="failed")
        expect(console.rows.locator("[data-title='Died in']")).to_have_text(["first"])
        console.leave()


def test_a_problem_with_the_catalog_is_shown(api, console):
    def with_alert(route):
        alert = {"alert": "catalog-problem", "subject": 'broker "default"', "detail": "an entry is damaged"}
        route.fulfill(json=route.fetch().json() | {"alerts": [alert]})

    console.open(api)
    console.page.route("**/v1/status", with_alert)
    console.poll_until("the alert", console.main.get_by_text('The catalog of broker "default" has a problem').count)
    console.says("An entry is damaged.")
    console.page.unroute_all(behavior="wait")
