"""The Standard Webhooks libraries accept what the gateway signs."""

import json
import threading
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Queue
from secrets import token_bytes, token_hex

import pytest
import requests
from standardwebhooks import Webhook, WebhookVerificationError

from support import BARE_ENV, ROOT, Background, node, run, serving

NEW, OLD, OTHER = (f"whsec_{b64encode(token_bytes(size)).decode()}" for size in (32, 24, 32))
PAYLOAD = {"invoice": 17, "payer": "Zoë ✓"}


@pytest.fixture(scope="module")
def pushed(broker_url, tmp_path_factory):
    """The headers and the body of one request, from an endpoint whose secret is being rotated."""
    received = Queue()

    class Endpoint(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put((dict(self.headers), self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoints = f'[{{ name = "e", url = "http://127.0.0.1:{server.server_port}", secrets = {[NEW, OLD]} }}]'
        with serving(broker_url, tmp_path_factory.mktemp("push"), CONSIGN__ENDPOINTS=endpoints) as gateway:
            path = f"/v1/queues/pushed-{token_hex(4)}"
            assert gateway.request("admin", "PUT", path, '{"push": {"endpoint": "e"}}')[0] == 201
            body = json.dumps(PAYLOAD, ensure_ascii=False, indent=1).encode()
            assert gateway.request("admin", "POST", f"{path}/messages", body)[0] == 201
            request = received.get(timeout=60)
            assert gateway.request("admin", "DELETE", path)[0] == 200
        server.shutdown()
    return request


def test_python_verifies_it_with_either_secret(pushed):
    headers, body = pushed
    assert [Webhook(secret).verify(body, headers) for secret in (NEW, OLD)] == [PAYLOAD, PAYLOAD]
    for secret, sent in (OTHER, body), (NEW, body + b" "):
        with pytest.raises(WebhookVerificationError):
            Webhook(secret).verify(sent, headers)


def test_javascript_verifies_it_with_either_secret(pushed):
    def verify(secret, status=0):
        request = json.dumps({"secret": secret, "headers": pushed[0], "body": pushed[1].decode()})
        return run(node(), ROOT / "tests/node/webhook.mjs", stdin=request, status=status)

    assert [json.loads(verify(secret).stdout) for secret in (NEW, OLD)] == [PAYLOAD, PAYLOAD]
    assert "No matching signature" in verify(OTHER, status=1).stderr


def test_the_example_endpoint_takes_only_what_was_signed_lately_with_its_secret():
    with Background(ROOT / "examples/python/endpoint.py", "0", env=BARE_ENV | {"WEBHOOK_SECRET": NEW}) as endpoint:
        url = endpoint.wait_for("its address", lambda: endpoint.stdout.endswith("\n") and endpoint.stdout.strip())

        def post(secret, minutes_ago):
            at = datetime.now(UTC) - timedelta(minutes=minutes_ago)
            headers = {"webhook-id": "1", "webhook-timestamp": str(int(at.timestamp()))}
            headers["webhook-signature"] = Webhook(secret).sign("1", at, "paid")
            with requests.Session() as session:
                session.trust_env = False
                return session.post(url, "paid", headers=headers, timeout=30)

        assert post(NEW, 0).text == "PAID"
        assert [post(OTHER, 0).status_code, post(NEW, 10).status_code] == [401, 401]
