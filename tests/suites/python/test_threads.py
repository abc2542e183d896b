import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DENSE, frozen, in_child, invalid, restore, rows, run_script

import statecache as sc

REQUEST = sc.CaptureRequestShape(1, 8, 1)


@pytest.mark.parametrize(
    "name", ["lookup", "probe", "attach", "admit", "put", "begin", "commit", "read", "open", "admin"]
)
def test_a_waiting_call_releases_the_gil(daemon, name):
    client = daemon.client(lookup_timeout=20, transfer_timeout=20)
    client.put(DENSE, range(8), {"k": rows(8)})
    hit, put = client.lookup(DENSE, range(8)), client.begin_put(DENSE, [9])
    put.write({"k": rows(1)})
    call = {
        "lookup": lambda: client.lookup(DENSE, [1]),
        "probe": lambda: client.probe(DENSE, [1]),
        "attach": lambda: client.attach(hit.lease_id, DENSE),
        "admit": lambda: client.admit(DENSE, REQUEST),
        "put": lambda: client.put(DENSE, [5], {"k": rows(1)}),
        "begin": lambda: client.begin_put(DENSE, [5]),
        "commit": put.commit,
        "read": lambda: hit.read({"k": rows(8)}),
        "open": lambda: sc.CaptureQueue(client).open(DENSE, REQUEST),
        "admin": sc.Admin(daemon.admin_socket, timeout=20).status,
    }[name]
    with frozen(daemon) as process:
        # Only Python code in another thread can wake the daemon. With the GIL held, the call times out.
        threading.Timer(0.1, process.resume).start()
        call()


def test_threads_share_a_client(client):
    def work(seed):
        client.put(DENSE, [seed] * 300, {"k": rows(300, seed)})
        return np.array_equal(restore(client, [seed] * 300), rows(300, seed))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(64)))


def race(*calls):
    barrier = threading.Barrier(len(calls))

    def run(call):
        barrier.wait()
        with contextlib.suppress(sc.Error):
            call()

    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(run, calls))


@pytest.mark.parametrize("seed", range(10))
def test_racing_calls_on_one_object_give_errors_or_right_bytes(client, seed):
    keys, prompt = rows(4000, seed), sc.Prompt(range(4000))
    put = client.begin_put(DENSE, prompt)
    race(*[lambda: put.write({"k": keys})] * 2, put.commit, put.close)
    queue = sc.CaptureQueue(client)
    capture = queue.open(DENSE, sc.CaptureRequestShape(1, 4000, 1))
    race(*[lambda: capture.step(4000, {"k": keys})] * 2, lambda: capture.commit(prompt), capture.close)
    assert queue.drain()
    client.put(DENSE, prompt, {"k": keys})
    hit = client.lookup(DENSE, prompt)

    def read():
        buffer = np.zeros_like(keys)
        hit.read({"k": buffer})
        assert np.array_equal(buffer, keys)

    race(read, read, hit.release, hit.release)


def test_a_forked_child_has_its_own_connections(daemon):
    client = daemon.client()
    client.put(DENSE, range(8), {"k": rows(8)})
    queue = sc.CaptureQueue(client)
    hit, put, capture = (
        client.lookup(DENSE, range(8)),
        client.begin_put(DENSE, [9]),
        queue.open(DENSE, REQUEST),
    )

    def child():
        hit.read({"k": rows(8)})
        for call in (put.commit, lambda: capture.commit(range(8))):
            with invalid("parent"):
                call()
        for end in (hit.release, put.close, capture.close, daemon.stop):
            end()
        with queue.open(DENSE, REQUEST) as own:
            own.step(8, {"k": rows(8, 1)})
            own.commit([7] * 8)
        assert queue.drain()

    in_child(child)
    hit.read({"k": rows(8)})
    put.write({"k": rows(1)})
    put.commit()
    assert np.array_equal(restore(client, [7] * 8), rows(8, 1))


def test_forks_while_threads_work(client):
    client.put(DENSE, range(300), {"k": rows(300)})
    done = threading.Event()

    def check():
        assert np.array_equal(restore(client, range(300)), rows(300))

    def work():
        while not done.is_set():
            check()

    with ThreadPoolExecutor(2) as pool:
        workers = [pool.submit(work) for _ in range(2)]
        try:
            for _ in range(10):
                time.sleep(0.005)
                in_child(check)
        finally:
            done.set()
    for worker in workers:
        worker.result()


def test_exit_while_daemon_threads_are_in_calls(daemon):
    daemon.client().put(DENSE, range(8), {"k": rows(8)})
    script = """
        import threading
        hit = sc.Client(sys.argv[1]).lookup(DENSE, range(8))
        def work():
            while True:
                hit.read({"k": rows(8)}, on_tensor=lambda _: time.sleep(0.0001))
        for _ in range(8):
            threading.Thread(target=work, daemon=True).start()
        time.sleep(0.2)
    """
    result = run_script(script, daemon.address)
    assert (result.returncode, result.stderr) == (0, "")
