"""Serves a bucket over HTTPS until it is killed, and writes what a daemon needs for it into a directory.

Its certificate is tls/certificate.pem there. statecache.toml appears last.
"""

import signal
import ssl
import sys
from pathlib import Path

from loopback import make_certificate
from proxy import Proxy
from s3_server import S3Server

directory = Path(sys.argv[1])
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(*make_certificate(directory / "tls"))
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with S3Server(directory / "s3") as bucket, Proxy(bucket.port, tls=tls) as proxy:
    settings = bucket.settings("image") | {"s3_endpoint": proxy.endpoint}
    (directory / "statecache.toml").write_text(
        "".join(f'{name} = "{value}"\n' for name, value in settings.items())
    )
    signal.pause()
