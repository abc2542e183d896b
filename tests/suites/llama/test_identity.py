"""llama.cpp takes state from other weights or settings, and gives wrong output. The proxy must miss."""

import json
import os
import shutil

import models
import pytest
from support import TOLERANCE, check, complete, distance, request, reuse, store, tokens

PROMPT = tokens(0)


@pytest.fixture
def lora(site):
    return models.write_lora(site.directory / "lora.gguf")


def overwrite(path, source):
    """Keeps the name, the inode, the size and the time of the last write."""
    before = path.stat()
    path.write_bytes(source.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_other_weights_under_the_same_name_miss(site, start, start_bare):
    path = models.write(site.directory / "model.gguf", "dense")
    first = start(model=path)
    old = store(first, PROMPT)
    first.stop()
    overwrite(path, models.write(site.directory / "other.gguf", "dense", seed=1))
    new = check(start(model=path), start_bare(model=path), PROMPT)
    assert reuse(new) == (0, 0)
    assert distance(old, new) > TOLERANCE


def test_the_same_weights_under_another_name_hit(site, start, bare, model):
    store(start(), PROMPT)
    copy = shutil.copy(model, site.directory / "copy.gguf")
    assert reuse(check(start(model=copy), bare, PROMPT)) == (199, 199)


@pytest.mark.parametrize(
    "flags",
    [
        ("--rope-freq-base", 500),
        ("--rope-freq-scale", 0.5),
        ("--rope-scaling", "yarn", "--rope-scale", 4, "--yarn-orig-ctx", 256),
        ("--override-kv", "llama.rope.freq_base=float:500"),
    ],
    ids=lambda flags: flags[0],
)
def test_other_rope_settings_miss(start, start_bare, flags):
    plain = store(start(), PROMPT)
    changed = check(start(*flags), start_bare(*flags), PROMPT)
    assert reuse(changed) == (0, 0)
    assert distance(plain, changed) > TOLERANCE
    assert store(start(*flags), PROMPT).restored == 199


def test_a_rope_setting_in_the_environment_misses(start, start_bare):
    store(start(), PROMPT)
    changed = start(LLAMA_ARG_ROPE_FREQ_BASE="500")
    assert reuse(check(changed, start_bare("--rope-freq-base", 500), PROMPT)) == (0, 0)


def test_another_cache_type_misses(start):
    store(start(), PROMPT)
    assert reuse(store(start("-ctk", "q8_0"), PROMPT)) == (0, 0)


@pytest.mark.parametrize(("writer", "reader"), [("on", "off"), ("off", "on")])
def test_flash_attention_on_one_side_only_is_right(start, bare, writer, reader):
    store(start("-fa", writer), PROMPT)
    assert reuse(check(start("-fa", reader), bare, PROMPT)) in [(0, 0), (199, 199)]


def test_flags_that_leave_the_state_alone_hit(start, bare):
    store(start(), PROMPT)
    other = start("-c", 1024, "-t", 2, "-b", 128, "--temp", 0.3, "--alias", "other", "--metrics")
    assert reuse(check(other, bare, PROMPT)) == (199, 199)


def test_a_lora_its_scale_and_its_content_each_miss(site, start, start_bare, lora):
    store(start(), PROMPT)
    for flags in (("--lora", lora), ("--lora-scaled", f"{lora}:0.5")):
        bare = start_bare(*flags)
        assert reuse(check(start(*flags), bare, PROMPT)) == (0, 0)
        assert reuse(check(start(*flags), bare, PROMPT)) == (199, 199)
    overwrite(lora, models.write_lora(site.directory / "other.gguf", seed=1))
    assert reuse(check(start("--lora", lora), start_bare("--lora", lora), PROMPT)) == (0, 0)


def test_a_lora_for_one_request_neither_takes_nor_leaves_state(start, start_bare, lora):
    proxy, bare = start("--lora", lora), start_bare("--lora", lora)
    usual = store(proxy, PROMPT)
    longer, own = PROMPT + tokens(1, 50), [{"id": 0, "scale": 0.1}]
    reply = store(proxy, longer, lora=own)
    assert "X-Statecache-Bypass" in reply.headers
    assert distance(reply, complete(start_bare("--lora", lora), longer, lora=own)) < TOLERANCE
    assert distance(usual, complete(start_bare("--lora", lora), PROMPT, lora=own)) > TOLERANCE
    assert check(start("--lora", lora), bare, longer).restored == 200
    assert reuse(check(proxy, bare, longer)) == (249, 249)


def test_a_scale_that_is_changed_while_serving_never_mixes_state(start, start_bare, lora):
    proxy = start("--lora", lora)
    store(proxy, PROMPT)
    changed = proxy.call("/lora-adapters", [{"id": 0, "scale": 0.1}]).status == 200
    longer = PROMPT + tokens(1, 50)
    check(proxy, start_bare("--lora-scaled", f"{lora}:{0.1 if changed else 1}"), longer)
    check(start("--lora", lora), start_bare("--lora", lora), longer)


def test_namespaces_are_apart(start):
    store(start(own=("--namespace", "a")), PROMPT)
    assert reuse(store(start(own=("--namespace", "b")), PROMPT)) == (0, 0)
    assert reuse(store(start(own=("--namespace", "a")), PROMPT)) == (199, 199)


def test_salts_are_apart_in_the_slot_too(start):
    proxy = start()
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}):
        assert reuse(store(proxy, PROMPT, **salt)) == (0, 0)
    assert reuse(store(proxy, PROMPT, cache_salt="a")) == (199, 199)


@pytest.mark.parametrize("first", [{}, {"id_slot": 0}], ids=["cached", "bypassed"])
def test_a_bypassed_request_reuses_no_salted_state(start, first):
    proxy = start()
    assert complete(proxy, PROMPT, id_slot=0).cache_n == 0
    assert complete(proxy, PROMPT, id_slot=0).cache_n == 199
    assert store(proxy, PROMPT, cache_salt="a", **first).cache_n == 0
    assert complete(proxy, PROMPT, id_slot=0).cache_n == 0


def test_salts_are_apart_on_a_replica_that_runs_uncached(join, start_bare):
    proxy = join(start_bare())
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}):
        assert complete(proxy, PROMPT, **salt).cache_n == 0


def test_bytes_after_a_nul_dont_free_a_request_from_its_slot(start):
    """Without id_slot, the server would pick the slot that has the other salt's state."""
    proxy = start("-np", 2)
    store(proxy, PROMPT, cache_salt="a")
    body = json.dumps(request(PROMPT, cache_salt="b")).encode() + b"\0}"
    assert reuse(proxy.ok("/completion", body)) == (0, 0)
