import contextlib

import pytest

pytest.register_assert_rewrite("chart", "pod", "prometheus")

from pod import Pod  # noqa: E402
from s3_server import S3Server  # noqa: E402


def pytest_collection_modifyitems(items):
    """SeaweedFS holds puts back for its first 15 s, so it starts first, and its tests come last."""
    items.sort(key=lambda item: "s3" in item.fixturenames)


@pytest.fixture(scope="session", autouse=True)
def _start_s3_early(request):
    if "s3" in request.session.items[-1].fixturenames:
        request.getfixturevalue("s3")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as started:
        yield started


@pytest.fixture
def start_pod(tmp_path_factory):
    with contextlib.ExitStack() as pods:
        yield lambda objects, secrets=None: pods.enter_context(
            Pod(tmp_path_factory.mktemp("pod"), objects, secrets)
        )
