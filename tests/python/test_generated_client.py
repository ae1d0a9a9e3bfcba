"""A client that is generated from the OpenAPI description publishes with a content type."""

import json
import sys

from support import ROOT, run

PUBLISH = """
import io, sys
from generated import AuthenticatedClient
from generated.api.publish import publish_to_queue
from generated.types import File

client, body = AuthenticatedClient(*sys.argv[1:]), File(io.BytesIO(b"a,b"))
print(publish_to_queue.sync("orders", client=client, body=body, content_type="text/csv").id)
"""


def test_a_generated_client_sets_the_content_type(gateway, tmp_path):
    (tmp_path / "config.yml").write_text("post_hooks: []")
    options = ["--meta", "none", "--config", tmp_path / "config.yml", "--output-path", tmp_path / "generated"]
    run(sys.executable, "-m", "openapi_python_client", "generate", "--path", ROOT / "docs/openapi.json", *options)
    arguments = f"http://{gateway.address}", gateway.secrets["app"]
    published = run(sys.executable, "-c", PUBLISH, *arguments, env={"PYTHONPATH": str(tmp_path)}).stdout.strip()
    [message] = gateway.post("/v1/queues/orders/pull", json.dumps({"wait": "20s"}))["messages"]
    gateway.post("/v1/queues/orders/ack", json.dumps({"receipts": [message["receipt"]]}))
    assert (message["id"], message["body"], message["content_type"]) == (published, "a,b", "text/csv")
