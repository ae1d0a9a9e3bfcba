"""The examples keep their promises against a real gateway, with faults from a relay on loopback."""

import json
import re
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from secrets import token_hex
from urllib.parse import quote

import pika
import pytest

from support import BARE_ENV, ROOT, Background, run, wait_for

HTTP_PUBLISHERS = ["shell/publish.sh", "python/publish.py", "node/publish.mjs"]
HTTP_WORKERS = ["shell/worker.sh", "python/worker.py", "node/worker.mjs"]
STREAM, SUBSCRIBE = "python-grpc/publish_stream.py", "python-grpc/subscribe.py"
PUBLISHERS, WORKERS = [*HTTP_PUBLISHERS, STREAM], [*HTTP_WORKERS, SUBSCRIBE]
UNKNOWN, REFUSED = 1, 3
BODY = '{"to": "Åsa",  "amount": 12.50}'


class Relay:
    """Passes bytes to the gateway. The first requests that hold `marker` meet the `faults`, one each.

    A fault is an answer to give in the gateway's place, or a condition. Then the request goes through, its answer is
    dropped, and the connection is cut once the condition holds.
    """

    def __init__(self, gateway, marker, faults):
        host, port = gateway.address.split(":")
        self.target, self.marker, self.faults = (host, int(port)), marker.encode(), list(faults)
        self.times = []
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.spawn(self.accept)

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    @staticmethod
    def spawn(function, *arguments):
        def until_closed():
            with suppress(OSError):
                function(*arguments)

        threading.Thread(target=until_closed, daemon=True).start()

    def accept(self):
        while True:
            self.spawn(self.serve, self.listener.accept()[0])

    def serve(self, client):
        muted = threading.Event()

        def answers():
            while data := server.recv(65536):
                if not muted.is_set():
                    client.sendall(data)
            cut()

        def cut(condition=lambda: True):
            wait_for("the request to take effect", condition)
            client.shutdown(socket.SHUT_RDWR)

        with client, socket.create_connection(self.target) as server:
            self.spawn(answers)
            while data := client.recv(65536):
                if self.marker in data and not muted.is_set():
                    self.times.append(time.monotonic())
                    fault = self.faults.pop(0) if self.faults else None
                    if isinstance(fault, bytes):
                        client.sendall(fault)
                        while client.recv(65536):
                            pass
                        break
                    if fault:
                        muted.set()
                        self.spawn(cut, fault)
                server.sendall(data)
            server.shutdown(socket.SHUT_RDWR)


def http_answer(status, body, *headers):
    return "\r\n".join(
        [f"HTTP/1.1 {status} Fault", f"Content-Length: {len(body)}", "Connection: close", *headers, "", body]
    ).encode()


def problem(status, code, *headers, **fields):
    body = {"status": status, "code": code, "detail": "from the relay", "retryable": status in (429, 503)} | fields
    return http_answer(status, json.dumps(body), *headers)


