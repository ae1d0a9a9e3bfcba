"""The console behind a proxy, over TLS, and with the broker's management API."""

import pika
from playwright.sync_api import expect

from harness import SecureApi, serving, unique
from network import reverse_proxy
from python.conftest import running_broker
from support import run, three_free_ports, wait_for


def find_and_redrive(api, console):
    queue, order = api.new_queue(), unique("order")
    api.bury(queue, {"body": "", "correlation_id": order})
    console.go("Find")
    console.find(order)
    console.button("Redrive").click()
    console.answer(f"Redrive 1 dead letter of {queue}?", "Redrive")
    console.says("Redrove 1 dead letter")
    api.has(queue, ready=1, dead=0)


def test_two_gateways_under_prefixes_of_one_proxy_keep_their_own_tokens(api, vhost_url, tmp_path, console):
    with serving(tmp_path, vhost_url) as (other, _), reverse_proxy({"eu": api.address, "us": other.address}) as origin:
        console.origin = origin
        console.page.goto(f"{origin}/eu/console/")
        assert console.page.url == f"{origin}/eu/console"
        console.sign_in("admin")
        console.says("Publishes a second")
        expect(console.main).not_to_contain_text("No metrics")
        find_and_redrive(api, console)
        assert all(it.startswith(f"{origin}/eu/") for it in console.requests)

        console.page.goto(f"{origin}/us/")
        assert console.page.url == f"{origin}/us/console"
        expect(console.page.get_by_label("Token")).to_be_visible()
        console.leave()


def test_it_works_over_tls(vhost_url, tmp_path, console):
    cert, key = tmp_path / "server.pem", tmp_path / "server.key"
    options = ["-x509", "-nodes", "-newkey", "rsa:2048", "-subj", "/CN=localhost", "-out", cert, "-keyout", key]
    run("openssl", "req", *options)
    with serving(tmp_path, vhost_url, f'tls = {{ cert = "{cert}", key = "{key}" }}', client=SecureApi) as (api, _):
        secure = console.another_tab(ignore_https_errors=True)
        secure.open(api, token=None)
        secure.sign_in("admin")
        secure.says("Nothing needs attention")
        find_and_redrive(api, secure)
        secure.check()
        secure.page.close()


def test_with_the_management_api_queues_of_others_and_their_letters_are_shown(tmp_path, console):
    folder, port = tmp_path / "broker", three_free_ports()
    folder.mkdir()
    (folder / "plugins").write_text("[rabbitmq_management].")
    (folder / "rabbitmq.conf").write_text(
        f"management.tcp.ip = 127.0.0.1\nmanagement.tcp.port = {port}\ncollect_statistics_interval = 500\n"
    )
    toml = f'brokers.default.management_url = "http://127.0.0.1:{port}"'
    with running_broker(folder) as url, serving(tmp_path, url, toml) as (api, _):
        with pika.BlockingConnection(pika.URLParameters(url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            for queue in "Legacy", "Legacy.dlq":
                channel.queue_declare(queue, durable=True, arguments={"x-max-length": 9})
                channel.basic_publish("", queue, "theirs", pika.BasicProperties(correlation_id="inv-1"))
        wait_for(
            "the broker's statistics", lambda: [it["dead"] for it in api.call("GET", "/v1/queues")["queues"]] == [1]
        )
        console.open(api, "dead")
        expect(console.rows.locator("td.name")).to_have_text(["Legacy"])
        console.link("Legacy").click()
        console.says("classic", "x-max-length", "neither the config file nor the catalog")
        console.go("Find")
        console.find("inv-1")
        console.says("a place that the search missed", "name it as the queue's dead_letter_queue")
        expect(console.main).not_to_contain_text("name such a queue")
        api.on_queue("Legacy", "PATCH", body={"dead_letter_queue": "Legacy.dlq"})
        console.button("Refresh").click()
        console.says("It is a dead letter of Legacy")
        console.leave()
