"""Every way to call generate gives what it gives without the cache."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import (
    CUT_ANYWHERE,
    FAMILIES,
    PAD,
    REAL,
    WITH_CHECKPOINTS,
    assert_same,
    generate,
    make,
    plain,
    text,
    watching,
)
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from statecache.transformers import BypassWarning

SYSTEM = text(50, 1)


def reply_to(family, prompt, **options):
    return generate(plain(family), prompt, **options).sequences[0].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_a_shared_system_prompt_hits_from_its_third_use_at_the_latest(cached, reused, family):
    model = cached(family)
    counts = [reused(model, SYSTEM + text(30, user))[0] for user in (2, 3, 4)]
    assert counts == [0, 50 if family in CUT_ANYWHERE else 0, 50]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_repeated_prompt_computes_only_its_last_token(cached, reused, family):
    model = cached(family)
    counts = [reused(model, SYSTEM, max_new_tokens=1)[0] for _ in range(3)]
    assert counts == [0, 49 if family in CUT_ANYWHERE else 0, 49]


@pytest.mark.parametrize("family", WITH_CHECKPOINTS)
def test_another_reply_resumes_at_the_end_of_the_prompt(cached, reused, family):
    model = cached(family)
    assert reused(model, SYSTEM, max_new_tokens=20) == [0]
    assert reused(model, [*SYSTEM, 2, 3, 4]) == [50]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_of_a_padded_batch_is_a_prompt_of_its_own(cached, reused, family):
    model = cached(family)
    prompts = [text(40, 1), text(7, 2), text(25, 3)]
    assert reused(model, *prompts) == [0, 0, 0]
    turns = [reply_to(family, prompt) + text(3 + 4 * row, 4) for row, prompt in enumerate(prompts)]
    assert reused(model, turns[1], text(60, 5), turns[0]) == [14, 0, 47]
    assert reused(model, turns[2]) == [32]
    assert reused(model, [*reply_to(family, turns[1]), 5]) == [len(turns[1]) + 7]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_row_that_ends_early_is_stored_where_its_reply_ends(cached, reused, family):
    model = cached(family)
    short = reply_to(family, text(30, 1))
    end = short[33]
    length = short.index(end, 30)
    assert reused(model, text(30, 1), text(40, 2), eos_token_id=end, max_new_tokens=20) == [0, 0]
    assert reused(model, [*short[: length + 1], PAD + 5, PAD + 6]) == [length]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"do_sample": True, "top_k": 20}, 1),
        ({"do_sample": True, "num_return_sequences": 3}, 3),
        ({"num_beams": 3, "num_return_sequences": 2}, 3),
        ({"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}, 1),
    ],
    ids=["sampling", "samples", "beams", "penalties"],
)
def test_decoding_methods(cached, reused, family, options, rows):
    model = cached(family)
    assert reused(model, SYSTEM, text(20, 2), **options) == [0] * 2 * rows
    assert reused(model, [*SYSTEM, 2, 3], [*text(20, 2), 4], **options) == [50] * rows + [20] * rows


def test_every_sample_of_one_prompt_is_stored(cached, reused):
    model = cached("qwen3_5_text")
    samples = generate(model, SYSTEM, do_sample=True, num_return_sequences=3).sequences.tolist()
    assert model.statecache.drain()
    assert [reused(model, [*sample, 2])[0] for sample in samples] == [57] * 3


def test_guidance_and_a_chunked_prefill(cached, reused):
    model = cached("llama")
    assert reused(model, SYSTEM, guidance_scale=2.0) == [0]
    with watching() as seen:
        assert reused(model, SYSTEM + [2] * 20, prefill_chunk_size=8) == [50]
    assert seen["fed"] == [8, 8, 4]


class Recorder:
    def __init__(self, fail_after=None):
        self.events = []
        self.fail_after = fail_after

    def put(self, tokens):
        if len(self.events) == self.fail_after:
            raise KeyboardInterrupt
        self.events.append(tokens.tolist())

    def end(self):
        self.events.append("end")


def test_streaming(cached):
    model = cached("lfm2")
    for prompt, restored in ((SYSTEM, 0), ([*SYSTEM, 2], 50)):
        actual, expected = Recorder(), Recorder()
        generate(model, prompt, streamer=actual)
        generate(plain("lfm2"), prompt, streamer=expected)
        assert actual.events == expected.events
        assert model.statecache.last.restored_tokens == (restored,)
        assert model.statecache.drain()


def test_an_interrupted_call_keeps_its_prompt_and_holds_nothing(cached, reused):
    model = cached("llama")
    with pytest.raises(KeyboardInterrupt):
        generate(model, SYSTEM, streamer=Recorder(fail_after=4))
    assert model.statecache.drain()
    assert model.statecache.stats().held_bytes == 0
    assert reused(model, reply_to("llama", SYSTEM)) == [50]


def test_threads_share_a_model(cached, reused):
    model = cached("qwen3_5_text")
    results = {}

    def chat(seed):
        results[seed] = generate(model, text(40, seed)).sequences[0].tolist()

    threads = [threading.Thread(target=chat, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert model.statecache.drain()
    assert [reused(model, [*results[seed], 2])[0] for seed in range(4)] == [47] * 4


def test_salts_share_nothing(cached, reused):
    model = cached("llama")
    with model.statecache.salted("a"):
        assert [reused(model, SYSTEM)[0] for _ in range(2)] == [0, 49]
    with model.statecache.salted("b"):
        assert reused(model, SYSTEM) == [0]
    assert reused(model, SYSTEM) == [0]


@pytest.mark.parametrize("waits_within", [True, False])
def test_a_salted_call_that_is_handed_to_another_thread_is_shared_with_no_one(cached, reused, waits_within):
    model, may_start = cached("llama"), threading.Event()

    def call_later():
        may_start.wait()
        with pytest.warns(BypassWarning, match="another thread's salt"):
            generate(model, SYSTEM)

    with ThreadPoolExecutor(1) as pool:
        with model.statecache.salted("a"):
            call = pool.submit(call_later)
            if waits_within:
                may_start.set()
                call.result()
        may_start.set()
        call.result()
        assert model.statecache.drain()
        assert reused(model, SYSTEM) == [0]
        assert pool.submit(model.statecache.salted("")(reused), model, SYSTEM).result() == [49]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3", "gemma3_text"])
@pytest.mark.parametrize("storage", [{"cache_type": "q8_0"}, {"max_error": 0.01, "transform": True}])
def test_a_lossy_restore_is_close_and_is_not_put_again(cached, daemon, family, storage):
    model = cached(family, **storage)
    generate(model, SYSTEM, max_new_tokens=1)
    assert model.statecache.drain()
    received = daemon.admin.stats()["put_raw_bytes"]
    actual = generate(model, [*SYSTEM, 2], max_new_tokens=1).logits[0]
    expected = generate(plain(family), [*SYSTEM, 2], max_new_tokens=1).logits[0]
    assert model.statecache.last.restored_tokens == (50,)
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.1
    assert model.statecache.drain()
    assert daemon.admin.stats()["put_raw_bytes"] - received == model.statecache.manifest.size(1).raw_bytes


def test_bfloat16(cached):
    model = cached(make("qwen3_5_text").to(torch.bfloat16))
    first = generate(model, SYSTEM)
    assert model.statecache.drain()
    prompt = [*first.sequences[0].tolist(), 2]
    actual = generate(model, prompt)
    assert model.statecache.last.restored_tokens == (57,)
    model.statecache.unwrap()
    assert torch.equal(actual.logits[0], generate(model, prompt, cache=first.cache).logits[0])


def test_plain_text_for_a_multimodal_model(cached, reused):
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = CONFIG_MAPPING["qwen3_5"](text_config=FAMILIES["qwen3_5_text"], vision_config=vision)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    model = cached(copy.deepcopy(reference))
    assert reused(model, SYSTEM, reference=reference) == [0]
    types = torch.zeros(2, 52, dtype=torch.long)
    prompts = [*SYSTEM, 2, 3], [*SYSTEM, 4]
    assert reused(model, *prompts, reference=reference, mm_token_type_ids=types) == [50, 50]


@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_are_cached_in_bfloat16_too(cached, family):
    model = cached(make(family).to(torch.bfloat16))
    for more, restored in (([], (0, 0)), ([2], (50, 9))):
        generate(model, SYSTEM + more, text(9, 2) + more, max_new_tokens=1)
        assert model.statecache.last.restored_tokens == restored
        assert model.statecache.drain()


def test_a_real_model_s_rounding_in_bfloat16_is_no_cause_to_bypass(cached):
    model = cached(make(REAL).to(torch.bfloat16))
    for restored in ((0, 0), (19, 8)):
        generate(model, text(20, 1), text(9, 2), max_new_tokens=1)
        assert model.statecache.last.restored_tokens == restored
        assert model.statecache.drain()


def test_a_compiled_model(cached, reused):
    model = cached(torch.compile(make("llama"), backend="eager"))
    assert [reused(model, SYSTEM)[0] for _ in range(2)] == [0, 49]


def test_a_copy_of_a_wrapped_model_is_on_its_own(cached, reused):
    model = cached("llama")
    assert reused(model, SYSTEM) == [0]
    twin = copy.deepcopy(model)
    assert reused(twin, SYSTEM) == [49]
    twin.load_state_dict(make("llama", seed=1).state_dict())
    assert reused(twin, SYSTEM, reference=make("llama", seed=1)) == [0]
    assert reused(model, SYSTEM) == [49]


def test_a_shallow_copy_of_a_wrapped_model_runs_itself(cached, reused):
    model, other = cached("llama"), make("llama", seed=1)
    twin = copy.copy(model)
    twin._modules = other._modules
    assert not hasattr(twin, "statecache")
    assert_same(generate(twin, SYSTEM), generate(other, SYSTEM))
    assert [reused(model, SYSTEM)[0] for _ in range(2)] == [0, 49]
