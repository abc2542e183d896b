"""What real clouds differ in: conditional writes, rights, addresses, proxies and encryption."""

import base64
import dataclasses

import pytest
from cloud import Front
from proxy import Response, s3_error
from states import put, put_blocks, restore, text
from support import wait_for


def assert_shares(fleet, node):
    """With an upload, a listing and a download."""
    put(node.client(), text(200))
    node.settle()
    other = fleet.node()
    assert restore(other.client(), text(200)) == 200
    put(other.client(), text(200, 1))
    other.settle()
    assert restore(node.client(), text(300, 1)) == 200


def verdict_of(node):
    wait_for(lambda: node.bucket["conditional_writes"] != "unchecked")
    return node.bucket["conditional_writes"]


@pytest.mark.parametrize("wants_quotes", [True, False])
def test_clears_land_whichever_form_of_if_match_the_server_takes(fleet, proxy, wants_quotes):
    refused = []

    def refuse(request):
        refused.append(request)
        return s3_error(412, "PreconditionFailed")

    def is_in_wrong_form(request):
        return "If-Match" in request.headers and request.headers["If-Match"].startswith('"') != wants_quotes

    proxy.spoil(refuse, is_in_wrong_form)
    node, other = fleet.node(proxy), fleet.node()
    assert verdict_of(node) == "hold"
    assert "honors conditional writes" in node.cli("status")[1]
    for seed in range(3):
        put(other.client(), text(200, seed))
        other.settle()
        assert node.cli("clear", "--all")[0] == 0
        wait_for(lambda: other.stat("blocks") == 0)
    assert len(refused) == (0 if wants_quotes else 1)  # it remembers the form


def test_a_lost_race_is_not_taken_for_the_wrong_form(fleet, proxy):
    node, rival = fleet.node(proxy), fleet.node()
    assert verdict_of(node) == "hold"
    assert node.cli("clear", "--namespace", "first")[0] == 0

    def lose_once(request):
        proxy.heal()
        rival.cli("clear", "--namespace", "rival")
        return proxy.forward(request)

    proxy.spoil(lose_once, lambda request: "If-Match" in request.headers)
    proxy.requests.clear()
    assert node.cli("clear", "--namespace", "second")[0] == 0
    etags = [request.headers["If-Match"] for request in proxy.requests if "If-Match" in request.headers]
    assert len(set(etags)) == 2
    assert all(etag.startswith('"') for etag in etags)
    clears = fleet.server.get(f"{fleet.prefix}/clears")
    assert all(name in clears for name in (b"first", b"rival", b"second"))


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_status_shows_a_server_that_ignores_a_condition(fleet, server, proxy, header):
    front = Front(proxy, server)  # it signs anew, so a header can go
    forward = proxy.forward

    def without_header(request):
        headers = {name: value for name, value in request.headers.items() if name != header.lower()}
        return forward(dataclasses.replace(request, headers=headers))

    proxy.forward = without_header
    node = fleet.node(front.proxy)
    assert verdict_of(node) == "ignored"
    assert "ignores conditional writes" in node.cli("status")[1]
    assert_shares(fleet, node)


@pytest.mark.parametrize(("status", "code"), [(412, "PreconditionFailed"), (501, "NotImplemented")])
def test_status_shows_a_server_that_refuses_if_match(fleet, proxy, status, code):
    proxy.spoil(lambda _: s3_error(status, code), lambda request: "If-Match" in request.headers)
    node = fleet.node(proxy)
    assert verdict_of(node) == "refused"
    assert "refuses conditional writes" in node.cli("status")[1]
    assert node.cli("clear", "--all")[0] == 0  # the first one creates the list
    exit_status, said = node.cli("clear", "--all")
    assert exit_status == 3
    assert str(status) in said


@pytest.fixture
def reader(fleet, server, proxy, tmp_path):
    (tmp_path / "reader").write_text(server.reader.profile())
    return fleet.node(proxy, s3_credentials_file=tmp_path / "reader", s3_read_only=True, time_to_live="1h")


def test_a_read_only_daemon_gets_hits_and_clears_and_writes_nothing(fleet, proxy, reader):
    writer = fleet.node()
    put(writer.client(), text(200))
    writer.settle()
    assert restore(reader.client(), text(200)) == 200
    put(reader.client(), text(200, 1))
    put_blocks(reader.client(), range(3))
    assert reader.bucket["queued_uploads"] == 0
    assert writer.cli("clear", "--all")[0] == 0
    wait_for(lambda: reader.stat("blocks") == 0)
    assert {request.method for request in proxy.requests} == {"GET", "HEAD"}
    assert (reader.bucket["read_only"], reader.bucket["failure"]) == (True, None)
    assert "s3_read_only" in reader.cli("status")[1]


