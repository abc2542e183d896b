"""What is stored, and who gets it back."""

import numpy as np
import pytest
from engine_support import totals_after, wait_until
from process import SHAPE, noise, normal

QUANTIZED = {"storage": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}, "attention_models": ["model"]}


def errors(retrieved, chunks, shape=SHAPE):
    """The greatest error in each plane."""
    got, given = (
        np.frombuffer(b"".join(each), np.float16).reshape(-1, *shape) for each in (retrieved, chunks)
    )
    assert got.shape == given.shape
    return np.abs(got - given).max(axis=(0, 2, 3, 4))


def test_chunks_survive_a_restart_of_both(lmcache, daemon):
    # Only the in-process mode stores a partial last chunk.
    chunks = {"Server": noise(), "InProcess": noise() + noise(1, 5 * 2 * 2 * 3 * 64)}
    for mode, stored in chunks.items():
        lmcache.open(mode, daemon)
        assert lmcache.retrieve(stored) == []
        lmcache.save(stored)
    lmcache.restart()
    daemon.stop()
    daemon.start()
    for mode, stored in chunks.items():
        lmcache.open(mode, daemon)
        assert lmcache.retrieve(stored) == stored
        lmcache.settle()
        wait_until(lambda: daemon.admin.stats()["leases"] == 0, 5)


def test_the_report_has_misses_hits_and_losses(lmcache, daemon, mode):
    chunks = noise()
    lmcache.open(mode, daemon)
    assert lmcache.retrieve(chunks) == []
    lmcache.save(chunks[:3])
    assert lmcache.retrieve(chunks) == chunks[:3]
    totals = totals_after(daemon, 2)
    assert (totals["prompt_tokens"], totals["restored_tokens"], totals["engine_cached_tokens"]) == (
        128,
        48,
        0,
    )
    daemon.admin.set("time_to_live", "1s")
    wait_until(lambda: daemon.admin.stats()["blocks"] == 0)
    assert lmcache.retrieve(chunks) == []
    assert totals_after(daemon, 3)["lost_tokens"]["expired"] == 48


def test_a_cleared_salt_is_gone_from_the_server_mode(lmcache, daemon):
    chunks = noise()
    lmcache.open("Server", daemon)
    for salt in ("alice", "bob"):
        lmcache.save(chunks, salt=salt)
    daemon.admin.clear(salt="alice")
    assert [lmcache.retrieve(chunks, salt=salt) for salt in ("alice", "bob")] == [[], chunks]


def test_another_key_or_identity_misses(lmcache, daemon, mode):
    chunks = noise()
    lmcache.open(mode, daemon)
    lmcache.save(chunks, salt="a")
    others = [{"salt": "b"}, {"salt": ""}, {"rank": 1}, {"world_size": 4}, {"model": "other"}]
    for other in others + ([{"group": 1}] if mode == "Server" else []):
        assert lmcache.retrieve(chunks, **{"salt": "a"} | other) == [], other
    assert lmcache.retrieve(chunks, salt="a") == chunks
    for other in (
        {"weights": "v2"},
        {"namespace": "other"},
        {"dtypes": ["bfloat16"]},
        {"shapes": [(2, 6, 16, 32)]},
    ):
        lmcache.open(mode, daemon, **other)
        assert lmcache.retrieve(chunks, salt="a") == [], other


def test_keys_and_values_take_their_own_cache_types(lmcache, daemon, mode):
    shape = (2, 8, 64, 256)
    chunks = normal(4, shape)
    storage = {"cache_type_k": "q8_0", "cache_type_v": "q4_0"}
    lmcache.open(mode, daemon, [shape], storage=storage, attention_models=["model"])
    lmcache.save(chunks)
    key_error, value_error = errors(lmcache.retrieve(chunks), chunks, shape)
    assert 0 < key_error < 0.03 < value_error < 0.6
    daemon.admin.flush()
    stored_bytes = sum(path.stat().st_size for path in daemon.directory.glob("blocks/*/*"))
    assert 0.4 < stored_bytes / sum(map(len, chunks)) < 0.45


@pytest.mark.parametrize(("cache_type_v", "is_converted"), [("q8_0", True), ("q4_0", False)])
def test_one_plane_takes_only_a_type_that_both_have(lmcache, daemon, cache_type_v, is_converted):
    shape = (1, 3, 16, 64)
    chunks = normal(4, shape)
    storage = {"cache_type_k": "q8_0", "cache_type_v": cache_type_v}
    lmcache.open("Server", daemon, [shape[1:]], storage=storage, attention_models=["model"])
    lmcache.save(chunks)
    (error,) = errors(lmcache.retrieve(chunks), chunks, shape)
    assert 0 < error < 0.03 if is_converted else error == 0


