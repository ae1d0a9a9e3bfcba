"""Finding messages, acting on them, and sending one."""

from base64 import b64encode

import pytest
from playwright.sync_api import expect

from harness import unique


def test_queues_show_their_counts(api, console):
    queue = api.new_queue()
    api.bury(queue, {"body": "dead"})
    api.publish(*[{"queue": queue, "body": ""}] * 5)
    api.pull(queue, 2)
    api.has(queue, ready=3, leased=2)
    console.open(api, "queues")
    console.field("Name contains").fill(queue[1:].upper())
    console.button("Show").click()
    expect(console.rows).to_have_count(1)
    expect(console.rows.locator("td")).to_contain_text([queue, "3", "2", "0", "1"])
    console.field("Name contains").fill("none such")
    console.button("Show").click()
    console.says("No queue's name contains that")


def test_dead_letters_are_searched_read_and_redriven(api, console):
    queue = api.new_queue()
    binary = {"body": b64encode(b"\xff\x00PK").decode(), "body_encoding": "base64"}
    first, _ = api.bury(queue, binary | {"headers": {"tenant": "a=b", "big": 2**62 + 1}}, {"body": "second"})
    console.open(api, "dead", queue=queue)
    expect(console.rows).to_have_count(2)
    console.field("Search by").select_option("header")
    console.field("Exact value").fill("tenant=a=b")
    console.button("Search").click()
    expect(console.rows).to_have_count(1)
    console.button("Details").click()
    console.says("no such customer", "ff 00 50 4b", str(2**62 + 1))

    expect(console.button("Redrive")).to_be_disabled()
    console.field(f"Select {first}").check()
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says("Redrove 1 dead letter", "No dead letter matches")
    api.has(queue, ready=1, dead=1)
    assert api.pull(queue)[0]["id"] == first


