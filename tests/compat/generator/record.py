"""Records what a daemon on a folder's store answers to frames that are built from the docs."""

import contextlib
import json
import os
import shutil
import socket
import struct
import tempfile
from pathlib import Path

from models import MANIFESTS, MARKED, prompt
from spec import manifest_id, prefix_key, sha256, u32, u64, xxh3

import statecache as sc

TYPES = """Failure Done Hello Welcome Lookup Found Attach Release Read ReadBatch ReportDamage BeginPut PutPlan
Write Commit Committed Abort Admit Admitted LookupBlocks FoundBlocks GetBlocks GotBlocks ReleaseAll
BeginBlocks BlockPlan WriteBlocks CommitBlocks CommittedBlocks ReadBlocks BlockReads OpenRing Ring
WriteInRing ReadFeed Changes Hint Hinted OpenExport Export ReadExport ExportBatch CloseExport
ReportOutcome""".split()  # noqa: SIM905
# The rest of these is wording, or an estimate.
SETTLED_BYTES = {"Failure": 1, "Admitted": 17}
NO_LIMIT = 2**64 - 1
ABSENT, PRESENT = b"\1", b"\0"


def string(text):
    return u32(len(text.encode())) + text.encode()


def list_of(items):
    return u32(len(items)) + b"".join(items)


def prompt_bytes(given):
    sequences = list_of([u32(len(tokens), *tokens) for tokens in given["tokens"]])
    marks = list_of([u64(at, count) + string(digest) for at, count, digest in given["marks"]])
    return sequences + string(given["salt"]) + marks


def id_of(name):
    return manifest_id(MANIFESTS[name])


def lease_offsets(kind, message):
    if kind == "Export":
        return [12] if any(message[12:]) else []
    offsets, at = [], 0 if kind == "Found" else 4
    count = {"Found": 1}.get(kind, 0)
    if kind in ("FoundBlocks", "GotBlocks"):
        (count,) = struct.unpack_from("<I", message)
    for _ in range(count):
        offsets += [at + 17] if any(message[at + 17 : at + 33]) else []
        (lists,) = struct.unpack_from("<I", message, at + 33)
        at += 37
        for _ in range(lists):
            at += 4 + 4 * struct.unpack_from("<I", message, at)[0]
        at += 32
    return offsets


class Talk:
    def __init__(self, daemon, namespace="default", features=0):
        self.frames = []
        self.link = socket.socket(socket.AF_UNIX)
        self.link.connect(daemon.address)
        self.call(
            "Hello", u32(1) + u64(features) + string("recorder") + string(namespace) + string(""), "Welcome"
        )

    def send(self, kind, message, payload=b""):
        head = (
            b"SCCH" + struct.pack("<HH", TYPES.index(kind) + 1, 0) + u32(len(self.frames) + 1, len(message))
        )
        head += u64(len(payload))
        head += u64(xxh3(message, xxh3(head)))
        self.link.sendall(head + message + payload)
        self.frames.append({"from": "client", "type": kind, "bytes": (head + message + payload).hex()})

    def call(self, kind, message, reply):
        self.send(kind, message)
        head, descriptors, _, _ = socket.recv_fds(self.link, 32, 32)
        number, count, _, message_bytes, payload_bytes, checksum = struct.unpack("<4xHHIIQQ", head)
        rest = self.link.recv(message_bytes + payload_bytes, socket.MSG_WAITALL)
        answer = rest[:message_bytes]
        assert (TYPES[number - 1], count, checksum) == (
            reply,
            len(descriptors),
            xxh3(answer, xxh3(head[:24])),
        ), answer
        notes = {
            "leases": lease_offsets(reply, answer),
            "settled_bytes": SETTLED_BYTES.get(reply),
            "files": [sha256(os.pread(descriptor, 4 << 20, 0)).hex() for descriptor in descriptors],
        }
        notes = {name: note for name, note in notes.items() if note}
        self.frames.append({"from": "daemon", "type": reply, **notes, "bytes": (head + rest).hex()})
        return answer

    def lookup(self, names, given, limit=NO_LIMIT, align=1, lease_ms=60000, request=b""):
        message = list_of([id_of(name) for name in names]) + prompt_bytes(given) + u64(limit)
        return self.call("Lookup", message + u32(align, lease_ms, 0) + request, "Found")[17:33]

    def lookup_blocks(self, name, keys):
        return self.call(
            "LookupBlocks", id_of(name) + list_of([*map(string, keys)]) + u32(60000, 0), "FoundBlocks"
        )

    def read(self, lease, name, end, tensors, begin=0, cursor=bytes(8), delivery=2, reply="ReadBatch"):
        wanted = u64(begin, end) + u32(len(tensors), *tensors)
        return self.call("Read", lease + id_of(name) + wanted + cursor + bytes([delivery]), reply)

    def begin_put(self, given, text="", block=ABSENT, terms=b""):
        offers = list_of([u32(0) + u64(0)])
        self.call(
            "BeginPut",
            id_of("plain") + string(text) + prompt_bytes(given) + offers + block + terms,
            "PutPlan",
        )

    def write(self, first_row, rows):
        payload = bytes(range(4 * first_row, 4 * (first_row + rows)))
        self.send("Write", list_of([u32(0, first_row, rows) + u64(0) + u32(4)]) + u64(xxh3(payload)), payload)


