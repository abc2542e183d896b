"""Sparse and compressed attention, in engines whose worker checks the bytes of every page that it reads."""

import contextlib
import itertools
import random
import time
from unittest import mock

import pytest
import torch
from engine_support import text, wait_until
from local import Local, Offloading
from sparse_models import DEEPSEEK_V4, DEEPSEEK_V32, GLM_5, QWEN_4, write_config

from statecache.vllm import _transfers

MODELS = {
    "deepseek_v32": (DEEPSEEK_V32, {"block_size": 64, "kv_cache_dtype": "fp8_ds_mla"}),
    "glm_5": (GLM_5, {"block_size": 64}),
    "deepseek_v4": (DEEPSEEK_V4, {}),
    "qwen_4": (QWEN_4, {}),
}
SETTINGS = {"worker_cls": "kernelless.Worker", "load_format": "dummy", "dtype": "bfloat16"}
SETTINGS |= {"max_model_len": 4096, "kv_cache_memory_bytes": 128 << 20, "enable_prefix_caching": True}


@contextlib.contextmanager
def running(start, daemon, directory, name, options=None, **settings):
    config, own = MODELS[name]
    options = {"weights": "random", "namespace": directory.name} | (options or {})
    # Without AMX, vLLM turns chunked prefill and its prefix cache off for MLA on a CPU.
    with mock.patch("torch.cpu._is_amx_tile_supported", return_value=True):
        engine = start(daemon, write_config(directory, config), options, **SETTINGS | own | settings)
    engine.name, engine.namespace = name, directory.name
    engine.worker = engine.core.model_executor.driver_worker.worker
    engine.worker.scheduler = engine.core.scheduler
    engine.page = engine.core.scheduler.block_size
    forget = engine.forget

    def forget_and_overwrite():
        forget()
        engine.worker.overwrite_cache()

    engine.forget = forget_and_overwrite
    with engine:
        yield engine


def cached(engine, prompt, max_tokens=1):
    return engine.fresh(prompt, max_tokens=max_tokens).cached


def stored(daemon, engine):
    (manifest,) = daemon.admin.manifests(namespace=engine.namespace)["manifests"]
    return manifest