def test_a_read_only_daemon_refuses_to_remove_from_the_fleet(fleet, reader):
    put(reader.client(name="engine"), text(200))
    prefix = reader.cli("list", "--json")[1]["prefixes"][0]["id"]
    for words in (["clear", "--all"], ["evict", prefix], ["evict", "--writer", "engine"], ["gc"]):
        exit_status, said = reader.cli(*words)
        assert exit_status != 0
        assert "s3_read_only is set" in said
    assert (restore(reader.client(), text(200)), reader.bucket["pending_clears"]) == (200, 0)
    assert reader.cli("clear", "--all", "--local")[0] == 0
    assert restore(reader.client(), text(200)) == 0


def test_a_read_only_daemon_leaves_a_damaged_object_alone(fleet, server, proxy, reader):
    writer = fleet.node()
    put(writer.client(), text(64))
    writer.settle()
    for key in fleet.objects("b"):
        server.put(key, b"rot")
    assert restore(reader.client(), text(64)) == 0
    assert reader.stat("s3_damaged_objects") > 0
    assert {request.method for request in proxy.requests} == {"GET", "HEAD"}


def test_virtual_hosted_addresses(fleet, server, proxy):
    front = Front(proxy, server)
    # libcurl takes every name under localhost for loopback, and asks no resolver.
    host = f"localhost:{proxy.server_port}"
    assert_shares(fleet, fleet.node(s3_endpoint=f"http://{host}", s3_addressing="virtual"))
    assert {request.headers["Host"] for request in proxy.requests} == {f"{server.bucket}.{host}"}
    assert {request.path for request in proxy.requests if request.is_listing} == {"/"}
    assert all(
        request.is_listing or request.path.startswith(f"/{fleet.prefix}/") for request in proxy.requests
    )
    assert front.refusals == []


@pytest.fixture
def _no_proxy_variables(monkeypatch):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def test_the_proxy_of_the_setting_is_used_whatever_no_proxy_says(fleet, server, proxy, monkeypatch):
    Front(proxy, server)
    monkeypatch.setenv("no_proxy", "*")
    assert_shares(fleet, fleet.node(s3_proxy=proxy.endpoint))
    assert {request.target.split(f"/{server.bucket}")[0] for request in proxy.requests} == {server.endpoint}


@pytest.mark.usefixtures("_no_proxy_variables")
@pytest.mark.parametrize("is_exempt", [False, True])
def test_the_proxy_of_the_environment_is_used_when_asked_for(fleet, server, proxy, monkeypatch, is_exempt):
    Front(proxy, server)
    monkeypatch.setenv("HTTP_PROXY", f"http://me:hunter%402@127.0.0.1:{proxy.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1" if is_exempt else "localhost")
    node = fleet.node(s3_proxy="environment", log_level="debug")
    assert_shares(fleet, node)
    expected = set() if is_exempt else {"Basic " + base64.b64encode(b"me:hunter@2").decode()}
    assert {request.headers["Proxy-Authorization"] for request in proxy.requests} == expected
    assert "hunter" not in node.log + str(node.admin.status()) + str(node.admin.config())


def test_https_asks_the_proxy_for_a_tunnel_and_shows_it_no_credentials(fleet, server, proxy):
    proxy.spoil(lambda _: Response(407, {}))
    node = fleet.node(s3_endpoint=f"https://127.0.0.1:{server.port}", s3_proxy=proxy.endpoint)
    wait_for(lambda: "407" in (node.bucket["failure"] or ""))
    assert f"proxy {proxy.endpoint}" in node.bucket["failure"]
    first = proxy.requests[0]
    assert (first.method, first.target) == ("CONNECT", f"127.0.0.1:{server.port}")
    assert "Authorization" not in first.headers


@pytest.mark.parametrize(
    ("kind", "key", "header"),
    [("sse-s3", None, "AES256"), ("sse-kms", None, "aws:kms"), ("sse-kms", "alias/cache", "aws:kms")],
)
def test_every_write_and_no_read_asks_for_encryption(fleet, server, proxy, kind, key, header):
    front = Front(proxy, server)
    node = fleet.node(proxy, s3_encryption=kind, s3_kms_key=key)
    assert_shares(fleet, node)
    assert (node.cli("clear", "--all")[0], verdict_of(node), front.refusals) == (0, "hold", [])
    name = "x-amz-server-side-encryption"
    for request in proxy.requests:
        sent = (request.headers[name], request.headers[f"{name}-aws-kms-key-id"])
        assert sent == ((header, key) if request.method == "PUT" else (None, None))


def test_the_server_itself_encrypts(fleet, proxy):
    answers = []

    def note(request):
        answers.append(proxy.forward(request))
        return answers[-1]

    proxy.spoil(note, lambda request: request.method == "PUT" and not request.is_poll)
    assert_shares(fleet, fleet.node(proxy, s3_encryption="sse-s3"))
    assert {answer.headers.get("X-Amz-Server-Side-Encryption") for answer in answers} == {"AES256"}
