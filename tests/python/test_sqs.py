"""Stock SDKs use the SQS API of a real gateway."""

import json
import re
import time
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from hashlib import md5, sha256
from secrets import token_hex
from uuid import UUID
from xml.etree import ElementTree

import pika
import pytest
from botocore.auth import SigV4Auth

from sqs_support import AWS_ENV, SECRETS, TOKENS, Link, Queue, bodies, is_linked, refused, running
from support import ROOT, node, run, three_free_ports, wait_for

CONFIGURED = """
[[queues]]
name = "sqs-configured"
visibility = "45s"
max_deliveries = 2
"""
MIB = 1 << 20
INVALID = "InvalidParameterValue"


@pytest.fixture(scope="module")
def gateway(broker_url, tmp_path_factory):
    with running(broker_url, tmp_path_factory.mktemp("sqs"), TOKENS + CONFIGURED) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def sqs(gateway):
    return gateway.client()


@pytest.fixture(scope="module")
def create(sqs):
    return partial(Queue.create, sqs)


@pytest.fixture(scope="module")
def idle(create):
    """A queue of each kind, for requests that must change nothing."""
    return {"standard": create(), "fifo": create(fifo=True)}


@pytest.fixture
def channel(broker_url):
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


def text(value, kind="String"):
    return {"DataType": kind, "StringValue": value}


def binary(value):
    return {"DataType": "Binary", "BinaryValue": value}


def entries(*fields):
    return [{"Id": str(n)} | each for n, each in enumerate(fields)]


def in_group(group, key=None):
    return {"MessageGroupId": group, "MessageDeduplicationId": key or token_hex(8)}


def outcomes(batch):
    return [it["Id"] for it in batch.get("Successful", [])], {it["Id"]: it["Code"] for it in batch.get("Failed", [])}


def receive_count(message):
    return int(message["Attributes"]["ApproximateReceiveCount"])


def state(answer):
    return answer["ResponseMetadata"]["HTTPStatusCode"], answer["ResponseMetadata"]["HTTPHeaders"]["consign-state"]


def test_the_javascript_sdk_and_sqs_consumer(gateway):
    env = {"SQS_ENDPOINT": f"http://{gateway.address}", "SQS_KEY": "admin", "SQS_SECRET": SECRETS["admin"]}
    assert "# pass 4\n" in run(node(), "--test-reporter=tap", ROOT / "tests/node/sqs.mjs", env=AWS_ENV | env).stdout


# Queues


def test_queues_are_created_found_listed_and_deleted(sqs):
    first, second = (Queue(sqs, f"sqs-listed-{n}") for n in (1, 2))
    for queue in first, second, first:
        assert sqs.create_queue(QueueName=queue.name, Attributes={"DelaySeconds": "5"})["QueueUrl"] == queue.url
    assert sqs.create_queue(QueueName=first.name)["QueueUrl"] == first.url
    with refused("QueueAlreadyExists", "DelaySeconds"):
        sqs.create_queue(QueueName=first.name, Attributes={"DelaySeconds": "6"})
    assert sqs.get_queue_url(QueueName=first.name)["QueueUrl"] == first.url
    pages = sqs.get_paginator("list_queues").paginate(QueueNamePrefix="sqs-listed", PaginationConfig={"PageSize": 1})
    assert [page["QueueUrls"] for page in pages] == [[first.url], [second.url]]

    first.delete_queue()
    assert sqs.list_queues(QueueNamePrefix="sqs-listed")["QueueUrls"] == [second.url]
    assert "QueueUrls" not in sqs.list_queues(QueueNamePrefix=first.name)
    with pytest.raises(sqs.exceptions.QueueDoesNotExist):
        sqs.get_queue_url(QueueName=first.name)


def test_tags(sqs):
    queue = Queue(sqs, "sqs-tagged")
    sqs.create_queue(QueueName=queue.name, tags={"team": "shop", "tier": "1"})
    queue.tag_queue(Tags={"tier": "2", "ägare": "Åsa"})
    queue.untag_queue(TagKeys=["team", "absent"])
    assert queue.list_queue_tags()["Tags"] == {"tier": "2", "ägare": "Åsa"}


def test_a_new_queue_has_the_defaults_of_sqs(idle):
    attributes = idle["standard"].attributes()
    for name in "CreatedTimestamp", "LastModifiedTimestamp":
        assert int(attributes.pop(name)) == pytest.approx(time.time(), abs=600)
    assert attributes == {
        "QueueArn": idle["standard"].arn,
        "VisibilityTimeout": "30",
        "DelaySeconds": "0",
        "ReceiveMessageWaitTimeSeconds": "0",
        "MessageRetentionPeriod": "345600",
        "MaximumMessageSize": str(MIB),
        "SqsManagedSseEnabled": "false",
        "ApproximateNumberOfMessages": "0",
        "ApproximateNumberOfMessagesNotVisible": "0",
        "ApproximateNumberOfMessagesDelayed": "0",
    }