def talk_read(daemon):
    talk = Talk(daemon)
    lease = talk.lookup(["plain"], prompt(20))
    assert prefix_key("default", MANIFESTS["plain"], prompt(20), 8) in talk.read(lease, "plain", 20, [0])
    talk.send("Release", lease)
    return talk


def talk_leases(daemon):
    talk = Talk(daemon, features=1 | 1 << 63)
    lease = talk.lookup(["plain", "hybrid"], prompt(15))
    talk.call("Attach", lease + id_of("hybrid"), "Found")
    batches = [talk.read(lease, "hybrid", 9, range(8), delivery=delivery) for delivery in range(3)]
    talk.call("ReportDamage", lease + batches[0][4:12], "Done")
    talk.send("Release", lease)
    talk.read(lease, "hybrid", 9, [0], reply="Failure")
    talk.read(talk.lookup(["batched"], MARKED, limit=19, align=4), "batched", 16, [0, 4], begin=6)
    talk.read(talk.lookup(["transformed"], prompt(36)), "transformed", 36, [2, 10], begin=30)
    lease = talk.lookup(["many_files"], prompt(33))
    talk.read(lease, "many_files", 33, [0], cursor=talk.read(lease, "many_files", 33, [0])[-8:])
    talk.lookup(["plain"], prompt(4, 600), lease_ms=0)
    blocks = talk.lookup_blocks("cache_types", ["second", "unknown", "first"])
    talk.read(blocks[21:37], "cache_types", 3, range(9))
    return talk


def talk_put(daemon):
    talk, text = Talk(daemon, "new"), json.dumps(MANIFESTS["plain"])
    talk.call("Admit", id_of("plain") + string(text) + u64(1, 10, 5), "Admitted")
    talk.begin_put(prompt(10), text)
    talk.write(8, 2)
    talk.write(0, 8)
    talk.call("Commit", b"\1", "Committed")
    talk.lookup(["plain"], prompt(12), lease_ms=0)
    talk.begin_put(prompt(12))
    talk.send("Abort", b"\0")
    talk.begin_put(
        {"tokens": [], "salt": "", "marks": []}, block=PRESENT + string("b") + string("a") + u64(3)
    )
    talk.write(0, 3)
    talk.call("Commit", b"\0", "Committed")
    talk.lookup_blocks("plain", ["b"])
    talk.call("Admit", bytes(32) + string("") + u64(1, 10, 5), "Failure")
    return talk


def talk_batches(daemon):
    talk, payload = Talk(daemon, features=1 | 2 | 4), bytes(range(12))
    keys = list_of([*map(string, ["u2", "unknown", "l3"])])
    got = talk.call("GetBlocks", id_of("plain") + keys + u32(60000, 0), "GotBlocks")
    talk.send("ReleaseAll", list_of([got[at : at + 16] for at in lease_offsets("GotBlocks", got)]))
    talk.read(talk.lookup(["plain"], prompt(20)), "plain", 20, [0], delivery=1)
    names = [("u2", "", 2), ("n1", "", 1), ("n2", "n1", 2)]
    blocks = list_of([string(key) + string(parent) + u64(tokens) for key, parent, tokens in names])
    talk.call("BeginBlocks", id_of("plain") + string("") + blocks, "BlockPlan")
    pieces = list_of([u32(0, 0, rows) + u64(0) + u32(4) for rows in (1, 2)])
    talk.send("WriteBlocks", pieces + list_of([u32(1), u32(2)]) + u64(xxh3(payload)), payload)
    talk.call("CommitBlocks", b"\0", "CommittedBlocks")
    talk.lookup_blocks("plain", ["n2", "n1"])
    return talk


def talk_streams(daemon):
    talk = Talk(daemon, features=1 | 2 | 4 | 8 | 16 | 32)
    talk.read(talk.lookup(["packed"], prompt(19)), "packed", 19, [0])
    found = talk.lookup_blocks("plain", ["l3", "u2"])
    leases = list_of([found[at : at + 16] for at in lease_offsets("FoundBlocks", found)])
    talk.call("ReadBlocks", leases + id_of("plain") + u32(1, 0) + b"\2", "BlockReads")
    talk.call("ReadFeed", list_of([id_of("bounded")]) + string(""), "Changes")
    for action in range(3):
        target = list_of([id_of("plain")]) + prompt_bytes(prompt(20)) + list_of([])
        talk.call("Hint", bytes([action]) + string("agent") + u32(60000) + target, "Hinted")
    # A new ring holds zeros, so a replay needn't map it.
    talk.call("OpenRing", b"\0", "Ring")
    talk.begin_put(prompt(3, 5000))
    talk.call("WriteInRing", list_of([u32(0, 0, 3) + u64(0) + u32(4)]) + list_of([]) + u32(12), "Done")
    talk.call("Commit", b"\0", "Committed")
    talk.lookup(["plain"], prompt(3, 5000), lease_ms=0)
    return talk


