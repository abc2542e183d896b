import pytest

import statecache

pytest.register_assert_rewrite("server")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with statecache.Daemon(tmp_path_factory.mktemp("store"), capacity="1GiB") as started:
        yield started
