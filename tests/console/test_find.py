"""The search for one message."""

from playwright.sync_api import expect

from harness import unique

ONLY_TEXT = "Dead letters that only contain the text"


def steps(console):
    return console.main.locator(".timeline strong")


def test_words_from_the_body_and_the_reason_lead_to_a_redrive_in_one_search(api, console):
    queue, order = api.new_queue(), unique("A")
    body = f'{{"notes": "{"x" * 200}", "order": "{order}"}}'
    api.bury(queue, {"body": body}, {"body": "other"}, reason="Card declined")
    console.open(api, "find")
    console.find(f" {order} declined ")
    expect(console.card(ONLY_TEXT).locator("tbody tr")).to_contain_text([order])
    expect(console.card("Where it looked")).to_contain_text("Ready messagescannot be searched")
    console.button("Details").click()
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says("Redrove 1 dead letter", "apart from what you have redriven since")
    expect(console.card(ONLY_TEXT)).to_have_count(0)
    assert console.asked("/v1/find") == 1
    api.has(queue, ready=1, dead=1)


def test_a_redriven_message_keeps_its_card(api, console):
    queue, wanted = api.new_queue(), unique("inv")
    api.bury(queue, {"body": "", "correlation_id": wanted})
    console.open(api, "find", q=wanted)
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says(f"You have redriven it to {queue}")
    expect(console.main).not_to_contain_text("It is a dead letter")
    expect(console.button("Redrive")).to_have_count(0)


def test_a_message_behind_a_blocked_one_leads_to_its_group(api, console):
    queue, wanted = api.new_queue(ordered=True), unique("inv")
    api.publish(*({"queue": queue, "group": "acct-7", "body": "", "message_id": it} for it in ("head", wanted)))
    api.settle(queue, "nack", delay="1h", reason="frozen")
    console.open(api, "find", q=wanted)
    console.says(f"It waits in {queue}", "An earlier message of group acct-7 goes first")
    console.link("See its group").click()
    expect(console.rows).to_contain_text(["frozen"])


def test_a_match_by_text_never_passes_for_the_message(api, console):
    queue, wanted = api.new_queue(), unique("inv")
    api.bury(queue, {"body": "", "correlation_id": f"{wanted}1"}, {"body": f"see {wanted}"})
    api.publish({"queue": queue, "body": "", "correlation_id": wanted})
    console.open(api, "find", q=wanted)
    console.says("No message was found with that id", "ready in a queue", "Track within", "These only contain the text")
    expect(console.card(ONLY_TEXT).locator("tbody tr")).to_have_count(2)
    expect(console.main).not_to_contain_text("It is a dead letter")
    expect(console.button("Redrive")).to_have_count(0)

    number = unique("")[1:]
    api.publish({"queue": queue, "body": "", "idempotency_key": f"order-{number}"})
    console.find(number)
    expect(console.card("Messages whose ids only contain the text")).to_contain_text(f"order-{number}")


def test_two_messages_with_one_id_each_have_their_state(api, console):
    queue, wanted = api.new_queue(), unique("appt")
    message = {"queue": queue, "body": "", "delay": "1h", "message_id": wanted}
    [first] = api.publish(message)
    api.call("DELETE", f"/v1/messages/{first}")
    [second] = api.publish(message)
    console.open(api, "find", q=wanted)
    console.says("2 messages have that id")
    expect(console.card(f"Message {first}")).to_contain_text(f"Cancelled, for {queue}")
    expect(console.card(f"Message {second}")).to_contain_text(f"Scheduled, for {queue}")


