"""An HTTP proxy in front of a loopback server. It counts bytes, and spoils chosen replies."""

import http.client
import re
import threading
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Exchange:
    method: str
    path: str
    request_headers: dict
    status: int = 0
    headers: dict = None
    body: bytes = b""
    # Close the connection without a reply.
    drop: bool = False


def answer(status, body=b""):
    """A change that gives this reply in place of the server's."""

    def change(exchange):
        exchange.status, exchange.body = status, body
        exchange.headers = {"content-length": str(len(body))}

    return change


class FaultProxy(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, upstream_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_port, self.url = upstream_port, f"http://127.0.0.1:{self.server_port}"
        self.rules, self.log, self.fired, self.lock = [], [], 0, threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients are killed on purpose."""

    def spoil(self, pattern, change, *, times=1, before=False, larger_than=-1):
        """Call `change(exchange)` on the next matching requests, or on their replies."""
        self.rules.append([re.compile(pattern), change, times, before, larger_than])

    def apply(self, exchange, before):
        for rule in self.rules:
            pattern, change, _, early, larger_than = rule
            with self.lock:
                applies = early == before and rule[2] and len(exchange.body) > larger_than
                if applies := applies and pattern.search(f"{exchange.method} {exchange.path}"):
                    rule[2] -= 1
                    self.fired += 1
            if applies:
                change(exchange)

    def downloaded(self, pattern=""):
        wanted = re.compile(f"GET .*/mlflow-artifacts/artifacts/.*{pattern}")
        return sum(size for line, size in self.log if wanted.match(line))


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length") or 0))
        exchange = Exchange(self.command, self.path, dict(self.headers), headers={})
        self.server.apply(exchange, before=True)
        if not exchange.status and not exchange.drop:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
            with suppress(OSError, http.client.HTTPException):
                upstream.request(self.command, self.path, sent, exchange.request_headers)
                reply = upstream.getresponse()
                exchange.body, exchange.status = reply.read(), reply.status
                exchange.headers = {k.lower(): v for k, v in reply.getheaders()}
            upstream.close()
            exchange.headers.pop("transfer-encoding", None)
            exchange.headers["content-length"] = str(len(exchange.body))
            self.server.apply(exchange, before=False)
        self.server.log.append((f"{self.command} {self.path}", len(exchange.body)))
        self.close_connection = exchange.headers.get("content-length") != str(len(exchange.body))
        if exchange.drop or not exchange.status:
            self.close_connection = True
            return
        self.send_response_only(exchange.status)
        for name, value in exchange.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(exchange.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = forward
