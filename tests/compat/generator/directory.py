"""Writes what a fleet without a bucket has: a peer's store, the clears that it missed, and its exports."""

import json
import shutil
import struct
import time

import spec
from bucket import record_of
from models import MANIFESTS, prompt
from record import ABSENT, NO_LIMIT, PRESENT, Talk, id_of, list_of, prompt_bytes, save, save_json, string
from spec import u32, u64
from valkey_server import ValkeyServer
from writer import Writer

import statecache as sc

SECRET = "the secret of these fixtures"
CUT_BYTES = len(string("default")) + 32 + 8 + 32 + 32 + 8
SALTED = prompt(11, 300, salt="pepper")


def key_of(purpose, subject):
    return spec.fleet_hash(SECRET, purpose, subject)[:10].hex()


def peer(store, valkey):
    secret, config = store.with_suffix(".secret"), store.with_suffix(".toml")
    secret.write_text(SECRET)
    config.write_text(f'directory = "{valkey.url}"\n')
    network = {"listen": "127.0.0.1:0", "allow_insecure_listen": "true", "peer_networks": "127.0.0.1"}
    return sc.Daemon(store, capacity="1GiB", config=config, directory_secret_file=secret, **network)


def announce(daemon):
    while daemon.admin.status()["directory"]["is_announcing"]:
        time.sleep(0.05)


def proof_of(store):
    """From the evictions that the store has applied: cuts under one manifest, and salts."""
    fields = record_of("tier", (store / "tier").read_bytes())[1]
    start = len(string("directory")) + 8 + 4 + 4
    writers, count = struct.unpack_from("<II", fields, start)
    end = start + 8 + count * CUT_BYTES
    assert writers == 0
    assert u64(16) + bytes(32) in fields[start:end], "there is no tail"
    salts = fields[end + 8 : -4]
    subject = string("default") + id_of("plain") + u64(0) + fields[start:end] + u64(spec.xxh3(salts))
    return spec.fleet_hash(SECRET, "proof", subject)


def talk_export(daemon, proof):
    talk = Talk(daemon, features=64)

    def open_export(proof, given, held, keys=(), reply="Export"):
        limits = u64(0, NO_LIMIT) + u32(1) + list_of([*map(u64, held)])
        names = list_of([*map(string, keys)]) + list_of([])
        message = proof + list_of([id_of("plain")]) + prompt_bytes(given) + limits + names
        return talk.call("OpenExport", message, reply)[12:]

    batch = talk.call("ReadExport", open_export(proof, SALTED, [0]) + u32(0), "ExportBatch")
    assert batch.endswith(spec.salt_tag("pepper") + u64(0))
    talk.send("CloseExport", ABSENT)
    talk.call("ReadExport", open_export(proof, SALTED, [8]) + u32(0), "ExportBatch")
    no_prompt = {"tokens": [], "salt": "", "marks": []}
    export = open_export(proof, no_prompt, [], ["l1", "l2"])
    talk.call("ReadExport", export + u32(0), "ExportBatch")
    talk.send("CloseExport", PRESENT + u32(0))
    talk.call("ReadExport", export + u32(0), "Failure")
    open_export(bytes(32), SALTED, [0], reply="Failure")
    return talk


def write_directory(folder, scratch):
    store, erased = scratch / "peer", prompt(8, salt="adapter")
    with ValkeyServer(scratch / "valkey") as valkey:
        with peer(store, valkey) as daemon:
            writer = Writer(daemon)
            writer.put("plain", prompt(12))
            writer.put("plain", erased, user_salt="gone")
            writer.put("plain", SALTED)
            kept = [writer.read("plain", SALTED, 11), *writer.put_batch(["l1", "l2"], are_linked=True)]
            removed = [writer.read("plain", prompt(12), 12), writer.read("plain", erased, 8)]
        shutil.copytree(store, folder / "store")

        # The chat goes on at another daemon and is evicted there. Only a tail can name the first one's turn.
        with peer(store, valkey) as daemon, peer(scratch / "other", valkey) as other:
            writer = Writer(other)
            writer.put("plain", prompt(28))
            announce(daemon)
            announce(other)
            other.admin.evict(writer.read("plain", prompt(28), 28)["prefix_id"])
            other.admin.clear(salt="gone")
        clears = f"sc:clears:{key_of('clears', b'')}"
        (folder / "clears").write_bytes(valkey.call("GET", clears))
        entry = f"sc:{key_of('node', spec.prefix_key('default', MANIFESTS['plain'], SALTED, 1))}"
        with peer(store, valkey) as daemon:
            announce(daemon)
            assert valkey.call("SCARD", entry) > 0
            save(folder / "export.json", talk_export(daemon, proof_of(scratch / "other")).frames)
    expected = {"secret": SECRET, "clears_key": clears, "entry": entry, "kept": kept, "removed": removed}
    save_json(folder / "expected.json", expected)


def write_announced(folder, scratch):
    """What the peer of the folder `directory` tells Valkey, once it has applied the clears that it missed."""
    source = folder.parent / "directory"
    expected = json.loads((source / "expected.json").read_text())
    store = shutil.copytree(source / "store", scratch / "peer")
    with ValkeyServer(scratch / "valkey") as valkey:
        # Only the second start is sure not to announce what the clears remove.
        for _ in range(2):
            valkey.call("FLUSHALL")
            valkey.call("SET", expected["clears_key"], (source / "clears").read_bytes())
            with peer(store, valkey) as daemon:
                while not valkey.call("EXISTS", expected["entry"]):
                    time.sleep(0.05)
                announce(daemon)
                address = daemon.admin.status()["listen"]
                keys = {key.decode(): valkey.call("TYPE", key) for key in sorted(valkey.call("KEYS", "*"))}
                del keys[expected["clears_key"]]
                sets = {key: valkey.call("SMEMBERS", key) for key in keys if keys[key] == b"set"}
                values = {key: valkey.call("GET", key) for key in keys if key not in sets}
    holder = spec.holder_of(SECRET, address)
    manifest = f"sc:{key_of('manifest', id_of('plain').hex().encode() + b'default')}"
    assert values.keys() == {manifest, f"sc:at:{holder}"}
    assert all(members == [holder.encode()] for members in sets.values())
    (folder / "manifest").write_bytes(values[manifest])
    keys = {
        "manifest": manifest,
        "addresses": {f"sc:at:{holder}": values[f"sc:at:{holder}"].decode()},
        "holders": {key: [member.decode() for member in members] for key, members in sets.items()},
    }
    save_json(folder / "keys.json", keys)
