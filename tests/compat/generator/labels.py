"""Reads and writes an object's metadata, which S3Server's own requests leave out."""

import contextlib
import hashlib
import hmac
import http.client
import time

from s3_server import REGION

LABEL = "x-amz-meta-statecache"


def _request(server, method, key, body, more):
    now, path = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), f"/{server.bucket}/{key}"
    scope, digest = f"{now[:8]}/{REGION}/s3/aws4_request", hashlib.sha256(body).hexdigest()
    headers = {"host": f"127.0.0.1:{server.port}", "x-amz-content-sha256": digest, "x-amz-date": now} | more
    names = ";".join(headers)
    summary = "\n".join([method, path, "", *map(":".join, headers.items()), "", names, digest])
    signed = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(summary.encode()).hexdigest()}"
    signature = f"AWS4{server.writer.secret_key}".encode()
    for part in (*scope.split("/"), signed):
        signature = hmac.digest(signature, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={server.writer.access_key}/{scope}, "
        f"SignedHeaders={names}, Signature={signature.hex()}"
    )
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port, 60)) as link:
        link.request(method, path, body, headers)
        response = link.getresponse()
        assert response.status == 200, (key, response.read())
        return response.getheader(LABEL)


def label_of(server, key):
    return _request(server, "HEAD", key, b"", {})


def put_labelled(server, key, content, label):
    _request(server, "PUT", key, content, {LABEL: label} if label else {})
