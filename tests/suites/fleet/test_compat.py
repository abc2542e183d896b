"""A released version's bucket and store, from tests/compat, and a later version's objects."""

import contextlib
import hashlib
import itertools
import json
import runpy
import shutil
import socket
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from peers import Peers
from states import DENSE, put, restore, text
from support import Node, wait_for
from valkey_server import ValkeyServer

import statecache as sc

COMPAT = Path(__file__).parents[2] / "compat"
SPEC = runpy.run_path(COMPAT / "generator/spec.py")
envelope, xxh3 = SPEC["envelope"], SPEC["xxh3"]
put_labelled = runpy.run_path(COMPAT / "generator/labels.py")["put_labelled"]
daemon_on = runpy.run_path(COMPAT / "generator/disks_daemon.py")["daemon_on"]
FOLDERS = sorted(COMPAT.glob("v*"))
since_v2 = pytest.mark.parametrize("frozen", FOLDERS[1:], ids=lambda folder: folder.name, indirect=True)
each_since_v2 = pytest.mark.parametrize("folder", FOLDERS[1:], ids=lambda folder: folder.name)
UNASKED = ("compat/uses/", "compat/conditional-writes")  # any daemon writes these
DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"i32": torch.int32, "u32": torch.uint32, "i64": torch.int64, "u8": torch.uint8}


class Frozen:
    """A folder's objects, uploaded under the prefix that its store knows."""

    def __init__(self, folder, fleet):
        self.folder, self.server = folder, fleet.server
        self.manifests, self.reads = self.json("manifests"), self.json("reads")
        fleet.prefix = "compat"
        for key in self.server.sizes("compat/"):
            self.server.delete(key)
        self.labels = self.json("labels") if (folder / "labels.json").exists() else {}
        self.uploaded = self.upload(self.json("bucket"))

    def upload(self, files):
        objects = {name: (self.folder / "bucket" / file).read_bytes() for name, file in files.items()}
        for name, content in objects.items():
            put_labelled(self.server, f"compat/{name}", content, self.labels.get(name))
        return objects

    def json(self, name):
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


@pytest.fixture(params=FOLDERS, ids=lambda folder: folder.name)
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


@since_v2
def test_objects_that_were_cleared_or_evicted_stay_void(fleet, frozen):
    frozen.upload(frozen.json("void"))
    reads = [read for read in frozen.reads if read["namespace"] in ("erased", "spared")]
    reads = [read for read in reads if "only" not in read]
    node = eager_node(fleet)
    for read in reads:
        frozen.restore(node, read)
    assert node.stat("s3_damaged_objects") == 0
    node.stop()

    # So it was the list that made them misses.
    frozen.upload(frozen.json("void"))
    fleet.server.delete("compat/clears")
    node = eager_node(fleet)
    assert {frozen.look_up(node, read).tokens for read in reads} == {8}


@since_v2
def test_a_user_s_objects_are_found_by_their_tags(fleet, frozen):
    assert eager_node(fleet).admin.clear(salt="ann")["bucket"]["removed_objects"] == 4
    node = eager_node(fleet)
    for read in frozen.reads:
        if read.get("user_salt") == "ann":
            assert frozen.look_up(node, read).tokens == 0
        elif read.get("only") != "store":
            frozen.restore(node, read)


@since_v2
def test_gc_keeps_a_use_log_while_an_object_that_it_names_is_left(fleet, frozen):
    logs = frozen.json("uses")
    frozen.upload({name: log["file"] for name, log in logs.items()})
    node = fleet.node(s3_poll_interval="1h")

    def kept():
        node.admin.gc()
        return {key.removeprefix("compat/") for key in fleet.server.sizes("compat/uses/")}

    for name in list(logs):
        assert kept() == logs.keys()
        for named in logs.pop(name)["objects"]:
            fleet.server.delete(f"compat/{named}")
    assert kept() == set()


@each_since_v2
def test_gc_removes_objects_in_the_order_that_the_use_logs_give(fleet, folder):
    frozen = Frozen(folder / "ranked", fleet)
    expected, left = frozen.json("expected"), dict(frozen.uploaded)
    frozen.upload(expected["logs"])
    node = fleet.node(s3_poll_interval="1h")
    for names in expected["order_of_removal"]:
        for name in names:
            del left[name]
        node.admin.gc(max_size=sum(map(len, left.values())))
        assert frozen.objects().keys() == left.keys()


@each_since_v2
def test_a_user_s_bundle_is_found_by_its_tags_and_stays_void(fleet, folder):
    frozen = Frozen(folder / "salted", fleet)

    def expect_all_but(user):
        node = eager_node(fleet)
        for read in frozen.reads:
            frozen.restore(node, read | {"tokens": 0, "tensors": {}} if read["user_salt"] == user else read)
        assert node.stat("s3_damaged_objects") == 0
        return node

    # Both a daemon that has fetched the blocks and the bucket must know whose they are.
    node = expect_all_but(None)
    anns = [read for read in frozen.reads if read["user_salt"] == "ann"]
    assert eager_node(fleet).admin.clear(salt="ann")["bucket"]["removed_objects"] == 1
    assert frozen.uploaded.keys() - frozen.objects().keys() == {read["object"] for read in anns}
    wait_for(lambda: not any(frozen.look_up(node, read).tokens for read in anns))
    frozen.upload(frozen.json("bucket"))
    expect_all_but("ann")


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
        if not read.get("stays_local"):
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


