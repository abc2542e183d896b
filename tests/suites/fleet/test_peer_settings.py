"""TLS, passwords, grants, Valkey Cluster, and settings that don't go together."""

import contextlib
import json

import pytest
from engine_support import stalled
from peers import make_certificate
from states import BLOCK, put, restore, text
from support import check_config, wait_for
from valkey_server import ValkeyServer

PASSWORD = "p@ss/word:1"


def test_a_fleet_under_tls_with_tokens_and_a_password(peers, tmp_path):
    certificate, key = make_certificate(tmp_path / "fleet", "DNS:peers.test")
    valkey_certificate, valkey_key = make_certificate(tmp_path / "valkey-tls")
    for name in ("engine", "peer", "stranger"):
        (tmp_path / name).write_text(f"0123456789abcdef-{name}\n")
    valkey = ValkeyServer(tmp_path / "guarded", password=PASSWORD)
    valkey.flags += ["--tls-port", str(valkey.spare_port), "--tls-auth-clients", "no"]
    valkey.flags += ["--tls-cert-file", str(valkey_certificate), "--tls-key-file", str(valkey_key)]
    safe = {
        "directory": f"valkeys://:p%40ss%2Fword:1@127.0.0.1:{valkey.spare_port}/2",
        "directory_ca": valkey_certificate,
        "allow_insecure_listen": None,
        "tls_certificate": certificate,
        "tls_key": key,
        "peer_ca": certificate,
        "peer_tls_name": "peers.test",
        "peer_token_file": tmp_path / "peer",
        "tables": "[namespaces.open]\nwrite = 'token-file:engine'\nread = 'token-file:peer'\n"
        "[namespaces.closed]\nwrite = 'token-file:engine'\n",
    }

    def client(node, namespace="open"):
        return node.client(namespace=namespace, token_file=tmp_path / "engine")

    with valkey:
        holder, reader = peers.nodes(2, **safe)
        for namespace in ("open", "closed"):
            put(client(holder, namespace), text(300))
        holder.announce()
        refusals = {
            "set peer_token_file": {"peer_token_file": None},
            "access to namespace": {"peer_token_file": tmp_path / "stranger"},
            "certificate": {"peer_tls_name": "other.test"},
            "authority": {"peer_ca": valkey_certificate},
        }
        for cause, change in refusals.items():
            node = peers.node(**(safe | change))
            assert restore(client(node), text(300)) == 0
            assert cause in node.fleet["pull_failure"]
        assert restore(client(reader, "closed"), text(300)) == 0
        assert restore(client(reader), text(300)) == 300

        refusals = {
            "user and password": {"directory": safe["directory"].replace("word", "wort")},
            "authority": {"directory_ca": certificate},
        }
        for cause, change in refusals.items():
            node = peers.node(**(safe | change))
            wait_for(lambda node=node, cause=cause: cause in (node.fleet["failure"] or ""))
            said = node.log + json.dumps([node.admin.status(), node.admin.config()])
            assert "p%40ss" not in said
            assert "p@ss" not in said


def test_peers_show_their_own_certificate_where_one_is_required(peers, tmp_path):
    certificate, key = make_certificate(tmp_path / "fleet")
    tls = {"tls_certificate": certificate, "tls_key": key, "tls_client_ca": certificate}
    holder, reader = peers.nodes(2, allow_insecure_listen=None, **tls)
    put(holder.client(), text(300))
    holder.announce()
    assert restore(reader.client(), text(300)) == 300


def test_valkey_cluster_goes_on_without_the_server_that_was_named(peers, tmp_path):
    with contextlib.ExitStack() as stack:
        servers = [ValkeyServer(tmp_path / f"shard{shard}", "--cluster-enabled", "yes") for shard in range(4)]
        *shards, named = servers
        for server in servers:
            server.flags += ["--cluster-port", str(server.spare_port)]
            stack.enter_context(server)
            server.call("CLUSTER", "MEET", "127.0.0.1", servers[0].port, servers[0].spare_port)
        for number, shard in enumerate(shards):
            shard.call("CLUSTER", "ADDSLOTSRANGE", number * 16384 // 3, (number + 1) * 16384 // 3 - 1)
        wait_for(lambda: all(b"cluster_state:ok" in server.call("CLUSTER", "INFO") for server in servers))

        holder, reader = peers.nodes(2, directory=named.url)
        put(holder.client(), text(60 * BLOCK))
        holder.announce()
        assert all(shard.call("DBSIZE") > 0 for shard in shards)
        assert restore(reader.client(), text(60 * BLOCK)) == 60 * BLOCK

        named.kill()
        with stalled(shards[0]), stalled(shards[1]), stalled(shards[2]):
            wait_for(lambda: holder.fleet["failure"] and reader.fleet["failure"])
        holder.announce()
        assert holder.cli("clear", "--all")[0] == 0
        wait_for(lambda: restore(reader.client(), text(60 * BLOCK)) == 0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"directory": "cache.example.com:6379"}, "expected valkey://HOST:PORT"),
        ({"directory": "valkey://:hunter2@host:99999"}, "port"),
        ({"directory_secret_file": "off"}, "openssl rand -hex 32"),
        ({"directory_secret_file": "/nonexistent"}, "directory_secret_file"),
        ({"directory_ca": "/nonexistent"}, "directory_ca"),
        ({"peer_ca": "/nonexistent"}, "peer_ca"),
        ({"peer_token_file": "/nonexistent"}, "peer_token_file"),
        ({"peer_networks": "off"}, "needs peer_networks"),
        ({"peer_networks": "nodes.example.com"}, "nodes.example.com"),
        ({"peer_networks": "10.0.0.0/33"}, "10.0.0.0/33"),
        ({"peer_networks": "10.0.0.0/8", "listen": "off", "allow_insecure_listen": "false"}, "takes TLS"),
        ({"peer_address": "127.0.0.1:1", "listen": "off"}, "peer_address needs listen"),
        ({"peer_address": "127.0.0.2:7411"}, "within peer_networks"),
    ],
)
def test_settings_that_cannot_work_are_refused(peers, change, cause):
    done = check_config(
        *(f"--{key.replace('_', '-')}={value}" for key, value in (peers.settings() | change).items())
    )
    assert (done.returncode, cause in done.stdout, "hunter2" in done.stdout) == (2, True, False), done.stdout


def test_a_list_of_networks_and_a_secret_as_an_editor_saves_it(peers, tmp_path):
    (tmp_path / "saved").write_bytes(f"\ufeff{peers.secret} \r\n\r\n".encode())
    tables = 'peer_networks = ["127.0.0.0/8", "::1"]'
    other = peers.node(directory_secret_file=tmp_path / "saved", peer_networks=None, tables=tables)
    assert other.fleet["fleet"] == peers.node().fleet["fleet"]
