"""Where the endpoint and the credentials come from. Fleet.close checks every log for the credentials."""

import ssl

import pytest
from peers import make_certificate
from s3_server import Identity
from states import put, restore, text
from support import check_config, wait_for

UNSET = {"s3_endpoint": None, "s3_region": None, "s3_credentials_file": None, "log_level": "debug"}


def assert_shares(fleet, node):
    put(node.client(), text(200))
    node.settle()
    assert restore(fleet.node().client(), text(200)) == 200


def assert_signed(proxy, identity, region):
    assert proxy.requests
    for request in proxy.requests:
        assert f"Credential={identity.access_key}/" in request.headers["Authorization"]
        assert f"/{region}/s3/aws4_request" in request.headers["Authorization"]


def set_variables(monkeypatch, identity, **others):
    keys = {"AWS_ACCESS_KEY_ID": identity.access_key, "AWS_SECRET_ACCESS_KEY": identity.secret_key}
    for name, value in (keys | others).items():
        monkeypatch.setenv(name, str(value))


@pytest.mark.parametrize("variable", ["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"])
def test_aws_variables(fleet, server, proxy, monkeypatch, variable):
    set_variables(monkeypatch, server.writer, AWS_REGION="eu-west-3", **{variable: proxy.endpoint})
    assert_shares(fleet, fleet.node(**UNSET))
    assert_signed(proxy, server.writer, "eu-west-3")


@pytest.mark.parametrize("place", ["home", "named"])
def test_aws_files_and_a_profile(fleet, server, proxy, monkeypatch, tmp_path, place):
    directory = tmp_path / (".aws" if place == "home" else "elsewhere")
    directory.mkdir()
    (directory / "credentials").write_text(Identity.new().profile() + server.writer.profile("cache"))
    (directory / "config").write_text(
        f"[profile cache]\r\nregion=ap-south-1\r\nendpoint_url = {proxy.endpoint}\r\n"
    )
    with monkeypatch.context() as patch:
        patch.setenv("HOME", str(tmp_path))
        patch.setenv("AWS_PROFILE", "cache")
        for variable, name in {
            "AWS_CONFIG_FILE": "config",
            "AWS_SHARED_CREDENTIALS_FILE": "credentials",
        }.items():
            patch.delenv(variable)
            if place == "named":
                patch.setenv(variable, str(directory / name))
        node = fleet.node(**UNSET)
    assert_shares(fleet, node)
    assert_signed(proxy, server.writer, "ap-south-1")


def test_the_config_file_outranks_aws_variables(fleet, server, proxy, new_proxy, monkeypatch, tmp_path):
    unused = new_proxy()
    set_variables(monkeypatch, Identity.new(), AWS_REGION="eu-west-3", AWS_ENDPOINT_URL=unused.endpoint)
    settings = server.settings(fleet.prefix) | {"s3_endpoint": proxy.endpoint}
    (tmp_path / "s.toml").write_text("".join(f'{name} = "{value}"\n' for name, value in settings.items()))
    node = fleet.node(config=tmp_path / "s.toml", s3_url=None, **UNSET)
    assert_shares(fleet, node)
    assert_signed(proxy, server.writer, "us-east-1")
    assert (node.bucket["endpoint"], unused.requests) == (proxy.endpoint, [])


def test_a_session_token_is_signed_and_not_logged(fleet, server, proxy, monkeypatch):
    proxy.spoil(lambda _: None)
    set_variables(monkeypatch, server.writer, AWS_SESSION_TOKEN="a/session+token=")
    node = fleet.node(proxy, s3_credentials_file=None, log_level="debug")
    wait_for(lambda: node.bucket["failure"])
    assert proxy.requests[0].headers["x-amz-security-token"] == "a/session+token="
    assert "x-amz-security-token" in proxy.requests[0].headers["Authorization"]
    assert "session+token" not in node.log


def test_wrong_credentials_are_reported_and_replaced_without_a_restart(fleet, server, tmp_path):
    wrong, file = server.writer._replace(secret_key=Identity.new().secret_key), tmp_path / "credentials"
    file.write_text(wrong.profile())
    node = fleet.node(s3_credentials_file=file, log_level="debug")
    wait_for(lambda: "SignatureDoesNotMatch" in (node.bucket["failure"] or ""))
    assert wrong.secret_key not in node.log
    file.write_text(server.writer.profile())
    wait_for(lambda: node.bucket["failure"] is None)
    file.unlink()  # the last good ones stay
    wait_for(lambda: str(file) in node.log)
    assert_shares(fleet, node)


