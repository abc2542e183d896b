"""A released version's bucket and store, from tests/compat, and a later version's objects."""

import hashlib
import json
import runpy
import shutil
import struct
from pathlib import Path

import pytest
import torch
from states import DENSE, put, restore, text
from support import wait_for

import statecache as sc

COMPAT = Path(__file__).parents[2] / "compat"
envelope = runpy.run_path(COMPAT / "generator/spec.py")["envelope"]
UNASKED = ("compat/uses/", "compat/conditional-writes")  # any daemon writes these
DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"i32": torch.int32, "u32": torch.uint32, "i64": torch.int64, "u8": torch.uint8}


class Frozen:
    """A folder's objects, uploaded under the prefix that its store knows."""

    def __init__(self, folder, fleet):
        self.folder, self.server = folder, fleet.server
        self.manifests, self.reads = self._json("manifests"), self._json("reads")
        fleet.prefix = "compat"
        for key in self.server.sizes("compat/"):
            self.server.delete(key)
        files = self._json("bucket")
        self.uploaded = {name: (folder / "bucket" / file).read_bytes() for name, file in files.items()}
        for name, content in self.uploaded.items():
            self.server.put(f"compat/{name}", content)

    def _json(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    def objects(self):
        keys = [key for key in self.server.sizes("compat/") if not key.startswith(UNASKED)]
        return {key.removeprefix("compat/"): self.server.get(key) for key in keys}

    def make_later(self, name):
        self.uploaded[name] = envelope(name, b"fields that nobody knows yet", version=1000)
        self.server.put(f"compat/{name}", self.uploaded[name])

    def look_up(self, node, read):
        manifest, client = (
            sc.Manifest(self.manifests[read["manifest"]]),
            node.client(namespace=read["namespace"]),
        )
        if "key" in read:
            return client.get_blocks(manifest, [read["key"]])[0]
        prompt = read["prompt"]
        marks = [sc.MediaMark(*mark) for mark in prompt["marks"]]
        return client.lookup(manifest, sc.Prompt(prompt["tokens"], prompt["salt"], marks))

    def restore(self, node, read):
        dtypes = {
            spec.name: DTYPES[spec.dtype] for spec in sc.Manifest(self.manifests[read["manifest"]]).tensors
        }
        tensors = {
            name: torch.zeros(found["shape"], dtype=dtypes[name]) for name, found in read["tensors"].items()
        }
        with self.look_up(node, read) as hit:
            assert hit.tokens == read["tokens"], read
            assert {name for name in dtypes if hit.has_tensor(name)} == tensors.keys()
            if hit.tokens:
                hit.read(tensors)
        for name, tensor in tensors.items():
            data = tensor.flatten().view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
            assert hashlib.sha256(data).hexdigest() == read["tensors"][name]["sha256"], (
                read["manifest"],
                name,
            )
        return tensors

    def put_again(self, node, read, tensors):
        node.client().put(sc.Manifest(self.manifests[read["manifest"]]), read["prompt"]["tokens"], tensors)


@pytest.fixture(params=sorted(COMPAT.glob("v*")), ids=lambda folder: folder.name)
def frozen(request, fleet):
    return Frozen(request.param, fleet)


def eager_node(fleet):
    return fleet.node(s3_min_tokens=1, log_level="debug")


def test_an_empty_daemon_reads_the_bucket(fleet, frozen):
    node = eager_node(fleet)
    for read in frozen.reads:
        if read.get("only") != "store":
            frozen.restore(node, read)
    node.settle()
    assert node.stat("s3_damaged_objects") == 0
    assert frozen.objects() == frozen.uploaded


def test_the_store_sends_what_it_had_left_and_applies_no_clear_twice(fleet, frozen, tmp_path):
    shutil.copytree(frozen.folder / "store", tmp_path / "node0")
    upgraded = eager_node(fleet)
    upgraded.settle()
    assert upgraded.stat("index_rebuilds") == 0
    assert upgraded.stat("s3_dropped_uploads") == 1  # it was evicted while it waited
    reads = [read for read in frozen.reads if read.get("only") != "bucket"]
    for read in reads:
        frozen.restore(upgraded, read)
    assert upgraded.stat("s3_fetched_objects") == 0
    other = eager_node(fleet)
    for read in reads:
        frozen.restore(other, read)


def test_a_later_list_of_clears_stops_all_use_of_the_bucket(fleet, frozen):
    read = frozen.reads[0]
    node = eager_node(fleet)
    tensors = frozen.restore(node, read)
    frozen.make_later("clears")
    for daemon in (node, eager_node(fleet)):
        wait_for(lambda daemon=daemon: "format version 1000" in json.dumps(daemon.bucket))
        assert frozen.look_up(daemon, frozen.reads[2]).tokens == 0
        prompt = [7, *read["prompt"]["tokens"][0][1:]]
        daemon.client().put(sc.Manifest(frozen.manifests[read["manifest"]]), prompt, tensors)
        daemon.admin.clear(namespace="doomed")
        with pytest.raises(sc.Error, match="format version 1000"):
            daemon.admin.gc(max_size=1)
        daemon.stop()
    assert frozen.objects() == frozen.uploaded


@pytest.mark.parametrize("kind", ["/b/", "/c/", "/manifest"])
def test_a_later_object_is_a_miss_and_is_left_alone(fleet, frozen, kind):
    read = frozen.reads[0]
    tensors = frozen.restore(eager_node(fleet), read)
    folder = f"data/default/{sc.Manifest(frozen.manifests[read['manifest']]).id}/"
    for name in [name for name in frozen.uploaded if name.startswith(folder) and kind in name]:
        frozen.make_later(name)
    node = eager_node(fleet)
    assert frozen.look_up(node, read).tokens == (16 if kind == "/c/" else 0)
    frozen.put_again(node, read, tensors)
    node.settle()
    assert node.stat("s3_damaged_objects") == 0
    objects = frozen.objects()
    assert {name: objects.get(name) for name in frozen.uploaded} == frozen.uploaded
    assert "format version 1000" in node.log


def test_the_clear_past_the_limit_of_rules_clears_its_sender_too(fleet):
    def rule(generation):
        name = b"%04d" % generation
        return b"\0" + struct.pack("<I", len(name)) + name + b"\1" + struct.pack("<q", generation)

    record = struct.pack("<I", 4096) + b"".join(map(rule, range(1, 4097)))
    fleet.server.put(f"{fleet.prefix}/clears", envelope("clears", record))
    node = fleet.node()
    put(node.client(), text(200), DENSE)
    node.settle()
    assert restore(node.client(), text(200), DENSE) == 200
    assert node.admin.clear(namespace="another")["bucket"]["reached"]
    assert restore(node.client(), text(200), DENSE) == 0


def test_an_eviction_past_the_limit_is_refused_until_a_clear(fleet):
    writers = [struct.pack("<I4sq", 4, b"%04d" % number, number) for number in range(1, 8193)]
    record = struct.pack("<II", 0, len(writers)) + b"".join(writers) + struct.pack("<I", 0)
    fleet.server.put(f"{fleet.prefix}/clears", envelope("clears", record, version=2))
    node = fleet.node()
    put(node.client(name="bad"), text(200))
    node.settle()
    with pytest.raises(sc.Error, match="8192 evictions"):
        node.admin.evict(writer="bad")
    assert restore(node.client(), text(200)) == 200
    node.admin.clear(all=True)
    assert fleet.server.get(f"{fleet.prefix}/clears")[4:8] == struct.pack("<I", 1)
    assert node.admin.evict(writer="bad")["bucket"]["reached"]


def test_an_eviction_covers_a_released_version_s_objects(fleet, frozen):
    read = frozen.reads[0]
    node = eager_node(fleet)
    tensors = frozen.restore(node, read)
    with frozen.look_up(node, read) as hit:
        assert node.admin.evict(hit.prefix_id)["bucket"]["removed_objects"] > 0
    for name, content in frozen.uploaded.items():
        if name != "clears":
            fleet.server.put(f"compat/{name}", content)
    assert frozen.look_up(eager_node(fleet), read).tokens < read["tokens"]
    frozen.put_again(node, read, tensors)
    node.settle()
    assert frozen.look_up(eager_node(fleet), read).tokens == read["tokens"]


def test_a_later_tier_file_is_refused_and_left_alone(fleet, frozen, tmp_path):
    store = shutil.copytree(frozen.folder / "store", tmp_path / "later")
    later = envelope("tier", b"fields that nobody knows yet", version=1000)
    (store / "tier").write_bytes(later)
    with pytest.raises(sc.Error, match="tier has format version 1000"):
        sc.Daemon(store, **fleet.server.settings(fleet.prefix)).start()
    assert (store / "tier").read_bytes() == later
    assert frozen.objects() == frozen.uploaded
