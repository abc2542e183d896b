"""A fault is a miss that leaves nothing held, and a bad config is refused."""

import os
import signal

import pytest
from engine_support import stalled, wait_until
from process import noise


def test_a_damaged_block_ends_the_hit_and_is_stored_again(lmcache, daemon, mode):
    chunks = noise()
    lmcache.open(mode, daemon)
    lmcache.save(chunks)
    daemon.admin.flush()
    (block,) = (path for path in daemon.directory.glob("blocks/*/*") if chunks[2][:64] in path.read_bytes())
    block.chmod(0o600)
    block.write_bytes(block.read_bytes().replace(chunks[2][:64], bytes(64)))
    assert lmcache.retrieve(chunks) == chunks[:2]
    lmcache.settle()
    wait_until(lambda: daemon.admin.stats()["leases"] == 0, 5)
    assert daemon.admin.stats()["damaged_files"] == 1
    lmcache.store(chunks)
    wait_until(lambda: daemon.admin.stats()["blocks"] == len(chunks))
    assert lmcache.retrieve(chunks) == chunks


def test_a_killed_daemon_is_a_miss_until_it_is_back(lmcache, daemon, mode):
    chunks = noise()
    lmcache.open(mode, daemon)
    lmcache.save(chunks)
    daemon.admin.flush()
    os.kill(daemon.pid, signal.SIGKILL)
    assert lmcache.retrieve(chunks) == []
    lmcache.open(mode, daemon)
    lmcache.store(chunks, salt="lost")
    lmcache.settle()
    assert lmcache.retrieve(chunks) == []
    daemon.start()
    assert lmcache.retrieve(chunks) == chunks


def test_a_stalled_daemon_is_a_miss(lmcache, daemon, mode):
    chunks = noise()
    lmcache.open(mode, daemon, lookup_timeout=0.5, transfer_timeout=2)
    lmcache.save(chunks)
    with stalled(daemon):
        assert lmcache.retrieve(chunks) == []
        lmcache.store(chunks, salt="lost")
        lmcache.settle()


def test_a_cancelled_get_frees_its_buffers_only_after_the_read(lmcache, daemon):
    lmcache.open("InProcess", daemon)
    lmcache.save(noise())
    lmcache.settle()
    assert lmcache.cancel_a_get(noise()) == len(noise())
    wait_until(lambda: daemon.admin.stats()["leases"] == 0, 5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adress": "x"}, "has 'adress', expected address"),
        ({"storage": {"cache_type_k": "q8_0"}}, "storage needs attention_models"),
        ({"storage": {"cache_type_k": "q9"}, "attention_models": ["model"]}, "cache_type_k.*q9"),
        ({"attention_models": "model"}, "attention_models.*a list of model names"),
        ({"weights": ""}, "weights"),
        ({"weights": None}, "knows a model only by its name, so set weights"),
        ({"requests_without": None}, "can't tell apart requests with a LoRA adapter or media"),
        ({"requests_without": ["lora", "cache_salt"]}, "can't tell apart requests with media"),
        ({"requests_without": ["loras"]}, "requests_without.*a list of lora"),
        ({"lookup_timeout": "soon"}, "lookup_timeout"),
    ],
)
def test_a_bad_option_is_refused(lmcache, daemon, options, message):
    with pytest.raises(RuntimeError, match=f"InvalidArgumentError: .*{message}"):
        lmcache.open("Server", daemon, **options)
    lmcache.open("InProcess", daemon, **options)
    with pytest.raises(RuntimeError, match=f"IrrecoverableException: .*{message}"):
        lmcache.connect()


def test_only_the_servers_keys_hold_a_salt(lmcache, daemon):
    lmcache.open("Server", daemon, requests_without=["lora", "media_uuid"])
    lmcache.open("InProcess", daemon, requests_without=["lora", "media_uuid"])
    with pytest.raises(RuntimeError, match="can't tell apart requests with a cache_salt"):
        lmcache.connect()


def test_an_engine_with_lora_is_refused_whatever_the_options_say(lmcache, daemon):
    lmcache.open("InProcess", daemon)
    with pytest.raises(
        RuntimeError, match="IrrecoverableException: statecache: vLLM runs with --enable-lora"
    ):
        lmcache.connect_under_vllm_with_lora()


@pytest.mark.parametrize(
    ("setting", "value"),
    [("use_layerwise", True), ("remote_serde", "cachegen"), ("pre_caching_hash_algorithm", "builtin")],
)
def test_an_unsupported_setting_is_refused(lmcache, daemon, setting, value):
    lmcache.open("InProcess", daemon, settings={setting: value})
    with pytest.raises(RuntimeError, match=f"IrrecoverableException: statecache: {setting}"):
        lmcache.connect()
