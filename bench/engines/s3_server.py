"""A private SeaweedFS on loopback, and a client of it, for the benchmark and the fleet suite."""

import contextlib
import hashlib
import hmac
import http.client
import json
import secrets
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Self
from urllib.parse import quote
from xml.etree import ElementTree

from loopback import ServerProcess, free_ports

REGION = "us-east-1"
_WAIT_SECONDS = 90


class Identity(NamedTuple):
    access_key: str
    secret_key: str

    @classmethod
    def new(cls) -> Self:
        return cls(secrets.token_hex(10).upper(), secrets.token_hex(20))

    def profile(self, name: str = "default") -> str:
        return f"[{name}]\naws_access_key_id = {self.access_key}\naws_secret_access_key = {self.secret_key}\n"


class S3Server:
    """It has one bucket, refuses requests that aren't signed, and ends with the thread that started it."""

    bucket = "fleet"

    def __init__(self, directory: Path) -> None:
        self.writer, self.reader = Identity.new(), Identity.new()
        self.credentials_file = directory / "credentials"
        self._directory = directory
        self._process: ServerProcess | None = None
        services = ("s3", "master", "volume", "filer")
        names = [f"{service}.port{kind}" for service in services for kind in ("", ".grpc")]
        self._ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.port = self._ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"

        grants = {self.writer: ["Admin", "Read", "Write", "List"], self.reader: ["Read", "List"]}
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for (key, secret), actions in grants.items()
        ]
        (directory / "data").mkdir(parents=True)
        (directory / "s3.json").write_text(json.dumps({"identities": identities}))
        self.credentials_file.write_text(self.writer.profile())

    def start(self) -> None:
        """Returns once it answers. For some 15 s more, it may hold puts back."""
        flags = "-dir=data -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none"
        flags += " -master.volumeSizeLimitMB=1024 -volume.max=100 -volume.minFreeSpace=100MiB"
        flags += " -s3 -s3.config=s3.json -s3.port.iceberg=0"
        flags += " -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
        ports = [f"-{name}={port}" for name, port in self._ports.items()]
        log = self._directory / "log"
        try:
            with log.open("ab") as output:
                self._process = ServerProcess(
                    ["weed", "-logdir=.", "server", *flags.split(), *ports],
                    lambda: self.request("GET", "/")[0] == 200,
                    _WAIT_SECONDS,
                    cwd=self._directory,
                    stdout=output,
                    stderr=output,
                )
        except (RuntimeError, TimeoutError) as error:
            self.kill()
            said = log.read_text(errors="replace")[-2000:]
            raise RuntimeError(f"SeaweedFS didn't start:\n{said}") from error

    def kill(self) -> None:
        if self._process is not None:
            self._process.kill()
        for name, port in self._ports.items():  # no flag moves these
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def __enter__(self) -> Self:
        self.start()
        self._expect("PUT", "")
        self.wait_for_puts()  # the first one makes the volumes, and only later ones are held back
        return self

    def wait_for_puts(self) -> None:
        self.put("ready", b"yes")

    def __exit__(self, *exception: object) -> None:
        self.kill()

    def settings(self, prefix: str) -> dict[str, str]:
        """For a daemon that uses this prefix of the bucket."""
        return {
            "s3_url": f"s3://{self.bucket}/{prefix}",
            "s3_endpoint": self.endpoint,
            "s3_region": REGION,
            "s3_credentials_file": str(self.credentials_file),
        }

    def get(self, key: str) -> bytes:
        return self._expect("GET", key)

    def put(self, key: str, content: bytes) -> None:
        self._expect("PUT", key, content)

    def delete(self, key: str) -> None:
        self._expect("DELETE", key)

    def sizes(self, prefix: str) -> dict[str, int]:
        """Of every object whose key starts so."""
        found = {}
        query = {"list-type": "2", "prefix": prefix}
        while True:
            page = ElementTree.fromstring(self._expect("GET", "", query=query))
            for item in page.findall("{*}Contents"):
                found[item.findtext("{*}Key", "")] = int(item.findtext("{*}Size", ""))
            if page.findtext("{*}IsTruncated") != "true":
                return found
            query["continuation-token"] = page.findtext("{*}NextContinuationToken", "")

    def _expect(self, method: str, key: str, body: bytes = b"", query: Mapping[str, str] = {}) -> bytes:
        status, answer = self.request(method, f"/{self.bucket}/{key}".removesuffix("/"), body, query)
        if status >= 300:
            raise RuntimeError(f"{method} {key} gave {status}: {answer[:500]!r}")
        return answer

    def request(
        self, method: str, path: str, body: bytes = b"", query: Mapping[str, str] = {}
    ) -> tuple[int, bytes]:
        """Signs with SigV4 as the writer."""
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        scope = f"{now[:8]}/{REGION}/s3/aws4_request"
        digest = hashlib.sha256(body).hexdigest()
        headers = {"host": f"127.0.0.1:{self.port}", "x-amz-content-sha256": digest, "x-amz-date": now}
        names = ";".join(headers)
        path = quote(path)
        arguments = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(query.items()))
        lines = [method, path, arguments, *map(":".join, headers.items()), "", names, digest]
        summary = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        signature = f"AWS4{self.writer.secret_key}".encode()
        for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{summary}"):
            signature = hmac.digest(signature, part.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={self.writer.access_key}/{scope}, "
            f"SignedHeaders={names}, Signature={signature.hex()}"
        )
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, _WAIT_SECONDS)) as link:
            link.request(method, f"{path}?{arguments}".removesuffix("?"), body, headers)
            response = link.getresponse()
            return response.status, response.read()
