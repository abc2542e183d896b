"""Three daemons under load, while their S3 server is killed and restarted, and its objects are spoiled."""

import collections
import concurrent.futures
import contextlib
import itertools
import random
import threading
import time

from states import BLOCK, KINDS, put, put_blocks, restore, restore_blocks, text
from support import wait_for

DEADLINE = 3


class Load:
    """An engine on each node. They take turns in the same conversations, and check every hit."""

    def __init__(self, nodes):
        self.calls = collections.Counter()
        self._nodes = nodes
        self._turns = []
        self._seeds = itertools.count(1000)
        self._done = threading.Event()
        self._pool = concurrent.futures.ThreadPoolExecutor(len(nodes))
        self._engines = [self._pool.submit(self._run, number) for number in range(len(nodes))]

    def _call(self, number, function, *arguments):
        started = time.monotonic()
        result = function(*arguments)
        assert time.monotonic() - started < DEADLINE
        self.calls[number] += 1
        return result

    def _run(self, number):
        client = self._nodes[number].client(lookup_timeout=DEADLINE, transfer_timeout=DEADLINE)
        dice = random.Random(number)
        while not self._done.wait(0.1):
            manifest, seed, length = dice.choice(list(KINDS.values())), next(self._seeds), 0
            if self._turns and dice.random() < 0.7:
                manifest, seed, length = dice.choice(self._turns[-40:])
            prompt = text(length + dice.randrange(1, 3 * BLOCK), seed)
            self._call(number, restore, client, prompt, manifest)
            self._call(number, put, client, prompt, manifest)
            self._call(number, restore_blocks, client, [seed, seed + 1])
            self._call(number, put_blocks, client, [seed])
            self._turns.append((manifest, seed, len(prompt)))

    def run_until(self, condition):
        """And until every engine has made some more calls."""
        before = self.calls.copy()

        def is_over():
            for engine in self._engines:
                if engine.done():
                    engine.result()
            return (
                all(self.calls[each] >= before[each] + 20 for each in range(len(self._nodes))) and condition()
            )

        wait_for(is_over, seconds=60)

    def run_until_each_counts(self, name, more):
        before = {node: node.stat(name) for node in self._nodes}
        self.run_until(lambda: all(node.stat(name) >= count + more for node, count in before.items()))

    def close(self):
        self._done.set()
        self._pool.shutdown()
        for engine in self._engines:
            engine.result()


def spoil_new_objects(fleet, server, known, dice):
    keys = [key for key in fleet.objects() if key not in known and not key.endswith("/manifest")]
    known.update(keys)
    for key in dice.sample(keys, min(len(keys) // 2, 30)):
        with contextlib.suppress(RuntimeError):  # a daemon deleted it first
            content = server.get(key)
            cut = dice.randrange(len(content) + 1)
            versions = [
                content[:cut],
                content[:cut] + b"?" + content[cut + 1 :],
                server.get(dice.choice(keys)),
            ]
            if (version := dice.choice([*versions, None])) is None:
                server.delete(key)
            else:
                server.put(key, version)


def test_no_wrong_byte_and_no_late_call(fleet, server):
    nodes = [fleet.node(s3_lookup_timeout="1s") for _ in range(3)]
    known, dice = set(), random.Random(1)

    def damage_is_found():
        spoil_new_objects(fleet, server, known, dice)
        time.sleep(0.1)
        return sum(node.stat("s3_damaged_objects") for node in nodes) >= 10

    with contextlib.closing(Load(nodes)) as load:
        load.run_until_each_counts("s3_fetched_objects", 10)
        load.run_until(damage_is_found)
        server.kill()
        load.run_until(lambda: all(node.stat("s3_paused") for node in nodes))
        for number, node in enumerate(nodes):
            put(node.client(), text(300, number))
        server.start()
        load.run_until_each_counts("s3_uploaded_objects", 10)
        load.run_until_each_counts("s3_fetched_objects", 3)

    for node in nodes:
        node.settle(seconds=120)
        assert node.cli("verify")[0] == 0
    nodes[0].wipe()
    client = nodes[0].start().client()
    nodes[0].admin.set("s3_lookup_timeout", "20s")
    assert [restore(client, text(300, number)) for number in range(3)] == [300] * 3
