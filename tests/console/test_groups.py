"""The groups of an ordered queue."""

from playwright.sync_api import expect

from harness import serving, unique


def test_an_ordered_queue_shows_its_window_and_why_a_group_is_blocked(api, console):
    queue = unique("ordered")
    console.open(api, "new-queue")
    console.field("Name").fill(queue)
    console.field("Order").select_option("by group")
    console.button("Create").click()
    console.says("No replica that answers is consuming it")

    first, *_ = api.publish(*({"queue": queue, "group": it, "body": "pay"} for it in ("<b>one", "<b>one", "two")))
    api.settle(queue, "nack", delay="1h", reason="card declined")
    api.pull(queue)
    console.button("Refresh").click()
    rows = console.card("Groups").locator("tbody tr")
    expect(rows).to_contain_text([f"<b>one{first}Blocked22card declinedFailing since 20", "In flight"])
    console.says("3 of 25,000 messages")
    console.button("Details").first.click()
    expect(console.card("Groups").locator("pre")).to_have_text("pay")
    console.button("Retry now").click()
    console.answer("Retry the first message of group <b>one?", "Retry")
    console.says("Its backoff has ended")
    assert api.pull(queue)[0]["id"] == first


def test_an_alert_leads_to_blocked_groups_which_are_searched_and_unblocked(vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url, 'alerts.blocked_after = "1s"') as (api, _):
        api.on_queue("ledger", "PUT", body={"ordered": True})
        api.publish(*({"queue": "ledger", "group": f"Account/{it:03}", "body": ""} for it in [*range(201), 7, 8]))
        api.settle("ledger", "nack", 201, delay="1h", reason="frozen")
        console.open(api, "queues")
        expect(console.rows.locator("td.name")).to_have_text(["ledger ordered 201 blocked groups"])
        console.go("Overview")
        console.poll_until("the alert", console.main.get_by_text("A group is blocked in ledger").count)
        expect(console.health).to_have_text("1 problem")
        console.link("See blocked groups").click()
        for link, first in ("Next", 100), ("Next", 200), ("Previous", 100), ("Previous", 0):
            console.link(f"{link} page").click()
            expect(console.rows.first).to_contain_text(f"Account/{first:03}")
        console.says("Showing 100 of 201 groups")

        def dead_letter(group, meanwhile):
            console.field("Name contains").fill(f"account/{group}")
            console.button("Search").click()
            expect(console.rows).to_contain_text([group])
            expect(console.rows).to_have_count(1)
            console.button("Dead-letter").click()
            meanwhile()
            console.answer(f"Dead-letter the first message of group Account/{group}?", "Dead-letter")

        dead_letter("007", lambda: None)
        console.says("It is a dead letter", "No group matches")
        console.provoked.add("409")
        dead_letter("008", lambda: api.on_queue("ledger", "POST", "/groups/Account%2F008/reject", {"reason": "theirs"}))
        console.says("has another first message by now")
        assert [it["death"]["reason"] for it in api.on_queue("ledger", "GET", "/dead")["messages"]] == [
            "frozen",
            "theirs",
        ]
        api.has("ledger", ready=2)
        console.leave()
