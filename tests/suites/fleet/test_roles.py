"""Temporary credentials, from mocks of each source."""

import json
import time

import pytest
from cloud import Front, Role
from proxy import Response
from states import put, restore, text
from support import check_config, wait_for

SOURCES = ["web_identity", "container", "credential_process", "instance_role"]


@pytest.fixture
def front(proxy, server):
    return Front(proxy, server)


@pytest.fixture
def role(front, new_proxy, monkeypatch, tmp_path):
    made = Role(front, new_proxy(), tmp_path)
    # Whatever source a daemon chooses, rightly or not, it meets this mock.
    for name in ("AWS_ENDPOINT_URL_STS", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, made.service.endpoint)
    return made


@pytest.fixture
def choose(role, monkeypatch):
    def set_variables(source, **others):
        for name, value in (role.variables(source) | others).items():
            monkeypatch.setenv(name, str(value))

    return set_variables


@pytest.fixture
def start(fleet, front, role):
    """Starts a daemon that has no keys, and checks in the end that it told no secret."""
    nodes = []

    def start_node(**settings):
        usual = {"s3_credentials_file": None, "s3_instance_role": True, "log_level": "debug"}
        nodes.append(fleet.node(front.proxy, **(usual | settings)))
        return nodes[-1]

    yield start_node
    for node in nodes:
        said = node.log + (json.dumps(node.admin.status()) if node.log else "")
        assert [secret for secret in role.secrets if secret in said] == []


def assert_uploads(fleet, node, seed=0):
    put(node.client(), text(200, seed))
    node.settle()
    assert restore(fleet.node().client(), text(200, seed)) == 200


def failure_of(node):
    return node.bucket["failure"] or ""


@pytest.mark.parametrize("source", SOURCES)
def test_a_source_is_used_and_renewed_with_its_new_token(fleet, front, role, choose, start, source):
    choose(source)
    role.life_seconds = 5
    node = start(s3_poll_interval="1h")  # renewal has its own schedule
    wait_for(lambda: node.bucket["credentials"]["source"] == source)
    role.life_seconds = 3600
    role.rotate_token()
    wait_for(lambda: node.bucket["credentials"]["seconds_left"] > 3000, 10)
    assert_uploads(fleet, node)
    assert front.proxy.requests[-1].headers["x-amz-security-token"] == role.sessions[-1].token
    assert front.refusals == []
    assert f"{source}, with " in node.cli("status")[1]


def test_a_source_that_fails_costs_only_the_bucket_and_only_after_the_expiry(
    fleet, front, role, choose, start
):
    choose("web_identity")
    role.life_seconds = 4
    node = start()
    wait_for(lambda: node.bucket["credentials"]["source"])
    role.token = "another"
    wait_for(lambda: node.bucket["credentials"]["renewal_failure"])
    assert "answered 400 'InvalidIdentityToken'" in node.cli("status")[1]
    wait_for(lambda: "the credentials have expired: STS at" in failure_of(node))
    put(node.client(), text(200, 1))
    assert restore(node.client(), text(400, 1)) == 200
    assert len(role.service.requests) < 10  # it backs off, although it polls ten times a second
    role.life_seconds = 3600
    role.rotate_token()
    node.settle()
    assert restore(fleet.node().client(), text(200, 1)) == 200


def test_credentials_that_the_bucket_refuses_are_replaced_early_but_not_in_a_loop(front, role, choose, start):
    choose("container")
    node = start()
    wait_for(lambda: len(front.proxy.requests) > 10)
    assert len(role.sessions) == 1
    front.sessions.clear()
    wait_for(lambda: front.proxy.requests[-1].headers["x-amz-security-token"] != role.sessions[0].token)
    wait_for(lambda: not failure_of(node))
    front.sessions.clear()
    front.refusals.clear()
    wait_for(lambda: len(front.refusals) >= 5)
    assert len(role.sessions) == 2


@pytest.mark.parametrize("source", ["container", "credential_process"])
def test_a_silent_source_holds_up_neither_engines_nor_a_stop(role, choose, start, source):
    choose(source)
    role.service.forward = role.serve
    role.service.spoil(role.service.hold)
    node = start(s3_lookup_timeout="200ms")
    wait_for(lambda: role.service.requests)
    began = time.monotonic()
    put(node.client(), text(200))
    assert restore(node.client(), text(400)) == 200
    assert f"waiting for the first credentials ({source})" in failure_of(node)
    node.stop()
    assert time.monotonic() - began < 8  # a request gives up by itself after 10 s, and a program after 30