@pytest.mark.parametrize("kind", ["standard", "fifo"])
def test_attributes_read_back_as_set(create, idle, kind):
    values = {
        "VisibilityTimeout": ("43200", "0"),
        "DelaySeconds": ("900", "0"),
        "ReceiveMessageWaitTimeSeconds": ("20", "1"),
        "MessageRetentionPeriod": ("1209600", "60"),
        "MaximumMessageSize": ("1024", "2048"),
        "RedrivePolicy": (idle[kind].as_target(3), idle[kind].as_target(1000)),
    }
    if kind == "fifo":
        values |= {
            # The longest that its leases can last.
            "VisibilityTimeout": ("18720", "0"),
            "ContentBasedDeduplication": ("true", "false"),
            "DeduplicationScope": ("messageGroup", "queue"),
            "FifoThroughputLimit": ("perMessageGroupId", "perQueue"),
        }
    created, changed = ({name: pair[n] for name, pair in values.items()} for n in (0, 1))
    queue = create(fifo=kind == "fifo", **created)
    assert queue.get_queue_attributes(AttributeNames=list(values))["Attributes"] == created
    queue.set_queue_attributes(Attributes=changed)
    assert queue.get_queue_attributes(AttributeNames=list(values))["Attributes"] == changed
    queue.set_queue_attributes(Attributes={"RedrivePolicy": ""})
    attributes = queue.attributes()
    assert (attributes.get("RedrivePolicy"), attributes.get("FifoQueue")) == (None, {"fifo": "true"}.get(kind))


@pytest.mark.parametrize(
    ("name", "value"),
    [("KmsMasterKeyId", "alias/aws/sqs"), ("SqsManagedSseEnabled", "true"), ("Policy", '{"Statement": []}')],
)
def test_an_attribute_that_claims_protection_is_refused_by_name(sqs, idle, name, value):
    with refused("InvalidAttributeValue", name):
        sqs.create_queue(QueueName="sqs-protected", Attributes={name: value})
    with refused("NonExistentQueue"):
        sqs.get_queue_url(QueueName="sqs-protected")
    with refused("InvalidAttributeValue", name):
        idle["standard"].set_queue_attributes(Attributes={name: value})


def test_a_configured_queue_keeps_its_policy(sqs):
    queue, dead = Queue(sqs, "sqs-configured"), Queue(sqs, "sqs-configured.dlq")
    assert sqs.create_queue(QueueName=queue.name)["QueueUrl"] == queue.url
    with refused("QueueAlreadyExists", "VisibilityTimeout"):
        sqs.create_queue(QueueName=queue.name, Attributes={"VisibilityTimeout": "30"})
    attributes = queue.attributes()
    assert attributes["VisibilityTimeout"] == "45"
    assert json.loads(attributes["RedrivePolicy"]) == json.loads(dead.as_target(2))
    queue.send("poison")
    for _ in range(2):
        queue.release(*queue.take())
    assert bodies(dead.take()) == ["poison"]


# Messages


def test_one_message(create):
    queue, body, attributes = create(), "Åsa <&> 🐇\r\n", {"MyAttribute": text("foobar")}
    trace = {"AWSTraceHeader": text("Root=1-5759e988-bd862e3fe1be46a994272793")}
    sent = queue.send(body, MessageAttributes=attributes, MessageSystemAttributes=trace)
    digests = md5(body.encode()).hexdigest(), "adb59cd4678ea5a855436b949cd07ab6"
    assert (sent["MD5OfMessageBody"], sent["MD5OfMessageAttributes"]) == digests
    assert state(sent) == (200, "confirmed")

    [message] = queue.take()
    assert (UUID(message["MessageId"]), message["Body"]) == (UUID(sent["MessageId"]), body)
    assert (message["MD5OfBody"], message["MD5OfMessageAttributes"]) == digests
    assert message["MessageAttributes"] == attributes
    assert message["Attributes"]["AWSTraceHeader"] == trace["AWSTraceHeader"]["StringValue"]
    assert int(message["Attributes"]["SentTimestamp"]) / 1000 == pytest.approx(time.time(), abs=60)
    wait_for("one in flight", lambda: queue.counts() == [0, 1, 0])
    queue.delete(message)
    assert queue.counts() == [0, 0, 0]
    assert "Messages" not in queue.receive_message()

    largest = "\n" * MIB
    queue.send(largest)
    assert bodies(queue.take()) == [largest]


def test_a_bad_entry_of_a_batch_fails_alone(create):
    queue = create()
    sent = queue.send_message_batch(Entries=entries(*({"MessageBody": body} for body in ("a", "\0", "b"))))
    assert outcomes(sent) == (["0", "2"], {"1": "InvalidMessageContents"})
    messages = sorted(queue.take(2), key=lambda message: message["Body"])
    assert [it["MessageId"] for it in messages] == [it["MessageId"] for it in sent["Successful"]]

    a, b, junk = ({"ReceiptHandle": handle} for handle in [*(it["ReceiptHandle"] for it in messages), "junk"])
    changes = entries(a | {"VisibilityTimeout": 600}, junk | {"VisibilityTimeout": 0}, b | {"VisibilityTimeout": 0})
    one_failed = ["0", "2"], {"1": "ReceiptHandleIsInvalid"}
    assert outcomes(queue.change_message_visibility_batch(Entries=changes)) == one_failed
    [again] = queue.take()
    assert (again["Body"], receive_count(again)) == ("b", 2)
    deleted = queue.delete_message_batch(Entries=entries(a, junk, {"ReceiptHandle": again["ReceiptHandle"]}))
    assert outcomes(deleted) == one_failed
    wait_for("an empty queue", lambda: queue.counts() == [0, 0, 0])


