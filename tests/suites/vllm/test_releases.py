"""A release that can't be served stops the engine at its start."""

import ast
import tomllib
from pathlib import Path

import pytest
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.request import Request

from statecache.vllm import _releases

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("release", [(0, 31), (0, 37), (1, 0)])
def test_another_release_is_refused(monkeypatch, release):
    monkeypatch.setattr(_releases, "RELEASE", release)
    with pytest.raises(ImportError, match=r"supports vLLM 0\.32 to 0\.36, and this is"):
        _releases.check()


def test_a_missing_method_or_attribute_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(BlockPool, "unpin_blocks")
        with pytest.raises(ImportError, match=r"0\.32 to 0\.36, but .*BlockPool .* lacks unpin_blocks"):
            _releases.check()
    monkeypatch.setattr(Request, "__init__", lambda self: None)
    with pytest.raises(ImportError, match=r"Request .* lacks .*cache_salt"):
        _releases.check()


def test_every_imported_module_is_checked():
    checked = {f"vllm.{place.partition(':')[0]}" for place in _releases._NAMES}
    for file in Path(_releases.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 0 and node.module.startswith("vllm"):
                for name in node.names:
                    assert {node.module, f"{node.module}.{name.name}"} & checked, (file.name, name.name)


def test_the_extra_has_the_same_range():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (_, oldest), (_, newest) = _releases.OLDEST, _releases.NEWEST
    assert extras["vllm"] == [f"vllm>=0.{oldest},<0.{newest + 1}"]
