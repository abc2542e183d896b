"""Stands between an engine and the daemon, as a slow disk would."""

import contextlib
import socket
import threading
import time


class Relay:
    """Limits each connection's bytes a second toward the daemon. It passes no descriptors, so reads fail."""

    def __init__(self, target, address, rate):
        self.address, self.rate = str(address), rate
        self._target = target
        self._listener = socket.create_server(self.address, family=socket.AF_UNIX)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                engine, daemon = self._listener.accept()[0], socket.socket(socket.AF_UNIX)
                daemon.connect(self._target)
                threading.Thread(target=self._copy, args=(engine, daemon, True), daemon=True).start()
                threading.Thread(target=self._copy, args=(daemon, engine, False), daemon=True).start()

    def _copy(self, source, sink, is_limited):
        with contextlib.suppress(OSError), source:
            while data := source.recv(16384):
                sink.sendall(data)
                time.sleep(len(data) / self.rate if is_limited else 0)
            sink.shutdown(socket.SHUT_RDWR)