def test_purging_takes_delayed_messages_and_those_in_flight_too(create):
    queue = create()
    queue.send("in flight")
    queue.take()
    queue.send("ready")
    queue.send("delayed", DelaySeconds=900)
    wait_for("all to be counted", lambda: queue.counts() == [1, 1, 1], 10)
    queue.purge_queue()
    assert queue.counts() == [0, 0, 0]


def test_purging_frees_a_group_and_its_deduplication_ids(create):
    queue, ids = create(fifo=True), {"MessageGroupId": "g", "MessageDeduplicationId": "d"}
    queue.send("before", **ids)
    queue.take()
    queue.purge_queue()
    queue.send("after", **ids)
    assert bodies(queue.take()) == ["after"]


def test_each_message_of_a_fifo_receive_keeps_its_own_timeout(create):
    queue = create(fifo=True)
    for body in ("first", "second"):
        queue.send(body, **in_group("g"))
    _, second = queue.take(2, VisibilityTimeout=2)
    queue.change_message_visibility(ReceiptHandle=second["ReceiptHandle"], VisibilityTimeout=600)
    assert bodies(queue.poll(WaitTimeSeconds=20)) == ["first"]
    queue.delete(second)


def test_the_trace_header_becomes_an_attribute(gateway, create):
    queue, trace = create(), "Root=1-65000000-0123456789abcdef01234567;Sampled=1"
    body = json.dumps({"QueueUrl": queue.url, "MessageBody": "x"})
    assert gateway.raw(gateway.signed("SendMessage", body) | {"X-Amzn-Trace-Id": trace}, body)[0] == 200
    assert queue.take()[0]["Attributes"]["AWSTraceHeader"] == trace


@pytest.mark.parametrize(("service", "action"), [("sns", "list_topics"), ("sts", "get_caller_identity")])
def test_a_call_for_another_service_is_told_so(gateway, service, action):
    with refused("InvalidAction", f"the request is for {service.upper()}"):
        getattr(gateway.client(service=service), action)()


@pytest.mark.parametrize("fifo", [False, True])
def test_the_default_delay_and_receive_wait(create, fifo):
    queue = create(fifo=fifo, DelaySeconds=1, ReceiveMessageWaitTimeSeconds=20)
    began = time.monotonic()
    queue.send("late", **in_group("g") if fifo else {})
    assert bodies(queue.poll()) == ["late"]
    assert time.monotonic() - began >= 0.99


def test_a_request_overrides_the_default_delay_and_wait(create):
    queue = create(DelaySeconds=900, ReceiveMessageWaitTimeSeconds=20)
    queue.send("late")
    queue.send("now", DelaySeconds=0)
    assert bodies(queue.take()) == ["now"]
    began = time.monotonic()
    assert queue.poll(WaitTimeSeconds=0) == []
    assert time.monotonic() - began < 10


@pytest.mark.parametrize("fifo", [False, True])
def test_a_message_is_deleted_when_its_retention_ends(gateway, create, fifo):
    target = create(fifo=fifo)
    queue = create(fifo=fifo, MessageRetentionPeriod=1, RedrivePolicy=target.as_target(5))
    began = time.monotonic()
    queue.send("brief", **({"MessageGroupId": "g", "MessageDeduplicationId": "d"} if fifo else {}))
    wait_for("it to expire", lambda: queue.counts() == [0, 0, 0] and time.monotonic() - began >= 1, 20)
    wait_for("its deletion", lambda: gateway.native("GET", f"/v1/queues/{queue.name}/dead")["total"] == 0, 90)
    assert queue.poll() == target.poll() == []


@pytest.mark.parametrize(
    ("signed", "naming"),
    [
        ("host;host;x-amz-date;x-amz-target", "each name once"),
        ("absent;host;x-amz-date;x-amz-target", "absent"),
    ],
)
def test_signed_headers_that_no_sdk_would_write(gateway, signed, naming):
    headers = gateway.signed("ListQueues", "{}")
    headers["Authorization"] = re.sub("SignedHeaders=[^,]+", f"SignedHeaders={signed}", headers["Authorization"])
    status, code, answer = gateway.raw(headers, "{}")
    assert (status, code) == (400, "IncompleteSignature;Sender")
    assert naming in answer


def test_without_a_redrive_policy_a_message_comes_again_and_every_receive_counts(create):
    queue = create()
    queue.send("again")
    counts = [receive_count(*queue.take(VisibilityTimeout=0)) for _ in range(3)]
    for _ in range(4):
        [message] = queue.take()
        counts.append(receive_count(message))
        queue.release(message)
    assert counts == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("fifo", [False, True])
def test_a_redrive_policy_moves_a_message_after_its_last_receive(create, fifo):
    dead = create(fifo=fifo)
    queue, attributes = create(fifo=fifo, RedrivePolicy=dead.as_target(2)), {"n": text("1", "Number")}
    assert dead.list_dead_letter_source_queues()["queueUrls"] == [queue.url]
    sent = queue.send("poison", MessageAttributes=attributes, **in_group("g") if fifo else {})
    receives = [queue.take(VisibilityTimeout=0)[0] for _ in range(2)] + dead.take()
    assert [receive_count(it) for it in receives] == [1, 2, 3]
    assert len({it["Attributes"]["ApproximateFirstReceiveTimestamp"] for it in receives}) == 1
    letter = receives[-1]
    assert letter["Attributes"]["DeadLetterQueueSourceArn"] == queue.arn
    assert (letter["MessageId"], letter["Body"]) == (sent["MessageId"], "poison")
    assert letter["MessageAttributes"] == attributes
    dead.delete(letter)
    assert queue.poll() == dead.poll() == []


