"""Gateways for the SQS tests, stock boto3 clients for them, and a link to the broker that can be cut."""

import json
import os
import re
import signal
import socket
import threading
from contextlib import closing, contextmanager, suppress
from hashlib import sha256
from http.client import HTTPConnection
from secrets import token_hex
from urllib.parse import urlsplit

import boto3
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import ClientError

from support import BARE_ENV, CONSIGN, Background, Gateway

# An SDK must not look for settings or credentials anywhere.
AWS_ENV = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(AWS_ENV)

REGION, ACCOUNT = "eu-north-1", "000000000000"
SECRETS = {name: token_hex(32) for name in ("admin", "sender", "hashed")}
TOKENS = f"""
[[tokens]]
name = "admin"
secrets = ["{SECRETS["admin"]}"]
admin = true

[[tokens]]
name = "sender"
secrets = ["{SECRETS["sender"]}"]
grants = [{{ queue = "sqs-*", allow = ["publish"] }}]

[[tokens]]
name = "hashed"
secret_sha256 = ["{sha256(SECRETS["hashed"].encode()).hexdigest()}"]
admin = true
"""


class SqsGateway(Gateway):
    def client(self, key="admin", secret=None, service="sqs"):
        """It neither retries nor checks a request itself, so every answer is the gateway's first."""
        config = Config(retries={"total_max_attempts": 1}, parameter_validation=False, proxies={}, read_timeout=40)
        return boto3.client(
            service,
            endpoint_url=f"http://{self.address}",
            region_name=REGION,
            aws_access_key_id=key,
            aws_secret_access_key=secret or self.secrets[key],
            config=config,
        )

    def native(self, method, path, body=None, headers=None):
        status, text = self.request("admin", method, path, body, headers)
        assert status in (200, 201), text
        return json.loads(text)

    def signed(self, action, body, path="/", signer=SigV4Auth):
        """The headers of a request, as botocore signs it."""
        headers = {"Content-Type": "application/x-amz-json-1.0"}
        headers |= {"X-Amz-Target": f"AmazonSQS.{action}"} if action else {}
        request = AWSRequest("POST", f"http://{self.address}{path}", headers, body.encode())
        signer(Credentials("admin", self.secrets["admin"]), "sqs", REGION).add_auth(request)
        return dict(request.headers)

    def raw(self, headers, body, path="/"):
        """The status, the header from which SDKs take an error's code, and the body."""
        with closing(HTTPConnection(self.address, timeout=30)) as connection:
            connection.request("POST", path, body.encode(), headers)
            response = connection.getresponse()
            return response.status, response.getheader("x-amzn-query-error"), response.read().decode()


@contextmanager
def running(broker_url, folder, config=TOKENS, port=0):
    """A gateway on `config`. Another in the same folder has the same journal."""
    folder.mkdir(exist_ok=True)
    (folder / "consign.toml").write_text(config)
    env = BARE_ENV | {
        "CONSIGN__LISTEN": f"127.0.0.1:{port}",
        "CONSIGN__LOG__FORMAT": "json",
        "CONSIGN__JOURNAL__DIR": str(folder / "journal"),
        "CONSIGN__BROKERS__DEFAULT__URLS": broker_url,
    }
    with Background(CONSIGN, "serve", "--config", folder / "consign.toml", env=env) as server:
        found = server.wait_for("its address", lambda: re.search(r'"listening".*"address":"([^"]+)"', server.stderr))
        gateway = SqsGateway(found[1], SECRETS)
        server.wait_for("the broker's links", lambda: is_linked(gateway))
        yield gateway
        server.signal(signal.SIGTERM)
        assert server.wait() == 0


def is_linked(gateway):
    return gateway.request("admin", "GET", "/readyz?broker=default")[0] == 200


@contextmanager
def refused(code, naming="", status=400):
    """The block must fail with this code, and a message that has `naming` in it."""
    with pytest.raises(ClientError) as caught:
        yield
    error, metadata = caught.value.response["Error"], caught.value.response["ResponseMetadata"]
    assert (error["Code"].removeprefix("AWS.SimpleQueueService."), metadata["HTTPStatusCode"]) == (code, status), error
    assert naming in error["Message"]


class Queue:
    """A client's actions with the queue's URL filled in."""

    def __init__(self, client, name):
        self.client, self.name, self.arn = client, name, f"arn:aws:sqs:{REGION}:{ACCOUNT}:{name}"
        self.url = f"{client.meta.endpoint_url}/{ACCOUNT}/{name}"

    @classmethod
    def create(cls, client, fifo=False, **attributes):
        queue = cls(client, f"sqs-{token_hex(6)}{'.fifo' if fifo else ''}")
        attributes = {name: str(value) for name, value in attributes.items()} | ({"FifoQueue": "true"} if fifo else {})
        assert client.create_queue(QueueName=queue.name, Attributes=attributes)["QueueUrl"] == queue.url
        return queue

    def __getattr__(self, action):
        return lambda **fields: getattr(self.client, action)(QueueUrl=self.url, **fields)

    def send(self, body, **fields):
        return self.send_message(MessageBody=body, **fields)

    def poll(self, **fields):
        everything = {"MaxNumberOfMessages": 10, "AttributeNames": ["All"], "MessageAttributeNames": ["All"]}
        return self.receive_message(**everything | fields).get("Messages", [])

    def take(self, count=1, **fields):
        messages = []
        while (left := count - len(messages)) > 0:
            more = self.poll(MaxNumberOfMessages=min(left, 10), WaitTimeSeconds=20, **fields)
            assert more, f"only {bodies(messages)} came, of {count}"
            messages += more
        return messages

    def delete(self, message):
        self.delete_message(ReceiptHandle=message["ReceiptHandle"])

    def release(self, message):
        self.change_message_visibility(ReceiptHandle=message["ReceiptHandle"], VisibilityTimeout=0)

    def attributes(self):
        return self.get_queue_attributes(AttributeNames=["All"])["Attributes"]

    def counts(self):
        """Ready, in flight and delayed."""
        attributes = self.attributes()
        return [int(attributes[f"ApproximateNumberOfMessages{kind}"]) for kind in ("", "NotVisible", "Delayed")]

    def as_target(self, count):
        return json.dumps({"deadLetterTargetArn": self.arn, "maxReceiveCount": count})


def bodies(messages):
    return [message["Body"] for message in messages]


class Link:
    """Passes bytes to the broker, except while it is cut."""

    def __init__(self, broker_url):
        self.port, self.sockets, self.is_cut, self.lock = urlsplit(broker_url).port, [], False, threading.Lock()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = broker_url.replace(f":{self.port}/", f":{self.listener.getsockname()[1]}/")
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                with self.lock:
                    if self.is_cut:
                        near.close()
                        continue
                    far = socket.create_connection(("127.0.0.1", self.port))
                    self.sockets += [near, far]
                for ends in (near, far), (far, near):
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    @staticmethod
    def copy(source, sink):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def cut(self):
        with self.lock:
            self.is_cut = True
            while self.sockets:
                with self.sockets.pop() as end, suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self.is_cut = False

    def close(self):
        self.cut()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
