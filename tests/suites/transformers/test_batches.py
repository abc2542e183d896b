"""A prefix that rows of one batch have in common is computed or restored once."""

import random

import pytest
from models import FAMILIES, REAL, plain, text, watching

SHOTS = text(120, 1)
QUESTIONS = [text(20 + row, 2 + row) for row in range(8)]
PROMPTS = [SHOTS + question for question in QUESTIONS]
RESUME_AT_ONCE = [family for family in FAMILIES if family != "jamba"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cold_batch_computes_and_puts_its_prefix_once(cached, reused, daemon, family):
    model = cached(family)
    with watching() as seen:
        assert reused(model, *PROMPTS, max_new_tokens=1) == [0] * 8
    if family in RESUME_AT_ONCE:
        assert sum(seen["fed"]) == 120 + sum(map(len, QUESTIONS))
    if family == "llama":
        assert (
            daemon.admin.stats()["put_raw_bytes"]
            == model.statecache.manifest.size(sum(seen["fed"])).raw_bytes
        )
    assert reused(model, SHOTS + text(5, 20)) == [120]
    assert reused(model, *([*prompt, 2] for prompt in PROMPTS)) == list(map(len, PROMPTS))


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_stored_prefix_is_read_once(cached, reused, monkeypatch, family):
    model, reads = cached(family), []
    reused(model, SHOTS, max_new_tokens=1)
    read = model.statecache._store.read
    monkeypatch.setattr(model.statecache._store, "read", lambda *args: reads.append(args) or read(*args))
    assert reused(model, *PROMPTS) == [120] * 8
    assert len(reads) == 1


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v4"])
def test_rows_are_whole_when_the_shared_read_fails(cached, reused, daemon, family):
    model = cached(family)
    reused(model, SHOTS, max_new_tokens=1)
    for path in daemon.directory.glob("blocks/*/*"):
        path.write_bytes(b"rot")
    assert reused(model, *PROMPTS[:3]) == [0] * 3
    assert reused(model, [*PROMPTS[2], 2]) == [len(PROMPTS[2])]


def test_two_subjects_under_one_instruction(cached, reused):
    subjects = [SHOTS + text(40, seed) for seed in (30, 31)]
    prompts = [subjects[row % 2] + question for row, question in enumerate(QUESTIONS)]
    with watching() as seen:
        reused(cached("lfm2"), *prompts, text(30, 40))
    assert sum(seen["fed"]) == 120 + 2 * 40 + sum(map(len, QUESTIONS)) + 30


def test_samples_of_one_prompt_compute_it_once(cached, reused):
    with watching() as seen:
        reused(cached("llama"), SHOTS, do_sample=True, num_return_sequences=4)
    assert seen["fed"] == [120]


def test_a_real_model_shares_without_being_told_to(cached, reused):
    with watching() as seen:
        reused(cached(REAL, always_restore=False), *PROMPTS[:4], reference=plain(REAL), max_new_tokens=1)
    assert sum(seen["fed"]) == 120 + sum(map(len, QUESTIONS[:4]))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text", "deepseek_v4"])
def test_random_trees_of_prompts(cached, reused, family):
    model, draw, known = cached(family), random.Random(1), [text(40, 1)]
    for _ in range(8):
        for _ in range(4):
            parent = draw.choice(known)
            known.append(
                parent[: draw.randint(1, len(parent) + 20)]
                + text(40, draw.randrange(99))[: draw.choice([0, 3, 30])]
            )
        reused(model, *draw.choices(known, k=5), max_new_tokens=3)
