"""The back end behind SGLang's host pools and controller, with SGLang's `file` back end as the oracle."""

import itertools

import pytest
import sglang
import stacks
import torch
from engine_support import text, wait_until
from sglang.srt.disaggregation.kv_events import BlockStored
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorageExtraInfo,
    PoolHitPolicy,
    PoolName,
    PoolTransfer,
)
from sglang.srt.runtime_context import get_context, get_disagg, get_parallel
from sglang_pools import storage_config
from stacks import PAGE, Controller, content, fill, slots_of

from statecache.sglang import StatecacheStorage, _releases
from statecache.sglang._flags import LOADING

LAYOUTS = ["layer_first", "page_first", "page_first_direct"]
FAMILIES = ["dense", "fp8", "unknown", "mla", "window", "draft", "dsa", "mamba", "mla+mamba", "deepseek_v4"]
ONE_RANK = dict.fromkeys(["tp_rank", "pp_rank", "attn_dcp_rank"], 0)
KEYS = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def _empty_store_and_settings(daemon):
    daemon.admin.clear(all=True)
    with get_context().override_server_args(), get_parallel().override(**ONE_RANK):
        yield


def options(daemon, **more):
    return LOADING | {"address": daemon.address, "weights": "test", "lookup_timeout": 10} | more


def backend_of(daemon, pool, more=None, sides=None, **config):
    backend = StatecacheStorage(storage_config(options(daemon, **more or {}), **config), {})
    backend.register_mem_pool_host(pool)
    for name, side in (sides or {}).items():
        backend.register_mem_host_pool_v2(side, name)
    return backend