def assert_hits_around_boundaries(engine):
    """Rows pool 4 or 128 tokens. Each reply goes on through the end of a row."""
    page = engine.page
    for seed, beyond in enumerate((-1, 0, 1, 3, 4, 5, 127, 128, 129)):
        prompt = text(2 * page + beyond, seed)
        assert cached(engine, prompt) == 0
        cached(engine, prompt)  # a hybrid may keep its state for a prompt of whole pages only now
        hits = {(len(prompt) - 1) // page * page}
        if len(prompt) % page == 0 and isinstance(engine, Offloading):
            hits |= {len(prompt) - 1, len(prompt)}
        assert cached(engine, prompt, 6) in hits


class TestConnector:
    @pytest.fixture(scope="class", params=MODELS)
    @classmethod
    def engine(cls, request, daemon, tmp_path_factory):
        directory = tmp_path_factory.mktemp(request.param)
        with running(Local.connected, daemon, directory, request.param) as started:
            yield started

    def test_lengths_around_boundaries(self, engine):
        assert_hits_around_boundaries(engine)

    def test_a_hit_goes_on_from_vllms_own_cache(self, engine):
        prompt = text(5 * engine.page + 9, 10)
        for length in (2 * engine.page + 9, len(prompt)):
            cached(engine, prompt[:length])
        before = engine.metric("statecache_restored_tokens")
        replies = [engine.ask(each, max_tokens=1) for each in (prompt[: 2 * engine.page + 9], prompt)]
        assert [reply.cached for reply in replies] == [2 * engine.page, 5 * engine.page]
        assert engine.metric("statecache_restored_tokens") - before == 5 * engine.page

    def test_the_next_turn_of_a_chat(self, engine):
        prompt = text(3 * engine.page - 7, 11)
        turn = prompt + engine.fresh(prompt, max_tokens=20).tokens + text(9, 12)
        # vLLM keeps no recurrent state within a reply.
        assert cached(engine, turn) == (2 if engine.name == "qwen_4" else 3) * engine.page

    def test_prompts_that_part_within_a_row_share_only_earlier_pages(self, engine):
        document = text(3 * engine.page + 50, 13)
        cached(engine, document)
        forks = [cached(engine, document[: 2 * engine.page - 1] + text(300, seed)) for seed in (200, 201)]
        # Where windows or recurrent state are kept at only some lengths, the first fork leaves them.
        assert forks == [0 if engine.name in ("deepseek_v4", "qwen_4") else engine.page, engine.page]

    def test_a_damaged_file_costs_the_hit(self, engine, daemon):
        prompt, before = text(2 * engine.page + 9, 14), set(daemon.directory.glob("blocks/*/*"))
        cached(engine, prompt)
        for path in set(daemon.directory.glob("blocks/*/*")) - before:
            path.write_bytes(b"rot")
        # Rows and state are in files of their own, and a load ends at the first that is damaged.
        hits = [cached(engine, prompt) for _ in range(4)]
        assert (hits[0], hits[-1]) == (0, 2 * engine.page)

    def test_staging_as_on_a_gpu(self, engine, monkeypatch):
        worker = engine.worker.connector.kv_connector._worker
        prompts = [text(3 * engine.page + 9, seed) for seed in (15, 16)]
        cached(engine, prompts[0])
        with monkeypatch.context() as patch:
            patch.setattr(worker, "_transfer", _transfers.OnDevice(torch.device("cpu"), buffer_bytes=30_000))
            assert [cached(engine, prompt) for prompt in prompts] == [3 * engine.page, 0]
        assert cached(engine, prompts[1]) == 3 * engine.page

    def test_nan_is_not_stored(self, engine, monkeypatch):
        prompt = text(2 * engine.page + 9, 17)
        name = next(name for name in engine.worker.caches if name.endswith((".1.attn", ".1.self_attn.attn")))

        def spoil(layer, page):
            if layer == name and engine.name == "deepseek_v4":
                page.view(-1)[2 * 576 - 2 : 2 * 576] = 0xFF  # the rows' scales come after all of them
            elif layer == name:
                page[0, 1, -2:] = 0xFF

        with monkeypatch.context() as patch:
            patch.setattr(engine.worker, "spoil", spoil)
            patch.setattr("kernelless._CHECKED_EVERY", 1 << 20)  # or a second chunk would find it
            failed = engine.metric("statecache_saves_failed")
            cached(engine, prompt)
            assert engine.metric("statecache_saves_failed") > failed
        assert [cached(engine, prompt) for _ in range(2)] == [0, 2 * engine.page]


def test_deepseek_v4_stores_pooled_rows_and_few_windows(daemon, tmp_path):
    storage = {"storage": {"kv_storage": "f16"}}  # which must leave the compressors' f32 alone
    prompt = text(3000, 20)
    with running(Local.connected, daemon, tmp_path, "deepseek_v4", storage) as engine:
        cached(engine, prompt)
        assert engine.steps == [1024, 1024, 952]
        manifest = stored(daemon, engine)
    tensors = daemon.admin.manifests(manifest["id"], namespace=engine.namespace)["manifest"]["tensors"]
    axes = {each["name"].removeprefix("model.layers."): each["shape"][1] for each in tensors}
    assert axes["1.attn"] == axes["1.attn.indexer.k_cache"] == {"prefix_tokens_div": 4}
    assert axes["2.attn"] == {"prefix_tokens_div": 128}
    history = 2816 // 4 * 2 * (584 + 132) + 2816 // 128 * 584
    windows = 4 * 128 * 584 + 2 * 8 * (2048 + 512) * 4 + 128 * 1024 * 4
    assert manifest["raw_bytes"] == history + 3 * windows  # at the end of each chunk

    with running(Local.connected, daemon, tmp_path, "deepseek_v4", storage) as engine:
        assert [cached(engine, prompt[:length]) for length in (3000, 2049, 1500)] == [2816, 2048, 1024]


def test_deepseek_v4_keeps_windows_at_vllms_retention_interval(daemon, tmp_path):
    prompt = text(1000, 21)
    retention = {"prefix_cache_retention_interval": 512}
    with running(Local.connected, daemon, tmp_path, "deepseek_v4", **retention) as engine:
        cached(engine, prompt)
        assert [cached(engine, prompt[:length]) for length in (600, 300)] == [512, 0]


@pytest.mark.parametrize(("name", "pages"), [("deepseek_v4", 145), ("qwen_4", 24)])
def test_a_crowd_that_preempts_itself(daemon, tmp_path, name, pages):
    numbers, documents = random.Random(1), [text(900, seed) for seed in (30, 31)]
    prompts = [
        each[: numbers.randrange(700, 900)] + text(18, seed) for seed, each in enumerate(documents * 3)
    ]
    small = {"num_gpu_blocks_override": pages, "max_num_batched_tokens": 128, "max_model_len": 1100}
    small |= {"scheduler_reserve_full_isl": False}  # or vLLM admits only what will fit
    with running(Local.connected, daemon, tmp_path, name, **small) as engine:
        for _ in range(2):
            ids = [engine.add(prompt, max_tokens=60) for prompt in prompts]
            replies = engine.run()
            engine.forget()
        assert engine.metric("num_preemptions") > 0
        assert any(replies[each].cached for each in ids)  # a save gives way when pages are short
        wait_until(lambda: daemon.admin.stats()["leases"] == 0, 10)


def test_loaded_requests_that_fill_the_cache_still_end(daemon, tmp_path):
    """Five fit with their windows, and then none has room for its next chunk."""
    prompts, steps = [text(900, 40 + seed) for seed in range(6)], itertools.count()
    small = {"num_gpu_blocks_override": 145, "max_num_batched_tokens": 128, "max_model_len": 1100}

    def count_and_let_loads_end():
        assert next(steps) < 1000
        time.sleep(0.01)

    with running(Local.connected, daemon, tmp_path, "deepseek_v4", **small) as engine:
        for prompt in prompts:
            cached(engine, prompt)
        engine.steps.clear()
        for prompt in prompts:
            engine.add(prompt, max_tokens=1)
        time.sleep(0.5)  # for the lookups
        assert len(engine.run(count_and_let_loads_end)) == len(prompts)
        assert sum(engine.steps) < 4 * 900  # some still hit
        engine.forget()


@pytest.mark.parametrize("name", MODELS)
def test_the_tier(daemon, tmp_path, name):
    with running(Offloading, daemon, tmp_path, name) as engine:
        assert_hits_around_boundaries(engine)
