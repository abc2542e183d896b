"""Usage: check_installed.py EXAMPLE_DIR. Run it in an environment that has the package and numpy alone."""

import importlib.metadata
import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import statecache

PACKAGE = Path(statecache.__file__).parent
SYSTEM_LIBRARY = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")


def run(*command, **options):
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=60, **options
    ).stdout


def check_contents():
    assert PACKAGE.is_relative_to(sys.prefix), PACKAGE
    assert importlib.util.find_spec("torch") is None
    assert (PACKAGE / "py.typed").exists()
    assert (PACKAGE / "_native.pyi").exists()
    assert importlib.metadata.version("statecache") == statecache.__version__
    for name in ("statecache", "statecached"):
        assert Path(shutil.which(name)).is_relative_to(sys.prefix)
        assert statecache.__version__ in run(name, "--version")


def check_libraries():
    """The loader takes every library from the package, though this machine has them all too."""
    index = (PACKAGE / "licenses/INDEX").read_text()
    (module,) = PACKAGE.glob("_native*.so")
    bundled = set()
    for binary in (module, PACKAGE / "bin/statecache", PACKAGE / "bin/statecached"):
        for name, path in re.findall(r"(\S+) => (\S+)", run("ldd", binary)):
            if not SYSTEM_LIBRARY.match(name):
                assert Path(path).resolve().parent == PACKAGE.resolve() / "lib", f"{binary} loads {path}"
                bundled.add(name)
    assert any(name.startswith("librocksdb") for name in bundled)
    assert bundled == {path.name for path in (PACKAGE / "lib").iterdir()}
    assert not re.search("lib(crypto|ssl)", run("ldd", module)), "it would replace Python's own"
    exported = run("nm", "--dynamic", "--defined-only", PACKAGE / "bin/statecached")
    assert not re.search(" (SSL|EVP)_", exported), "libcurl would mix two copies of OpenSSL"
    for name in bundled:
        notice = re.search(rf"/{re.escape(name.split('.so')[0])}[^/:]*: see ([^;]+);", index)
        assert notice, f"{name} has no notice"
        assert (PACKAGE / "licenses" / notice[1]).stat().st_size > 0


def check_round_trip(example):
    manifest = statecache.Manifest.load(example / "manifest.json")
    dtypes = {"f32": np.float32, "f16": np.float16}
    random = np.random.default_rng(0)
    tensors = {
        spec.name: random.integers(0, 2, manifest.shape(spec.name, 300)).astype(dtypes[spec.dtype])
        for spec in manifest.tensors
    }
    with tempfile.TemporaryDirectory() as directory:
        with statecache.Daemon(directory) as daemon:
            assert Path(f"/proc/{daemon.pid}/exe").resolve() == (PACKAGE / "bin/statecached").resolve()
            daemon.client().put(manifest, range(300), tensors)
        with daemon, daemon.client().lookup(manifest, range(400)) as hit:
            assert hit.tokens == 300
            buffers = {name: np.full_like(tensor, 9) for name, tensor in tensors.items()}
            hit.read(buffers)
            for name, tensor in tensors.items():
                np.testing.assert_allclose(buffers[name], tensor, atol=0.01)
            environment = os.environ | {"STATECACHE_ADMIN_SOCKET": daemon.admin_socket}
            assert json.loads(run("statecache", "stats", "--json", env=environment))["tokens"] == 300


if __name__ == "__main__":
    check_contents()
    check_libraries()
    check_round_trip(Path(sys.argv[1]))
