"""Listing, grouping, redriving and discarding a queue's dead letters."""

from uuid import uuid4

import pika
from playwright.sync_api import expect

from harness import serving

DASH = "\N{EN DASH}"


def plant(broker_url, queue, *bodies, **properties):
    """Puts messages in a queue as an AMQP client would."""
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for body in bodies:
            channel.basic_publish("", queue, body, pika.BasicProperties(**properties), mandatory=True)


def test_pages_go_both_ways_back_keeps_the_place_and_one_reason_is_redriven(api, console):
    queue, page = api.new_queue(), console.page
    api.bury(queue, *[{"body": f"order {number}."} for number in range(101)], reason="card 4711 declined")
    [newest] = api.bury(queue, {"body": "late"}, reason="no such customer")
    console.open(api, "dead", queue=queue)
    console.says(f"1{DASH}100 of 102, newest first")
    expect(console.rows.first).to_contain_text(newest)
    expect(console.card("By reason").locator("td.number, td.text")).to_have_text(
        ["101", "card * declined", "1", "no such customer"]
    )

    console.rows.last.get_by_role("button", name="Details").click()
    expect(console.button("Redrive all")).to_be_in_viewport()
    console.link("Next page").last.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    console.link("Next page").last.click()
    console.says(f"101{DASH}102 of 102")
    page.go_back()
    console.says("This is the earlier answer")
    expect(console.button("Save the body")).to_be_in_viewport()
    assert (page.evaluate("scrollY"), console.asked("/dead?")) == (place, 2)
    page.go_forward()
    console.says(f"101{DASH}102 of 102")
    console.link("Previous page").first.click()
    console.says(f"1{DASH}100 of 102")

    console.field("Words").fill(" 57. DECLINED ")
    console.button("Search").click()
    expect(console.rows).to_contain_text(["order 57."])
    page.go_back()
    expect(console.field("Words")).to_have_value("")
    console.link("no such customer").click()
    console.says("Only this reason", f"1{DASH}1 of 1")
    page.go_back()
    console.button("Redrive 101").click()
    expect(console.scope).to_have_text(["Reason", "card * declined"])
    console.answer(f"Redrive 101 dead letters of {queue}?", "Redrive")
    console.says("Redrove 101 dead letters", f"1{DASH}1 of 1")
    api.has(queue, ready=101, dead=1)


def test_one_of_two_repeats_is_discarded_and_an_unknown_time_is_not_shown(api, broker_url, console):
    queue, twin = api.new_queue(), str(uuid4())
    plant(broker_url, f"{queue}.dlq", "twice", "twice", message_id=twin, headers={"consign-id": twin})
    console.open(api, "dead", queue=queue)
    expect(console.rows.locator("[data-title=Died]")).to_have_text(["unknown"] * 2)
    console.field(f"Select {twin}").first.check()
    console.button("Discard").click()
    console.answer(f"Discard 1 dead letter of {queue}?", "Discard")
    console.says("Discarded 1 dead letter", f"1{DASH}1 of 1")


def test_a_redrive_that_stops_says_how_far_it_got(api, broker_url, console):
    queue = api.new_queue(max_length=1)
    api.publish({"queue": queue, "body": "fills it"})
    plant(broker_url, f"{queue}.dlq", *"abc")
    console.provoked |= {"502", "503"}
    console.open(api, "dead", queue=queue)
    console.field("Select all 3").check()
    console.button("Redrive").click()
    console.answer(f"Redrive 3 dead letters of {queue}?", "Redrive")
    console.says("Redrove 0 dead letters; 3 dead letters could not be sent")


def test_letters_in_a_queue_of_an_existing_set_up_are_redriven(api, console):
    failed = api.new_queue("failed")
    arguments = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": failed}
    queue = api.new_queue(dead_letter="broker", dead_letter_queue=failed, arguments=arguments)
    api.bury(queue, {"body": "theirs"})
    console.open(api, "dead", queue=queue)
    console.field("Select all 1").check()
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says("Redrove 1 dead letter")
    assert api.pull(queue)[0]["body"] == "theirs"


def test_discarding_all_spares_letters_that_replaced_the_listed_ones(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": "listed"}] * 101)
    console.open(api, "dead", queue=queue)
    console.button("Discard all").click()
    expect(console.scope).to_have_count(2)
    api.on_queue(queue, "POST", "/dead/discard", {"all": True, "max": 100})
    api.publish({"queue": f"{queue}.dlq", "body": "unseen"})
    console.answer(f"Discard all 101 dead letters of {queue}?", "Discard")
    console.says("Discarded 1 dead letter")
    expect(console.rows).to_contain_text(["unseen"])


def test_a_dialog_counts_when_it_opens(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": ""}] * 101)
    console.open(api, "dead", queue=queue)
    console.says("of 101")
    api.on_queue(queue, "POST", "/dead/discard", {"all": True, "max": 60})
    console.button("Discard all").click()
    expect(console.page.get_by_role("dialog")).to_contain_text("The list showed 101, and has changed since")
    console.answer(f"Discard all 41 dead letters of {queue}?", "Discard")
    console.says("Discarded 41 dead letters")


def test_delayed_messages_that_no_queue_took_are_in_the_list(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url) as (api, _):
        exchange = api.call("PUT", "/v1/exchanges/unbound", {"type": "fanout"})["name"]
        api.publish({"exchange": exchange, "body": "lost", "delay": "1s"})
        api.has("consign.due", dead=1)
        console.open(api, "dead")
        expect(console.rows).to_contain_text(["consign.due"])
        console.link("See dead letters").click()
        expect(console.rows).to_contain_text(["lost"])
        console.visit("queue", name="consign.due")
        console.says("Bindings")
        expect(console.main.get_by_role("button")).to_have_text(["Refresh"])
        console.leave()


def test_redriving_one_reason_spares_a_reason_with_a_trailing_newline(api, broker_url, console):
    queue = api.new_queue()
    plant(broker_url, f"{queue}.dlq", "spared", headers={"consign-death-reason": "boom"})
    plant(broker_url, f"{queue}.dlq", "a", "b", headers={"consign-death-reason": "boom\n"})
    console.open(api, "dead", queue=queue)
    console.button("Redrive 2").click()
    expect(console.scope).to_have_text(["Reason", '"boom\\n"'])
    console.answer(f"Redrive 2 dead letters of {queue}?", "Redrive")
    console.says("Redrove 2 dead letters")
    expect(console.rows).to_contain_text(["spared"])
