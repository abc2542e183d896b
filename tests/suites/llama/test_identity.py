"""llama.cpp takes state from other weights or settings, and gives wrong output. The proxy must miss."""

import itertools
import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
from support import (
    DAEMON_ALONE,
    SMALL,
    TOLERANCE,
    assert_right,
    check,
    complete,
    distance,
    message,
    request,
    reuse,
    store,
    text,
    tokens,
)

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


@pytest.mark.parametrize(
    "content",
    [
        "rope-freq-base = 500\n",
        "; mine\r\n[*]\r\nLLAMA_ARG_ROPE_FREQ_BASE=500 # why not\r\n[other]\r\nrope-scale = 2\r\n",
        "[default]\noverride-kv = llama.rope.freq_base=float:500",
    ],
    ids=["plain", "sections", "override"],
)
def test_a_rope_setting_in_config_ini_misses(site, start, start_bare, content, is_current):
    """Older builds don't read the file."""
    bare, config = (
        start_bare(*(("--rope-freq-base", 500) if is_current else ())),
        site.directory / "llama.cpp" / "config.ini",
    )
    proxy = start()
    store(proxy, PROMPT)
    config.parent.mkdir()
    config.write_bytes(content.encode())
    pid = proxy.pid_of(0)
    os.kill(pid, signal.SIGKILL)
    proxy.until(lambda: proxy.pid_of(0) != pid and proxy.is_ready(), "the restart")
    assert reuse(check(proxy, bare, PROMPT)) == (0, 0)
    config.write_bytes(f"temp = 0.5\n{content}\n[unused]\nrope-scale = 2\n".encode())
    assert reuse(check(start(), bare, PROMPT)) == (199, 199)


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


@pytest.mark.parametrize("flags", [(), DAEMON_ALONE], ids=["usual", "daemon alone"])
def test_a_lora_for_one_request_has_state_of_its_own(site, start, start_bare, lora, flags):
    def assert_right_with(server, scale):
        fields = {} if scale is None else {"lora": [{"id": 0, "scale": scale}]}
        reply = store(server, PROMPT, **fields)
        assert_right(reply, bare, PROMPT, **fields)
        return reply

    proxy, bare = start("--lora", lora, *flags), start_bare("--lora", lora)
    replies = [assert_right_with(proxy, scale) for scale in (None, 0.1, 0, 0.1, 1.0, 0, None)]
    assert [reply.cache_n for reply in replies] == [0, 0, 0, 199, 199, 199, 199]
    assert distance(replies[0], replies[1]) > TOLERANCE
    assert reuse(assert_right_with(start("--lora", lora), 0.1)) == (199, 199)


def test_a_lora_that_only_requests_use_counts_by_its_content(site, start, lora):
    other = models.write_lora(site.directory / "other.gguf", seed=1)
    proxies = (start("--lora-scaled", f"{path}:0") for path in (lora, other, lora))
    assert [store(proxy, PROMPT, lora=[{"id": 0, "scale": 1}]).restored for proxy in proxies] == [0, 0, 199]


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
    assert store(proxy, PROMPT, cache_salt="a").cache_n == 199
    assert reuse(store(start(), PROMPT, cache_salt="a")) == (199, 199)


@pytest.mark.parametrize(
    "fields",
    [{"id_slot": 0}, {"n": 2}, {"prompt": [PROMPT, tokens(1)]}, {"prompt": {"prompt_string": text(0)}}],
    ids=["id_slot", "n", "prompts", "object"],
)
def test_a_request_that_picks_slots_reuses_no_other_salts_state(start, fields):
    def reused(**salt):
        replies = proxy.ok("/completion", request(PROMPT) | fields | salt).json
        return max(
            reply["timings"]["cache_n"] for reply in (replies if isinstance(replies, list) else [replies])
        )

    proxy = start()
    for prompt in (PROMPT, text(0)):
        complete(proxy, prompt, cache_salt="a")
    assert [reused(), reused(cache_salt="b"), reused(cache_salt="c")] == [0, 0, 0]
    assert complete(proxy, PROMPT, cache_salt="d").cache_n == 0


def test_a_stream_that_is_left_before_its_first_batch_ends_keeps_its_salt(start):
    """The only figures that it has told are zeros."""
    proxy, prompt = start("-np", 1, "-c", 16384, "-b", 8192), tokens(0, 12000)
    body = request(prompt, stream=True, return_progress=True, timings_per_token=True, cache_salt="a")
    with proxy.send("/completion", body) as connection:
        connection.getresponse().readline()
    assert complete(proxy, prompt[:200], cache_salt="b").cache_n == 0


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


def reused_by_message(proxy, content, **fields):
    return proxy.ok("/v1/messages", message(content, **fields)).json["usage"]["cache_read_input_tokens"]


def test_salts_are_apart_in_messages_on_a_replica_that_runs_uncached(join, start_bare):
    proxy = join(start_bare("-np", 2))
    assert [reused_by_message(proxy, text(0)) > 200 for _ in range(2)] == [False, True]
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}):
        assert reused_by_message(proxy, text(1), **salt) == 0