@pytest.mark.parametrize("fifo", [False, True])
def test_a_late_delete(create, fifo):
    queue = create(fifo=fifo, VisibilityTimeout=1)
    queue.send("slow", **in_group("g") if fifo else {})
    [first], [second] = queue.take(), queue.take(VisibilityTimeout=60)
    assert (second["MessageId"], receive_count(second)) == (first["MessageId"], 2)
    if fifo:
        with refused(INVALID, "expired"):
            queue.delete(first)
        queue.delete(second)
    else:
        queue.release(second)
        queue.delete(second)
    with refused(INVALID, "ReceiptHandle"):
        queue.change_message_visibility(ReceiptHandle=second["ReceiptHandle"], VisibilityTimeout=5)
    assert queue.poll() == []


def test_move_tasks(sqs, create):
    dead, other = create(), create()
    queue, jobs = create(RedrivePolicy=dead.as_target(1)), [str(n) for n in range(10)]

    def kill(messages):
        for message in messages:
            queue.release(message)
        wait_for("the dead letters", lambda: dead.counts()[0] == len(jobs), 20)

    def latest(status):
        [task] = sqs.list_message_move_tasks(SourceArn=dead.arn)["Results"]
        assert task["Status"] != "FAILED", task
        return task["Status"] == status and task

    queue.send_message_batch(Entries=entries(*({"MessageBody": job} for job in jobs)))
    kill(queue.take(10))
    sqs.start_message_move_task(SourceArn=dead.arn)
    task = wait_for("the move", lambda: latest("COMPLETED"), 20)
    assert (task["ApproximateNumberOfMessagesMoved"], task["ApproximateNumberOfMessagesToMove"]) == (10, 10)
    back = queue.take(10)
    assert sorted((it["Body"], receive_count(it)) for it in back) == [(job, 1) for job in jobs]

    kill(back)
    slowly = {"SourceArn": dead.arn, "DestinationArn": other.arn, "MaxNumberOfMessagesPerSecond": 1}
    handle = sqs.start_message_move_task(**slowly)["TaskHandle"]
    assert latest("RUNNING").items() >= (slowly | {"TaskHandle": handle}).items()
    with refused("UnsupportedOperation", "already"):
        sqs.start_message_move_task(SourceArn=dead.arn)
    arrived = other.take()
    sqs.cancel_message_move_task(TaskHandle=handle)
    moved = wait_for("the cancellation", lambda: latest("CANCELLED"), 20)["ApproximateNumberOfMessagesMoved"]
    assert 1 <= moved < 10
    assert sorted(bodies(arrived + other.take(moved - 1) + dead.take(10 - moved))) == jobs
    tasks = sqs.list_message_move_tasks(SourceArn=dead.arn, MaxResults=10)["Results"]
    assert [task["Status"] for task in tasks] == ["CANCELLED", "COMPLETED"]


# Other protocols


def test_attributes_are_typed_headers_over_http_and_amqp(gateway, create, channel):
    queue = create()
    attributes = {"to": text("Åsa"), "n": text("-7", "Number"), "x": text("1.5", "Number"), "raw": binary(b"\0\xff")}
    sent = queue.send("över HTTP", MessageAttributes=attributes)
    [pulled] = gateway.native("POST", f"/v1/queues/{queue.name}/pull", '{"wait": "20s"}')["messages"]
    assert (pulled["id"], pulled["body"]) == (sent["MessageId"], "över HTTP")
    assert pulled["headers"] == {"to": "Åsa", "n": -7, "x": 1.5, "raw": {"base64": "AP8="}}

    queue = create()
    sent = queue.send("över AMQP", MessageAttributes=attributes)
    _, properties, body = channel.basic_get(queue.name, auto_ack=True)
    assert (properties.message_id, body.decode()) == (sent["MessageId"], "över AMQP")
    assert [properties.headers[name] for name in attributes] == ["Åsa", -7, 1.5, b"\0\xff"]


def test_a_receive_picks_among_many_headers_by_many_names_and_a_refused_one_takes_nothing(create, channel):
    queue = create()
    headers = {f"{kind}.{n}": "v" for kind in ("a", "b") for n in range(500)}
    channel.basic_publish("", queue.name, b"x", pika.BasicProperties(headers=headers), mandatory=True)
    names = [f"c.{n}.*" for n in range(997)] + ["a.7", "b.49.*", "b.499.*"]
    with refused(INVALID, "1001"):
        queue.poll(MessageAttributeNames=[*names, "a.8"], WaitTimeSeconds=20)
    [message] = queue.take(MessageAttributeNames=names)
    assert set(message["MessageAttributes"]) == {"a.7", "b.49", *(f"b.49{n}" for n in range(10))}
    assert receive_count(message) == 1