def test_discarding_all_that_match_spans_pages_and_spares_the_rest(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": "", "correlation_id": "bad"}] * 101, {"body": "spared"})
    console.open(api, "dead", queue=queue, value="bad")
    expect(console.rows).to_have_count(100)
    console.link("Next page").first.click()
    expect(console.rows).to_have_count(1)
    console.button("Discard all matching").click()
    console.answer(f"Discard all 101 matching dead letters of {queue}?", "Discard")
    console.says("Discarded 101 dead letters")
    api.has(queue, ready=0, dead=1)


def test_discarding_all_takes_the_cause_that_the_form_shows(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": "rejected"}] * 101)
    api.publish(*[{"queue": queue, "body": "expired", "ttl": "1s"}] * 102)
    api.has(queue, dead=203)
    console.open(api, "dead", queue=queue, cause="rejected")
    expect(console.rows).to_have_count(100)
    console.field("Cause").select_option("expired")
    console.button("Refresh").click()
    expect(console.rows.first).to_contain_text("expired")
    console.button("Discard all matching").click()
    expect(console.scope).to_have_text(["Cause", "expired"])
    console.answer(f"Discard all 102 matching dead letters of {queue}?", "Discard")
    console.says("Discarded 102 dead letters")
    assert [api.on_queue(queue, "GET", f"/dead?cause={it}")["total"] for it in ("rejected", "expired")] == [101, 0]


@pytest.mark.parametrize(("view", "verb"), [("dead", "Discard"), ("journal", "Cancel")])
def test_a_list_cannot_be_acted_on_while_the_form_differs_from_it(api, console, view, verb):
    queue, wanted = api.new_queue(), unique("<b>wanted</b>")
    message = {"body": "", "correlation_id": wanted}
    api.bury(queue, message)
    api.park(message)
    console.open(api, view, queue=queue, value=wanted)
    console.field("Select all 1").check()
    console.field("Exact value").fill("another")
    console.says("This list is for the search before")
    expect(console.button(verb)).to_be_disabled()
    console.field("Exact value").fill(wanted)
    console.button(verb).click()
    expect(console.scope).to_have_text(["Correlation id", wanted])


def test_discarding_all_spares_what_died_after_the_count(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": "seen"}] * 101)
    console.open(api, "dead", queue=queue)
    console.button("Discard all").click()
    expect(console.scope).to_have_text(["Filter", "none"])
    api.publish({"queue": queue, "body": "unseen"})
    api.settle(queue, "reject")
    console.answer(f"Discard all 101 dead letters of {queue}?", "Discard")
    console.says("Discarded 101 dead letters")
    expect(console.rows).to_contain_text(["unseen"])


def test_retrying_all_spares_what_was_parked_after_the_count(api, console):
    message = {"body": "", "correlation_id": unique("batch")}
    api.park(*[message] * 101)
    console.open(api, "journal", value=message["correlation_id"])
    console.button("Retry all matching").click()
    expect(console.scope).to_have_count(2)
    _, [later] = api.park(message)
    console.answer("Retry all 101 matching parked messages?", "Retry")
    console.says("Retried 101 messages")
    assert api.call("DELETE", f"/v1/messages/{later}")["attempts"] == 1


def test_the_keyboard_is_enough_and_nothing_is_discarded_unasked(api, console):
    queue, keyboard = api.new_queue(), console.page.keyboard
    api.bury(queue, {"body": ""})
    console.open(api, "dead", queue=queue)

    def press(control):
        expect(control).to_be_enabled()
        for _ in range(30):
            if control.evaluate("(it) => it === document.activeElement"):
                return keyboard.press("Space")
            keyboard.press("Tab")
        raise AssertionError(f"Tab does not reach {control}")

    press(console.field("Select all 1"))
    for refusal in ("Escape", "Enter"):
        press(console.button("Discard"))
        expect(console.button("Go back")).to_be_focused()
        keyboard.press(refusal)
        expect(console.page.locator("dialog")).to_have_count(0)
        expect(console.button("Discard")).to_be_focused()
    assert not any("/discard" in url for url in console.requests)

    keyboard.press("Space")
    press(console.page.get_by_role("dialog").get_by_role("button", name="Discard"))
    console.says("Discarded 1 dead letter", "No dead letters")


def test_parked_messages_are_retried_or_cancelled(api, console):
    exchange, [wanted, unwanted] = api.park({"body": "wanted"}, {"body": "unwanted"})
    console.open(api, "journal", by="exchange", value=exchange)
    expect(console.rows).to_contain_text(["unroutable"] * 2)
    console.field(f"Select {unwanted}").check()
    console.button("Cancel").click()
    console.answer("Cancel 1 parked message?", "Cancel for good")
    console.says("Cancelled 1 message")
    api.becomes("cancelled", unwanted)

    console.field(f"Select {wanted}").check()
    console.button("Retry").click()
    console.answer("Retry 1 parked message?", "Retry")
    console.says("Retried 1 message, and 1 failed again")

    queue = api.new_queue()
    api.call("PUT", "/v1/bindings", {"exchange": exchange, "queue": queue})
    console.link(wanted).click()
    expect(console.card("Timeline").locator("strong")).to_have_text(["Accepted into the journal", "Failed, and parked"])
    console.button("Retry").click()
    console.answer(f"Retry message {wanted}?", "Retry")
    console.says("Retried 1 message", "Taken by the broker")
    assert api.pull(queue)[0]["body"] == "wanted"


def test_retrying_all_takes_every_page_of_a_search_and_nothing_else(api, console):
    exchange, _ = api.park(*[{"body": ""}] * 101)
    _, [other] = api.park({"body": ""})
    queue = api.new_queue()
    api.call("PUT", "/v1/bindings", {"exchange": exchange, "queue": queue})
    console.open(api, "journal", by="exchange", value=exchange)
    console.says("Showing 100 of 101 messages")
    console.link("Next page").click()
    console.says("Showing 1 of 101 messages")
    console.link("Previous page").click()
    console.says("Showing 100 of 101 messages")
    console.button("Retry all matching").click()
    expect(console.scope).to_have_text(["Exchange", exchange])
    console.answer("Retry all 101 matching parked messages?", "Retry")
    console.says("Retried 101 messages")
    api.has(queue, ready=101)
    assert api.call("DELETE", f"/v1/messages/{other}")["attempts"] == 1


def test_an_overdue_message_is_followed_to_its_ack(api, console):
    [tracked] = api.publish({"queue": "tracked", "body": "late"})
    api.becomes("overdue", tracked)
    console.open(api)
    console.link("See overdue").click()
    console.link(tracked).click()
    console.says("No ack came in time", "late")
    api.settle("tracked", "ack")
    api.becomes("consumed", tracked)
    console.button("Refresh").click()
    steps = ["Accepted into the journal", "Confirmed by the broker", "Consumed"]
    expect(console.card("Timeline").locator("strong")).to_have_text(steps)


def test_the_form_sends_what_was_entered(api, console):
    queue = api.new_queue()
    console.provoked.add("404")
    console.open(api, "send", queue=unique("missing"))
    console.button("Send").click()
    console.says("No such queue")

    exchange = api.call("PUT", f"/v1/exchanges/{unique('exchange')}")["name"]
    api.call("PUT", "/v1/bindings", {"exchange": exchange, "queue": queue, "routing_key": "order.*"})
    console.field("Send to").select_option("exchange")
    console.field("Name").fill(exchange)
    console.field("Routing key").fill("order.created")
    console.field("Headers, as a JSON object").fill(f'{{"big": {2**62 + 1}}}')
    console.field("Body").fill("héllo\nworld")
    console.button("Send").click()
    console.link("See its timeline").click()
    console.says("Confirmed by the broker")
    [message] = api.pull(queue)
    assert (message["body"], message["headers"]) == ("héllo\nworld", {"big": 2**62 + 1})


def test_a_send_whose_answer_is_lost_can_be_repeated(api, console):
    queue = api.new_queue()
    console.provoked.add("ERR_FAILED")
    console.open(api, "send", queue=queue)
    console.page.route("**/v1/publish*", lambda route: (route.fetch(), route.abort()), times=1)
    console.button("Send").click()
    console.says("It may have been accepted")
    console.provoked.add("503")
    busy = {"status": 503, "json": {"code": "overloaded", "detail": "it is busy", "retryable": True}}
    console.page.route("**/v1/publish*", lambda route: route.fulfill(**busy), times=1)
    console.button("Send").click()
    console.says("It is busy", "It may have been accepted")
    console.button("Send").click()
    console.says("Confirmed")
    assert api.on_queue(queue, "GET")["ready"] == 1


def test_no_view_is_wider_than_a_phone(api, console):
    queue = api.new_queue("long" * 50)
    api.bury(queue, {"body": "x" * 500, "headers": {"h" * 100: "v" * 500}}, reason="r" * 500)
    _, [parked] = api.park({"body": "x" * 500, "routing_key": "k" * 200, "correlation_id": "wide"})
    console.page.set_viewport_size({"width": 360, "height": 640})
    console.open(api)
    views = {"": "Brokers", "queues": queue, f"dead?queue={queue}": "Details", "journal?value=wide": parked}
    views |= {
        f"queue?name={queue}": "Bindings",
        "new-queue": "Add a tag",
        f"find?q=rrr&queue={queue}": "Where it looked",
    }
    for view, text in (views | {f"message?id={parked}": "Timeline", "send": "Content type"}).items():
        console.page.goto(f"{console.origin}/console#/{view}")
        console.says(text)
        if text == "Details":
            console.button(text).click()
        assert console.page.evaluate("document.documentElement.scrollWidth") == 360, view


def test_on_a_phone_the_menu_can_be_tapped_and_a_dialog_keeps_its_question(api, console):
    queue, order = api.new_queue(), unique("order")
    api.bury(queue, {"body": "", "correlation_id": order}, reason="the card was declined " * 45)
    console.page.set_viewport_size({"width": 360, "height": 560})
    console.open(api, "find", q=order)
    console.button("Redrive").click()
    for part in console.page.locator("#question"), console.button("Go back"):
        expect(part).to_be_in_viewport(ratio=1)
    assert console.page.get_by_role("dialog").evaluate("(it) => it.scrollHeight - it.clientHeight") == 0
    boxes = [it.bounding_box() for it in console.page.locator("#nav a").all()]
    assert min(side for box in boxes for side in (box["width"], box["height"])) >= 44


def test_a_scheduled_message_is_found_from_its_queue_and_cancelled(api, console):
    queue = api.new_queue()
    later = {"queue": queue, "body": "remind", "delay": "7d"}
    api.publish(later | {"correlation_id": "order-17"}, later)
    console.open(api, "queue", name=queue)
    console.page.get_by_role("link", name="2", exact=True).click()
    expect(console.rows).to_have_count(2)
    console.rows.filter(has_text="order-17").get_by_role("checkbox").check()
    console.button("Cancel").click()
    console.answer("Cancel 1 scheduled message?", "Cancel for good")
    console.says("Cancelled 1 message")
    console.rows.get_by_role("link").click()
    console.says("The broker has it, and it is not due yet", "remind")
    api.has(queue, scheduled=1)


def test_cancelling_all_that_match_spares_what_was_scheduled_after_the_count(api, console):
    message = {"queue": api.new_queue(), "body": "", "delay": "7d", "correlation_id": unique("batch")}
    api.publish(*[message] * 101)
    console.open(api, "scheduled", value=message["correlation_id"])
    console.button("Cancel all matching").click()
    expect(console.scope).to_have_count(2)
    [later] = api.publish(message)
    console.answer("Cancel all 101 matching scheduled messages?", "Cancel for good")
    console.says("Cancelled 101 messages")
    expect(console.rows).to_contain_text([later])