@pytest.mark.parametrize("can_save", [True, False], ids=["cached", "uncached"])
@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_salts_are_apart_on_an_upstream_with_a_ram_cache(join, start_upstream, start_bare, can_save, family):
    proxy = join((start_upstream if can_save else start_bare)("-np", 2, "--cache-ram", 64))
    assert reused_by_message(proxy, text(0)) == 0
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {}):
        reply = complete(proxy, PROMPT, **salt)
        assert reply.cache_n == 0
        proxy.ok("/v1/chat/completions", message(text(1), **salt))
        for seed in (2, 3):  # these move the slots' prompts to the RAM cache
            complete(proxy, tokens(seed), cache_prompt=False)
        assert reused_by_message(proxy, text(1), cache_salt="c") == 0
    assert not can_save or "start it with --cache-ram 0" in proxy.log


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_salted_messages_are_served_by_an_upstream_without_a_ram_cache(join, start_upstream):
    proxy = join(start_upstream("-np", 2))
    assert [reused_by_message(proxy, text(0), cache_salt=salt) for salt in "ab"] == [0, 0]


def test_salts_are_apart_in_simultaneous_messages(start):
    proxy = start()
    with ThreadPoolExecutor(8) as pool:
        counts = pool.map(lambda salt: reused_by_message(proxy, text(0, 600), cache_salt=salt), "abcdefgh")
    assert list(counts) == [0] * 8


@pytest.mark.parametrize("can_save", [True, False], ids=["cached", "uncached"])
def test_salted_state_from_before_the_proxy_started_is_not_reused(join, start_upstream, start_bare, can_save):
    upstream = (start_upstream if can_save else start_bare)("-np", 2)
    earlier = join(upstream)
    complete(earlier, PROMPT, id_slot=1, cache_salt="a")
    earlier.stop()
    assert complete(join(upstream), PROMPT, id_slot=1).cache_n == 0


def test_new_lora_scales_reach_every_replica_and_outlast_a_restart(start, start_bare, lora):
    proxy, bare = start("--lora", lora, replicas=2), start_bare("--lora-scaled", f"{lora}:0.1")

    def check_both_replicas(seeds):
        replies = [check(proxy, bare, tokens(seed)) for seed in seeds]
        return {reply.headers["X-Statecache-Replica"] for reply in replies} == {"0", "1"}

    seeds = itertools.count()
    proxy.ok("/lora-adapters", [{"id": 0, "scale": 0.1}])
    proxy.until(lambda: check_both_replicas(itertools.islice(seeds, 2)), "both replicas")
    os.kill(proxy.pid_of(1), signal.SIGKILL)
    proxy.until_logged("(?s)replica 1 is down.*replica 1 is ready")
    proxy.until(lambda: check_both_replicas(itertools.islice(seeds, 2)), "both replicas")


def test_lora_scales_that_the_server_refuses_reach_no_replica(start, start_bare, lora):
    proxy = start("--lora", lora, "--api-key", "right", replicas=2)
    assert proxy.call("/lora-adapters", [{"id": 0, "scale": 0.1}], key="wrong").status == 401
    for seed in range(2):
        assert_right(complete(proxy, tokens(seed), key="right"), start_bare("--lora", lora), tokens(seed))


@pytest.mark.parametrize("swap", ["link", "directory"])
@pytest.mark.parametrize("name", ["model.gguf", "lora.gguf"])
def test_a_file_that_is_swapped_for_an_older_one_after_loading_is_not_mistaken(
    site, daemon, start, start_bare, name, swap
):
    for version, seed in (("a", 0), ("b", 1)):
        (site.directory / version).mkdir()
        models.write(site.directory / version / "model.gguf", "dense", seed * (name == "model.gguf"))
        models.write_lora(site.directory / version / "lora.gguf", seed * (name == "lora.gguf"))
    current = site.directory / "current"
    if swap == "link":
        current.symlink_to("a")
        change = "ln -sfn b current"
    else:
        (site.directory / "a").rename(current)
        change = "mv current a && mv b current"
    # Keeps the socket from the proxy until the server has loaded the files and they have been swapped.
    launcher = site.directory / "launcher.sh"
    launcher.write_text(f"""
        cd {site.directory}
        [ -e swapped ] && exec llama-server "$@"
        socket=$(printf '%s\\n' "$@" | grep '[.]sock$')
        (until grep -qs 'model loaded' loading.log; do sleep 0.02; done
         {change} && touch swapped && ln -s "$PWD/loading.sock" "$socket") &
        exec llama-server "$@" --host "$PWD/loading.sock" 2>loading.log
    """)
    flags = ("--lora", current / "lora.gguf")
    first = site.proxy("--", "sh", launcher, "-m", current / "model.gguf", *flags, *SMALL)
    store(first, PROMPT)
    second = start(*flags, model=current / "model.gguf")
    check(second, start_bare(*flags, model=current / "model.gguf"), PROMPT)


def test_weights_that_are_overwritten_under_a_running_server_poison_nothing(site, start, bare):
    """The server maps its file, so it computes with the new bytes at once."""
    path = models.write(site.directory / "model.gguf", "dense")
    proxy = start(model=path)
    with path.open("r+b") as file:
        file.write(models.write(site.directory / "other.gguf", "dense", seed=1).read_bytes())
    proxy.until(lambda: proxy.call("/completion", request(PROMPT)).status == 200, "a reply")
    proxy.settle()
    check(start(), bare, PROMPT)


def test_a_touched_model_restarts_nothing(site, start):
    path = models.write(site.directory / "model.gguf", "dense")
    proxy = start(model=path)
    path.touch()
    store(proxy, PROMPT)
    assert proxy.status()["stored_puts"] == 1
    assert "is down" not in proxy.log
