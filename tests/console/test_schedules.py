"""Recurring schedules, and a queue's push."""

from playwright.sync_api import expect

from harness import serving, unique
from support import three_free_ports, wait_for


def test_a_schedule_is_shown_paused_resumed_and_deleted(api, console):
    queue, name = api.new_queue(), unique("<b>tick")
    path = f"/v1/schedules/{name.replace('<', '%3C').replace('>', '%3E')}"
    api.call("PUT", path, {"cron": "* * * * * *", "timezone": "Asia/Tokyo", "message": {"queue": queue, "body": "go"}})
    wait_for("an occurrence", lambda: api.call("GET", path).get("last", {}).get("state") == "confirmed")
    console.open(api, "schedules", q=name)
    console.says(name, "* * * * * * Asia/Tokyo", f"queue {queue}", "confirmed")
    console.button("Details").click()
    console.says('"body":"go"', "token admin")
    for verb, done, state in ("Pause", "Paused", "paused"), ("Resume", "Resumed", "active"):
        console.button(verb).click()
        console.answer(f"{verb} {name}?", verb)
        console.says(f"{done}")
        wait_for(state, lambda state=state: api.call("GET", path)["state"] == state)
    console.button("Delete").click()
    console.answer(f"Delete {name}?", "Delete")
    console.says("No schedule's name contains that")


def test_a_queue_shows_its_endpoints_state_and_last_answer(vhost_url, tmp_path, console):
    url = f"http://127.0.0.1:{three_free_ports()}/private-path"
    with serving(tmp_path, vhost_url, f'endpoints = [{{ name = "e", url = "{url}", secrets = "{"A" * 32}" }}]') as (
        api,
        _,
    ):
        queue = api.new_queue()
        console.open(api, "queue", name=queue)
        console.field("Push to endpoint").fill("e")
        console.field("Max rate").fill("20.5")
        console.button("Save").click()
        console.says("Saved")
        api.publish({"queue": queue, "body": ""})
        wait_for("its failure", lambda: api.on_queue(queue, "GET")["push_status"]["state"] == "failing")
        console.button("Refresh").click()
        expect(console.card("Push")).to_contain_text("failing")
        expect(console.card("Push")).to_contain_text("Last answerno connection: Connection refused")
        expect(console.main).not_to_contain_text("private-path")
        assert api.on_queue(queue, "GET")["policy"]["max_rate"] == 20.5
