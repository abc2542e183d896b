"""Saves a bucket's objects, and checks their names and envelopes against the docs."""

import struct

import spec
from labels import label_of
from models import MANIFESTS, prompt
from record import save, save_json

PREFIX = "compat"
PLAIN = MANIFESTS["plain"]
PLAIN_FOLDER = f"data/default/{spec.manifest_id(PLAIN).hex()}/{0:016x}"


def record_of(name, content):
    version, size = struct.unpack_from("<IQ", content, 4)
    assert content.startswith(spec.envelope(name, content[24 : 24 + size], version)), name
    return version, content[24 : 24 + size]


class Bucket:
    """Files are numbered, since the names are too long for some file systems and archives."""

    def __init__(self, server, folder):
        self.server, self.folder = server, folder
        self.labels = {}
        self.files = 0
        (folder / "bucket").mkdir()

    def objects(self, start="data/"):
        """The content by name. It also notes the labels."""
        found = {}
        for key in sorted(self.server.sizes(f"{PREFIX}/{start}")):
            name = key.removeprefix(f"{PREFIX}/")
            found[name] = self.server.get(key)
            if label := label_of(self.server, key):
                self.labels[name] = label
        return found

    def write(self, name, content):
        record_of(name, content)
        file = f"{self.files:03}"
        self.files += 1
        (self.folder / "bucket" / file).write_bytes(content)
        return file

    def keep_void(self, before):
        """Saves those of `before` that have been deleted since."""
        gone = sorted(before.keys() - self.objects().keys())
        save_json(self.folder / "void.json", {name: self.write(name, before[name]) for name in gone})

    def save(self):
        objects = self.objects("clears") | self.objects()
        keys = [spec.prefix_key("default", PLAIN, prompt(20), length).hex() for length in range(21)]
        assert record_of(name := f"{PLAIN_FOLDER}/b/{keys[16]}", objects[name])[0] == 1
        assert f"{PLAIN_FOLDER}/c/{keys[16]}/{''.join(key[:4] for key in keys[17:])}-20-{keys[20]}" in objects

        name = f"{PLAIN_FOLDER}/k/{spec.block_node('default', PLAIN, 'a1').hex()}"
        version, fields = record_of(name, objects[name])
        assert version == 2
        assert fields.endswith(spec.salt_tag("ann") + spec.u64(0))

        version, fields = record_of("clears", objects["clears"])
        assert version == 2
        assert spec.salt_tag("gone") in fields
        assert spec.u64(spec.xxh3(b"erased", int.from_bytes(spec.salt_tag("moved"), "little"))) in fields

        (bundle,) = [name for name in objects if "/kb/" in name]
        tags = [spec.block_node("default", PLAIN, f"bundled {number}").hex()[:10] for number in range(9)]
        assert all(tag in bundle for tag in tags)
        save_json(self.folder / "bucket.json", {name: self.write(name, objects[name]) for name in objects})
        save_json(self.folder / "labels.json", self.labels)

    def save_all(self, reads):
        """For a small bucket in a folder of its own."""
        objects = self.objects()
        save_json(self.folder / "bucket.json", {name: self.write(name, objects[name]) for name in objects})
        save_json(self.folder / "labels.json", self.labels)
        save_json(self.folder / "manifests.json", {"plain": PLAIN})
        save(self.folder / "reads.json", reads)

    def save_use_logs(self, reader):
        """A log of a prompt and one of a bundled block. The reader must write them only when it runs gc."""
        for name in self.objects("uses/"):
            self.server.delete(f"{PREFIX}/{name}")
        ids = {spec.xxh3(name.encode()): name for name in self.objects()}
        tag = spec.block_node("default", PLAIN, "bundled 0").hex()[:10]
        (ids[spec.xxh3(f"{PLAIN_FOLDER}/".encode(), int(tag, 16))],) = self.objects(f"{PLAIN_FOLDER}/kb/")
        logs = {}
        for given, key in [(prompt(20), None), (prompt(1, 1000), "bundled 0")]:
            reader.read("plain", given, len(given["tokens"][0]), key=key)
            reader.daemon.admin.gc()
            ((name, content),) = [log for log in self.objects("uses/").items() if log[0] not in logs]
            uses = struct.iter_unpack("<QqI", record_of(name, content)[1][4:])
            named = sorted({ids[number] for number, _, _ in uses if number in ids})
            assert named
            logs[name] = {"file": self.write(name, content), "objects": named}
        save_json(self.folder / "uses.json", logs)
