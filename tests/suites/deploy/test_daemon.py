"""The rendered config starts real daemons, which do what the values say."""

import os
import secrets
import select
import socket

import pytest
from chart import EXAMPLE, render
from loopback import fetch, make_certificate, wait_for
from pod import Pod, prompt
from s3_server import Identity
from valkey_server import ValkeyServer

TOKEN, PASSWORD = secrets.token_hex(16), secrets.token_hex(16)
# Lookups wait long, so that a busy machine can't turn a hit into a miss.
PATIENT = {"s3_lookup_timeout": "20s", "peer_lookup_timeout": "20s"}
# The example's reservation would take all of a disk with less than 50 GiB free, and leave the others nothing.
TENANTS = EXAMPLE["tenants"] | {"chat": EXAMPLE["tenants"]["chat"] | {"reserved": "50M"}}
DIRECTORY = EXAMPLE["directory"] | {"peerNetworks": ["127.0.0.1"]}


@pytest.fixture
def valkey(tmp_path):
    with ValkeyServer(tmp_path / "valkey", password=PASSWORD) as started:
        yield started


@pytest.fixture
def fleet_secrets(valkey, tmp_path):
    """The Secrets of the docs' example, apart from the bucket's."""
    files = make_certificate(tmp_path / "tls", f"DNS:{DIRECTORY['tlsName']}")
    certificate, key = (file.read_text() for file in files)
    return {
        "search-token": {"token": TOKEN},
        "statecache-valkey": {"url": f"valkey://:{PASSWORD}@127.0.0.1:{valkey.port}"},
        "statecache-fleet": {"secret": secrets.token_hex(32), "token": secrets.token_hex(32)},
        "statecache-tls": {"tls.crt": certificate, "tls.key": key, "ca.crt": certificate},
    }


@pytest.fixture
def search(tmp_path):
    """The flags of a client of that tenant."""
    (tmp_path / "token").write_text(TOKEN)
    return "--namespace=search", f"--token-file={tmp_path / 'token'}"


def announce(pod):
    wait_for(lambda: not pod.admin("status")["directory"]["is_announcing"])


def test_the_defaults_serve_engines_and_the_probes(start_pod):
    pod = start_pod(render({}))
    assert pod.put(prompt(1)) == 0
    assert pod.restores(prompt(1))
    ports = {each["name"]: each["containerPort"] for each in pod.container["ports"]}
    for probe in (pod.container["livenessProbe"]["httpGet"], pod.container["readinessProbe"]["httpGet"]):
        assert pod.settings["metrics_listen"] == f"0.0.0.0:{ports[probe['port']]}"
        assert fetch(pod.metrics_address, probe["path"])


def test_settings_of_each_type_arrive_and_override_the_image(tmp_path):
    settings = {"capacity": 1 << 40, "max_pinned_share": 0.25, "packing": False, "socket_mode": "0666"}
    settings["data_dir"] = ["/var/lib/statecache/a", "/var/lib/statecache/b"]
    name = 'team.a "é"'
    pod = Pod(tmp_path, render({"settings": settings, "tenants": {name: {"read": ["group:7"]}}}))
    found = pod.check_config()
    assert found["data_dir"] == [str(pod.path(each)) for each in settings["data_dir"]]
    assert (found["capacity"], found["packing"], found["socket_mode"]) == ("1 TiB", "off", "0666")
    assert float(found["max_pinned_share"]) == 0.25
    assert found["namespaces"].keys() == {name}


def test_tenants_are_kept_apart_and_have_their_own_time_to_live(start_pod, search):
    brief = {"time_to_live": "1s", "write": [f"user:{os.getuid()}"]}
    tenants = {"search": TENANTS["search"], "brief": brief}
    pod = start_pod(render({"tenants": tenants}), {"search-token": {"token": TOKEN}})
    assert pod.put(prompt(1), "--namespace=search") == pod.put(prompt(1)) == 3
    assert pod.put(prompt(1), *search) == pod.put(prompt(1), "--namespace=brief") == 0

    # A lookup would count as a use.
    wait_for(lambda: not pod.admin("list", "--namespace=brief")["prefixes"])
    assert not pod.restores(prompt(1), "--namespace=brief")
    assert pod.restores(prompt(1), *search)


def test_a_reload_takes_a_changed_secret(start_pod, search):
    pod = start_pod(render({"tenants": TENANTS}), {"search-token": {"token": secrets.token_hex(16)}})
    assert pod.put(prompt(1), *search) == 3
    pod.project({"search-token": {"token": TOKEN}})
    pod.admin("reload")
    assert pod.put(prompt(1), *search) == 0


def test_peers_without_tenants_pull_from_each_other(start_pod, fleet_secrets):
    objects = render({"settings": PATIENT, "directory": DIRECTORY})
    first, second = start_pod(objects, fleet_secrets), start_pod(objects, fleet_secrets)
    assert first.put(prompt(1)) == 0
    announce(first)
    assert second.restores(prompt(1))


def test_peers_pull_only_the_tenants_that_share(start_pod, fleet_secrets, search):
    tenants = TENANTS | {"own": {"write": [f"user:{os.getuid()}"], "shareWithPeers": False}}
    objects = render({"settings": PATIENT | EXAMPLE["settings"], "tenants": tenants, "directory": DIRECTORY})
    first, second = start_pod(objects, fleet_secrets), start_pod(objects, fleet_secrets)
    assert first.put(prompt(1), *search) == first.put(prompt(2), "--namespace=own") == 0
    announce(first)
    assert second.restores(prompt(1), *search)
    assert not second.restores(prompt(2), "--namespace=own")


def test_the_check_of_a_config_leaves_the_bucket_alone(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bucket = EXAMPLE["bucket"] | {"endpoint": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        pod = Pod(
            tmp_path, render({"bucket": bucket}), {"statecache-s3": {"credentials": Identity.new().profile()}}
        )
        assert pod.check_config()["s3_url"] == bucket["url"]
        assert select.select([listener], [], [], 0)[0] == []


def test_the_example_of_the_docs_shares_through_the_bucket(start_pod, fleet_secrets, search, s3):
    s3.wait_for_puts()
    bucket = EXAMPLE["bucket"] | {"url": f"s3://{s3.bucket}/cache", "endpoint": s3.endpoint}
    values = EXAMPLE | {"settings": EXAMPLE["settings"] | PATIENT, "tenants": TENANTS, "bucket": bucket}
    fleet_secrets["statecache-s3"] = {"credentials": s3.writer.profile()}
    first = start_pod(render(values | {"directory": DIRECTORY}), fleet_secrets)
    assert first.put(prompt(1), *search) == 0
    wait_for(lambda: first.admin("stats")["s3_queued_uploads"] == 0)
    without_peers = start_pod(render(values | {"directory": {}}), fleet_secrets)
    assert without_peers.restores(prompt(1), *search)
