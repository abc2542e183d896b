"""A request's kv_hints, through the connector and through the tier."""

import pytest
from engine_support import flood, text
from local import Local, Offloading
from models import write_model
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

import statecache


def hints(kind, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "message", [KvHintAction("action", kind, "1.0", payload)])}


@pytest.mark.parametrize("start", [Local.connected, Offloading], ids=["connector", "tier"])
def test_a_retained_prompt_outlasts_others_until_it_is_released(tmp_path, start):
    model = write_model(tmp_path / "model", "llama", {"num_hidden_layers": 2})
    new, known, other = prompts = [text(200, seed) for seed in range(3)]
    with (
        statecache.Daemon(tmp_path / "store", capacity="32MiB", eviction="lru") as daemon,
        start(daemon, model) as engine,
    ):
        engine.fresh(new, **hints("cpu.retain", lease_id="agent", ttl_s=600))
        # The second time, the engine has all of it in its own cache.
        engine.fresh(known)
        engine.ask(known)
        engine.ask(known, **hints("storage.retain", lease_id="agent"))
        engine.fresh(other, **hints("storage.prefetch"))
        engine.fresh(other, **hints("storage.retain", lease_id="agent", ttl_s=float("nan")))
        engine.fresh(text(9, 4), **hints("storage.release", lease_id="agent"), cache_salt="another user")
        flood(daemon, 64)
        assert [engine.fresh(prompt).cached for prompt in prompts] == [192, 192, 0]
        engine.fresh(text(9, 4), **hints("cpu.release", lease_id="agent"))
        flood(daemon, 64)
        assert [engine.fresh(prompt).cached for prompt in prompts] == [0, 0, 0]
