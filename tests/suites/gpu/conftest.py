import os
import uuid

import pytest
import torch

import statecache

# Triton reads this when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def device():
    return (
        torch.device("cuda", torch.cuda.device_count() - 1)
        if torch.cuda.is_available()
        else torch.device("cpu")
    )


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("there is no GPU")
    return device


@pytest.fixture(scope="session")
def shared_daemon(tmp_path_factory):
    with statecache.Daemon(tmp_path_factory.mktemp("store"), capacity="4GiB") as daemon:
        yield daemon


@pytest.fixture
def client(shared_daemon):
    return shared_daemon.client(namespace=uuid.uuid4().hex[:2], lookup_timeout=60)


@pytest.fixture
def daemon(tmp_path):
    with statecache.Daemon(tmp_path / "store", capacity="256MiB") as own:
        yield own
