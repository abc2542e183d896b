"""Makes a server on loopback as distant as a real bucket. It adds time, and doesn't limit the bandwidth."""

import contextlib
import queue
import socket
import socketserver
import threading
import time
from typing import Self

_CHUNK_BYTES = 1 << 20
_MAX_CHUNKS = 256  # on their way, in one direction of one connection


def _carry(source: socket.socket, target: socket.socket, seconds: float) -> None:
    chunks: queue.Queue[tuple[float, bytes]] = queue.Queue(_MAX_CHUNKS)

    def deliver() -> None:
        chunk = b"-"
        while chunk:
            due, chunk = chunks.get()
            time.sleep(max(0.0, due - time.monotonic()))
            with contextlib.suppress(OSError):
                if chunk:
                    target.sendall(chunk)
                else:
                    target.shutdown(socket.SHUT_WR)

    deliverer = threading.Thread(target=deliver, daemon=True)
    deliverer.start()
    with contextlib.suppress(OSError):
        while chunk := source.recv(_CHUNK_BYTES):
            chunks.put((time.monotonic() + seconds, chunk))
    chunks.put((0, b""))
    deliverer.join()


class DistantRelay(socketserver.ThreadingTCPServer):
    """Each round trip takes that much longer, and a new connection takes one for its handshake."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, server_port: int, round_trip_s: float = 0.03) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self._server_port = server_port
        self._round_trip_s = round_trip_s

    def finish_request(self, request: object, _: object) -> None:
        assert isinstance(request, socket.socket)
        time.sleep(self._round_trip_s)
        with socket.create_connection(("127.0.0.1", self._server_port)) as server:
            for link in (request, server):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(
                target=_carry, args=(server, request, self._round_trip_s / 2), daemon=True
            )
            back.start()
            _carry(request, server, self._round_trip_s / 2)
            back.join()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()
