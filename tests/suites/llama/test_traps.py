"""What aborts llama-server, or makes it give wrong output in silence. test_identity.py has more."""

import threading
from concurrent.futures import ThreadPoolExecutor

import models
import pytest
from support import SMALL, assert_right, chat, check, complete, message, request, reuse, store, text, tokens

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
def test_a_bypassed_prompt_identical_to_the_held_tokens_aborts_nothing(start, bare):
    proxy = start()
    store(proxy, PROMPT)
    assert_right(complete(proxy, PROMPT, id_slot=0), bare, PROMPT)
    for path in ("/v1/messages", "/v1/messages", "/v1/%6dessages"):
        proxy.ok(path, message("a"))
    assert "is down" not in proxy.log


@pytest.mark.parametrize("family", ["hybrid"])
def test_simultaneous_identical_messages_abort_nothing(start):
    proxy = start()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: proxy.ok("/v1/messages", message(text(0, 600))), range(8)))
    assert "is down" not in proxy.log


@pytest.mark.parametrize("family", ["hybrid"])
def test_a_repeated_prompt_aborts_no_replica_that_runs_uncached(join, start_bare):
    proxy = join(start_bare())
    for path, body in [("/completion", request(PROMPT)), ("/v1/messages", message("a"))]:
        for _ in range(2):
            proxy.ok(path, body)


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
def test_context_checkpoints_of_an_upstream_never_mix_conversations(
    site, join, model, slot_dir, bare, family
):
    proxy = join(site.server("-m", model, *SMALL, "-np", 1, "--cache-ram", 0, "--slot-save-path", slot_dir))
    if family != "window":
        assert "--ctx-checkpoints" in proxy.until_logged("replica 0 runs uncached: .*")[0]
        assert not proxy.status()["replicas"][0]["cached"]
    for length in (700, 720, 690, 730):
        for seed in (0, 1):
            check(proxy, bare, tokens(seed, length) + tokens(2, 10))


@pytest.mark.parametrize("family", ["hybrid"])
def test_context_checkpoints_are_off_whatever_the_environment_says(start, bare):
    variables = {"LLAMA_ARG_CTX_CHECKPOINTS": "8", "LLAMA_ARG_CACHE_RAM": "100"}
    store(start(**variables), PROMPT)
    assert reuse(check(start(**variables), bare, PROMPT)) == (199, 199)


@pytest.mark.parametrize("family", ["window"])
@pytest.mark.parametrize("shared", [100, 860, 890])
def test_a_window_is_never_cut_short(start, bare, shared):
    """Neither a restored slot nor the store has the whole window of an earlier token."""
    document = tokens(0, 900)
    store(start("-ub", 64), document)
    proxy = start("-ub", 64)
    assert store(proxy, document).restored == 899
    for asked in (proxy, start("-ub", 64)):
        check(asked, bare, document[:shared] + tokens(1, 3))


def test_a_save_that_writes_nothing_is_counted_and_stores_nothing(join, start_upstream, slot_dir, bare):
    proxy = join(start_upstream())
    away = slot_dir.rename(slot_dir.with_name("away"))
    assert_right(complete(proxy, PROMPT), bare, PROMPT)
    status = proxy.settle()
    assert (status["failed_saves"], status["stored_puts"]) == (1, 0)
    away.rename(slot_dir)
    complete(proxy, tokens(1))
    assert proxy.settle()["stored_puts"] == 1


def test_a_restore_that_cannot_be_written_is_a_miss(join, start_upstream, slot_dir, bare):
    proxy = join(start_upstream())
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
    # With other families, only a save tells the proxy the exact tokens in the slot.
    assert proxy.status()["saves"] == (0 if family == "dense" else 3)


def test_a_few_new_tokens_are_not_worth_a_save(start):
    proxy, document = start(), tokens(0, 1000)
    store(proxy, document)
    store(proxy, document + tokens(1, 5))
    assert (proxy.status()["saves"], proxy.status()["skipped_saves"]) == (1, 1)
    store(proxy, document + tokens(1, 100))
    assert proxy.status()["saves"] == 2


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
def test_requests_that_choose_their_own_slot_disturb_nothing(start, bare):
    """/v1/messages ignores id_slot, and an id that is out of range wraps."""
    proxy = start("-np", 2)
    foreign = [
        ("/v1/messages", message(text(5), max_tokens=4)),
        *(("/v1/chat/completions", chat("a", "b", id_slot=n)) for n in (1, 6)),
    ]
    histories = [tokens(0), tokens(1)]
    for history in histories:
        store(proxy, history)
    for path, body in foreign:
        assert "X-Statecache-Bypass" in proxy.ok(path, body).headers
        for history in histories:
            known = len(history)
            history += tokens(2, 20)
            reply = check(proxy, bare, history)
            assert reply.cache_n >= known
    assert proxy.status()["restores"] >= len(foreign)


@every_family
def test_no_slot_file_is_left_behind(start, slot_dir):
    proxy = start(own=("--slot-dir", slot_dir))
    for seed in (0, 1, 0):
        store(proxy, tokens(seed))
    assert proxy.status()["restores"] == 1
    assert [path for path in slot_dir.rglob("*") if path.is_file()] == []
    proxy.stop()
    assert list(slot_dir.iterdir()) == []
