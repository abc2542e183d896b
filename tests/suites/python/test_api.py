"""Holds the package to what each release documented, in tests/api."""

import ast
import dataclasses
import runpy
import subprocess
from pathlib import Path

import pytest

import statecache as sc
import statecache.transformers
from statecache._options import Options

RELEASES = Path(__file__).parents[2] / "api"
PACKAGES = [sc, statecache.transformers]


@pytest.mark.parametrize("release", sorted(folder.name for folder in RELEASES.glob("v*")))
def test_a_releases_program_still_runs(release, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    runpy.run_path(str(RELEASES / release / "program.py"), run_name="__main__")


def test_dir_shows_no_other_public_name():
    for package in PACKAGES:
        shown = {name for name in dir(package) if not name.startswith("_")} - {
            "gpu",
            "sglang",
            "transformers",
        }
        assert shown == set(package.__all__)


def test_the_plug_ins_keep_their_documented_names():
    """Read from the source, since importing them needs vLLM and LMCache."""
    package = Path(sc.__file__).parent
    names = {f"option {field.name}" for field in dataclasses.fields(Options)}
    for path in [*package.glob("vllm/*.py"), *package.glob("lmcache/*.py")]:
        module = ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
                names |= {f"class {module}.{name}" for name in ast.literal_eval(node.value)}
            elif isinstance(node, ast.ClassDef) and path.name == "_options.py":
                names |= {f"lmcache option {each.target.id}" for each in node.body if hasattr(each, "target")}
    lines = [line for path in RELEASES.glob("v*/plug-ins.txt") for line in path.read_text().splitlines()]
    assert names >= {line for line in lines if not line.startswith("#")}


def test_the_native_module_exports_its_entry_point_alone():
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", sc._native.__file__]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "PyInit__native\n"