@pytest.mark.parametrize("protocol", ["http", "amqp"])
def test_a_binary_message_from_another_protocol(gateway, create, channel, protocol):
    queue, body, headers = create(), b"\0\xff\xfe", {"to": "Åsa", "n": 7, "urgent": True}
    if protocol == "http":
        gateway.native("POST", f"/v1/queues/{queue.name}/messages", body, {"Consign-Headers": json.dumps(headers)})
    else:
        channel.basic_publish("", queue.name, body, pika.BasicProperties(headers=headers, message_id="order-1"))
    [message] = queue.take()
    assert str(UUID(message["MessageId"])) == message["MessageId"]
    assert (message["Body"], message["MD5OfBody"]) == (b64encode(body).decode(), md5(b64encode(body)).hexdigest())
    assert message["MessageAttributes"] == {
        "to": text("Åsa"),
        "n": text("7", "Number"),
        "urgent": text("true", "String.boolean"),
        "Consign.BodyEncoding": text("base64"),
    }
    queue.release(message)
    [again] = queue.take()
    queue.release(again)
    assert queue.take()[0]["MessageId"] == again["MessageId"]
    # An AMQP publisher's message gets its lasting id with its first retry.
    assert protocol == "amqp" or again["MessageId"] == message["MessageId"]

    onward = create()
    onward.send(message["Body"], MessageAttributes=message["MessageAttributes"])
    assert channel.basic_get(onward.name, auto_ack=True)[2] == body


# FIFO queues


def test_a_group_keeps_its_order_and_is_blocked_while_in_flight(create):
    queue = create(fifo=True)
    batch = entries(*({"MessageBody": f"a{n}"} | in_group("a", f"key{n}") for n in range(4)))
    numbers = [int(it["SequenceNumber"]) for it in queue.send_message_batch(Entries=batch)["Successful"]]
    assert numbers == sorted(set(numbers))
    [first] = queue.take()
    expected = in_group("a", "key0") | {"SequenceNumber": str(numbers[0])}
    assert (first["Body"], {name: first["Attributes"][name] for name in expected}) == ("a0", expected)

    queue.send("b0", **in_group("b"))
    assert bodies(queue.poll(WaitTimeSeconds=20)) == ["b0"]
    queue.release(first)
    several = queue.poll(MaxNumberOfMessages=3, WaitTimeSeconds=20)
    assert [(it["Body"], receive_count(it)) for it in several] == [("a0", 2), ("a1", 1), ("a2", 1)]
    for message in several:
        assert queue.poll() == []
        queue.delete(message)
    assert bodies(queue.take()) == ["a3"]


def test_deduplication_by_content(create):
    queue = create(fifo=True, ContentBasedDeduplication="true")
    first, again, other = (queue.send(body, MessageGroupId="g")["MessageId"] for body in "aab")
    assert first == again != other
    queue.send("a", **in_group("g", "explicit"))
    keys = []
    for _ in range(3):
        [message] = queue.take()
        keys.append(message["Attributes"]["MessageDeduplicationId"])
        queue.delete(message)
    assert keys == [sha256(b"a").hexdigest(), sha256(b"b").hexdigest(), "explicit"]


def ids_of(message):
    return {name: message["Attributes"][name] for name in ("MessageGroupId", "MessageDeduplicationId")}


def send_back(message, source, destination):
    """As a script that recovers dead letters does it. Returns the new message's id."""
    sent = destination.send(message["Body"], **ids_of(message))
    # The script may be run again after a failure.
    assert destination.send(message["Body"], **ids_of(message))["MessageId"] == sent["MessageId"]
    source.delete(message)
    assert sent["MessageId"] != message["MessageId"]
    return sent["MessageId"]


@pytest.mark.parametrize("by_content", [False, True])
def test_a_dead_letter_that_is_sent_back_with_its_own_ids_arrives_each_time_that_it_dies(create, by_content):
    dead = create(fifo=True)
    queue = create(fifo=True, RedrivePolicy=dead.as_target(1), ContentBasedDeduplication=by_content)
    ids = {"MessageGroupId": "g"} if by_content else in_group("g")
    first = latest = queue.send("job", **ids)["MessageId"]
    for _ in range(2):
        queue.release(*queue.take())
        [letter] = dead.take()
        assert ids_of(letter) == in_group("g", latest)
        latest = send_back(letter, dead, queue)
    [message] = queue.take()
    assert (message["MessageId"], ids_of(message)) == (latest, in_group("g", letter["MessageId"]))
    assert queue.send("job", **ids)["MessageId"] == first


@pytest.mark.parametrize("route", ["to another queue", "back", "back, to die again"])
def test_a_dead_letter_can_be_sent_back_with_its_own_ids_after_a_move_task(sqs, create, route):
    dead, other = create(fifo=True), create(fifo=True)
    queue = create(fifo=True, RedrivePolicy=dead.as_target(1))
    queue.send("job", **in_group("g"))
    queue.release(*queue.take())
    wait_for("the dead letter", lambda: dead.counts()[0] == 1, 20)
    place = other if route == "to another queue" else queue
    sqs.start_message_move_task(SourceArn=dead.arn, DestinationArn=place.arn)
    wait_for("the move", lambda: sqs.list_message_move_tasks(SourceArn=dead.arn)["Results"][0]["Status"] == "COMPLETED")
    if route == "back, to die again":
        queue.release(*queue.take())
        place = dead
    sent = send_back(*place.take(), place, queue)
    assert [message["MessageId"] for message in queue.take()] == [sent]