def test_each_stage_looks_different_and_an_unknown_one_offers_tracking(api, console):
    queue, key = api.new_queue(), unique("order")

    def is_now(*texts):
        console.button("Refresh").click()
        console.says(*texts)

    api.publish({"queue": queue, "body": "", "idempotency_key": f"{key}-a"})
    console.open(api, "find", q=f"{key}-a")
    console.says(f"Its stage is not known in {queue}", "ready in the queue; or acked already")
    api.settle(queue, "nack", delay="1h", reason="card declined")
    api.has(queue, retrying=1)
    is_now("waits for its next attempt", "card declined")
    start = ["Accepted", "Confirmed by the broker"]
    expect(steps(console)).to_have_text([*start, "Failed, attempt 1", "Next delivery, attempt 2"])

    api.publish({"queue": queue, "body": "", "idempotency_key": f"{key}-b"})
    console.find(f"{key}-b")
    console.link("Track this queue").click()
    console.field("Track within").fill("10m")
    console.button("Save").click()
    console.says("Saved")
    api.settle(queue, "ack")

    api.publish({"queue": queue, "body": "", "idempotency_key": key})
    api.settle(queue, "nack", delay="0s", reason="timed out")
    [leased] = api.pull(queue)
    console.visit("find", q=key)
    console.says(f"A consumer is working on it, from {queue}", "timed out")
    expect(steps(console)).to_have_text([*start, "Failed, attempt 1", "Leased, attempt 2", "End of the lease"])
    api.on_queue(queue, "POST", "/ack", {"receipts": [leased["receipt"]]})
    is_now(f"A consumer has acked it, from {queue}")


def test_a_message_to_an_exchange_has_a_stage_in_each_tracked_queue(api, console):
    exchange = api.call("PUT", f"/v1/exchanges/{unique('exchange')}", {"type": "fanout"})["name"]
    done, failed = (api.new_queue(track="1h") for _ in range(2))
    for queue in done, failed:
        api.call("PUT", "/v1/bindings", {"exchange": exchange, "queue": queue})
    [wanted] = api.publish({"exchange": exchange, "body": ""})
    api.settle(done, "ack")
    api.settle(failed, "reject", reason="no such customer")
    console.open(api, "find", q=wanted)
    console.says(f"has acked it, from {done}", f"It is a dead letter of {failed}", "any other queue that exchange")


def test_every_id_finds_a_dead_letter_and_no_record_passes_for_its_place(api, console):
    queue, ids = api.new_queue(), {it: unique(it) for it in ("message_id", "correlation_id", "idempotency_key")}
    keyed, plain = api.bury(queue, {"body": ""} | ids, {"body": ""})
    console.open(api, "message", id=keyed)
    console.says("Taken by the broker", "The journal knows no more")
    assert console.asked("/v1/find") == 0
    console.link("Find where it is now").click()
    console.says(f"It is a dead letter of {queue}")

    console.provoked |= {"400", "404"}
    for view, name, value in [("message", "id", plain), ("message", "id", ids["message_id"])] + [
        ("find", "q", ids[it]) for it in ("correlation_id", "idempotency_key")
    ]:
        console.visit(view, queue=queue, **{name: value})
        expect(console.field("Id or words")).to_have_value(value)
        console.says(f"It is a dead letter of {queue}")


def test_a_message_that_the_gateway_holds_leads_to_its_record(api, console):
    wanted = unique("order")
    api.park({"body": "stuck", "correlation_id": wanted})
    console.open(api, "find", q=wanted)
    console.says("Parked")
    console.link("Open it").click()
    expect(console.card("Body")).to_contain_text("stuck")


def test_an_answer_is_never_taken_for_another_id_or_for_the_present(api, console):
    queue, [first, second] = api.new_queue(), [unique("order") for _ in range(2)]
    api.bury(queue, {"body": "", "correlation_id": first})
    console.open(api, "find", q=first)
    console.says("It is a dead letter")
    console.field("Id or words").fill(second)
    console.says("This list is for the search before")
    expect(console.button("Redrive")).to_be_disabled()
    console.button("Refresh").click()
    console.says("No message was found with that id")

    api.on_queue(queue, "POST", "/dead/discard", {"all": True})
    console.page.go_back()
    console.says("This is the earlier answer", "It is a dead letter")
    console.button("Search again").click()
    console.says("No message was found with that id")
    expect(console.main).not_to_contain_text("earlier answer")


def test_a_search_that_ran_out_of_time_says_so_and_can_be_given_more(api, console):
    queue = api.new_queue()
    api.bury(queue, *[{"body": ""}] * 200)
    console.page.route("**/v1/find*", lambda it: it.continue_(url=f"{it.request.url}&timeout=1ms"), times=1)
    console.open(api, "find", q=unique("nothing"), queue=queue)
    console.says("The search is incomplete", "a place that the search missed")
    console.link("Search for up to 5 minutes").click()
    expect(console.main).not_to_contain_text("incomplete")
    console.says("No message was found with that id", "Ready messages")
    assert console.asked("timeout=5m") == 1
