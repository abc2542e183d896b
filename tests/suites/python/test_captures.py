import numpy as np
from support import DENSE, HYBRID, fails, frozen, invalid, restore, rows, run_script

import statecache as sc

REQUEST = sc.CaptureRequestShape(1, 8, 4)


def test_only_committed_tokens_are_stored(client):
    queue, keys = sc.CaptureQueue(client), rows(11)
    with queue.open(DENSE, REQUEST) as capture:
        scratch = keys[:, :, :8].copy()
        capture.step(8, {"k": scratch})
        scratch[...] = 0
        with invalid("'k'"):
            capture.step(9, {"k": keys[:, :1, 8:9]})
        for tokens in (9, 10, 11):
            capture.step(tokens, {"k": keys[:, :, tokens - 1 : tokens]})
        assert capture.commit(range(10))
    with invalid("closed"):
        capture.commit(range(10))
    assert queue.drain()
    assert queue.stats() == sc.CaptureStats(1, 0, 1, 0, 0, 0, 0, "")
    assert np.array_equal(restore(client, range(11)), keys[:, :, :10])


def test_a_capture_goes_on_from_a_hit(client):
    state = np.arange(4, dtype=np.float32)
    client.put(HYBRID, range(5), {"k": rows(5), "s": state})
    queue = sc.CaptureQueue(client)
    with queue.open(HYBRID, REQUEST, stored_tokens=5) as capture:
        capture.step(8, {"k": rows(3), "s": state + 1})
        capture.commit(range(8))
    assert queue.drain()
    assert np.array_equal(restore(client, range(9), HYBRID, "s"), state + 1)


def test_refusal_and_a_full_queue(daemon):
    queue = sc.CaptureQueue(daemon.client(), max_puts=1)
    with fails("refused"):
        queue.open(DENSE, sc.CaptureRequestShape(1, 8_000_000, 1))
    captures = [queue.open(DENSE, REQUEST) for _ in range(2)]
    with frozen(daemon):
        for capture in captures:
            capture.step(8, {"k": rows(8)})
        assert [capture.commit([index] * 8) for index, capture in enumerate(captures)] == [True, False]
        assert not queue.drain(0.05)
    assert queue.drain()
    stats = queue.stats()
    assert (stats.refused, stats.stored_puts, stats.dropped_puts) == (1, 1, 1)


# Leaves a put queued behind a frozen daemon, with no Python object for its queue.
LEAVE_A_PUT = """
capture = sc.CaptureQueue(sc.Client(sys.argv[1])).open(DENSE, sc.CaptureRequestShape(1, 8, 1))
daemon = psutil.Process(int(sys.argv[2]))
daemon.suspend()
wait_for(lambda: daemon.status() == psutil.STATUS_STOPPED)
capture.step(8, {"k": rows(8)})
capture.commit(range(8))
del capture
sc.CaptureQueue(sc.Client(sys.argv[1]))
"""


def test_exit_waits_for_a_queue_that_is_gone(daemon):
    resume = (
        "import threading; timer = threading.Timer(0.5, daemon.resume); timer.daemon = True; timer.start()"
    )
    result = run_script(LEAVE_A_PUT + resume, daemon.address, daemon.pid)
    assert (result.returncode, result.stderr) == (0, "")
    assert np.array_equal(restore(daemon.client(), range(8)), rows(8))


def test_exit_reports_the_puts_that_it_loses(daemon):
    result = run_script(LEAVE_A_PUT + "sc._capture.FINAL_DRAIN_SECONDS = 0.1", daemon.address, daemon.pid)
    assert result.returncode == 0
    assert "1 queued puts weren't stored" in result.stderr


def test_a_daemon_drains_its_queues_before_it_stops(daemon):
    with sc.CaptureQueue(daemon.client()).open(DENSE, sc.CaptureRequestShape(1, 100_000, 1)) as capture:
        capture.step(100_000, {"k": rows(100_000)})
        capture.commit(np.arange(100_000))
    daemon.stop()
    assert daemon.start().client().probe(DENSE, np.arange(100_000)).tokens == 100_000
