"""Writes a new folder of fixtures, or adds parts to one: generate.py FOLDER [PART...]. See ../README.md."""

import shutil
import socket
import sys
import tempfile
from pathlib import Path

import spec
from aged import write_aged
from bucket import PREFIX, Bucket
from directory import write_announced, write_directory
from disks import write_disks
from models import MANIFESTS, MARKED, prompt
from record import record, save, save_json
from s3_server import S3Server
from small_buckets import write_ranked, write_salted
from writer import Writer, native

import statecache as sc

PARTS = {"aged": write_aged, "directory": write_directory, "announced": write_announced}
PARTS |= {"disks": write_disks, "salted": write_salted, "ranked": write_ranked}


def block_files(store):
    return {path.relative_to(store): path.read_bytes() for path in store.glob("blocks/*/*")}


def write_removed(writer, bucket, folder):
    """One removal of each kind. Their files and objects are kept apart, for tests to put back."""
    store, admin = writer.daemon.directory, writer.daemon.admin
    plain = sc.Manifest(MANIFESTS["plain"])
    # The tags alone lead from these users to their state.
    everywhere, in_one = prompt(8, salt="adapter 1"), prompt(8, salt="adapter 2")
    returned = prompt(8, salt="adapter 3")
    writer.put("plain", prompt(5, 700), "cleared")
    writer.put("plain", everywhere, "erased", user_salt="gone")
    writer.put("plain", in_one, "erased", user_salt="moved")
    writer.settle()
    for path, content in block_files(store).items():
        (folder / "cleared" / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / "cleared" / path).write_bytes(content)
    writer.put("plain", in_one, "spared", user_salt="moved")
    writer.put("plain", prompt(8, 710), "erased", writer="faulty")
    writer.put("plain", prompt(8, 720), "erased")
    writer.settle()
    before = bucket.objects()
    admin.clear(namespace="cleared", manifest=plain)
    admin.clear(salt="gone")
    admin.clear(salt="moved", namespace="erased")
    admin.evict(writer="faulty")
    admin.evict(writer.client("erased").probe(plain, native(prompt(8, 720))).prefix_id)
    writer.settle()
    bucket.keep_void(before)
    writer.put("plain", prompt(5, 800), "cleared")
    # Only its label tells this object from a void one.
    writer.put("plain", returned, "erased", user_salt="gone")
    void = [everywhere, in_one, prompt(8, 710), prompt(8, 720)]
    return [
        *(writer.read("plain", given, 0, "erased") for given in void),
        writer.read("plain", in_one, 8, "spared"),
        writer.read("plain", returned, 8, "erased"),
    ]


def write_user(writer):
    """State that only its tag connects with its user."""
    given = prompt(11, salt="ann with an adapter")
    writer.put("plain", given, user_salt="ann")
    reads = [
        writer.read("plain", given, 11),
        *writer.put_batch(["a1", "a2"], are_linked=True, user_salt="ann"),
    ]
    return [read | {"user_salt": "ann"} for read in reads]


def write_shared(writer):
    """What both the store and the bucket get."""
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
    writer.put("plain", prompt(8, salt="adapter 4"), "erased", user_salt="late")
    writer.put_block("first", prompt(8, 300))
    writer.put_block("second", prompt(3, 400), parent="first")
    shared = writer.put_batch(["l1", "l2", "l3"], are_linked=True)
    shared += writer.put_batch(["u1", "u2", "u3"], are_linked=False)
    shared += writer.put_chat("plain", 18)
    shared += write_user(writer)
    writer.settle()
    shared += writer.put_batch([f"bundled {number}" for number in range(9)], are_linked=False)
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
        writer.read("plain", prompt(8, salt="adapter 4"), 8, "erased", only="bucket"),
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
    admin.clear(salt="late")
    hybrid = writer.read("hybrid", prompt(20), 20)
    admin.pin(hybrid["prefix_id"])
    return [
        writer.read("plain", prompt(10, 500), 10, only="store"),
        writer.read("cache_types", prompt(2, 900), 2, key="unsent", only="store"),
        writer.read("plain", prompt(4, 600), 0, only="store"),
        writer.read("plain", prompt(5), 0, "doomed", only="store"),
        writer.read("plain", prompt(8, salt="adapter 4"), 0, "erased", only="store"),
    ]


def generate(folder, scratch):
    store = scratch / "store"
    with S3Server(scratch / "s3") as server, socket.socket() as closed:
        settings = server.settings(PREFIX) | {"capacity": "1GiB"}
        bucket = Bucket(server, folder)
        with sc.Daemon(store, **settings) as daemon:
            writer = Writer(daemon)
            removed = write_removed(writer, bucket, folder)
            reads = write_shared(writer) + removed
        print("encodings:", sorted(writer.encodings))
        bucket.save()
        with sc.Daemon(
            scratch / "reader", s3_poll_interval="1h", s3_min_tokens=1, s3_lookup_timeout="20s", **settings
        ) as daemon:
            bucket.save_use_logs(Writer(daemon))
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
    save(folder / "reads.json", reads)


def write_folder(write, folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        write(folder, Path(scratch))


if __name__ == "__main__":
    if socket.gethostname() != "statecache":
        sys.exit("RocksDB writes the host name into its tables; run this as the README says")
    output, parts = Path(sys.argv[1]), sys.argv[2:]
    if unknown := set(parts) - PARTS.keys():
        sys.exit(f"there is no part {unknown.pop()!r}; the parts are {', '.join(PARTS)}")
    if not parts:
        write_folder(generate, output)
    for part in parts or PARTS:
        write_folder(PARTS[part], output / part)
    if not parts:
        record(output)
