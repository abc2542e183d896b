"""Holds the package to what each release promised, in tests/api."""

import ast
import dataclasses
import enum
import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import statecache as sc
import statecache.transformers
from statecache._options import Options

RELEASES = Path(__file__).parents[2] / "api"
PROGRAMS = sorted(RELEASES.glob("v*/program.py"))
PACKAGES = [sc, statecache.transformers]
PUBLIC = {name: getattr(package, name) for package in PACKAGES for name in package.__all__}
MADE_BY_THE_PACKAGE = {"Capture", "Hit", "PrefixCache", "Put"}


def members_of(cls):
    """Each public name that the package gives the class, with its function if it has one."""
    members = {}
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("statecache"):
            members |= dict.fromkeys(inspect.get_annotations(base))
            for name, member in vars(base).items():
                function = getattr(member, "fget", None) or getattr(member, "__func__", member)
                members[name] = inspect.unwrap(function) if inspect.isfunction(function) else None
    if issubclass(cls, enum.Enum):
        members |= dict.fromkeys(cls.__members__)
    return {name: function for name, function in members.items() if not name.startswith("_")}


def public_functions():
    for name, value in PUBLIC.items():
        if inspect.isclass(value):
            yield from ((f"{name}.{key}", each) for key, each in members_of(value).items() if each)
        else:
            yield name, value


def public_words():
    """The names of classes, functions, members and parameters."""
    words = set(PUBLIC)
    functions = [function for _, function in public_functions()]
    for name, value in PUBLIC.items():
        if inspect.isclass(value):
            words |= members_of(value).keys()
            if name not in MADE_BY_THE_PACKAGE and inspect.isfunction(vars(value).get("__init__")):
                functions.append(value.__init__)
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        words |= {each.name for each in parameters if each.kind != each.VAR_KEYWORD}
    return words - {"self", "cls"}


@pytest.fixture(scope="module")
def called(tmp_path_factory):
    """Runs the programs, and gives the code of every function that they reached."""
    import transformers.models.llama.modeling_llama  # noqa: F401  (much slower under the profiler)

    codes = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("fingerprints")))
        sys.setprofile(lambda frame, event, _: event == "call" and codes.add(frame.f_code))
        try:
            for program in PROGRAMS:
                runpy.run_path(str(program), run_name="__main__")
        finally:
            sys.setprofile(None)
    return codes


def test_the_frozen_programs_pass_and_call_every_public_function(called):
    functions = dict(public_functions())
    assert {"Client.put", "Hit.tokens", "Manifest.load", "PrefixCache.salted", "wrap"} <= functions.keys()
    assert [name for name, function in functions.items() if function.__code__ not in called] == []


def test_the_frozen_programs_spell_every_public_name():
    spelled = set()
    for node in (node for program in PROGRAMS for node in ast.walk(ast.parse(program.read_text()))):
        if isinstance(node, ast.Attribute | ast.keyword | ast.alias):
            spelled |= {getattr(node, field, None) for field in ("attr", "arg", "name")}
    words = public_words()
    assert {"IQ4_NL", "fitting_tokens", "begin_row", "axis", "tls_key", "always_restore"} <= words
    assert words - spelled == set()


def test_dir_shows_no_other_public_name():
    for package in PACKAGES:
        shown = {name for name in dir(package) if not name.startswith("_")} - {"transformers"}
        assert shown == set(package.__all__)


def test_the_plug_ins_keep_their_frozen_names():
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
    assert names == {line for line in lines if not line.startswith("#")}


def test_the_native_module_exports_its_entry_point_alone():
    command = ["nm", "--dynamic", "--defined-only", "--format=just-symbols", sc._native.__file__]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "PyInit__native\n"