KEYS = {"AccessKeyId": "id", "SecretAccessKey": "hunter2"}


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ("hunter2", "gave no JSON object"),
        ({"SecretAccessKey": "hunter2"}, "has no access key id"),
        (KEYS | {"Token": "hunter2\r\nHost: x"}, "isn't one word"),
        (KEYS | {"Expiration": "hunter2"}, "isn't an RFC 3339 time"),
        (KEYS | {"Expiration": "2001-01-01T00:00:00Z"}, "have expired; check the clock"),
        (KEYS | {"Padding": "x" * 70_000}, "larger than the limit"),
    ],
)
def test_a_bad_answer_is_named_and_never_used(front, role, choose, start, answer, message):
    choose("container")
    role.secrets.append("hunter2")
    role.service.rule = lambda _: Response(200, {}, json.dumps(answer).encode())
    node = start()
    wait_for(lambda: message in failure_of(node))
    assert front.proxy.requests == []


def test_a_redirect_is_not_followed(role, choose, start, new_proxy):
    choose("container")
    elsewhere = new_proxy()
    role.service.rule = lambda _: Response(307, {"Location": elsewhere.endpoint})
    node = start()
    wait_for(lambda: "answered 307" in failure_of(node))
    assert elsewhere.requests == []


@pytest.mark.parametrize(
    ("setting", "disabled", "message"),
    [(None, "false", "on EC2 s3_instance_role"), (True, "true", "AWS_EC2_METADATA_DISABLED")],
)
def test_the_instance_role_is_used_only_when_asked_for(role, choose, start, setting, disabled, message):
    choose("instance_role", AWS_EC2_METADATA_DISABLED=disabled)
    node = start(s3_instance_role=setting)
    assert message in failure_of(node)
    assert role.service.requests == []


def test_keys_outrank_what_a_cluster_injects(fleet, server, role, choose, start):
    choose("container")
    access_key, secret_key = server.writer
    choose("web_identity", AWS_ACCESS_KEY_ID=access_key, AWS_SECRET_ACCESS_KEY=secret_key)
    node = start()
    assert_uploads(fleet, node)
    assert node.bucket["credentials"] == {"source": "keys", "seconds_left": None, "renewal_failure": None}
    assert role.service.requests == []


def test_a_profile_may_name_a_web_identity(role, start, tmp_path):
    file = tmp_path / "profile"
    file.write_text(f"[default]\nrole_arn = {role.ARN}\nweb_identity_token_file = {role.token_file}\n")
    node = start(s3_credentials_file=file)
    wait_for(lambda: node.bucket["credentials"]["source"] == "web_identity")


@pytest.mark.parametrize("source", ["web_identity", "container", "instance_role"])
def test_of_the_sources_only_sts_is_asked_through_the_proxy(role, choose, start, new_proxy, source):
    choose(source)
    relay = new_proxy()
    relay.rule = lambda request: role.serve(request) if request.method == "POST" else Response(502, {})
    node = start(s3_proxy=relay.endpoint)
    wait_for(lambda: node.bucket["credentials"]["source"] == source)
    assert bool(role.service.requests) == (source != "web_identity")


def check(server, front):
    settings = server.settings("unused") | {"s3_endpoint": front.proxy.endpoint, "s3_instance_role": "true"}
    del settings["s3_credentials_file"]
    return check_config(*(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()))


@pytest.mark.parametrize("source", SOURCES)
def test_check_config_contacts_nothing(server, front, role, choose, source):
    choose(source)
    assert (check(server, front).returncode, role.service.requests, front.proxy.requests) == (0, [], [])


@pytest.mark.parametrize(
    ("source", "name", "value", "message"),
    [
        ("web_identity", "AWS_ROLE_ARN", "", "needs a role"),
        ("web_identity", "AWS_ROLE_SESSION_NAME", "node 1", "'node 1' can't name"),
        ("web_identity", "AWS_WEB_IDENTITY_TOKEN_FILE", "{directory}/missing", "missing"),
        ("web_identity", "AWS_WEB_IDENTITY_TOKEN_FILE", "{directory}/two", "has 2 lines"),
        ("web_identity", "AWS_ENDPOINT_URL_STS", "http://me:hunter2@127.0.0.1:{port}", "the STS endpoint"),
        # This name is loopback too, but not by its spelling.
        ("container", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://a.localhost:{port}/hunter2", "https"),
        ("container", "AWS_CONTAINER_AUTHORIZATION_TOKEN", "hunter2\nHost: x", "isn't one line"),
        ("instance_role", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "127.0.0.1:{port}", "expected https://"),
        ("instance_role", "AWS_CONFIG_FILE", "{directory}/sso", "export-credentials"),
    ],
)
def test_a_bad_source_is_named(server, front, role, choose, tmp_path, source, name, value, message):
    (tmp_path / "two").write_text("hunter2\nhunter2\n")
    (tmp_path / "sso").write_text("[default]\nsso_session = work\n")
    choose(source, **{name: value.format(port=role.service.server_port, directory=tmp_path)})
    done = check(server, front)
    assert (done.returncode, role.service.requests) == (2, [])
    assert message in done.stdout
    assert "hunter2" not in done.stdout