@pytest.fixture
def returned_peer(frozen, peers, valkey, tmp_path):
    """A daemon that starts with the frozen peer's store, and finds the clears that it had missed."""
    folder, expected = frozen.folder / "directory", frozen.json("directory/expected")
    (tmp_path / "secret").write_text(expected["secret"])
    shutil.copytree(folder / "store", tmp_path / "peer0")
    valkey.call("SET", expected["clears_key"], (folder / "clears").read_bytes())
    node = peers.node()
    for read in expected["removed"]:
        wait_for(lambda read=read: frozen.look_up(node, read).tokens == 0)
    node.announce()
    return node


@since_v2
def test_the_directory_s_tails_and_salts_remove_only_their_state(frozen, returned_peer, valkey):
    expected = frozen.json("directory/expected")
    for read in expected["kept"]:
        frozen.restore(returned_peer, read)
    assert valkey.call("SCARD", expected["entry"]) == 1


@since_v2
def test_the_directory_s_keys_lead_to_a_peer(frozen, returned_peer, valkey, tmp_path):
    expected, keys = frozen.json("directory/expected"), frozen.json("announced/keys")
    # The recorded port may be taken by now, so the peer's present address stands in for the recorded one.
    ((address_key, old_address),) = keys["addresses"].items()
    address = returned_peer.admin.status()["listen"]
    then, now = (SPEC["holder_of"](expected["secret"], one) for one in (old_address, address))
    assert then in address_key
    address_key = address_key.replace(then, now)
    holders = {key: [one.replace(then, now).encode() for one in ids] for key, ids in keys["holders"].items()}

    # That release would find today's daemon.
    assert valkey.call("GET", address_key) == address.encode()
    assert valkey.call("EXISTS", keys["manifest"])
    assert {key: valkey.call("SMEMBERS", key) for key in holders} == holders

    # And today's daemon finds that release's, in a directory that has only the frozen keys.
    (apart := tmp_path / "apart").mkdir()
    with ValkeyServer(apart / "valkey") as old, contextlib.closing(Peers(old, apart)) as others:
        (apart / "secret").write_text(expected["secret"])
        old.call("SET", expected["clears_key"], (frozen.folder / "directory/clears").read_bytes())
        old.call("SET", keys["manifest"], (frozen.folder / "announced/manifest").read_bytes())
        old.call("SET", address_key, address)
        for key, ids in holders.items():
            old.call("SADD", key, *ids)
        node = others.node(peer_min_tokens=1)
        node.announce()
        for read in expected["kept"]:
            frozen.restore(node, read)


@pytest.fixture
def memory_dir():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        yield Path(directory)


def node_on(frozen, names, tmp_path, memory_dir):
    """A daemon on copies of those frozen disks, and of the memory tier."""
    disks = [shutil.copytree(frozen.folder / "disks" / name, tmp_path / name) for name in names]
    (tier,) = (frozen.folder / "disks/memory").iterdir()
    shutil.copytree(tier, memory_dir / tier.name).chmod(0o700)
    return daemon_on(disks, Node, memory_capacity="8MiB", memory_dir=memory_dir)


@since_v2
@pytest.mark.parametrize("order", list(itertools.permutations(["home", "other", "lost"])), ids="-".join)
def test_several_disks_and_a_memory_tier_open_whole_in_any_order(frozen, order, tmp_path, memory_dir):
    with node_on(frozen, order, tmp_path, memory_dir) as node:
        for read in itertools.chain(*frozen.json("disks/reads").values()):
            frozen.restore(node, read)
        wait_for(lambda: node.stat("pins") == 1)
        assert (node.stat("index_rebuilds"), node.stat("damaged_files")) == (0, 0)
        disks = {Path(disk["path"]).name: disk for disk in node.admin.status()["disks"]}
        assert [name for name in order if disks[name]["has_index"]] == ["home"]
        assert {disk["state"] for disk in disks.values()} == {"serving"}
        assert f"emptying {tmp_path / 'lost'}" in node.log
        assert not any((tmp_path / "lost").glob("blocks/*/*"))


@since_v2
def test_another_disk_takes_over_from_the_home(frozen, tmp_path, memory_dir):
    reads = frozen.json("disks/reads")
    with node_on(frozen, ["lost", "other"], tmp_path, memory_dir) as node:
        for read in reads["other"] + reads["memory"]:
            frozen.restore(node, read)
        assert {frozen.look_up(node, read).tokens for read in reads["home"] + reads["lost"]} == {0}
        wait_for(lambda: node.stat("pins") == 1)
        assert node.stat("index_rebuilds") == 1


def sealed(frame):
    message = frame[32 : 32 + struct.unpack_from("<I", frame, 12)[0]]
    return frame[:24] + struct.pack("<Q", xxh3(message, xxh3(frame[:24]))) + frame[32:]


@since_v2
def test_a_peer_exports_as_recorded(frozen, returned_peer):
    ids = {}  # they are random, so each recorded one stands for today's
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(returned_peer.address)
        link.settimeout(40)
        answers = link.makefile("rb")
        for entry in frozen.json("directory/export"):
            recorded = bytes.fromhex(entry["bytes"])
            for then, now in ids.items():
                recorded = recorded.replace(then, now)
            if entry["from"] == "client":
                link.sendall(sealed(recorded))
                continue
            head = answers.read(32)
            body = answers.read(sum(struct.unpack_from("<IQ", head, 12)))
            assert head[:12] == recorded[:12], (entry["type"], body)
            assert head + body == sealed(head + body)
            for at in entry.get("leases", []):
                then = recorded[32 + at : 48 + at]
                ids[then] = body[at : at + 16]
                body = body.replace(ids[then], then)
            settled = entry.get("settled_bytes")
            assert body[:settled] == recorded[32:][:settled], entry["type"]
