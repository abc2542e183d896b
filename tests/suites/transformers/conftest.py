import sys
from pathlib import Path

import models
import pytest

import statecache
from statecache.transformers import BypassWarning, wrap

sys.path.append(str(Path(__file__).parents[2] / "engines"))


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", f"error::statecache.transformers.{BypassWarning.__name__}")


@pytest.fixture(autouse=True)
def _own_fingerprints(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))


@pytest.fixture
def daemon(tmp_path):
    with statecache.Daemon(tmp_path / "store") as started:
        yield started


@pytest.fixture
def cached(daemon):
    """Wraps a model, or makes one of that family first. These are too small for a restore to pay."""

    def wrapped(model, **options):
        model = models.make(model) if isinstance(model, str) else model
        return wrap(model, daemon.client(), **({"always_restore": True, "timeout": 60} | options))

    return wrapped


@pytest.fixture
def reused():
    """Generates, checks the result against a model that isn't wrapped, and gives each row's tokens reused."""

    def run(model, *prompts, reference=None, **options):
        output = models.generate(model, *prompts, **options)
        reference = reference or models.plain(model.config.model_type)
        models.assert_same(output, models.generate(reference, *prompts, **options))
        assert model.statecache.drain()
        stats = model.statecache.stats()
        assert stats.failed_puts == stats.dropped_puts == 0, stats.last_error
        return list(model.statecache.last.restored_tokens)

    return run