def test_mla_latents_come_back(lmcache, daemon):
    chunks = normal(4, (1, 3, 16, 72))
    lmcache.open("InProcess", daemon, [(1, 3, 16, 72)])
    lmcache.save(chunks, world_size=1)
    assert lmcache.retrieve(chunks, world_size=1) == chunks


def test_a_model_that_is_not_listed_is_never_converted(lmcache, daemon, mode):
    lmcache.open(mode, daemon, **QUANTIZED)
    lmcache.save(normal(), model="mamba")
    assert lmcache.retrieve(normal(), model="mamba") == normal()


def test_packed_groups_stay_exact_beside_quantized_ones(lmcache, daemon):
    shapes, dtypes = [SHAPE, (1, 2, 4, 33), (2, 1, 8, 32)], ["float16", "uint8", "float8_e4m3fn"]
    packed = noise(4, 2 * 4 * 33 + 2 * 8 * 32)
    lmcache.open("Server", daemon, shapes, dtypes, **QUANTIZED)
    chunks = [first + rest for first, rest in zip(normal(), packed, strict=True)]
    lmcache.save(chunks)
    retrieved, split = lmcache.retrieve(chunks), len(normal()[0])
    assert [chunk[split:] for chunk in retrieved] == packed
    assert all(0 < error < 0.03 for error in errors([chunk[:split] for chunk in retrieved], normal()))


def test_the_output_of_a_serde_is_stored_as_it_is(lmcache, daemon):
    # fp8 holds these values exactly.
    chunks = [np.frombuffer(chunk, np.float16).round().tobytes() for chunk in normal()]
    lmcache.open("Server", daemon, settings={"serde": {"type": "fp8"}}, **QUANTIZED)
    lmcache.save(chunks)
    assert lmcache.retrieve(chunks) == chunks


def test_eviction_leaves_a_prefix(lmcache, daemon, mode):
    shape = (2, 8, 64, 1024)
    chunks = noise(12, 2 * np.prod(shape))
    lmcache.open(mode, daemon, [shape])
    lmcache.save(chunks)
    daemon.admin.set("capacity", "16MiB")
    wait_until(lambda: daemon.admin.stats()["used_bytes"] <= 16 << 20)
    retrieved = lmcache.retrieve(chunks)
    assert 0 < len(retrieved) < 8
    assert retrieved == chunks[: len(retrieved)]


def test_a_scheduler_looks_up_without_an_allocator(lmcache, daemon):
    lmcache.open("InProcess", daemon)
    lmcache.save(noise(3))
    assert lmcache.as_scheduler(noise(5)) == (3, None)


def test_a_key_is_leased_until_its_last_unlock(lmcache, daemon):
    lmcache.open("Server", daemon)
    lmcache.save(noise(3))
    assert lmcache.leases_as_two_requests_unlock(daemon.admin_socket, 5) == [3, 0]


@pytest.mark.parametrize("place", [0, 4001])
@pytest.mark.parametrize("options", [{}, {"attention_models": ["model"]}])
def test_a_chunk_with_nan_leaves_its_place_to_a_good_one(lmcache, daemon, mode, options, place):
    chunks = normal()
    faulty = np.frombuffer(chunks[2], np.float16).copy()
    faulty[place] = np.nan
    lmcache.open(mode, daemon, **options)
    lmcache.store([*chunks[:2], faulty.tobytes(), chunks[3]])
    # Settling any sooner could empty LMCache's memory before it has begun to store.
    wait_until(lambda: daemon.admin.stats()["blocks"] >= 2)
    lmcache.settle()
    assert lmcache.retrieve(chunks) == chunks[:2]
    lmcache.settle()
    lmcache.store(chunks)
    wait_until(lambda: daemon.admin.stats()["blocks"] == 4)
    lmcache.settle()
    assert lmcache.retrieve(chunks) == chunks


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_recurrent_f32_state_is_no_nan_for_its_low_halves(lmcache, daemon, dtype):
    chunks = [np.random.default_rng(0).normal(size=4 * 3 * 16 * 64).astype(np.float32).tobytes()]
    lmcache.open("Server", daemon, [(2, 3, 16, 256)], [dtype])
    lmcache.save(chunks)
    assert lmcache.retrieve(chunks) == chunks
