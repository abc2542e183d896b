"""Writes two small buckets: one with bundles of salted blocks, and one with use logs that steer gc."""

import struct
import time

import spec
from aged import faked_clock
from bucket import PLAIN, PLAIN_FOLDER, PREFIX, Bucket, record_of
from models import prompt
from record import save_json
from s3_server import S3Server
from writer import Writer

import statecache as sc

YEAR_US = 365 * 86400 * 10**6


def daemon_of(server, scratch):
    """It writes a use log only when it runs gc."""
    return sc.Daemon(scratch / "store", capacity="1GiB", s3_poll_interval="1h", **server.settings(PREFIX))


def put_bundle(writer, bucket, name, **terms):
    """Returns the bundle's name, its content and its blocks' reads."""
    before = bucket.objects(f"{PLAIN_FOLDER}/k")
    reads = writer.put_batch([f"{name} {number}" for number in range(8)], are_linked=False, **terms)
    writer.settle()
    (added,) = bucket.objects(f"{PLAIN_FOLDER}/k").items() - before.items()
    assert "/kb/" in added[0]
    return *added, reads


def write_salted(folder, scratch):
    with S3Server(scratch / "s3") as server, daemon_of(server, scratch) as daemon:
        bucket, reads = Bucket(server, folder), []
        for user in ("ann", "bob"):
            name, content, blocks = put_bundle(Writer(daemon), bucket, f"block {len(reads)}", user_salt=user)
            assert content.count(spec.salt_tag(user) + spec.u64(0)) == len(blocks)
            reads += [read | {"user_salt": user, "object": name} for read in blocks]
        bucket.save_all(reads)


def write_ranked(folder, scratch):
    """A test uploads the objects anew, so only a use that lies in the future can rank above the upload."""
    clock = scratch / "clock"

    def shift_clock(years):
        clock.with_suffix(".new").write_text(f"{years:+}y")
        clock.with_suffix(".new").replace(clock)

    def blocks_of(given):
        keys = [spec.prefix_key("default", PLAIN, given, length) for length in (8, 16, 24)]
        return [f"{PLAIN_FOLDER}/b/{key.hex()}" for key in keys]

    cold, unnamed, hot = (prompt(24, first) for first in (100, 200, 300))
    with S3Server(scratch / "s3") as server:
        bucket, logs = Bucket(server, folder), {}
        with daemon_of(server, scratch) as daemon:
            writer = Writer(daemon)
            for given in (cold, unnamed, hot):
                writer.put("plain", given)
            hot_bundle, _, (hot_block, *_) = put_bundle(writer, bucket, "hot")
            unnamed_bundle, _, _ = put_bundle(writer, bucket, "unnamed")
        assert not bucket.objects("uses/")

        # The bucket refuses a request from another time, so the clock is wrong only during the hits.
        shift_clock(0)
        for years, given, keys in [(-10, cold, []), (100, hot, [hot_block["key"]])]:
            faked = faked_clock(FAKETIME_TIMESTAMP_FILE=str(clock), FAKETIME_NO_CACHE="1")
            with faked, daemon_of(server, scratch) as daemon:
                writer = Writer(daemon)
                daemon.admin.gc()  # waits for the bucket
                shift_clock(years)
                writer.read("plain", given, 24)
                for key in keys:
                    writer.read("plain", prompt(1, 1000), 1, key=key)
                shift_clock(0)
                daemon.admin.gc()
            ((name, content),) = [log for log in bucket.objects("uses/").items() if log[0] not in logs]
            uses = {use[0]: use[1:] for use in struct.iter_unpack("<QqI", record_of(name, content)[1][4:])}
            for position, block in enumerate(blocks_of(given)):
                used_us, logged_position = uses[spec.xxh3(block.encode())]
                assert (round((used_us - time.time() * 1e6) / YEAR_US), logged_position) == (years, position)
            logs[name] = content
        bucket.save_all([])
        first, second, third = blocks_of(hot)
        # A bundle's first block ranks with a prompt's first block, so those two are left.
        order = [blocks_of(cold), [*blocks_of(unnamed), unnamed_bundle], [third], [second]]
        left = [first, hot_bundle, f"{PLAIN_FOLDER}/manifest"]
        assert bucket.objects().keys() == set(left).union(*order)
        files = {name: bucket.write(name, content) for name, content in logs.items()}
    save_json(folder / "expected.json", {"logs": files, "order_of_removal": order})
