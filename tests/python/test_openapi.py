"""The gateway's answers are those that its OpenAPI document describes, whatever schemathesis sends.

For a longer search: OPENAPI_SEED=2 OPENAPI_EXAMPLES=500 scripts/python -m pytest tests/python/test_openapi.py
"""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from secrets import token_hex

import pytest
import schemathesis
from hypothesis import strategies

from support import BARE_ENV, CONSIGN, Background, Gateway, wait_for

SEED, EXAMPLES = os.environ.get("OPENAPI_SEED", "8470"), os.environ.get("OPENAPI_EXAMPLES", "15")

# Short limits keep a generated `wait` or `timeout` from holding up the run.
GATEWAY = """
listen = "127.0.0.1:0"
publish.max_attempts = 1
limits = { wait = "100ms", timeout = "5s" }
queues = [{ name = "invoices" }, { name = "tracked", track = "1h" }]
exchanges = [{ name = "billing" }]
bindings = [{ exchange = "billing", queue = "invoices", routing_key = "#" }]
tokens = [{ name = "admin", admin = true }]
"""

# Random names and headers are nearly all refused at once, so most requests get ones that reach further.
SCHEMATHESIS = """
suppress-health-check = ["all"]
warnings = false
analysis.constants.enabled = false
cache.enabled = false
generation.database = "none"
headers.Authorization = "Bearer ${SECRET}"

[checks]
# It tolerates more than it advertises, such as "UTF-8" for "utf8", and it refuses what a schema cannot rule out.
negative_data_rejection.enabled = false
positive_data_acceptance.enabled = false
# A cancelled message keeps its record, and only some messages have one.
use_after_free.enabled = false
ensure_resource_availability.enabled = false
# `no_fault` is stricter about these two.
not_a_server_error.expected-statuses = ["2xx", "4xx", "503", "504"]

[dictionaries]
queues.values = ["invoices", "tracked", "invoices.dlq", "a/b %2F é"]
exchanges.values = ["billing", "amq.topic", "a/b %2F é"]
brokers.values = ["default"]
headers.values = ['{"tenant": "a"}', '{"n": -1.5e300, "list": [null, {"k": true}]}']
types.values = ["quorum", "classic", "direct", "topic", "fanout", "headers", "x-missing"]

[parameters]
"path.queue" = { dictionary = "queues", probability = 0.7 }
"path.exchange" = { dictionary = "exchanges", probability = 0.7 }
"body.queue" = { dictionary = "queues", probability = 0.7 }
"body.exchange" = { dictionary = "exchanges", probability = 0.7 }
"body.type" = { dictionary = "types", probability = 0.9 }
"body.messages[*].queue" = { dictionary = "queues", probability = 0.9 }
"query.broker" = { dictionary = "brokers", probability = 0.95 }
"header.Consign-Headers" = { dictionary = "headers", probability = 0.9 }

# Its answer never ends.
[[operations]]
include-operation-id = "listen"
enabled = false

# No server answers, so each would take its whole timeout.
[[operations]]
include-operation-id = ["requestFromQueue", "requestFromExchange"]
parameters = { "query.timeout" = "20ms" }

# Everything after it would be refused.
[[operations]]
include-operation-id = "drain"
enabled = false
"""

schemathesis.openapi.format(
    "duration-with-unit",
    strategies.sampled_from(["0", "1ms", "50ms"])
    | strategies.from_regex(r"[0-9]{1,20}(\.[0-9])?(ns|ms|s|m|h|d|y)", fullmatch=True),
)


@schemathesis.hook
def before_call(_context, case, _kwargs):
    """Its stateful phase can make a header's value a list, which its HTTP client then refuses to send."""
    for name, value in list((case.headers or {}).items()):
        if not isinstance(value, str | bytes):
            case.headers[name] = json.dumps(value)


@schemathesis.check
def no_fault(_context, response, case):
    """With a healthy broker, a 5xx is right only for a `timeout` that was short or a queue that was made full."""
    if response.status_code >= 500:
        assert response.json()["code"] in ("confirm-timeout", "reply-timeout", "broker-refused"), response.text


