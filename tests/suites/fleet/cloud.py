"""Mocks on loopback of what a cloud has and SeaweedFS lacks: a role with temporary credentials, the services
that give those out, and a front of the bucket that honours them."""

import hashlib
import hmac
import json
import re
import secrets
import sys
import time
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from proxy import Request, Response, s3_error
from s3_server import Identity

AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)")
# A credential_process. What it writes to its standard error must reach no log.
PROGRAM = """
import http.client, sys
token = open(sys.argv[2]).read().strip()
print(token, file=sys.stderr)
link = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]))
link.request("GET", "/process", headers={"Authorization": token})
print(link.getresponse().read().decode())
"""


def signature_of(request, scope, names, secret_key):
    """SigV4, written apart from the daemon's."""
    names = sorted(names.split(";"))
    query = "&".join(sorted(urlsplit(request.target).query.split("&")))
    lines = [request.method, request.path, query, *(f"{name}:{request.headers[name]}" for name in names)]
    lines += ["", ";".join(names), request.headers["x-amz-content-sha256"]]
    summary = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{secret_key}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{request.headers['x-amz-date']}\n{scope}\n{summary}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class Session(NamedTuple):
    access_key: str
    secret_key: str
    token: str | None = None
    expiry: float = float("inf")

    def fields(self, token_name):
        return {
            "AccessKeyId": self.access_key,
            "SecretAccessKey": self.secret_key,
            token_name: self.token,
            "Expiration": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self.expiry)),
        }


class Front:
    """Makes a Proxy check each signature as S3 does, and pass the request on as the server's writer."""

    def __init__(self, proxy, server):
        self.proxy = proxy
        self.sessions = {server.writer.access_key: Session(*server.writer)}
        self.refusals = []
        self._server = server
        proxy.rule = self.serve

    def serve(self, request):
        access_key, scope, names, signature = AUTHORIZATION.fullmatch(
            request.headers["Authorization"]
        ).groups()
        session = self.sessions.get(access_key)
        must_be_signed = {"host", *(name.lower() for name in request.headers if name.startswith("x-amz-"))}
        if session is None or request.headers["x-amz-security-token"] != session.token:
            self.refusals.append("InvalidToken")
        elif time.time() > session.expiry:
            self.refusals.append("ExpiredToken")
        elif must_be_signed - set(names.split(";")):
            self.refusals.append("AccessDenied")
        elif signature != signature_of(request, scope, names, session.secret_key):
            self.refusals.append("SignatureDoesNotMatch")
        else:
            return self.proxy.forward(self._as_writer(request, scope))
        return s3_error(403, self.refusals[-1])

    def _as_writer(self, request, scope):
        url = urlsplit(request.target)  # a request to an HTTP proxy has a whole URL
        bucket = self._server.bucket
        path = f"/{bucket}{url.path}" if request.headers["Host"].startswith(f"{bucket}.") else url.path
        dropped = ("host", "authorization", "proxy-", "x-amz-security-token", "x-amz-server-side-encryption")
        headers = {name.lower(): value for name, value in request.headers.items()}
        headers = {name: value for name, value in headers.items() if not name.startswith(dropped)}
        headers.pop("expect", None)
        headers["host"] = f"127.0.0.1:{self._server.port}"
        passed = Request(request.method, f"{path}?{url.query}".removesuffix("?"), headers, request.body)
        names = ";".join(sorted(name for name in headers if name == "host" or name.startswith("x-amz-")))
        access_key, secret_key = self._server.writer
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={access_key}/{scope}, SignedHeaders={names}, "
            f"Signature={signature_of(passed, scope, names, secret_key)}"
        )
        return passed


class Role:
    """Gives out sessions that the front honours, as each of AWS's sources does. `service` is a Proxy."""

    ARN = "arn:aws:iam::123456789012:role/cache"

    def __init__(self, front, service, directory):
        self.service = service
        self.life_seconds = 3600
        self.sessions = []
        self.secrets = []  # what no log may show
        self.token_file = directory / "token"
        self.rotate_token()
        self._front = front
        service.rule = self.serve

    def rotate_token(self):
        self.token = secrets.token_hex(16) + "+/="
        self.secrets.append(self.token[:32])
        new = self.token_file.with_suffix(".new")
        new.write_text(self.token + "\n")
        new.replace(self.token_file)

    def variables(self, source):
        """Those that choose the source. The others' endpoints are set by the fixture."""
        config = self.token_file.with_name("config")
        program = self.token_file.with_name("a program.py")
        program.write_text(PROGRAM)
        command = f'"{sys.executable}" -IS "{program}" {self.service.server_port} "{self.token_file}"'
        config.write_text(f"[default]\ncredential_process = {command}\n")
        return {
            "web_identity": {"AWS_WEB_IDENTITY_TOKEN_FILE": self.token_file, "AWS_ROLE_ARN": self.ARN},
            "container": {
                "AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.service.endpoint}/v1/credentials",
                "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": self.token_file,
            },
            "credential_process": {"AWS_CONFIG_FILE": config},
            "instance_role": {},
        }[source]

    def new_session(self):
        session = Session(*Identity.new(), secrets.token_hex(500), int(time.time()) + self.life_seconds)
        self._front.sessions[session.access_key] = session
        self.sessions.append(session)
        self.secrets += session[:3]
        return session

    def serve(self, request):
        if request.path.startswith("/latest/"):
            return self._metadata_service(request)
        if request.method == "POST":
            return self._sts(dict(parse_qsl(request.body.decode())))
        if request.headers["Authorization"] != self.token:
            return Response(401, {})
        if request.path == "/process":
            return _json({"Version": 1} | self.new_session().fields("SessionToken"))
        return _json(self.new_session().fields("Token"))

    def _sts(self, form):
        expected = {"Action": "AssumeRoleWithWebIdentity", "Version": "2011-06-15", "RoleArn": self.ARN}
        if form != expected | {"RoleSessionName": "statecache", "WebIdentityToken": self.token}:
            error = f"<Code>InvalidIdentityToken</Code><Message>{form['WebIdentityToken']}</Message>"
            return Response(400, {}, f"<ErrorResponse><Error>{error}</Error></ErrorResponse>".encode())
        fields = self.new_session().fields("SessionToken")
        xml = "".join(f"<{name}>{value}</{name}>\n" for name, value in fields.items())
        for name in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            xml = f'<{name} xmlns="https://sts.amazonaws.com/doc/2011-06-15/">\n{xml}</{name}>\n'
        return Response(200, {}, xml.encode())

    def _metadata_service(self, request):
        roles = "/latest/meta-data/iam/security-credentials/"
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            has_life = "X-aws-ec2-metadata-token-ttl-seconds" in request.headers
            return Response(200, {}, self.token.encode()) if has_life else Response(400, {})
        if request.headers["X-aws-ec2-metadata-token"] != self.token:
            return Response(401, {})
        if request.path == roles + "cache":
            return _json({"Code": "Success"} | self.new_session().fields("Token"))
        return Response(200, {}, b"cache") if request.path == roles else Response(404, {})


def _json(fields):
    return Response(200, {}, json.dumps(fields).encode())