def stored(backend, pool, seed=1):
    fill(pool, [0, 1, 2], seed)
    assert backend.batch_set_v1(KEYS, slots_of(pool, [0, 1, 2])) == [True] * 3
    return content(pool, [0, 1, 2])


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        *((f, x) for f, x in itertools.product(FAMILIES, LAYOUTS) if "mamba" not in f or x != "layer_first"),
        ("dense", "page_head"),
    ],
)
def test_it_restores_what_the_file_back_end_does(daemon, tmp_path, family, layout):
    prompt = text(9 * PAGE, 0)
    asked = [
        prompt,
        prompt[: 7 * PAGE],
        prompt[: 2 * PAGE],
        prompt[: 5 * PAGE] + text(PAGE, 1),
        text(PAGE, 2),
    ]
    answers = []
    for backend, config in (("dynamic", options(daemon)), ("file", {"file_storage_path": str(tmp_path)})):
        with Controller(family, layout, backend, config) as writer:
            assert writer.store(prompt, 0, [5, 2, 9, 4], seed=1) == 4 * PAGE
            assert writer.store(prompt, 4, [0, 7, 1, 8], seed=2) == 4 * PAGE
        with Controller(family, layout, backend, config) as reader:
            answers.append([reader.restore(tokens) for tokens in asked])
    assert answers[0] == answers[1]
    hits = [answer[0] // PAGE for answer in answers[0]]
    has_gaps = any(side.window for side in reader.sides.values())
    assert hits == ([8, 4, 0, 4, 0] if has_gaps else [8, 7, 2, 5, 0])


def test_keys_and_values_of_different_widths(daemon):
    """The file back end can't store these."""
    _, pool = stacks.dense("page_first", v_head_dim=64)
    backend = backend_of(daemon, pool)
    for buffer in (pool.k_buffer, pool.v_buffer):
        buffer.normal_()
    assert all(backend.batch_set_v1(KEYS, slots_of(pool, [0, 1, 2])))
    assert all(backend.batch_get_v1(KEYS, slots_of(pool, [3, 4, 5])))
    for buffer in (pool.k_buffer, pool.v_buffer):
        assert torch.equal(buffer[: 3 * PAGE], buffer[3 * PAGE : 6 * PAGE])


def test_block_groups_report_their_own_hit_and_never_limit_the_others(daemon):
    _, pool = stacks.dense("page_first")
    name, side = PoolName.DEEPSEEK_V4_C128, stacks.compressed("c128", "page_first", 64)
    backend, keys = backend_of(daemon, pool, sides={name: side}), [*"abcdefg"]
    fill(pool, range(7), 1)
    backend.batch_set_v1(keys, slots_of(pool, range(7)))
    backend.batch_set_v2([PoolTransfer(name, slots_of(side, [0, 1]), keys=["b", "f"])])
    groups = PoolTransfer(name, hit_policy=PoolHitPolicy.BLOCK_GROUPS, block_pages=2, group_pages=1)
    found = backend.batch_exists_v2(keys, [groups])
    assert (found.kv_hit_pages, found.extra_pool_hit_pages[name]) == (7, 2)


def test_a_page_knows_its_parent_across_calls(daemon):
    _, pool = stacks.dense("page_first")
    backend = backend_of(daemon, pool)
    stored(backend, pool)
    backend.batch_set_v1(["d"], slots_of(pool, [0]), HiCacheStorageExtraInfo(KEYS))
    with daemon.client().watch(backend._pools["kv"].manifest) as feed:
        _, *blocks = feed.read()
    assert [block.parent for block in blocks] == [None, *(block.id for block in blocks[:3])]


@pytest.mark.parametrize("family", ["dense", "mla"])
def test_storage_quantizes_pages_once_and_leaves_recurrent_state_exact(daemon, family):
    _, pool, _ = stacks.stack_of(family, "page_first")
    state = stacks.mamba("page_first")
    storage = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"} if family == "dense" else {"kv_storage": "f16"}
    backend = backend_of(daemon, pool, {"storage": storage}, {PoolName.MAMBA: state})
    assert all(tensor.store is not None for tensor in backend._pools["kv"].manifest.tensors)
    assert all(tensor.store is None for tensor in backend._pools["mamba"].manifest.tensors)
    pool.kv_buffer.normal_()
    first, second = slots_of(pool, [0, 1, 2]), slots_of(pool, [3, 4, 5])
    assert all(backend.batch_set_v1(KEYS, first) + backend.batch_get_v1(KEYS, second))
    rows = pool.kv_buffer.movedim(1, 0) if family == "dense" else pool.kv_buffer
    torch.testing.assert_close(rows[second], rows[first], atol=0.04, rtol=0)

    daemon.admin.clear(all=True)
    assert all(backend.batch_set_v1(KEYS, second))
    assert daemon.admin.stats()["blocks"] == 0
    # After this miss the engine computes them afresh.
    assert backend.batch_exists(KEYS) == 0
    backend.batch_set_v1(KEYS, first)
    assert backend.batch_exists(KEYS) == 3


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_state_with_nan_is_not_stored(daemon, dtype):
    _, pool = stacks.dense("page_first", dtype=dtype)
    state = stacks.mamba("page_first")
    name = f"model-dtype_{str(dtype).removeprefix('torch.')}"
    backend = backend_of(daemon, pool, sides={PoolName.MAMBA: state}, model_name=name)
    fill(pool, [0, 1, 2], 1)
    pool.v_buffer.view(dtype)[PAGE + 3, -1] = torch.nan
    assert backend.batch_set_v1(KEYS, slots_of(pool, [0, 1, 2])) == [True, False, False]
    state.temporal_buffer[0].fill_(torch.nan)
    transfer = PoolTransfer(PoolName.MAMBA, slots_of(state, [0]), keys=["a"])
    assert backend.batch_set_v2([transfer]) == {"mamba": [False]}


def test_ranks_share_only_what_they_have_in_common(daemon):
    _, pool = stacks.latent("page_first")
    sides = {PoolName.MAMBA: stacks.mamba("page_first"), PoolName.DRAFT: stacks.dense("page_first")[1]}
    sides[PoolName.INDEXER] = stacks.indexer("page_first")

    def manifests(**config):
        pools = backend_of(daemon, pool, sides=sides, **{"tp_size": 2} | config)._pools
        return {name: each.manifest for name, each in pools.items()}

    def shared(first, second):
        return {name for name in first if first[name] == second[name]}

    latent = manifests(is_mla_model=True)
    assert shared(latent, manifests(is_mla_model=True, tp_rank=1)) == {"kv", "indexer"}
    assert shared(latent, manifests(is_mla_model=True, pp_size=2)) == set()
    assert shared(latent, manifests(is_mla_model=True, attn_cp_size=2)) == set()
    assert shared(latent, manifests(is_mla_model=True, model_name="renamed-dtype_bfloat16")) == set(latent)
    assert shared(latent, manifests(is_mla_model=True, model_name="model-dtype_float16")) == set()
    assert shared(manifests(), manifests(tp_rank=1)) == set()


def test_slots_that_do_not_fit_the_keys_fail(daemon):
    _, pool = stacks.dense("page_first")
    backend = backend_of(daemon, pool)
    stored(backend, pool)
    assert backend.batch_get_v1(KEYS, slots_of(pool, [0])) == [False] * 3
    assert backend.batch_get_v1(KEYS, slots_of(pool, [0, 1, stacks.PAGES])) == [False] * 3


@pytest.mark.parametrize(
    ("more", "config", "message"),
    [
        ({"adress": "x"}, {}, "has 'adress', expected address"),
        ({"interface_v1": 0}, {}, "python -m statecache.sglang prints the right flags"),
        ({"weights": None}, {}, "name the weights"),
        ({"events": "yes"}, {}, "events is 'yes', expected true or false"),
        ({"storage": {"cache_type_k": "q9"}}, {}, "q9"),
        ({}, {"unified_suffixes": ["chunk"]}, "key-scheme unified"),
        ({"events": True}, {"pp_size": 2}, "pipeline"),
    ],
)
def test_a_bad_set_up_is_refused_at_the_start(daemon, more, config, message):
    with pytest.raises(ValueError, match=message):
        backend_of(daemon, stacks.dense("page_first")[1], more, **config)


def test_another_release_or_a_missing_name_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sglang, "__version__", "1.1.0")
        with pytest.raises(ImportError, match=r"supports SGLang 1\.0, and this is 1\.1\.0"):
            _releases.check()
    monkeypatch.delattr(Scheduler, "flush_cache")
    with pytest.raises(ImportError, match=r"Scheduler of this .* lacks flush_cache"):
        _releases.check()


