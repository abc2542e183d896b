"""What `statecache report` hears of each call, and a call's own options."""

import pytest
from engine_support import totals_after, wait_until
from models import generate, text

PROMPT = text(80, 1)


def test_each_distinct_prompt_is_reported_with_what_was_restored(daemon, cached, reused):
    model = cached("llama")
    assert reused(model, PROMPT) == [0]
    assert reused(model, PROMPT[:50] + text(40, 2), text(20, 3), num_beams=2) == [50, 50, 0, 0]
    totals = totals_after(daemon, 3)
    assert (totals["prompt_tokens"], totals["restored_tokens"], totals["engine_cached_tokens"]) == (
        190,
        50,
        0,
    )
    assert totals["untimed_tokens"] == sum(totals["lost_tokens"].values()) == 0


def test_a_failed_restore_is_a_loss(daemon, cached, reused):
    model = cached("llama")
    reused(model, PROMPT)
    for path in daemon.directory.glob("blocks/*/*"):
        path.write_bytes(b"rot")
    assert reused(model, PROMPT) == [0]
    totals = totals_after(daemon, 2)
    assert (totals["restored_tokens"], sum(totals["lost_tokens"].values())) == (0, 79)


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_a_call_can_read_without_storing(daemon, cached, reused, family):
    model = cached(family)
    reused(model, PROMPT, max_new_tokens=1)
    puts = model.statecache.stats().stored_puts
    for prompt in (PROMPT[:50] + text(30, 2), PROMPT + text(30, 2)):
        generate(model, prompt, statecache={"store": False})
    assert model.statecache.last.restored_tokens == (80,)
    assert model.statecache.drain()
    assert model.statecache.stats().stored_puts == puts


def test_a_time_to_live_and_a_cleared_salt_end_only_their_own_state(daemon, cached, reused):
    model, client = cached("llama"), daemon.client()
    for salt in ("alice", "bob"):
        with model.statecache.salted(salt):
            reused(model, PROMPT)
    generate(model, PROMPT, max_new_tokens=1, statecache={"time_to_live": 0.05})
    assert model.statecache.drain()
    wait_until(lambda: client.probe(model.statecache.manifest, PROMPT).reason == "expired")
    daemon.admin.clear(salt="alice")
    for salt, restored in (("alice", 0), ("bob", 79)):
        with model.statecache.salted(salt):
            assert reused(model, PROMPT) == [restored]


def test_a_bad_option_raises(cached):
    with pytest.raises(ValueError, match=r"statecache\.store is 'no', expected true or false"):
        generate(cached("llama"), PROMPT, statecache={"store": "no"})
