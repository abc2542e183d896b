"""A fault may cost a hit, and no more."""

import http.client
import os
import signal
from pathlib import Path

import models
import pytest
from llama_programs import eventually, program
from support import DAEMON_ALONE, assert_right, check, complete, request, reuse, store, tokens

PROMPT = tokens(0)


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("when", ["before the proxy starts", "later"])
def test_requests_pass_while_the_daemon_is_down_and_hit_when_it_is_back(
    site, daemon, start, bare, when, repeat_hit
):
    proxy = start(*DAEMON_ALONE)
    store(proxy, PROMPT)
    daemon.kill()
    if when != "later":
        proxy = start(*DAEMON_ALONE)
    for seed in (1, 0, 2):
        reply = complete(proxy, tokens(seed))
        assert int(reply.headers.get("X-Statecache-Restored", 0)) == 0
        assert_right(reply, bare, tokens(seed))
    site.daemon()

    def restores():
        complete(proxy, tokens(3))
        return complete(proxy, PROMPT).restored == repeat_hit

    eventually(restores, "a hit")


def test_a_daemon_that_hangs_holds_no_request(daemon, start, bare):
    proxy = start(own=("--timeout", "200ms"))
    daemon.child.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.child.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)  # till then it answers
    try:
        assert_right(complete(proxy, PROMPT), bare, PROMPT)
        assert not proxy.status()["daemon_up"]
    finally:
        daemon.child.send_signal(signal.SIGCONT)
    eventually(lambda: proxy.status()["daemon_up"], "the daemon's return, without a request")


def test_damaged_state_is_a_miss(site, daemon, start, bare):
    prompt = tokens(0, 1000)
    store(start(), prompt)
    daemon.stop()
    largest = max(
        (path for path in (site.directory / "store").rglob("*") if path.is_file()), key=os.path.getsize
    )
    with largest.open("r+b") as file:
        file.seek(largest.stat().st_size // 2)
        file.write(bytes(4096))
    site.daemon()
    reply = complete(start(), prompt)
    assert reply.restored < 999
    assert_right(reply, bare, prompt)


def test_the_others_carry_on_when_a_replica_dies_and_it_comes_back(start, bare):
    proxy = start(replicas=2)
    holder = int(store(proxy, PROMPT).headers["X-Statecache-Replica"])
    pid = proxy.pid_of(holder)
    os.kill(pid, signal.SIGKILL)
    reply = complete(proxy, PROMPT)
    assert reuse(reply) == (199, 199)
    assert_right(reply, bare, PROMPT)
    proxy.until_logged(f"replica {holder} is down")
    proxy.until(lambda: proxy.pid_of(holder) != pid and proxy.is_ready(), "the restart")
    served = {complete(proxy, tokens(seed)).headers["X-Statecache-Replica"] for seed in range(1, 5)}
    assert served == {"0", "1"}


def test_a_reply_in_progress_fails_when_its_replica_dies(start):
    proxy = start("-c", 131072)
    endless = {"prompt": PROMPT, "n_predict": 100_000, "ignore_eos": True, "stream": True}
    with proxy.send("/completion", endless) as connection:
        response = connection.getresponse()
        response.readline()
        os.kill(proxy.pid_of(0), signal.SIGKILL)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    eventually(lambda: proxy.call("/completion", request(PROMPT)).status == 200, "the restart")


def test_weights_that_were_swapped_before_a_restart_miss(site, start, start_bare):
    path = models.write(site.directory / "model.gguf", "dense")
    proxy = start(model=path)
    store(proxy, PROMPT)
    models.write(path, "dense", seed=1)
    pid = proxy.pid_of(0)
    os.kill(pid, signal.SIGKILL)
    proxy.until(lambda: proxy.pid_of(0) != pid and proxy.is_ready(), "the restart")
    assert reuse(check(proxy, start_bare(model=path), PROMPT)) == (0, 0)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL], ids=lambda n: n.name)
def test_servers_end_with_the_proxy(start, slot_dir, ending):
    proxy = start(replicas=2, own=("--slot-dir", slot_dir))
    pids = [proxy.pid_of(0), proxy.pid_of(1)]
    proxy.child.send_signal(ending)
    assert proxy.child.wait(30) == (-ending if ending == signal.SIGKILL else 0)
    eventually(lambda: all(map(has_ended, pids)), "the servers to end")


def test_it_answers_503_until_a_replica_is_ready(join, start_upstream):
    upstream = start_upstream()
    upstream.child.send_signal(signal.SIGSTOP)
    try:
        proxy = join(upstream, ready=False)
        for path, body in [("/health", None), ("/completion", request(PROMPT))]:
            reply = proxy.call(path, body)
            assert (reply.status, reply.json["error"]["code"]) == (503, 503)
    finally:
        upstream.child.send_signal(signal.SIGCONT)
    proxy.until(proxy.is_healthy, "the replica")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ((), "--upstream"),
        (("--replicas", 0, "--", "llama-server", "-m", "MODEL"), "--replicas"),
        (("--replicas", 1), "llama-server"),
        (("--replicas", 1, "--", "no-such-server", "-m", "MODEL"), "no-such-server"),
        (("--cache-type-k", "q9", "--replicas", 1, "--", "llama-server", "-m", "MODEL"), "q9"),
        (("--upstream", "http://127.0.0.1:1"), "--slot-dir"),
        (("--upstream", "ftp://127.0.0.1:1", "--slot-dir", "SLOTS"), "http://HOST:PORT"),
    ],
    ids=str,
)
def test_bad_usage_is_named(site, model, slot_dir, flags, named):
    flags = [{"MODEL": model, "SLOTS": slot_dir}.get(flag, flag) for flag in flags]
    result = site.run(program("statecache-llama"), "--listen", "127.0.0.1:0", *flags)
    assert result.returncode == 2
    assert named in result.stderr


def test_a_server_that_cannot_start_ends_the_proxy(site):
    missing = site.directory / "missing.gguf"
    flags = ("--listen", "127.0.0.1:0", "--replicas", 1, "--", "llama-server", "-m", missing)
    result = site.run(program("statecache-llama"), *flags)
    assert result.returncode == 3
    assert str(missing) in result.stderr


def test_it_listens_on_loopback_by_default(site):
    assert "127.0.0.1:8080" in site.run(program("statecache-llama"), "--help").stdout