@schemathesis.check
def code_is_documented(_context, response, case):
    documented = case.operation.responses.find_by_status_code(response.status_code)
    if documented and response.status_code >= 400 and case.method.lower() == case.operation.method.lower():
        assert f"`{response.json()['code']}`" in documented.definition["description"], response.text


@pytest.fixture
def own_gateway(broker_url, tmp_path):
    """These tests drain it and delete its queues."""
    secret, config = token_hex(32), tmp_path / "consign.toml"
    config.write_text(f"{GATEWAY}journal.dir = '{tmp_path}/journal'\nbrokers.default.urls = ['{broker_url}']\n")
    env = BARE_ENV | {"CONSIGN__TOKENS__0__SECRETS": f'["{secret}"]'}
    with Background(CONSIGN, "serve", "--config", config, env=env) as serving:
        address = serving.wait_for("it listened", lambda: re.search(r"listening address=(\S+)", serving.stderr))
        gateway = Gateway(address[1], {"admin": secret})
        wait_for("its links", lambda: gateway.request("admin", "GET", "/readyz?broker=default")[0] == 200)
        yield gateway
        assert serving.process.poll() is None and "panicked" not in serving.stderr


def test_every_success_and_every_shape_of_problem_conforms(own_gateway):
    """Random requests seldom hold a lease or find a dead letter, so this leads the way."""
    schema = schemathesis.openapi.from_url(f"http://{own_gateway.address}/openapi.json")
    # It asks for errors, and names the status that each request must get.
    schema.config.checks.update(excluded_check_names=["not_a_server_error", "no_fault", "positive_data_acceptance"])
    names, seen = {"queue": "walk", "exchange": "walk", "replica": "walk", "schedule": "walk"}, set()

    def call(status, name, body=None, headers=None, **query):
        operation = schema.find_operation_by_id(name)
        media_type = "application/octet-stream" if isinstance(body, bytes) else "application/json"
        content = {} if body is None else {"body": body, "media_type": media_type}
        case = operation.Case(path_parameters=dict(names), query=query, headers=headers, **content)
        response = case.call(headers={"Authorization": f"Bearer {own_gateway.secrets['admin']}"})
        case.validate_response(response)
        seen.add((name, str(status)))
        assert response.status_code == status, response.text
        return name == "getMetrics" or name.startswith("requestFrom") or response.json()

    def lease():
        [message] = wait_for("a message", lambda: call(200, "pull", {"wait": "100ms"})["messages"])
        return {"receipts": [message["receipt"]]}

    for status in (201, 200):
        call(status, "declareQueue", {})
        call(status, "declareExchange", {"type": "direct"})
    call(409, "declareExchange", {"type": "fanout"})
    binding = {"exchange": "walk", "queue": "walk"}
    call(200, "declareBinding", binding)
    call(200, "updateQueue", {"max_deliveries": 9, "tags": {"team": "shop"}})
    for name in ("pauseQueue", "getCatalog", "resumeQueue"):
        call(200, name)

    full = {"Consign-Headers": json.dumps({"n": [1, None]}), "Idempotency-Key": "k", "Content-Encoding": "gzip"}
    for status, headers in ((201, full), (202, {"Prefer": "respond-async"})):
        call(status, "publishToQueue", b"\xff", headers, priority=1, type="t", reply_to="r", correlation_id="c")
        headers.pop("Idempotency-Key", None)
        call(status, "publishToExchange", b"text", headers, ttl="1h")
        call(status, "publishBatch", {"messages": [{"queue": "walk", "json": None}]}, headers)
    call(422, "publishBatch", {"messages": [{"queue": "walk", "body": ""}, {"exchange": "amq.direct", "body": ""}]})

    call(200, "extend", held := lease())
    call(200, "release", held)
    call(410, "ack", held)
    call(410, "pull", {"ack": held["receipts"]})
    call(200, "ack", lease())
    call(200, "nack", lease())
    for removal in ("redriveDeadLetters", "discardDeadLetters"):
        call(200, "reject", lease() | {"reason": "no"})
        wait_for("a dead letter", lambda: call(200, "listDeadLetters")["messages"])
        assert call(200, "findMessages", q="no", queue="walk")["dead_letters"]
        call(200, removal, {"all": True})
    names["redrive"] = call(201, "startRedrive", {"all": True, "rate": 5, "destination": "walk"})["id"]
    assert call(200, "listRedrives")["redrives"]
    call(200, "cancelRedrive")
    call(200, "getAccess", queue="walk")

    call(200, "purgeQueue", {"all": True})
    for name in ("requestFromQueue", "requestFromExchange"):
        with ThreadPoolExecutor() as pool:
            calling = pool.submit(call, 200, name, b"ping", correlation_id="c")
            call(200, "reply", {"receipt": lease()["receipts"][0], "body": "pong", "type": "t"})
            calling.result()
    call(504, "requestFromQueue", b"ping", timeout="200ms")

    call(200, "deleteBinding", **binding)
    names["id"] = call(202, "publishToExchange", b"lost", {"Prefer": "respond-async", "Idempotency-Key": "lost"})["id"]

    def parked():
        wait_for("it to be parked", lambda: call(200, "getMessage")["state"] == "parked")

    parked()
    assert call(504, "publishToExchange", b"lost", {"Idempotency-Key": "lost"})["id"] == names["id"]
    assert call(200, "listMessages", state="parked")["messages"]
    call(200, "retryMessage")
    parked()
    call(200, "retryMessages", {"all": True})
    call(200, "cancelMessages", {"correlation_id": "none"})
    parked()
    call(200, "cancelMessage")

    assert call(200, "importJournal", {"lines": call(200, "exportJournal")["lines"]})["present"]
    call(404, "forgetReplica")

    plain, names["queue"], names["group"] = names["queue"], "walk-in-order", "g"
    call(201, "declareQueue", {"ordered": True})
    first = call(201, "publishToQueue", b"x", group="g")["id"]
    assert call(200, "listGroups")["groups"]
    assert call(200, "getGroup")["message"]
    call(200, "retryGroup", {})
    call(200, "rejectGroup", {"id": first})
    names["queue"] = plain

    settings = {"cron": "* * * * * *", "message": {"queue": plain, "json": [1], "headers": {"a": None}, "ttl": "1h"}}
    call(201, "putSchedule", settings)
    call(200, "putSchedule", settings)
    wait_for("an occurrence", lambda: call(200, "getSchedule").get("last"))
    assert call(200, "listSchedules")["schedules"] and call(200, "getCatalog")["schedules"]
    for name in "pauseSchedule", "resumeSchedule", "deleteSchedule":
        call(200, name)
    call(404, "getSchedule")

    call(200, "drain")
    call(503, "checkReadiness")
    for name in (
        *("resume", "checkHealth", "checkReadiness", "getStatus", "getMetrics", "getOpenApi"),
        *("listQueues", "listExchanges", "listBindings", "getQueue", "getExchange"),
        *("purgeQueue", "deleteQueue", "deleteExchange"),
    ):
        call(200, name)

    operations = [operation for path in schema.raw_schema["paths"].values() for operation in path.values()]
    successes = {(it["operationId"], status) for it in operations for status in it["responses"] if status < "300"}
    # The first takes a replica which is away, and its answer is the status. test_broadcasts.py has the second.
    assert successes - seen == {("forgetReplica", "200"), ("listen", "200")}


def test_schemathesis_finds_nothing(own_gateway, tmp_path):
    (tmp_path / "schemathesis.toml").write_text(SCHEMATHESIS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"http://{own_gateway.address}/openapi.json"]
    here = Path(__file__)
    env = {"SECRET": own_gateway.secrets["admin"], "SCHEMATHESIS_HOOKS": here.stem, "PYTHONPATH": str(here.parent)}
    env |= {name: value for name, value in os.environ.items() if name == "PYTHONPYCACHEPREFIX"}
    options = ["--seed", SEED, "--max-examples", EXAMPLES, "--no-color"]
    assert subprocess.run(command + options, cwd=tmp_path, env=BARE_ENV | env).returncode == 0