def talk_terms(daemon):
    talk, hour = Talk(daemon, "terms", features=4 | 128 | 256), u64(3_600_000)
    talk.begin_put(prompt(8), json.dumps(MANIFESTS["plain"]), terms=hour + string("bob"))
    talk.write(0, 8)
    talk.call("Commit", b"\0", "Committed")
    blocks = list_of([string("b") + string("") + u64(1)])
    talk.call("BeginBlocks", id_of("plain") + string("") + blocks + hour + string("bob"), "BlockPlan")
    piece = list_of([u32(0, 0, 1) + u64(0) + u32(4)])
    talk.send("WriteBlocks", piece + list_of([u32(0)]) + u64(xxh3(b"rows")), b"rows")
    talk.call("CommitBlocks", b"\0", "CommittedBlocks")
    talk.lookup(["plain"], prompt(12), request=u64(77))
    outcome = u64(77, 12, 2, 5) + struct.pack("<dQd", 0.25, 4, 2.0)
    talk.send("ReportOutcome", id_of("plain") + outcome)
    # This answer also shows that the outcome was taken.
    is_reported = b"\1"
    talk.call("GetBlocks", id_of("plain") + list_of([string("b")]) + u32(60000, 0) + is_reported, "GotBlocks")
    return talk


def only_types(value):
    if isinstance(value, dict):
        return {name: only_types(item) for name, item in value.items()}
    if isinstance(value, list):
        return [only_types(item) for item in value]
    names = {bool: "<boolean>", int: "<number>", float: "<number>", str: "<string>"}
    return names.get(type(value))


def settled(value):
    """Without what depends on the time, on wording or on the file system."""
    varying = (
        "last_used",
        "uses",
        "error",
        "summary",
        "arguments",
        "disk_bytes",
        "directory",
        "pid",
        "expires",
    )
    if isinstance(value, dict):
        return {name: (only_types if name in varying else settled)(item) for name, item in value.items()}
    return [settled(item) for item in value] if isinstance(value, list) else value


def record_admin(daemon, scratch):
    plain, node = id_of("plain").hex(), prefix_key("default", MANIFESTS["plain"], prompt(20), 17).hex()
    varying = ["status", "stats", "config", "clients", "reload"]
    lines = [
        *varying,
        "help pin",
        "report --namespace nobody",
        "manifests --namespace default",
        f"manifests {plain[:8]} --namespace='Team B/é'",
        "list --pinned",
        f"list --manifest {plain} --namespace default --limit 1",
        f"pin {node} --max-tokens 20 --for 1h",
        f"unpin {node}",
        "verify",
        "flush",
        "snapshot $DIRECTORY",
        "set capacity 2GiB",
        "drain",
        "resume",
        f"evict {node}",
        "clear",
        "gc",
        f"clear --manifest {plain} --local",
        "evict --writer nobody",
        "clear --all",
        "shutdown",
    ]
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(daemon.admin_socket)
        answers = link.makefile("rb")
        for line in lines:
            link.sendall(f"{line}\n".replace("$DIRECTORY", str(scratch / "snapshot")).encode())
            answer = json.loads(answers.readline())
            assert answer["ok"] == (line not in ("clear", "gc")), (line, answer)
            if line.startswith("report"):  # its periods depend on the date
                answer = only_types({name: answer[name] for name in ("since", "until", "totals")})
                yield {"line": line, "answer": answer | {"ok": True}}
                continue
            yield {
                "line": line,
                "answer": only_types(answer) | {"ok": True} if line in varying else settled(answer),
            }


@contextlib.contextmanager
def daemon_on(folder):
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        shutil.copytree(folder / "store", scratch / "store")
        (scratch / "empty.toml").touch()
        with sc.Daemon(scratch / "store", capacity="1GiB", config=str(scratch / "empty.toml")) as daemon:
            yield daemon, scratch


def save(path, entries):
    path.parent.mkdir(exist_ok=True)
    path.write_text("[\n" + ",\n".join(map(json.dumps, entries)) + "\n]\n")


def save_json(path, entries):
    """An entry a line."""
    lines = [f"{json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    types = {frame["type"] for frame in json.loads((folder / "directory/export.json").read_text())}
    talks = {"read": talk_read, "leases": talk_leases, "put": talk_put, "batches": talk_batches}
    talks |= {"streams": talk_streams, "terms": talk_terms}
    for name, talk in talks.items():
        with daemon_on(folder) as (daemon, _):
            frames = talk(daemon).frames
        save(folder / "wire" / f"{name}.json", frames)
        types |= {frame["type"] for frame in frames}
    assert types == set(TYPES)
    with daemon_on(folder) as (daemon, scratch):
        save(folder / "wire" / "admin.json", list(record_admin(daemon, scratch)))
