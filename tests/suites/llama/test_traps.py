"""What aborts llama-server, or makes it give wrong output in silence. test_identity.py has more."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
from support import (
    DAEMON_ALONE,
    SMALL,
    assert_right,
    chat,
    check,
    complete,
    message,
    request,
    reuse,
    store,
    text,
    tokens,
)

PROMPT = tokens(0)
every_family = pytest.mark.parametrize("family", models.FAMILIES)


@every_family
def test_a_prompt_identical_to_stored_or_held_tokens_aborts_nothing(start, bare):
    a, b = start(), start()
    held = PROMPT + store(a, PROMPT, n_predict=20).json["tokens"][:-1]
    for proxy in (a, b):
        for prompt in (held, held, held[:-1], PROMPT, PROMPT, PROMPT[:-1], PROMPT[:1], PROMPT[:1]):
            reply = check(proxy, bare, prompt)
            assert max(reuse(reply)) < len(prompt)
        assert "is down" not in proxy.log


@pytest.mark.parametrize("family", ["recurrent", "hybrid"])
def test_a_repeated_prompt_aborts_nothing_on_any_endpoint(start, bare):
    proxy = start()
    store(proxy, PROMPT)
    assert_right(complete(proxy, PROMPT, id_slot=0), bare, PROMPT)
    for path in ("/v1/messages", "/v1/messages", "/v1/%6dessages"):
        proxy.ok(path, message("a"))
    for _ in range(2):
        proxy.ok("/v1/responses", {"input": "a", "max_output_tokens": 1})
        complete(proxy, [PROMPT, tokens(1)])
        complete(proxy, PROMPT, n=2)
        complete(proxy, [PROMPT, PROMPT], cache_salt="a")
    assert "is down" not in proxy.log


@pytest.mark.parametrize("family", ["hybrid"])
def test_simultaneous_identical_messages_abort_nothing(start):
    proxy = start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: proxy.ok("/v1/messages", message(text(0, 600))), range(8)))
    assert "is down" not in proxy.log


@pytest.mark.parametrize(
    ("family", "flags"),
    [("dense", ()), ("dense", ("-ctk", "q8_0", "-ctv", "q4_1", "-fa", "on")), ("recurrent", ())],
)
def test_state_with_nan_is_not_stored(site, start, family, flags):
    path = models.write(site.directory / "faulty.gguf", family)
    models.set_embedding(path, PROMPT[0], float("nan"))
    proxy = start(*flags, model=path)
    proxy.call("/completion", request(PROMPT, n_probs=0))
    assert proxy.settle()["stored_puts"] == 0
    assert "NaN" in proxy.log


@pytest.mark.parametrize("family", ["window", "recurrent", "hybrid"])
@pytest.mark.parametrize("is_upstream", [False, True], ids=["started", "upstream"])
def test_context_checkpoints_never_mix_conversations(site, start, join, model, slot_dir, bare, is_upstream):
    """On older builds they outlast a restore. Each prompt here parts from its slot's inside the last one."""
    flags = ("-m", model, *SMALL, *DAEMON_ALONE, "--slot-save-path", slot_dir)
    proxy = join(site.server(*flags)) if is_upstream else start("-np", 1)
    for length in (700, 720, 690, 730):
        for seed, tail in ((0, 2), (0, 3), (1, 2), (1, 3)):
            check(proxy, bare, tokens(seed, length) + tokens(tail, 10))
    check(proxy, bare, tokens(0, 730) + tokens(3, 10) + tokens(4, 1))
    check(proxy, bare, tokens(0, 730) + tokens(3, 8) + tokens(4, 1))
    assert proxy.status()["ram_restores"] > 0


def test_the_servers_ram_cache_is_off_whatever_the_environment_says(start):
    proxy = start(LLAMA_ARG_CACHE_RAM="100")
    for salt in "ab":
        assert [complete(proxy, tokens(seed), cache_salt=salt).cache_n for seed in range(6)] == [0] * 6


@pytest.mark.parametrize("family", ["window"])
@pytest.mark.parametrize("shared", [100, 860, 890])
@pytest.mark.parametrize("flags", [("-ub", 64), ("--swa-full",)], ids=str)
def test_a_window_is_never_cut_short(start, bare, shared, flags):
    """Neither a restored slot nor the store has the whole window of an earlier token."""
    document, writer = tokens(0, 900), start(*flags)
    store(writer, document)
    store(writer, tokens(2))
    proxy = start(*flags)
    assert store(proxy, document).restored >= 896
    for asked in (writer, proxy, start(*flags)):
        check(asked, bare, document[:shared] + tokens(1, 3))


@pytest.mark.parametrize("family", ["window"])
def test_a_restored_window_is_not_cut_by_one_token_or_by_a_config_file(site, start, bare):
    """In a config.ini, any value turns the option on."""
    (site.directory / "llama.cpp").mkdir()
    (site.directory / "llama.cpp" / "config.ini").write_text("swa-full = false\n")
    store(start(), PROMPT)
    for shorter in (PROMPT, PROMPT[:180]):
        proxy = start()
        assert complete(proxy, [*PROMPT, 97]).restored == 200
        assert check(proxy, bare, shorter).cache_n != len(shorter) - 1 or proxy.status()["restores"] == 2


