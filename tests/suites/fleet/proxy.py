"""Stands on loopback between a daemon and the S3 server. It records the requests, and can spoil them."""

import contextlib
import http.client
import http.server
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query))

    @property
    def is_listing(self):
        return "list-type" in self.query

    @property
    def is_poll(self):
        """Whether the daemon sends it unasked: for the clears, or to check conditional writes."""
        return self.path.endswith(("/clears", "/conditional-writes"))

    @property
    def is_use_log(self):
        return "/uses/" in self.path


@dataclass
class Response:
    status: int
    headers: dict
    body: bytes = b""  # if it is shorter than a Content-Length among the headers, the connection ends there


def s3_error(status, code, **headers):
    body = f'<?xml version="1.0" encoding="UTF-8"?>\n<Error><Code>{code}</Code><Message>no</Message></Error>'
    return Response(status, headers, body.encode())


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # daemons hang up, and are killed
            super().handle()

    def serve(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(length))
        self.server.requests.append(request)
        response = self.server.rule(request) if len(request.body) == length else None
        if response is None:
            self.close_connection = True
            return
        headers = {"Content-Length": str(len(response.body))} | response.headers
        self.send_response_only(response.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)
            self.close_connection = len(response.body) < int(headers["Content-Length"])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = serve

    def log_message(self, *_):
        pass


class Proxy(http.server.ThreadingHTTPServer):
    """`rule` makes the Response to each Request, or None to hang up."""

    request_queue_size = 256

    def __init__(self, server_port, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.rule = self.forward
        self._upstream_port = server_port
        self._healed = threading.Event()

    def forward(self, request):
        # The Host header stays, because it is signed.
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._upstream_port, 60)) as link:
            link.request(request.method, request.target, request.body or None, headers)
            answer = link.getresponse()
            kept = {name: value for name, value in answer.getheaders() if name != "Transfer-Encoding"}
            return Response(answer.status, kept, answer.read())

    def hold(self, request):
        """Is silent until `heal`, and then forwards."""
        self._healed.wait()
        return self.forward(request)

    def spoil(self, rule, when=lambda _: True):
        self._healed.clear()
        self.rule = lambda request: rule(request) if when(request) else self.forward(request)

    def deliver_blocks_late(self):
        """Fetches blocks at once, and holds them until heal(). Gives the list that they are added to."""
        fetched = []

        def deliver_late(request):
            fetched.append(self.forward(request))
            self.hold(request)
            return fetched[0]

        self.spoil(deliver_late, lambda request: request.method == "GET" and "/b/" in request.path)
        return fetched

    def heal(self):
        self.rule = self.forward
        self._healed.set()

    def take(self):
        """The requests since the last call, without the polls and the use logs, which go by the clock."""
        taken, self.requests = self.requests, []
        return [request for request in taken if not request.is_poll and not request.is_use_log]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.heal()
        self.shutdown()
        self.server_close()
