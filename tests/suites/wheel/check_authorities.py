"""The package finds the system's authorities where other distributions keep them.

Run it in a mount namespace of its own, where it replaces /etc with one that has nothing but them.
"""

import contextlib
import http.server
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import statecache

BUNDLES = [
    "pki/tls/certs/ca-bundle.crt",
    "pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
]
MANIFEST = {
    "version": 1,
    "identity": {"weights": "any"},
    "tensors": [{"name": "k", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 32]}],
}


class Refuser(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def https_endpoint(work):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(work / "cert.pem", work / "key.pem")
    with http.server.HTTPServer(("127.0.0.1", 0), Refuser) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"https://127.0.0.1:{server.server_port}"
        server.shutdown()


def trust_of_daemon_and_client(work, endpoint):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    settings = {"s3_url": "s3://bucket", "s3_endpoint": endpoint, "s3_credentials_file": work / "credentials"}
    settings |= {"listen": address, "allow_insecure_listen": "true"}
    settings |= {"tls_certificate": work / "cert.pem", "tls_key": work / "key.pem"}
    with statecache.Daemon(work / "store", **settings) as daemon:
        deadline = time.monotonic() + 60
        while not (failure := daemon.admin.status()["bucket"]["failure"]):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        try:
            statecache.Client(f"tls://{address}").probe(statecache.Manifest(MANIFEST), [1])
        except statecache.Error:
            return "answered 403" in failure, False
        return "answered 403" in failure, True


def main(work):
    for name in [name for name in os.environ if name.startswith(("AWS_", "SSL_CERT_", "STATECACHE_"))]:
        del os.environ[name]
    os.environ["HOME"] = str(work)
    (work / "credentials").write_text("[default]\naws_access_key_id = id\naws_secret_access_key = key\n")
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    command += " -keyout key.pem -out cert.pem -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(command.split(), cwd=work, check=True, capture_output=True)
    etc = work / "etc"
    etc.mkdir()
    subprocess.run(["mount", "--bind", etc, "/etc"], check=True)
    with https_endpoint(work) as endpoint:
        assert trust_of_daemon_and_client(work, endpoint) == (False, False)
        for bundle in (etc / name for name in BUNDLES):
            bundle.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(work / "cert.pem", bundle)
            trust = trust_of_daemon_and_client(work, endpoint)
            assert trust == (True, True), (bundle, trust)
            bundle.unlink()


if __name__ == "__main__":
    assert Path("/proc/self/ns/mnt").readlink() != Path(os.environ["OUTER_MOUNTS"]), "it would hide /etc"
    with tempfile.TemporaryDirectory() as directory:
        main(Path(directory))