class Case(ExitStack):
    """One example, with a queue of its own whose name needs escaping."""

    def __init__(self, gateway, folder, example):
        super().__init__()
        self.gateway, self.example = gateway, example
        self.command = [sys.executable, folder / example] if example.endswith(".py") else [folder / example]
        self.queue = f"pay/{token_hex(4)} #1"
        self.env = {"CONSIGN_URL": f"http://{gateway.address}", "CONSIGN_TOKEN": gateway.secrets["admin"]}
        self.api("PUT", "")

    def api(self, method, path, fields=None, headers=None):
        body = json.dumps(fields) if isinstance(fields, dict) else fields
        path = f"/v1/queues/{quote(self.queue, safe='')}{path}"
        status, text = self.gateway.request("admin", method, path, body, headers)
        assert status in (200, 201), text
        return json.loads(text)

    def relay(self, marker, *faults):
        relay = Relay(self.gateway, marker, faults)
        self.callback(relay.close)
        self.env["CONSIGN_URL"] = f"http://{relay.address}"
        return relay

    def publish(self, key, status=0):
        """Runs the publisher. Keys are shared by all queues, so the tests make them from `self.key`."""
        arguments, stdin = ([], f"{key} {BODY}\n") if self.example == STREAM else ([key], BODY)
        return run(*self.command, self.queue, *arguments, env=self.env, stdin=stdin, status=status)

    @property
    def key(self):
        return re.sub(r"\W", "-", self.queue)

    def worker(self, visibility=30):
        env = BARE_ENV | self.env | {"VISIBILITY": str(visibility)}
        return self.enter_context(Background(*self.command, self.queue, env=env))

    def send(self, message_id, job):
        self.api("POST", f"/messages?message_id={message_id}", job)

    def busy_worker(self, message_id, seconds):
        """A worker with a short lease that has started on a job."""
        self.send(message_id, {"seconds": seconds})
        worker = self.worker(visibility=4)
        printed(worker, f"started {message_id}")
        return worker

    def pull(self, **fields):
        return self.api("POST", "/pull", {"max": 1000} | fields)["messages"]

    def counts(self):
        queue = self.api("GET", "")
        return queue["ready"], queue["leased"], queue["dead"]

    def dead(self):
        return {it.get("message_id"): it["death"] for it in self.api("GET", "/dead")["messages"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the examples, with stubs made by the command in their README."""
    root = tmp_path_factory.mktemp("examples")
    for name in ("examples", "proto"):
        shutil.copytree(ROOT / name, root / name)
    [commands] = re.findall(r"^out=.*\npython3 -m grpc_tools.*$", (ROOT / "examples/README.md").read_text(), re.M)
    run("bash", "-ec", f'cd "$0"\n{commands}', root)
    return root / "examples"


@pytest.fixture
def each(gateway, folder):
    """Runs a scenario for several examples side by side, since most of its time is spent waiting."""

    def one(scenario, example):
        try:
            with Case(gateway, folder, example) as case:
                scenario(case)
        except Exception as error:
            error.add_note(f"in {example}")
            raise

    def side_by_side(examples, scenario):
        with ThreadPoolExecutor(len(examples)) as pool:
            list(pool.map(partial(one, scenario), examples))

    return side_by_side


def printed(worker, line):
    worker.wait_for(repr(line), lambda: line in worker.stdout.splitlines())


@contextmanager
def frozen(worker):
    worker.signal(signal.SIGSTOP)
    yield
    worker.signal(signal.SIGCONT)


def test_every_example_is_tested():
    found = {str(path.relative_to(ROOT / "examples")) for path in ROOT.glob("examples/*/*") if path.is_file()}
    # test_push.py has the endpoint, and test_outbox.py the last two.
    assert found == {*PUBLISHERS, *WORKERS, "python/endpoint.py", "python-outbox/relay.py", "python-outbox/schema.sql"}


def test_a_lost_answer_gives_one_message(each):
    def scenario(case):
        relay = case.relay(case.key, lambda: case.counts()[0] == 1)
        done = case.publish(case.key)
        assert len(relay.times) == 2
        [message] = case.pull()
        assert (message["body"], message["idempotency_key"]) == (BODY, case.key)
        assert done.stdout.endswith(f"{message['id']} confirmed\n")

    each(PUBLISHERS, scenario)


def test_a_refusal_is_final(each):
    def scenario(case):
        case.api("DELETE", "")
        relay = case.relay(case.key)
        done = case.publish(case.key, status=REFUSED)
        assert "queue-not-found" in done.stdout + done.stderr
        assert len(relay.times) == 1

    each(PUBLISHERS, scenario)


def test_a_refusal_after_a_lost_answer_is_not_called_a_refusal(each):
    def scenario(case):
        case.relay(case.key, lambda: case.counts()[0] == 1, problem(401, "unauthenticated"))
        assert "outcome unknown" in case.publish(case.key, status=UNKNOWN).stderr

    each(HTTP_PUBLISHERS, scenario)


def test_a_publisher_heeds_retry_after_and_sees_through_a_proxy(each):
    def scenario(case):
        busy = problem(503, "overloaded", "Retry-After: 2")
        relay = case.relay(case.key, http_answer(502, '{"message": "Bad Gateway"}'), busy)
        case.publish(case.key)
        assert relay.times[2] - relay.times[1] >= 2
        assert len(case.pull()) == 1

    each(HTTP_PUBLISHERS, scenario)


def test_pending_is_a_success(each):
    def scenario(case):
        case.relay(case.key, problem(504, "confirm-timeout", id="01a", state="pending"))
        assert case.publish(case.key).stdout == "01a pending\n"

    each(HTTP_PUBLISHERS, scenario)


def test_nothing_is_published_without_a_key(each):
    def scenario(case):
        assert "key" in case.publish("", status=UNKNOWN if case.example == STREAM else REFUSED).stderr
        assert case.pull() == []

    each(PUBLISHERS, scenario)


def test_empty_input_is_refused(each):
    def scenario(case):
        assert "empty" in run(*case.command, case.queue, case.key, env=case.env, stdin="", status=REFUSED).stderr
        assert case.pull() == []

    each([it for it in PUBLISHERS if it != STREAM], scenario)


def test_a_stream_that_is_cut_gives_each_message_once(each):
    def scenario(case):
        keys = [f"{case.key}-{n:03}" for n in range(200)]
        case.relay(case.key, lambda: case.counts()[0] > 0)
        lines = "\ufeff" + "".join(f"{key} {{}}\r\n" for key in keys)
        done = run(*case.command, case.queue, env=case.env, stdin=lines)
        assert "again" in done.stderr
        assert sorted(line.split()[:2] for line in done.stdout.splitlines()) == [[key, "kept"] for key in keys]
        pulled = []
        while messages := case.pull():
            pulled += [message["idempotency_key"] for message in messages]
        assert sorted(pulled) == keys

    each([STREAM], scenario)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_waits_for_the_work_and_its_ack(each, number):
    def scenario(case):
        case.api("POST", "/messages", {"seconds": 1}, {"Idempotency-Key": case.key})
        worker = case.worker()
        printed(worker, f"started {case.key}")
        worker.signal(number)
        assert worker.wait() == 0
        assert worker.stdout == f"started {case.key}\nfinished {case.key}\n"
        assert (case.pull(), case.counts()[1:]) == ([], (0, 0))

    each(WORKERS, scenario)


def test_a_message_that_arrives_during_a_stop_is_released(each):
    def scenario(case):
        relay, worker = case.relay("/pull"), case.worker()
        worker.wait_for("a pull", lambda: relay.times)
        worker.signal(signal.SIGTERM)
        case.send("late", {})
        assert (worker.wait(), worker.stdout) == (0, "")
        assert [message["attempt"] for message in case.pull(wait="10s")] == [1]

    each(HTTP_WORKERS, scenario)


def test_work_longer_than_the_visibility_is_not_redelivered(each):
    def scenario(case):
        worker = case.busy_worker("long", seconds=5)

        def finished_with_no_rival_served():
            assert case.pull(wait="250ms") == []
            return "finished long" in worker.stdout

        worker.wait_for("the work", finished_with_no_rival_served)
        worker.wait_for("the ack", lambda: case.counts() == (0, 0, 0))
        assert worker.stdout == "started long\nfinished long\n"

    each(WORKERS, scenario)


@pytest.mark.filterwarnings("ignore:BlockingConnection is deprecated")
def test_a_failure_is_nacked_and_a_bad_message_is_rejected(each, broker_url):
    def scenario(case):
        case.send("bad", b"\xff not JSON")
        with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
            channel = connection.channel()
            channel.confirm_delivery()
            channel.basic_publish("", case.queue, b"{}")
        case.send("failing", {"fail": True})
        # Only a nack brings it back before the test gives up.
        worker = case.worker(visibility=600)
        worker.wait_for("a second attempt", lambda: worker.stdout.count("started failing") >= 2)
        assert "finished" not in worker.stdout
        dead = worker.wait_for("two dead letters", lambda: len(found := case.dead()) == 2 and found)
        assert [dead[name]["cause"] for name in ("bad", None)] == ["rejected", "rejected"]

    each(WORKERS, scenario)


def test_an_ack_whose_answer_is_lost_is_sent_again(each):
    def scenario(case):
        case.send("one", {})
        relay = case.relay("/ack", lambda: case.counts()[1] == 0)
        worker = case.worker()
        worker.wait_for("a second ack", lambda: len(relay.times) == 2)
        case.send("two", {})
        printed(worker, "finished two")
        assert worker.stdout.count("started one") == 1
        assert "lease-expired" not in worker.stderr

    each(HTTP_WORKERS, scenario)


def test_a_worker_outlives_a_lost_lease(each):
    def scenario(case):
        worker = case.busy_worker("slow", seconds=3)
        with frozen(worker):
            case.api("DELETE", "")
            case.api("PUT", "")
        worker.wait_for("word of the loss", lambda: re.search("lease-expired|FAILED_PRECONDITION", worker.stderr))
        case.send("next", {})
        printed(worker, "finished slow")
        printed(worker, "finished next")

    each(WORKERS, scenario)


def test_a_worker_rides_out_a_cut_connection(each):
    def scenario(case):
        case.relay("/Subscribe" if case.example == SUBSCRIBE else "/pull", lambda: True)
        worker = case.worker()
        worker.wait_for("word of the cut", lambda: re.search("no-answer|UNAVAILABLE", worker.stderr))
        case.send("after", {})
        printed(worker, "finished after")

    each(WORKERS, scenario)


def test_a_worker_ends_on_a_wrong_token(each):
    def scenario(case):
        case.env["CONSIGN_TOKEN"] = "wrong"
        worker = case.worker()
        assert worker.wait() == 1
        assert "unauthenticated" in worker.stderr.lower()

    each(WORKERS, scenario)