def test_a_rejected_message_can_be_sent_back_from_the_queues_own_dead_letters(sqs, gateway, create):
    queue = create(fifo=True, ContentBasedDeduplication="true")
    dead = Queue(sqs, f"{queue.name}.dlq")
    queue.send("job", MessageGroupId="g")
    [message] = queue.take()
    gateway.native("POST", f"/v1/queues/{queue.name}/reject", json.dumps({"receipts": [message["ReceiptHandle"]]}))
    sent = send_back(*dead.take(), dead, queue)
    assert [message["MessageId"] for message in queue.take()] == [sent]


def test_deduplication_holds_across_callers_replicas_and_a_restart(broker_url, tmp_path):
    port, secret = three_free_ports(), token_hex(32)
    peers = json.dumps([f"127.0.0.1:{port + n}" for n in (0, 1)])

    def replica(n):
        cluster = f'[cluster]\nnode = "r{n}"\nsecret = "{secret}"\npeers = {peers}\n'
        return running(broker_url, tmp_path / str(n), TOKENS + cluster, port + n)

    def wait_until_joined(*gateways):
        for each in gateways:
            wait_for("its peer", lambda it=each: '"up"' in json.dumps(it.native("GET", "/v1/status")["peers"]), 20)

    def send(client, body):
        """Each round has other groups, which may belong to the other replica."""
        return [Queue(client, name).send(body, **in_group(f"{body}{n}", f"key{n}"))["MessageId"] for n in range(8)]

    with replica(0) as a, replica(1) as b:
        wait_until_joined(a, b)
        name = Queue.create(a.client(), fifo=True).name
        ids = send(a.client(), "first")
        assert send(b.client("sender"), "second") == ids
    with replica(0) as a, replica(1) as b:
        wait_until_joined(a, b)
        assert send(b.client(), "third") == ids
        queue = Queue(a.client(), name)
        assert sorted((it["MessageId"], it["Body"]) for it in queue.take(8)) == [(id, "first") for id in sorted(ids)]
        assert queue.poll() == []


# A broker that is away


def test_a_send_waits_for_the_confirm_unless_that_is_turned_off(broker_url, tmp_path):
    config = TOKENS + '[limits]\ntimeout = "1s"\n'
    with (
        ThreadPoolExecutor() as pool,
        closing(Link(broker_url)) as link,
        running(link.url, tmp_path / "hasty", config + "[sqs]\nwait_for_confirm = false\n") as hasty,
        running(link.url, tmp_path / "waiting", config) as waiting,
    ):
        queue, strict = Queue.create(hasty.client()), Queue.create(waiting.client())
        link.cut()
        wait_for("the links to be down", lambda: not is_linked(hasty) and not is_linked(waiting))
        held = pool.submit(strict.send, "held")
        wait_for("the journal to have it", lambda: waiting.native("GET", "/v1/messages?state=pending")["messages"], 20)
        # These take two deadlines, so that of the held send has passed too.
        one, batch = queue.send("one"), queue.send_message_batch(Entries=entries({"MessageBody": "batch"}))
        assert state(one) == state(batch) == (200, "pending")
        assert hasty.native("GET", f"/v1/messages/{one['MessageId']}")["state"] == "pending"
        assert not held.done(), held.result()

        link.mend()
        assert state(held.result(40)) == (200, "confirmed")
        wait_for("the links", lambda: is_linked(hasty) and is_linked(waiting))
        assert bodies(strict.take()) == ["held"]
        expected = {"one": one["MessageId"], "batch": batch["Successful"][0]["MessageId"]}
        assert {it["Body"]: it["MessageId"] for it in queue.take(2)} == expected


# Access


@pytest.mark.parametrize(
    ("key", "secret", "code", "naming"),
    [
        ("admin", SECRETS["sender"], "SignatureDoesNotMatch", "secret key"),
        ("nobody", SECRETS["admin"], "InvalidClientTokenId", "nobody"),
        ("hashed", SECRETS["hashed"], "InvalidClientTokenId", "secret_sha256"),
    ],
    ids=["wrong secret", "unknown key", "hashed token"],
)
def test_bad_credentials(gateway, key, secret, code, naming):
    with refused(code, naming, 403):
        gateway.client(key, secret).list_queues()


def signing_at(minutes):
    class Skewed(SigV4Auth):
        def _modify_request_before_signing(self, request):
            request.context["timestamp"] = f"{datetime.now(UTC) + timedelta(minutes=minutes):%Y%m%dT%H%M%SZ}"
            super()._modify_request_before_signing(request)

    return Skewed


def test_a_signature_covers_the_body_the_action_and_the_date(gateway, create):
    queue = create()
    body, path = json.dumps({"QueueUrl": queue.url, "MessageBody": "pay 1"}), queue.url.split(gateway.address)[1]
    sign = partial(gateway.signed, "SendMessage", body)
    for headers, sent, code, naming in [
        (sign(), body.replace("pay 1", "pay 9"), "SignatureDoesNotMatch", "body"),
        (sign() | {"X-Amz-Target": "AmazonSQS.DeleteQueue"}, body, "SignatureDoesNotMatch", "does not match"),
        (sign(signer=signing_at(-16)), body, "SignatureDoesNotMatch", "expired"),
        (sign(signer=signing_at(16)), body, "SignatureDoesNotMatch", "not yet current"),
        ({"X-Amz-Target": "AmazonSQS.SendMessage"}, body, "MissingAuthenticationToken", "Sign"),
    ]:
        status, header, answer = gateway.raw(headers, sent)
        assert (status, header) == (403, f"{code};Sender"), answer
        assert json.loads(answer)["__type"] == f"com.amazonaws.sqs#{code}"
        assert naming in json.loads(answer)["message"]
    assert queue.poll() == []
    # Some clients post to the queue's URL.
    assert gateway.raw(sign(path, signing_at(-14)), body, path)[:2] == (200, None)
    assert bodies(queue.take()) == ["pay 1"]


