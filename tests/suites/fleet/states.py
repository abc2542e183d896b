"""Made-up models. Each value follows from the tokens before it, so that any hit can be checked."""

import zlib

import numpy as np

import statecache as sc

BLOCK = 64
ROWS = {"role": "key", "dtype": "f32", "shape": ["prefix_tokens", 32]}
STATE = {"role": "state", "dtype": "f32", "shape": [1, 32]}


def manifest_of(weights, *more, **fields):
    tensors = [{"name": "k", **ROWS}, {"name": "v", **ROWS, "role": "value"}, *more]
    basics = {"version": 1, "identity": {"weights": weights}, "block_tokens": BLOCK, "tensors": tensors}
    return sc.Manifest(basics | fields)


DENSE = manifest_of("dense")
HYBRID = manifest_of("hybrid", {"name": "s", **STATE})
WINDOWED = manifest_of(
    "windowed", {"name": "near", **ROWS, "window": 9}, {"name": "far", **ROWS, "window": 150}
)
RECURRENT = manifest_of("recurrent", tensors=[{"name": "s", **STATE}])
POOLED = manifest_of(
    "pooled",
    {"name": "pooled", **ROWS, "shape": [{"prefix_tokens_div": 24}, 32]},
    {"name": "pending", **STATE, "shape": [{"prefix_tokens_rem": 24}, 32]},
)
KINDS = {"dense": DENSE, "hybrid": HYBRID, "windowed": WINDOWED, "recurrent": RECURRENT, "pooled": POOLED}


def text(length, seed=0):
    """Texts of different seeds part ways at once. A shorter one of the same seed is a prefix."""
    return [seed, *np.random.default_rng(seed).integers(0, 50000, length).tolist()][:length]


def _mix(numbers):
    for _ in range(2):
        numbers = (numbers ^ (numbers >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return numbers


def state_of(manifest, prompt, writer=0):
    positions = np.arange(1, len(prompt) + 1, dtype="u8") << np.uint64(32)
    histories = np.cumsum(_mix(np.array(prompt, "u8") + positions))
    tensors = {}
    for spec in manifest.tensors:
        count, columns = manifest.shape(spec.name, len(prompt))
        step = spec.shape[0].n if spec.shape[0].kind == "prefix_tokens_div" else 1
        rows = histories[step - 1 :: step]
        own = np.arange(columns, dtype="u8") + np.uint64(zlib.crc32(f"{spec.name} {writer}".encode()))
        bits = _mix(rows[len(rows) - count :, None] + own) >> np.uint64(40)
        tensors[spec.name] = bits.astype("f4") / 2**23 - 1
    return tensors


def put(client, prompt, manifest=DENSE, writer=0, **options):
    return client.put(manifest, prompt, state_of(manifest, prompt, writer), **options)


def read(hit, manifest, part=0):
    tensors = {spec.name: np.zeros(manifest.shape(spec.name, hit.tokens), "f4") for spec in manifest.tensors}
    hit.read(tensors, part=part)
    return tensors


def assert_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not np.array_equal(actual[name], expected[name])] == []


def restore(client, prompt, *manifests, writer=0, **options):
    """The tokens of the hit, once each of its bytes is checked."""
    manifests = manifests or [DENSE]
    with client.lookup(list(manifests), prompt, **options) as hit:
        for part, manifest in enumerate(manifests if hit.tokens else []):
            assert_equal(read(hit, manifest, part), state_of(manifest, prompt[: hit.tokens], writer))
        return hit.tokens


def assert_siblings_hit(writer, reader, share, seed):
    """Of prompts that part ways within one block, most end soon after, so that they share window rows."""
    random = np.random.default_rng(seed)
    prompts = [
        text(random.integers(2 * BLOCK + 1, 2 * BLOCK + 12), seed)
        + text(random.choice([1, 3, 7, 20, 2 * BLOCK, 400]), 100 + number)
        for number in range(12)
    ]
    put(reader.client(), text(2 * BLOCK + 6, seed) + text(400, 99), WINDOWED)
    for prompt in prompts:
        put(writer.client(), prompt, WINDOWED)
    share()
    prompts.reverse()
    assert [restore(reader.client(), prompt, WINDOWED) for prompt in prompts] == list(map(len, prompts))


def block_keys(numbers):
    return [f"block {number}" for number in numbers]


def put_blocks(client, numbers, tokens=BLOCK, manifest=DENSE, **options):
    keys = block_keys(numbers)
    blocks = [
        sc.KeyedBlock(key, tokens, state_of(manifest, text(tokens, number)), parent)
        for number, key, parent in zip(numbers, keys, ["", *keys], strict=False)
    ]
    client.put_blocks(manifest, blocks, **options)


def restore_blocks(client, numbers, manifest=DENSE):
    hits = client.get_blocks(manifest, block_keys(numbers))
    for number, hit in zip(numbers, hits, strict=True):
        with hit:
            if hit.tokens:
                assert_equal(read(hit, manifest), state_of(manifest, text(hit.tokens, number)))
    return [hit.tokens for hit in hits]
