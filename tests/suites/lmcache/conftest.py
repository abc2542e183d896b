import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "engines"))

from process import Process

import statecache


@pytest.fixture
def daemon(tmp_path):
    with statecache.Daemon(tmp_path / "store", capacity="1GiB") as started:
        yield started


@pytest.fixture(scope="session")
def lmcache(tmp_path_factory):
    process = Process(tmp_path_factory.mktemp("lmcache"))
    yield process
    process.kill()


@pytest.fixture(params=["Server", "InProcess"])
def mode(request):
    return request.param
