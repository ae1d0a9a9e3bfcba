#!/usr/bin/env python3
"""An endpoint that a queue can push to. It checks each signature, and answers with the body in capitals.

    WEBHOOK_SECRET=whsec_... endpoint.py PORT

It prints its URL, and then logs each message. The package `standardwebhooks` can take the place of `is_signed`.
"""

import hmac
import os
import sys
import time
from base64 import b64decode, b64encode
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = b64decode(os.environ["WEBHOOK_SECRET"].removeprefix("whsec_"))
# An older request may have been recorded by someone, and be sent again.
TOLERANCE_SECONDS = 300
MAX_BODY = 4 << 20


def is_signed(headers: Message, body: bytes) -> bool:
    timestamp = headers.get("webhook-timestamp", "")
    if not timestamp.isdecimal() or abs(time.time() - float(timestamp)) > TOLERANCE_SECONDS:
        return False
    signed = f"{headers.get('webhook-id', '')}.{timestamp}.".encode() + body
    expected = b"v1," + b64encode(hmac.digest(KEY, signed, "sha256"))
    return any(hmac.compare_digest(expected, it.encode()) for it in headers.get("webhook-signature", "").split())


class Endpoint(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or float(length) > MAX_BODY:
            self.send_error(400, "Content-Length is missing or too large")
            return
        body = self.rfile.read(int(length))
        if not is_signed(self.headers, body):
            self.send_error(401, "The signature is wrong")
            return
        # Do the work here. A message can come again, with the same webhook-id.
        self.log_message("message %s, attempt %s", self.headers["webhook-id"], self.headers["Consign-Attempt"])
        self.send_response(200)
        self.send_header("Content-Type", "text/plain")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.upper())


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Endpoint) as server:
        print(f"http://127.0.0.1:{server.server_port}/", flush=True)
        server.serve_forever()