def test_a_decode_engine_stores_nothing(daemon):
    _, pool = stacks.dense("page_first")
    with get_disagg().override(disaggregation_mode="decode"):
        backend = backend_of(daemon, pool)
    stored(backend, pool)
    assert backend.batch_exists(KEYS) == 0
    stored(backend_of(daemon, pool), pool)
    assert backend.batch_exists(KEYS) == 3


def test_only_sound_and_public_pages_are_announced(daemon):
    _, pool = stacks.dense("page_first")
    backend = backend_of(daemon, pool, {"events": True})

    def store(number, parent=None, own_hash=None, **fields):
        key, pairs = f"{number:016x}", [(1 << 31, 1 << 31)] * PAGE  # as EAGLE's pages have
        event = BlockStored([own_hash or number], parent, pairs, PAGE, None, **fields)
        before = [] if parent is None else [f"{parent:016x}"]
        extra_info = HiCacheStorageExtraInfo(before, {"kv_event_metadata": {key: event}})
        assert backend.batch_set_v1([key], slots_of(pool, [0]), extra_info) == [True]

    store(2, parent=2)
    store(3, cache_salt="secret")
    store(4, own_hash=40)  # it has an extra_key
    store(5, own_hash=50, lora_name="adapter")
    store(1)
    store(6, parent=1)
    events = []
    wait_until(
        lambda: events.extend(backend.take_kv_events()) or [6] in [each.block_hashes for each in events]
    )
    backend.close()
    assert sorted((each.block_hashes[0], each.lora_name) for each in events) == [
        (1, None),
        (6, None),
        (50, "adapter"),
    ]