def test_a_save_that_writes_nothing_is_counted_and_stores_nothing(join, start_upstream, slot_dir, bare):
    proxy = join(start_upstream())
    away = slot_dir.rename(slot_dir.with_name("away"))
    assert_right(complete(proxy, PROMPT), bare, PROMPT)
    status = proxy.settle()
    assert (status["failed_saves"], status["stored_puts"]) == (1, 0)
    away.rename(slot_dir)
    complete(proxy, tokens(1))
    assert proxy.settle()["stored_puts"] == 1


@pytest.mark.parametrize("ram_mib", [0, 10])
def test_a_restore_whose_file_cannot_be_had_is_a_miss(join, start_upstream, slot_dir, bare, ram_mib):
    proxy = join(start_upstream(), own=("--cache-ram", ram_mib))
    store(proxy, PROMPT)
    store(proxy, tokens(1))
    slot_dir.rename(slot_dir.with_name("away"))
    reply = complete(proxy, PROMPT)
    assert reuse(reply) == (0, 0)
    assert_right(reply, bare, PROMPT)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_save_that_catches_another_request_is_keyed_by_its_own_tokens(join, start_upstream, bare):
    """A client that goes around the proxy slips in between replies and their saves."""
    upstream, done = start_upstream(), threading.Event()
    proxy, foreign = join(upstream), tokens(100)

    def intrude():
        while not done.is_set():
            complete(upstream, foreign, cache_prompt=False)

    intruder = threading.Thread(target=intrude)
    intruder.start()
    try:
        replies = [complete(proxy, tokens(seed)) for seed in range(10)]
        proxy.settle()
    finally:
        done.set()
        intruder.join()
    fresh = join(start_upstream())
    for seed, reply in enumerate(replies):
        assert_right(reply, bare, tokens(seed))
        check(fresh, bare, tokens(seed) + tokens(50, 5))
    check(fresh, bare, foreign)


@every_family
def test_what_the_store_has_is_not_stored_again(start, family):
    store(start(), PROMPT)
    proxy = start()
    for _ in range(3):
        store(proxy, PROMPT)
    assert proxy.status()["stored_puts"] == 0
    assert family != "dense" or proxy.status()["saves"] == 0


def test_a_few_shared_tokens_are_not_worth_a_restore(start):
    store(start(), PROMPT)
    assert complete(start(), PROMPT[:15] + tokens(1)).restored == 0


def test_a_few_new_tokens_are_not_worth_a_save(start):
    proxy, document = start(), tokens(0, 1000)
    store(proxy, document)
    store(proxy, document + tokens(1, 5))
    assert (proxy.status()["saves"], proxy.status()["skipped_saves"]) == (1, 1)
    store(proxy, document + tokens(1, 100))
    assert proxy.status()["saves"] == 2


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_requests_that_choose_their_own_slot_disturb_nothing(start, bare):
    """An id that is out of range wraps."""
    proxy = start("-np", 2, "--cache-ram", 0)
    foreign = [
        ("/v1/messages", message(text(5), max_tokens=4)),
        *(("/v1/chat/completions", chat("a", "b", id_slot=n)) for n in (1, 6)),
        ("/completion", request([tokens(6), tokens(7), tokens(8)])),
        ("/completion", request(tokens(9), n=2)),
    ]
    histories = [tokens(0), tokens(1)]
    for history in histories:
        store(proxy, history)
    for path, body in foreign:
        proxy.ok(path, body)
        for history in histories:
            known = len(history)
            history += tokens(2, 20)
            reply = check(proxy, bare, history)
            assert reply.cache_n >= known
    assert proxy.status()["restores"] >= len(foreign)


def test_the_copy_for_a_second_completion_overwrites_no_restore(start, bare):
    """The server moves the bytes with its next batch, and these completions end without one."""
    proxy, done = start("-np", 3), threading.Event()

    def ask_for_two():
        while not done.is_set():
            complete(proxy, tokens(9), n=2)

    with ThreadPoolExecutor() as pool:
        other = pool.submit(ask_for_two)
        try:
            for seed in [*range(5)] * 12:
                assert_right(complete(proxy, tokens(seed)), bare, tokens(seed))
        finally:
            done.set()
        other.result()
    assert proxy.status()["ram_restores"] > 5


@pytest.mark.parametrize("ram_mib", [0, 1])
def test_slot_files_stay_within_the_ram_cache_and_go_at_a_stop(start, slot_dir, ram_mib):
    proxy = start("--cache-ram", ram_mib, own=("--slot-dir", slot_dir))
    for seed in range(10):
        store(proxy, tokens(seed, 500))
    kept = sum(path.stat().st_size for path in slot_dir.rglob("*.slot"))
    assert ram_mib << 19 <= kept == proxy.status()["replicas"][0]["ram_cache_bytes"] <= ram_mib << 20
    assert reuse(complete(proxy, tokens(0, 500))) == (499, 499)
    proxy.stop()
    assert list(slot_dir.iterdir()) == []


def test_the_files_of_a_killed_proxy_go_when_the_next_starts(join, start_upstream, slot_dir):
    killed, living = join(start_upstream()), join(start_upstream())
    store(killed, PROMPT)
    (lost,) = slot_dir.iterdir()
    store(living, tokens(1))
    killed.kill()
    files = {*slot_dir.iterdir()}
    for path in files:
        os.utime(path, (0, 0))
    join(start_upstream())
    assert {*slot_dir.iterdir()} == files - {lost} != set()
