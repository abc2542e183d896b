import pytest

import statecache

pytest.register_assert_rewrite("engine", "engine_support", "local")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with statecache.Daemon(tmp_path_factory.mktemp("store"), capacity="2GiB") as started:
        yield started


@pytest.fixture(scope="module")
def start(daemon, tmp_path_factory):
    from engine import Engine

    def started(model, *flags, **options):
        return Engine(daemon, model, tmp_path_factory.mktemp("engine") / "log", *flags, **options)

    return started