def test_a_token_has_only_its_grants(gateway, create):
    client, own = gateway.client("sender"), create()
    queue = Queue(client, own.name)
    assert client.get_queue_url(QueueName=queue.name)["QueueUrl"] == queue.url
    queue.send("allowed")
    for forbidden in [
        queue.receive_message,
        queue.purge_queue,
        queue.delete_queue,
        partial(queue.set_queue_attributes, Attributes={"DelaySeconds": "1"}),
        partial(queue.tag_queue, Tags={"a": "b"}),
        partial(client.create_queue, QueueName="sqs-forbidden"),
        partial(client.start_message_move_task, SourceArn=queue.arn),
        partial(Queue(client, "orders").send, "forbidden"),
    ]:
        with refused("AccessDenied", status=403):
            forbidden()
    assert bodies(own.take()) == ["allowed"]


def test_the_query_protocol_is_refused_in_its_own_xml(gateway):
    body = "Action=ListQueues&Version=2012-11-05"
    headers = gateway.signed(None, body) | {"Content-Type": "application/x-www-form-urlencoded"}
    status, _, answer = gateway.raw(headers, body)
    error = ElementTree.fromstring(answer).find("Error")
    assert (status, error.findtext("Code")) == (400, "InvalidAction")
    assert "Query protocol" in error.findtext("Message")


def test_with_no_tokens_any_credentials_pass_but_no_web_page(broker_url, tmp_path):
    with running(broker_url, tmp_path, "") as gateway:
        queue = Queue.create(gateway.client("any", "thing"))
        queue.send("open")
        assert bodies(queue.take()) == ["open"]
        unsigned = {"X-Amz-Target": "AmazonSQS.ListQueues"}
        assert gateway.raw(unsigned, "{}")[:2] == (200, None)
        for foreign in {"Origin": "https://page.example"}, {"Host": "page.example"}:
            assert gateway.raw(unsigned | foreign, "{}")[:2] == (403, "AccessDenied;Sender")


def test_the_api_can_be_turned_off(broker_url, tmp_path):
    with running(broker_url, tmp_path, "[sqs]\nenabled = false\n") as gateway:
        body = '{"QueueName": "sqs-off"}'
        assert gateway.raw(gateway.signed("CreateQueue", body), body)[:2] in [(404, None), (405, None)]
        assert gateway.request("admin", "GET", "/v1/queues/sqs-off")[0] == 404


# Bad input

