"""Writes a new folder of fixtures: generate.py FOLDER. See ../README.md."""

import json
import shutil
import socket
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import spec
import torch
from models import MANIFESTS, MARKED, prompt
from record import record
from s3_server import S3Server

import statecache as sc

PREFIX = "compat"
TORCH_DTYPES = dict(
    zip(
        ["f64", "f32", "f16", "bf16", "i32", "u32", "i64", "u8"],
        ["float64", "float32", "float16", "bfloat16", "int32", "uint32", "int64", "uint8"],
        strict=True,
    )
)


def native(given):
    return sc.Prompt(given["tokens"], given["salt"], [sc.MediaMark(*mark) for mark in given["marks"]])


def state_of(manifest, given, length):
    """What a hit of that length holds. Each row follows from the tokens up to it."""

    def values(name, tokens, shape):
        seed = zlib.crc32(repr([name, given["salt"], [row[:tokens] for row in given["tokens"]]]).encode())
        # Channels differ in their means, so that the transform centers them.
        means = 20 + 40 * (np.arange(np.prod(shape, dtype=int)).reshape(shape) % 5)
        return means + np.random.default_rng(seed).uniform(0, 16, shape)

    tensors = {}
    for tensor in manifest.tensors:
        shape, axis = list(manifest.shape(tensor.name, length)), tensor.token_axis
        if axis is None:
            array = values(tensor.name, length, shape)
        else:
            step = tensor.shape[axis].n if tensor.shape[axis].kind == "prefix_tokens_div" else 1
            count = shape.pop(axis)
            count = min(count, tensor.window - 1) if tensor.window else count
            ends = range(step, length + 1, step)[-count:]
            array = np.stack([values(tensor.name, end, shape) for end in ends], axis)
        if length >= tensor.due_at_tokens:
            tensors[tensor.name] = torch.from_numpy(array).to(getattr(torch, TORCH_DTYPES[tensor.dtype]))
    return tensors


class Writer:
    def __init__(self, daemon):
        self.daemon = daemon
        self.encodings = set()

    def client(self, namespace):
        return self.daemon.client(namespace=namespace, name="writer", lookup_timeout=60)

    def put(self, name, given, namespace="default", without=""):
        manifest = sc.Manifest(MANIFESTS[name])
        tensors = state_of(manifest, given, len(given["tokens"][0]))
        tensors.pop(without, None)
        self.client(namespace).put(manifest, native(given), tensors, sync=True)

    def put_block(self, key, given, parent=""):
        manifest, length = sc.Manifest(MANIFESTS["cache_types"]), len(given["tokens"][0])
        block = sc.KeyedBlock(key, length, state_of(manifest, given, length), parent)
        self.client("default").put_blocks(manifest, [block], sync=True)

    def put_batch(self, names, are_linked):
        """Keyed blocks that share a file. Returns their reads."""
        manifest = sc.Manifest(MANIFESTS["plain"])
        prompts = {key: prompt(1 + number, 1000 + number) for number, key in enumerate(names)}
        parents = ["", *names[:-1]] if are_linked else [""] * len(names)
        blocks = [
            sc.KeyedBlock(key, 1 + number, state_of(manifest, prompts[key], 1 + number), parents[number])
            for number, key in enumerate(names)
        ]
        self.client("default").put_blocks(manifest, blocks, sync=True)
        return [self.read("plain", prompts[key], 1 + number, key=key) for number, key in enumerate(names)]

    def put_chat(self, name, turns):
        """A token a turn, until they are merged. Returns reads whose ids a rebuild keeps."""
        merged = self.daemon.admin.stats()["merged_files"]
        for length in range(1, turns + 1):
            self.put(name, prompt(length), "chat")
        self.settle()
        while self.daemon.admin.stats()["merged_files"] == merged:
            self.read(name, prompt(turns), turns, "chat")
        return [self.read(name, prompt(length), length, "chat", only="store") for length in (9, 17)]

    def settle(self):
        while any(map(self.daemon.admin.stats().get, ["s3_queued_uploads", "s3_pending_clears"])):
            time.sleep(0.05)

    def read(self, name, given, tokens, namespace="default", key=None, **notes):
        """Checks a read against what was put, and its key against the docs, and describes it."""
        manifest, client = sc.Manifest(MANIFESTS[name]), self.client(namespace)
        hit = client.get_blocks(manifest, [key])[0] if key else client.lookup(manifest, native(given))
        assert hit.tokens == tokens, (name, hit)
        read = {"namespace": namespace, "manifest": name} | ({"key": key} if key else {"prompt": given})
        read |= {"tokens": tokens, "reason": str(hit.reason), "tensors": {}} | notes
        if not tokens:
            return read
        if key:
            node = spec.prefix_key(
                namespace, MANIFESTS[name], {"tokens": [[0]], "salt": key, "marks": []}, 1, "block"
            )
        else:
            starts = range(1, hit.matched_tokens + 1)
            keys = [spec.prefix_key(namespace, MANIFESTS[name], given, length) for length in starts]
            (node,) = [candidate for candidate in keys if candidate.hex() == hit.prefix_id]
        assert node.hex() == hit.prefix_id
        put = {
            name: tensor for name, tensor in state_of(manifest, given, tokens).items() if hit.has_tensor(name)
        }
        got = {name: torch.zeros_like(tensor) for name, tensor in put.items()}
        hit.read(got)
        hit.read_stored(list(got), lambda segment: self.encodings.add((str(segment.type), segment.transform)))
        for tensor in (tensor for tensor in manifest.tensors if tensor.name in got):
            data, wanted = got[tensor.name], put[tensor.name].double()
            is_lossy = name in ("cache_types", "transformed", "bounded", "batched")
            assert (data.double() - wanted).norm() <= (0.15 if is_lossy else 0) * wanted.norm(), tensor.name
            raw = data.flatten().view(torch.uint8).numpy().tobytes() if data.numel() else b""
            read["tensors"][tensor.name] = {"shape": list(data.shape), "sha256": spec.sha256(raw).hex()}
        hit.release()
        return read | {"prefix_id": node.hex()}


