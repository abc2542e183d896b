import contextlib
import os

import pytest

pytest.register_assert_rewrite("peers", "states", "support")

from peers import Peers, Relay  # noqa: E402
from proxy import Proxy  # noqa: E402
from s3_server import S3Server  # noqa: E402
from support import Fleet  # noqa: E402
from valkey_server import ValkeyServer  # noqa: E402


def pytest_addoption(parser):
    parser.addoption(
        "--sanitizer", choices=["asan", "tsan"], help="run the daemon's build with that sanitizer"
    )


def pytest_collection_modifyitems(items):
    """The model loads while the server warms up, and the test that kills the server comes last."""
    items.sort(key=lambda item: {"test_model": -1, "test_load": 1}.get(item.path.stem, 0))


@pytest.fixture(scope="session", autouse=True)
def _no_aws_account(tmp_path_factory):
    """No daemon may find the endpoint or the credentials of whoever runs this."""
    empty = tmp_path_factory.mktemp("aws") / "empty"
    empty.touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "STATECACHE_"))]:
            patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", str(empty))
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(empty))
        yield


@pytest.fixture(autouse=True)
def _no_sanitizer_report(monkeypatch, tmp_path_factory):
    """A daemon's findings go to files, so that those of one that a test has stopped count too."""
    reports = tmp_path_factory.mktemp("reports")
    for name in ("ASAN_OPTIONS", "UBSAN_OPTIONS", "TSAN_OPTIONS"):
        monkeypatch.setenv(name, f"{os.environ.get(name, '')}:log_path={reports}/report")
    yield
    if findings := [report.read_text() for report in reports.iterdir()]:
        pytest.fail("\n".join(findings), pytrace=False)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def fleet(server, tmp_path):
    with contextlib.closing(Fleet(server, tmp_path)) as made:
        yield made


@pytest.fixture
def new_proxy(server):
    with contextlib.ExitStack() as proxies:
        yield lambda **options: proxies.enter_context(Proxy(server.port, **options))


@pytest.fixture
def proxy(new_proxy):
    return new_proxy()


@pytest.fixture
def valkey(tmp_path):
    with ValkeyServer(tmp_path / "valkey") as started:
        yield started


@pytest.fixture
def peers(valkey, tmp_path):
    with contextlib.closing(Peers(valkey, tmp_path)) as made:
        yield made


@pytest.fixture
def new_relay():
    with contextlib.ExitStack() as relays:
        yield lambda *port: relays.enter_context(Relay(*port))
