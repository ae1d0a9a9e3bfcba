"""An on-call's round in Firefox. The other tests use Chromium."""

from firefox import ENTER, running


def test_a_dead_letter_is_found_and_redriven_and_every_view_opens(api, tmp_path):
    queue = api.new_queue()
    order = queue[-8:]
    api.bury(queue, {"body": f"order {order}"}, {"body": "another"}, reason="card declined")
    with running(tmp_path) as tab:
        tab.open(f"http://{api.address}/")
        tab.type("token", f"admin{ENTER}")
        tab.says("Publishes a second")

        tab.click("nav a", "Find")
        tab.type("q", f" {order} declined{ENTER}")
        tab.says("Dead letters that only contain the text")
        tab.click("main button", "Details")
        tab.click("main button", "Redrive")
        tab.click("dialog button", "Redrive")
        tab.says("Redrove 1 dead letter")

        tab.click("nav a", "Send")
        tab.type("name", queue)
        tab.click("nav a", "Scheduled")
        tab.says("not due yet")
        tab.evaluate("history.back()")
        tab.click("main button", "Send", times=2)
        tab.says("Confirmed")
        tab.click("main a", "See its timeline")
        tab.says("Accepted into the journal")

        views = {f"dead?queue={queue}": "1\N{EN DASH}1 of 1", f"queues?q={queue}": "Showing 1 of 1"}
        for view, text in (views | {f"queue?name={queue}": "Bindings", "journal?value=none": "No parked"}).items():
            tab.evaluate(f"location.hash = '#/{view}'")
            tab.says(text)
        assert tab.faults == []
    api.has(queue, ready=2, dead=1)
