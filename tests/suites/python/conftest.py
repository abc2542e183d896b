import uuid

import pytest

import statecache as sc

pytest.register_assert_rewrite("support")


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory):
    with sc.Daemon(tmp_path_factory.mktemp("store"), capacity="1GiB") as daemon:
        yield daemon


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client(namespace=uuid.uuid4().hex)


@pytest.fixture
def daemon(tmp_path):
    with sc.Daemon(tmp_path / "store", capacity="256MiB") as own:
        yield own