def block_files(store):
    return {path.relative_to(store): path.read_bytes() for path in store.glob("blocks/*/*")}


def write_shared(writer, folder):
    """What both the store and the bucket get."""
    store, admin = writer.daemon.directory, writer.daemon.admin
    writer.put("plain", prompt(5, 700), "cleared")
    writer.settle()
    for path, content in block_files(store).items():
        (folder / "cleared" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "cleared" / path).write_bytes(content)
    admin.clear(namespace="cleared", manifest=sc.Manifest(MANIFESTS["plain"]))
    writer.put("plain", prompt(5, 800), "cleared")

    fork = prompt(14) | {"tokens": [prompt(11)["tokens"][0] + [7, 8, 4294967295]]}
    whole = [
        ("plain", prompt(20), "default"),
        ("plain", fork, "default"),
        ("plain", prompt(9, salt="pepper"), "Team B/é"),
        ("many_files", prompt(33), "default"),
        ("dtypes", prompt(5), "default"),
        ("packed", prompt(19), "default"),
        ("cache_types", prompt(11), "default"),
        ("transformed", prompt(36), "default"),
        ("bounded", prompt(11), "default"),
        ("batched", MARKED, "default"),
        ("hybrid", prompt(20), "default"),
    ]
    writer.put("hybrid", prompt(9), without="spare")
    for name, given, namespace in whole:
        writer.put(name, given, namespace)
    writer.put("plain", prompt(5), "doomed")
    writer.put_block("first", prompt(8, 300))
    writer.put_block("second", prompt(3, 400), parent="first")
    shared = writer.put_batch(["l1", "l2", "l3"], are_linked=True)
    shared += writer.put_batch(["u1", "u2", "u3"], are_linked=False)
    shared += writer.put_chat("plain", 18)
    writer.settle()
    reads = [writer.read(name, given, len(given["tokens"][0]), namespace) for name, given, namespace in whole]
    return [
        *reads,
        writer.read("plain", prompt(30), 20),
        writer.read("plain", prompt(13), 13),
        writer.read("plain", prompt(9), 0, "Team B/é"),
        writer.read("hybrid", prompt(15), 9),
        writer.read("batched", MARKED | {"marks": [MARKED["marks"][0], [6, 4, "another"]]}, 6),
        writer.read("cache_types", prompt(8, 300), 8, key="first"),
        writer.read("cache_types", prompt(3, 400), 3, key="second"),
        writer.read("plain", prompt(5, 700), 0, "cleared"),
        writer.read("plain", prompt(5, 800), 5, "cleared"),
        writer.read("plain", prompt(5), 5, "doomed", only="bucket"),
        *shared,
    ]


