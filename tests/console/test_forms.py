"""Sending a message, and what forms keep."""

import re

from playwright.sync_api import expect

from harness import unique


def test_a_double_click_sends_once_and_a_repeat_is_asked_about(api, console):
    queue = api.new_queue()
    console.open(api, "send")
    console.field("Name").fill(f" {queue} ")
    console.button("Send").click()
    console.says("Confirmed")
    # The second click of a double click, after the gateway has answered the first.
    console.button("Send").dispatch_event("click", {"detail": 2})
    expect(console.page.get_by_role("dialog")).to_have_count(0)
    console.button("Send").click()
    console.answer("Send the same message again?", "Go back")
    assert console.asked("/v1/publish") == 1
    console.button("Send").click()
    console.answer("Send the same message again?", "Send another")
    api.has(queue, ready=2)


def test_mistakes_are_named_plainly_and_leave_no_success_up(api, console):
    queue = api.new_queue()
    console.provoked.add("400")
    console.open(api, "send", queue=queue)
    console.field("Delay").fill("1h")
    console.button("Send").click()
    console.says("Scheduled", "It is due at 20")
    console.field("Headers, as a JSON object").fill("{")
    console.button("Send").click()
    expect(console.main).not_to_contain_text("Scheduled")

    console.field("Headers, as a JSON object").fill("")
    console.field("Delay").fill("soon")
    console.button("Send").click()
    expect(console.main.locator(".notice p")).to_have_text(re.compile(r"^Delay: (?!.*(messages\[|column))"))

    console.field("Delay").fill("")
    console.field("Body").fill('{"order": 17')
    console.button("Send").click()
    console.answer("The body is not valid JSON", "Send it anyway")
    console.says("Confirmed")
    assert api.pull(queue)[0]["body"] == '{"order": 17'


def test_a_gateway_that_is_frozen_does_not_leave_a_send_waiting(api, console):
    held = []
    console.page.route("**/v1/publish*", lambda route: held.append(route))
    console.provoked.add("net::ERR_")
    console.open(api, "send", queue="frozen")
    console.button("Send").click()
    console.says("Sending…")
    console.page.clock.fast_forward(20_000)
    console.says("No answer came in 20 s", "It may have been accepted")
    held[0].abort()


def test_what_was_typed_outlasts_back_and_not_a_sign_out(api, console):
    name = unique("typed")
    console.open(api, "new-queue")
    console.field("Name").fill(name)
    console.button("Add a tag").click()
    console.field("Tag name").fill("team")
    console.go("Journal")
    console.field("Exact value").fill("order-17")
    console.go("Send")
    console.field("Send to").select_option("exchange")
    console.field("Routing key").fill("order.created")
    console.field("Body").fill("a long story")

    console.go("Overview")
    console.page.go_back()
    expect(console.field("Routing key")).to_be_visible()
    expect(console.field("Body")).to_have_value("a long story")
    console.page.go_back()
    expect(console.field("Exact value")).to_have_value("order-17")
    console.says("This list is for the search before")
    console.page.go_back()
    expect(console.field("Name")).to_have_value(name)
    expect(console.field("Tag name")).to_have_value("team")

    console.button("Sign out").click()
    expect(console.page.get_by_label("Token")).to_have_value("")
    console.provoked.add("403")
    console.sign_in("team")
    expect(console.field("Name")).to_have_value("")
    console.page.go_forward()
    console.page.go_forward()
    expect(console.field("Body")).to_have_value("")


def test_a_link_beats_what_was_typed_before(api, console):
    queue = api.new_queue()
    console.open(api, "queue", name=queue)
    console.link("Send a test").click()
    console.field("Name").fill("another")
    console.page.go_back()
    console.link("Send a test").click()
    expect(console.field("Name")).to_have_value(queue)


def test_a_draft_undoes_no_change_of_a_colleague_and_goes_with_its_queue(api, console):
    queue = api.new_queue()
    console.open(api, "queue", name=queue)
    console.field("Max deliveries").fill("7")
    console.field("Visibility").fill("2m")
    console.go("Overview")
    api.on_queue(queue, "PATCH", body={"max_deliveries": 20})
    console.page.go_back()
    console.says("Some of what you typed was dropped")
    expect(console.field("Max deliveries")).to_have_value("20")
    expect(console.field("Visibility")).to_have_value("2m")

    console.button("Delete").click()
    console.answer(f"Delete {queue}?", "Delete")
    console.link("See queues").click()
    api.on_queue(queue, "PUT", body={"type": "classic"})
    console.page.go_back()
    expect(console.field("Visibility")).to_have_value("30s")


def test_a_refused_save_is_on_the_screen_and_names_the_limit(api, console):
    queue = api.new_queue()
    console.provoked.add("400")
    console.page.set_viewport_size({"width": 1280, "height": 500})
    console.open(api, "queue", name=queue)
    console.field("Max deliveries").fill("8.0")
    console.field("Visibility").fill("13h")
    console.page.keyboard.press("Enter")
    expect(console.main.locator(".notice", has_text="12h (limits.lease)")).to_be_in_viewport(ratio=0.9)
    console.field("Visibility").fill("1h")
    console.page.keyboard.press("Enter")
    console.says("Saved")
    assert api.on_queue(queue, "GET")["policy"]["max_deliveries"] == 8