@pytest.mark.parametrize("place", ["named", "usual"])
def test_without_credentials_it_serves_locally_and_picks_them_up_later(
    fleet, server, proxy, monkeypatch, tmp_path, place
):
    file = tmp_path / ".aws/credentials"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AWS_SHARED_CREDENTIALS_FILE")
    node = fleet.node(proxy, s3_credentials_file=file if place == "named" else None)
    put(node.client(), text(200))
    assert restore(node.client(), text(400)) == 200
    status, said = node.cli("status")
    assert (status, proxy.requests) == (0, [])
    assert (str(file) if place == "named" else "no S3 credentials") in said
    file.parent.mkdir()
    file.write_text(server.writer.profile())
    node.settle()
    wait_for(lambda: node.bucket["failure"] is None)
    assert restore(fleet.node().client(), text(200)) == 200


def test_credentials_that_only_read_still_give_hits(fleet, server, tmp_path):
    assert_shares(fleet, fleet.node())
    (tmp_path / "credentials").write_text(server.reader.profile())
    node = fleet.node(s3_credentials_file=tmp_path / "credentials")
    for seed in range(1, 7):
        put(node.client(), text(200, seed))
    wait_for(lambda: "AccessDenied" in (node.bucket["failure"] or ""))
    assert "s3_read_only" in node.bucket["failure"]
    assert restore(node.client(), text(200)) == 200


def test_proxy_variables_are_ignored(fleet, proxy, monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.endpoint)
        monkeypatch.setenv(name.upper(), proxy.endpoint)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert_shares(fleet, fleet.node())
    assert proxy.requests == []


@pytest.mark.parametrize("case", ["trusted", "unknown authority", "other name"])
def test_https_verifies_the_server(fleet, new_proxy, monkeypatch, tmp_path, case):
    name = "DNS:other.invalid" if case == "other name" else "IP:127.0.0.1"
    certificate, key = make_certificate(tmp_path / "tls", name)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    if case != "unknown authority":
        monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate))
    proxy = new_proxy(tls=tls)
    node = fleet.node(proxy)
    if case == "trusted":
        assert_shares(fleet, node)
    else:
        wait_for(lambda: "certificate" in (node.bucket["failure"] or ""))
        assert proxy.requests == []


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("s3_url", "s3://", "expected s3://BUCKET"),
        ("s3_url", "http://127.0.0.1/fleet", "expected s3://BUCKET"),
        ("s3_url", "s3://fleet/a/../b", "expected a prefix"),
        ("s3_url", "s3://fleet/a b", "expected a prefix"),
        ("s3_endpoint", None, "needs an endpoint"),
        ("s3_endpoint", "127.0.0.1:{port}", "expected https://"),
        ("s3_endpoint", "http://127.0.0.1:{port}/fleet", "no path or user"),
        ("s3_endpoint", "http://me:hunter2@127.0.0.1:{port}", "no path or user"),
        ("s3_endpoint", "http://127.0.0.1:99999", "port"),
        ("s3_region", "us east", "such as us-east-1"),
        ("s3_credentials_file", None, "no S3 credentials"),
        ("s3_credentials_file", "{directory}/missing", "missing"),
        ("s3_credentials_file", "{directory}/half", "no access key id"),
        ("s3_credentials_file", "{directory}/bare", "line 2"),
        ("s3_addressing", "host", "virtual"),
        ("s3_addressing", "virtual", "needs a host name"),
        ("s3_proxy", "http://me:hunter2@127.0.0.1:{port}", "goes into HTTPS_PROXY"),
        ("s3_proxy", "socks5://127.0.0.1:{port}", "expected http://"),
        ("s3_encryption", "sse-c", "sse-kms"),
        ("s3_kms_key", "alias/cache", "must be sse-kms"),
        ("s3_kms_key", "two words", "alias or ARN"),
        ("s3_read_only", "maybe", "maybe"),
        ("s3_poll_interval", "99ms", "100ms"),
        ("s3_lookup_timeout", "soon", "soon"),
        ("s3_min_tokens", "-1", "-1"),
    ],
)
def test_a_bad_setting_is_named(server, proxy, tmp_path, name, value, message):
    (tmp_path / "half").write_text("[default]\naws_secret_access_key = hunter2\n")
    (tmp_path / "bare").write_text("[default]\nhunter2\n")
    value = value and value.format(port=proxy.server_port, directory=tmp_path)
    settings = server.settings("unused") | {"s3_endpoint": proxy.endpoint, name: value}
    done = check_config(*(f"--{key.replace('_', '-')}={text}" for key, text in settings.items() if text))
    assert (done.returncode, proxy.requests) == (2, [])
    assert message in done.stdout
    assert "hunter2" not in done.stdout
