"""Daemons that find each other through a real Valkey, and a relay that spoils what passes between them."""

import concurrent.futures
import contextlib
import json
import secrets
import socket
import socketserver
import threading

from loopback import make_certificate as make_certificate
from support import Node, wait_for


class Peer(Node):
    @property
    def fleet(self):
        return self.admin.status()["directory"]

    def announce(self):
        """Waits until the directory has heard of all that was put."""
        wait_for(lambda: not self.fleet["is_announcing"] and not self.fleet["failure"])


class Peers:
    """Daemons with a directory each, and a secret that no other test has."""

    def __init__(self, valkey, directory):
        self.valkey = valkey
        self.secret = secrets.token_hex(32)
        self._directory = directory
        self._nodes = []
        (directory / "secret").write_text(self.secret + "\n")

    def settings(self):
        return {
            "capacity": "1GiB",
            "threads": 2,
            "listen": "127.0.0.1:0",
            "allow_insecure_listen": "true",
            "directory": self.valkey.url,
            "directory_secret_file": self._directory / "secret",
            "peer_networks": "127.0.0.1",
            "peer_lookup_timeout": "40s",  # so that a busy machine can't turn a hit into a miss
        }

    def node(self, **settings):
        usual = self.settings()
        url = settings.pop("directory", usual.pop("directory"))
        config = self._directory / f"peer{len(self._nodes)}.toml"
        config.write_text(f'directory = "{url}"\n{settings.pop("tables", "")}')
        self._nodes.append(Peer(config.with_suffix(""), config=config, **(usual | settings)))
        return self._nodes[-1].start()

    def nodes(self, count, **settings):
        return [self.node(**settings) for _ in range(count)]

    def entries(self):
        """The keys of the sets of holders."""
        return [key for key in self.valkey.call("KEYS", "sc:*") if self.valkey.call("TYPE", key) == b"set"]

    def close(self):
        try:
            for node in [node for node in self._nodes if node.log]:
                print(f"--- {node.directory.name}\n{node.log}")
                assert self.secret not in node.log + json.dumps([node.admin.status(), node.admin.config()])
        finally:
            with concurrent.futures.ThreadPoolExecutor(8) as pool:
                list(pool.map(Node.stop, self._nodes))


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as far:
            for link in (far, self.request):
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self.forward, args=[far], daemon=True).start()
            offset = 0
            while chunk := far.recv(1 << 16):
                if (passed := self.server.rule(chunk, offset)) is None:
                    break
                self.request.sendall(passed)
                offset += len(chunk)
            far.shutdown(socket.SHUT_RDWR)

    def forward(self, far):
        with contextlib.suppress(OSError):
            while chunk := self.request.recv(1 << 16):
                far.sendall(chunk)
            far.shutdown(socket.SHUT_RDWR)


class Relay(socketserver.ThreadingTCPServer):
    """`rule` maps each chunk of an answer and its offset to bytes, or to None to hang up."""

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", 0), _Link)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.port = port
        self.connections = 0
        self.heal()

    def lead_to(self, node):
        self.port = int(node.admin.status()["listen"].rsplit(":", 1)[1])

    def heal(self):
        self.rule = lambda chunk, _: chunk

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
