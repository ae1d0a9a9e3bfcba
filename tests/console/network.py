"""What stands between the browser and a gateway, or between a gateway and the broker."""

import socket
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import urlsplit


class Relay:
    """Stands between a gateway and the broker, so that the broker can be down for that gateway alone."""

    def __init__(self, broker_url):
        self.target = urlsplit(broker_url).port
        self.listener, self.sockets, self.is_cut = socket.create_server(("127.0.0.1", 0)), [], False
        self.marker, self.markers_left = None, 0
        self.url = broker_url.replace(f":{self.target}/", f":{self.listener.getsockname()[1]}/")

    def __enter__(self):
        Thread(target=self.accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.sockets.append(self.listener)
        self.cut()

    def accept(self):
        with suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = socket.create_connection(("127.0.0.1", self.target))
                self.sockets += [near, far]
                for source, sink in (near, far), (far, near):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                    Thread(target=self.copy, args=(source, sink, source is near), daemon=True).start()

    def copy(self, source, sink, is_to_broker):
        with source, suppress(OSError):
            while (data := source.recv(65536)) and not self.is_cut:
                sink.sendall(data)
                if is_to_broker and self.marker:
                    self.markers_left -= data.count(self.marker)
                    if self.markers_left <= 0:
                        self.cut()
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.is_cut = True
        while self.sockets:
            with suppress(OSError):
                self.sockets.pop().shutdown(socket.SHUT_RDWR)

    def cut_after(self, count, marker):
        """Cuts once the gateway has sent these bytes that often."""
        self.markers_left, self.marker = count, marker

    def mend(self):
        self.is_cut, self.marker = False, None


@contextmanager
def reverse_proxy(addresses):
    """Serves each gateway under its path prefix, which it strips. Gives its own origin."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            _, prefix, path = [*self.path.split("/", 2), ""][:3]
            if prefix not in addresses:
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection(addresses[prefix])) as connection, suppress(ConnectionError):
                connection.request(self.command, f"/{path}", body, dict(self.headers))
                answer = connection.getresponse()
                self.send_response_only(answer.status)
                for name, value in answer.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                self.wfile.write(answer.read())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