X, HANDLE = {"MessageBody": "x"}, {"ReceiptHandle": "junk"}
NOWHERE = "arn:aws:sqs:eu-north-1:000000000000:sqs-missing"
LISTS_OF_NAMES = ("AttributeNames", "MessageSystemAttributeNames", "MessageAttributeNames")
PADDED_POLICY = '{"redrivePermission":' + " " * 1024 + '"allowAll"}'
BAD_SENDS = [
    ("standard", {}, "MissingParameter", "MessageBody"),
    ("standard", {"MessageBody": "\x01"}, "InvalidMessageContents", "body"),
    ("standard", {"MessageBody": "x" * (MIB + 1)}, INVALID, str(MIB)),
    ("standard", X | {"DelaySeconds": 901}, INVALID, "DelaySeconds"),
    ("standard", X | {"MessageDeduplicationId": "k"}, INVALID, "MessageDeduplicationId"),
    ("standard", X | {"MessageAttributes": {"a b": text("x")}}, INVALID, "a b"),
    ("standard", X | {"MessageAttributes": {"a": text("x", "Date")}}, INVALID, "type"),
    ("standard", X | {"MessageAttributes": {"a": text("x", "Number")}}, INVALID, "not a number"),
    ("standard", X | {"MessageAttributes": {"consign-id": text("x")}}, INVALID, "consign-"),
    ("standard", X | {"MessageAttributes": {f"a{n}": text("x") for n in range(11)}}, INVALID, "11"),
    ("fifo", X | {"MessageDeduplicationId": "k"}, "MissingParameter", "MessageGroupId"),
    ("fifo", X | {"MessageGroupId": "g"}, INVALID, "ContentBasedDeduplication"),
    ("fifo", X | in_group("g" * 129), INVALID, "MessageGroupId"),
    ("fifo", X | in_group("g") | {"DelaySeconds": 1}, INVALID, "DelaySeconds"),
]
BAD_ON_A_QUEUE = [
    ("send_message_batch", {"Entries": []}, "EmptyBatchRequest", "at least one"),
    ("send_message_batch", {"Entries": entries(*[X] * 11)}, "TooManyEntriesInBatchRequest", "11"),
    ("send_message_batch", {"Entries": [X | {"Id": "twice"}] * 2}, "BatchEntryIdsNotDistinct", "twice"),
    ("send_message_batch", {"Entries": [X | {"Id": "a b"}]}, "InvalidBatchEntryId", "alphanumeric"),
    ("send_message_batch", {"Entries": entries(X, {"MessageBody": "x" * MIB})}, "BatchRequestTooLong", str(MIB + 1)),
    ("receive_message", {"MaxNumberOfMessages": 11}, INVALID, "MaxNumberOfMessages"),
    ("receive_message", {"WaitTimeSeconds": 21}, INVALID, "WaitTimeSeconds"),
    ("receive_message", {"VisibilityTimeout": -1}, INVALID, "VisibilityTimeout"),
    *(("receive_message", {field: ["n"] * 1001}, INVALID, f"{field} has at most 1000") for field in LISTS_OF_NAMES),
    ("delete_message", HANDLE, "ReceiptHandleIsInvalid", "receipt handle", 404),
    ("change_message_visibility", HANDLE | {"VisibilityTimeout": 43201}, INVALID, "VisibilityTimeout"),
    ("get_queue_attributes", {"AttributeNames": ["Colour"]}, "InvalidAttributeName", "Colour"),
    ("set_queue_attributes", {"Attributes": {"Colour": "red"}}, "InvalidAttributeName", "Colour"),
    ("set_queue_attributes", {"Attributes": {"DelaySeconds": "soon"}}, "InvalidAttributeValue", "DelaySeconds"),
    ("set_queue_attributes", {"Attributes": {"FifoQueue": "true"}}, "InvalidAttributeValue", "FifoQueue"),
    ("set_queue_attributes", {"Attributes": {"RedrivePolicy": "{"}}, INVALID, "RedrivePolicy"),
    ("set_queue_attributes", {"Attributes": {"RedriveAllowPolicy": PADDED_POLICY}}, "InvalidAttributeValue", "1024"),
    ("add_permission", {"Label": "a"}, "UnsupportedOperation", "grants"),
    ("remove_permission", {"Label": "a"}, "UnsupportedOperation", "grants"),
]
REDRIVE_TO_NOWHERE = {"RedrivePolicy": json.dumps({"deadLetterTargetArn": NOWHERE, "maxReceiveCount": 1})}
BAD_WITH_NO_QUEUE = [
    ("create_queue", {"QueueName": "a b"}, INVALID, "alphanumeric"),
    ("create_queue", {"QueueName": "a" * 81}, INVALID, "80"),
    ("create_queue", {"QueueName": "sqs-bad.fifo"}, INVALID, "FifoQueue"),
    ("create_queue", {"QueueName": "sqs-bad", "Attributes": {"FifoQueue": "true"}}, INVALID, ".fifo"),
    ("create_queue", {"QueueName": "sqs-bad", "Attributes": REDRIVE_TO_NOWHERE}, INVALID, "does not exist"),
    ("send_message", X, "MissingParameter", "QueueUrl"),
    ("start_message_move_task", {"SourceArn": NOWHERE}, "ResourceNotFoundException", "sqs-missing", 404),
    ("cancel_message_move_task", {"TaskHandle": "junk"}, INVALID, "task"),
]
ON_A_MISSING_QUEUE = {
    "send_message": X,
    "send_message_batch": {"Entries": entries(X)},
    "receive_message": {},
    "delete_message": HANDLE,
    "get_queue_attributes": {},
    "set_queue_attributes": {"Attributes": {"DelaySeconds": "1"}},
    "list_queue_tags": {},
    "purge_queue": {},
    "delete_queue": {},
}


def table(rows):
    cases = [pytest.param(first, fields, error, id=f"{first}-{error[1]}") for first, fields, *error in rows]
    return pytest.mark.parametrize(("subject", "fields", "error"), cases)


@table(BAD_SENDS)
def test_a_bad_send(idle, subject, fields, error):
    with refused(*error):
        idle[subject].send_message(**fields)


@table(BAD_ON_A_QUEUE)
def test_a_bad_request_about_a_queue(idle, subject, fields, error):
    with refused(*error):
        getattr(idle["standard"], subject)(**fields)


@table(BAD_WITH_NO_QUEUE)
def test_another_bad_request(sqs, subject, fields, error):
    with refused(*error):
        getattr(sqs, subject)(**fields)


@pytest.mark.parametrize("action", ON_A_MISSING_QUEUE)
def test_a_missing_queue(sqs, action):
    with refused("NonExistentQueue"):
        getattr(Queue(sqs, "sqs-missing"), action)(**ON_A_MISSING_QUEUE[action])


@pytest.mark.parametrize(
    ("action", "body", "code", "naming"),
    [
        ("Frobnicate", "{}", "InvalidAction", "Frobnicate"),
        ("ListQueues", "{", INVALID, "JSON"),
        ("ListQueues", '{"MaxResults": "many"}', INVALID, "MaxResults"),
    ],
)
def test_what_no_sdk_would_send(gateway, action, body, code, naming):
    status, header, answer = gateway.raw(gateway.signed(action, body), body)
    assert (status, header) == (400, f"{code};Sender")
    assert naming in json.loads(answer)["message"]


def test_a_long_host_is_not_repeated_for_each_queue(gateway):
    def set_host(request, **_):
        request.headers["Host"] = "h" * 260

    client = gateway.client()
    client.meta.events.register("before-sign.sqs", set_host)
    with refused(INVALID, "Host"):
        client.list_queues()