def write_unsent(writer):
    """What only the store gets, since the bucket is out of reach."""
    admin, plain = writer.daemon.admin, sc.Manifest(MANIFESTS["plain"])
    writer.put("plain", prompt(10, 500))
    writer.put("plain", prompt(4, 600))
    writer.put_block("unsent", prompt(2, 900), parent="second")
    admin.evict(writer.client("default").probe(plain, native(prompt(4, 600))).prefix_id)
    admin.clear(namespace="doomed")
    hybrid = writer.read("hybrid", prompt(20), 20)
    admin.pin(hybrid["prefix_id"])
    return [
        writer.read("plain", prompt(10, 500), 10, only="store"),
        writer.read("cache_types", prompt(2, 900), 2, key="unsent", only="store"),
        writer.read("plain", prompt(4, 600), 0, only="store"),
        writer.read("plain", prompt(5), 0, "doomed", only="store"),
    ]


def save_bucket(server, folder):
    """Files are numbered, since the names are too long for some file systems and archives."""
    (folder / "bucket").mkdir()
    names = {}
    for number, key in enumerate(sorted(server.sizes(f"{PREFIX}/"))):
        name, content = key.removeprefix(f"{PREFIX}/"), server.get(key)
        fields = content[24 : 24 + int.from_bytes(content[8:16], "little")]
        is_packed = spec.manifest_id(MANIFESTS["packed"]).hex() in name and "/b/" in name
        assert content.startswith(spec.envelope(name, fields, version=2 if is_packed else 1))
        names[name] = f"{number:03}"
        (folder / "bucket" / names[name]).write_bytes(content)
    plain = MANIFESTS["plain"]
    start = f"data/default/{spec.manifest_id(plain).hex()}/{0:016x}"
    keys = [spec.prefix_key("default", plain, prompt(20), length).hex() for length in range(21)]
    assert f"{start}/b/{keys[16]}" in names
    assert f"{start}/c/{keys[16]}/{''.join(key[:4] for key in keys[17:])}-20-{keys[20]}" in names, names
    return names


def save_json(path, entries):
    """An entry a line."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def generate(folder, scratch):
    store = scratch / "store"
    with S3Server(scratch / "s3") as server, socket.socket() as closed:
        settings = server.settings(PREFIX) | {"capacity": "1GiB"}
        with sc.Daemon(store, **settings) as daemon:
            writer = Writer(daemon)
            reads = write_shared(writer, folder)
        print("encodings:", sorted(writer.encodings))
        objects = save_bucket(server, folder)
        closed.bind(("127.0.0.1", 0))
        # The restart also turns the index's log into a table, so that the store has both.
        settings["s3_endpoint"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        # These leave the files `volume` and `writes`. The last start gives the memory tier up again.
        with sc.Daemon(store, memory_capacity="8M", disk_write_budget="1T", **settings) as daemon:
            reads += write_unsent(Writer(daemon))
        with sc.Daemon(store, **settings):
            pass
    shutil.copytree(store, folder / "store")
    empty = [
        path for path in sorted((folder / "store").rglob("*")) if path.is_dir() and not any(path.iterdir())
    ]
    (folder / "empty-directories.txt").write_text(
        "".join(f"{path.relative_to(folder / 'store')}\n" for path in empty)
    )
    ids = {name: spec.manifest_id(manifest).hex() for name, manifest in MANIFESTS.items()}
    assert ids == {name: sc.Manifest(manifest).id for name, manifest in MANIFESTS.items()}
    save_json(folder / "manifests.json", MANIFESTS)
    save_json(folder / "manifest-ids.json", ids)
    save_json(folder / "bucket.json", objects)
    (folder / "reads.json").write_text("[\n" + ",\n".join(map(json.dumps, reads)) + "\n]\n")


if __name__ == "__main__":
    if socket.gethostname() != "statecache":
        sys.exit("RocksDB writes the host name into its tables; run this as the README says")
    output = Path(sys.argv[1])
    output.mkdir()
    with tempfile.TemporaryDirectory() as directory:
        generate(output, Path(directory))
    record(output)
