"""The search for one message."""

from playwright.sync_api import expect

from harness import unique


def test_words_from_the_body_and_the_reason_lead_to_a_redrive_in_one_search(api, console):
    queue, order = api.new_queue(), unique("A")
    body = f'{{"notes": "{"x" * 200}", "order": "{order}"}}'
    wanted, _ = api.bury(queue, {"body": body, "idempotency_key": order}, {"body": "other"}, reason="Card declined")
    console.open(api, "find")
    console.find(f" {order} declined ")
    console.says(f"It is a dead letter of {queue}")
    expect(console.card("Dead letters").locator("tbody tr")).to_contain_text([order])
    expect(console.card("Where it looked")).to_contain_text("Ready messagescannot be searched")
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says("Redrove 1 dead letter", "without what you have redriven since")
    expect(console.main).not_to_contain_text("It is a dead letter")
    assert console.asked("/v1/find") == 1

    console.find(order)
    console.says("The broker took it, but the search did not find where it is now")
    assert api.pull(queue)[0]["id"] == wanted
    console.button("Refresh").click()
    console.says(f"A consumer is working on it, from {queue}", "It is now leased")


def test_every_id_finds_a_dead_letter_and_no_record_passes_for_its_place(api, console):
    queue, ids = api.new_queue(), {it: unique(it) for it in ("message_id", "correlation_id", "idempotency_key")}
    keyed, plain = api.bury(queue, {"body": ""} | ids, {"body": ""})
    console.open(api, "message", id=keyed)
    console.says("Taken by the broker", "The journal knows no more")
    assert console.asked("/v1/find") == 0
    console.link("Find where it is now").click()
    console.says(f"It is a dead letter of {queue}", "It is now a dead letter")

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


def test_a_search_that_ran_out_of_time_says_so_and_can_be_given_more(api, console):
    place = {"place": "dead-letters", "subject": "", "outcome": "partly-searched", "detail": "it ended"}
    found = {"dead_letters": [], "leases": [], "journal": [], "places": [place], "complete": False, "truncated": False}
    console.page.route("**/v1/find*", lambda route: route.fulfill(json=found), times=1)
    console.open(api, "find", q=unique("nothing"), queue="tracked")
    console.says("The search is incomplete", "a place that the search missed")
    console.link("Search for up to 5 minutes").click()
    console.says("Not found in the places that were searched", "Ready messages")
    expect(console.main).not_to_contain_text("incomplete")
    assert console.asked("timeout=5m") == 1
