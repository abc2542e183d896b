import ssl
import subprocess
from socket import create_connection

import numpy as np
import pytest
from support import DENSE, fails, in_child, invalid, restore, rows, run_script

import statecache as sc
from statecache._options import Options


@pytest.fixture
def files(tmp_path):
    """One self-signed certificate, which both sides show and trust."""
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return {"tls_ca": certificate, "tls_certificate": certificate, "tls_key": key}


@pytest.fixture
def address(tmp_path, files):
    settings = {name.replace("tls_ca", "tls_client_ca"): path for name, path in files.items()}
    with sc.Daemon(tmp_path / "store", capacity="256MiB", listen="127.0.0.1:0", **settings) as daemon:
        yield daemon.admin.status()["listen"]


def test_round_trip_and_fork(address, files):
    client = sc.Client(f"tls://{address}", **files)
    client.put(DENSE, range(20_000), {"k": rows(20_000)})
    with client.lookup(DENSE, range(20_000)) as hit:
        in_child(lambda: np.testing.assert_array_equal(restore(client, range(20_000)), rows(20_000)))
        buffer = np.empty_like(rows(20_000))
        hit.read({"k": buffer})
    np.testing.assert_array_equal(buffer, rows(20_000))


def test_refusals(address, files, tmp_path):
    with fails("refused", "speaks TLS"):
        sc.Client(address).probe(DENSE, [1])
    with fails("unavailable", "unknown authority"):
        sc.Client(f"tls://{address}").probe(DENSE, [1])
    with fails("refused", "client certificate is required"):
        sc.Client(address, tls_ca=files["tls_ca"]).probe(DENSE, [1])
    with invalid("token file"):
        sc.Client(address, token_file=tmp_path / "absent", **files).probe(DENSE, [1])
    with invalid("tls_ca"):
        sc.Client(address, tls_ca=5)


def test_a_token_grants_its_namespace(files, tmp_path):
    for name in ("writer", "reader", "stranger"):
        (tmp_path / name).write_text(f"0123456789abcdef-{name}\n")
    config = tmp_path / "statecache.toml"
    config.write_text("[namespaces.red]\nwrite = 'token-file:writer'\nread = 'token-file:reader'\n")
    settings = {"config": config, "tls_certificate": files["tls_certificate"], "tls_key": files["tls_key"]}
    with sc.Daemon(tmp_path / "store", capacity="256MiB", listen="127.0.0.1:0", **settings) as daemon:
        address = daemon.admin.status()["listen"]

        def showing(name):
            token_file = name and tmp_path / name
            return sc.Client(address, namespace="red", tls_ca=files["tls_ca"], token_file=token_file)

        showing("writer").put(DENSE, range(100), {"k": rows(100)})
        np.testing.assert_array_equal(restore(showing("reader"), range(100)), rows(100))
        with fails("refused", "read-only"):
            showing("reader").put(DENSE, range(200), {"k": rows(200)})
        with fails("refused", "isn't valid"):
            showing("stranger").probe(DENSE, [1])
        with fails("refused", "token is missing"):
            showing(None).probe(DENSE, [1])


def test_plug_ins_take_the_same_options(address, files):
    given = {"address": address, **{name: str(path) for name, path in files.items()}}
    assert Options.parse(given).client().probe(DENSE, [1]).tokens == 0
    with invalid("token file"):
        Options.parse({**given, "token_file": "/absent"}).client().probe(DENSE, [1])


def test_a_queue_drains_at_exit(address, files):
    script = """
        client = sc.Client(sys.argv[1], tls_ca=sys.argv[2], tls_certificate=sys.argv[3], tls_key=sys.argv[4])
        with sc.CaptureQueue(client).open(DENSE, sc.CaptureRequestShape(1, 9000, 1)) as capture:
            capture.step(9000, {"k": rows(9000)})
            capture.commit(range(9000))
    """
    ended = run_script(script, address, *files.values())
    assert (ended.returncode, ended.stderr) == (0, "")
    assert sc.Client(address, **files).probe(DENSE, range(9000)).tokens == 9000


@pytest.mark.parametrize(
    ("highest", "chosen"),
    [(ssl.TLSVersion.TLSv1_2, "TLSv1.2"), (ssl.TLSVersion.MAXIMUM_SUPPORTED, "TLSv1.3")],
)
def test_another_client_agrees_on_a_version(address, files, highest, chosen):
    context = ssl.create_default_context(cafile=files["tls_ca"])
    context.load_cert_chain(files["tls_certificate"], files["tls_key"])
    context.maximum_version = highest
    host, port = address.split(":")
    with context.wrap_socket(create_connection((host, int(port)), 60), server_hostname=host) as connection:
        assert connection.version() == chosen
        connection.sendall(bytes(32))
        assert b"malformed frame" in connection.recv(1000)
