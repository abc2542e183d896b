import pytest

import statecache

pytest.register_assert_rewrite("router")


@pytest.fixture
def daemon(tmp_path):
    with statecache.Daemon(tmp_path / "store", capacity="64MiB", eviction="lru") as started:
        yield started
