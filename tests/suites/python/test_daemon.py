import os
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support import DENSE, fails, has_ended, invalid, restore, rows, run_script, wait_for

import statecache as sc


def test_it_starts_again_after_a_kill(daemon):
    client, first = daemon.client(), daemon.pid
    client.put(DENSE, range(8), {"k": rows(8)})
    assert daemon.start().pid == first
    os.kill(first, signal.SIGKILL)
    assert daemon.start().pid != first
    assert np.array_equal(restore(client, range(8)), rows(8))
    second = daemon.pid
    daemon.stop()
    assert has_ended(second)
    assert not Path(daemon.address).exists()


def test_long_and_odd_paths_and_foreign_settings(tmp_path, monkeypatch):
    directory = tmp_path / ("é 'x' " * 30) / "--store"
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(directory.parent))
    monkeypatch.setenv("STATECACHE_CONFIG", str(tmp_path / "absent.toml"))
    with sc.Daemon(directory, capacity=300 << 20, log_level="debug") as daemon:
        assert daemon.admin.status()["capacity_bytes"] == 300 << 20
        assert daemon.admin.config()["settings"]["log_level"] == "debug"
        assert any(directory.iterdir())


def test_a_directory_in_use(daemon, tmp_path, monkeypatch):
    with fails("busy", f"pid {daemon.pid}"):
        sc.Daemon(daemon.directory).start()
    # Under another runtime directory, only the store's own lock is in the way.
    monkeypatch.setenv("XDG_RUNTIME_DIR", "" if os.environ.get("XDG_RUNTIME_DIR") else str(tmp_path.parent))
    with fails("busy", "in use"):
        sc.Daemon(daemon.directory).start()
    assert daemon.admin.status()["state"] == "serving"


def test_a_failed_start_shows_the_daemons_message(tmp_path):
    with fails("unavailable", "capacity.*lots"):
        sc.Daemon(tmp_path, capacity="lots").start()
    with invalid("socket"):
        sc.Daemon(tmp_path, socket="mine")


def test_it_outlives_the_thread_that_started_it(tmp_path):
    daemon = sc.Daemon(tmp_path)
    thread = threading.Thread(target=daemon.start)
    thread.start()
    thread.join()
    pid = daemon.pid
    wait_for(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
    with daemon:
        assert daemon.admin.status()["pid"] == pid


@pytest.mark.parametrize("end", ["pass", "os._exit(0)", "os.kill(os.getpid(), 9)"])
def test_it_ends_with_its_parent_but_not_with_a_child(tmp_path, end):
    script = f"""
        daemon = sc.Daemon(sys.argv[1]).start()
        if os.fork() == 0:
            sys.exit()
        os.wait()
        print(daemon.admin.status()["pid"], flush=True)
        {end}
    """
    result = run_script(script, tmp_path)
    assert result.stderr == ""
    wait_for(lambda: has_ended(int(result.stdout)))
    with sc.Daemon(tmp_path):  # this also removes the sockets that a kill left
        pass


def test_admin_commands(daemon, tmp_path):
    admin, client = daemon.admin, daemon.client(name="a 'b' \\\"")
    assert all(hasattr(admin, command["name"]) for command in admin.help()["commands"])
    client.put(DENSE, range(8), {"k": rows(8)})
    prefix = client.probe(DENSE, range(8)).prefix_id
    assert admin.stats()["tokens"] == 8
    assert admin.manifests(DENSE, namespace="default")["manifests"][0]["id"] == DENSE.id
    assert admin.list(pinned=True)["prefixes"] == []
    assert admin.pin(prefix, max_tokens=8, duration=3600)["tokens"] == 8
    assert admin.list(manifest=DENSE, pinned=True, limit=1)["prefixes"][0]["id"] == prefix
    assert admin.unpin(prefix)["removed_pins"] == 1
    assert admin.clients()["clients"][0]["puts"] == 1
    assert admin.verify()["damaged_files"] == 0
    admin.flush()
    assert admin.snapshot(tmp_path / "my copy")["tokens"] == 8
    admin.set("capacity", 200 << 20)
    assert admin.status()["capacity_bytes"] == 200 << 20
    assert admin.reload()["ok"]
    assert admin.drain()["draining"]
    assert not admin.resume()["draining"]
    assert admin.evict(writer="a 'b' \\\"")["removed_files"] > 0
    assert admin.clear(all=True)["removed_files"] == 0
    admin.shutdown()
    wait_for(lambda: has_ended(daemon.pid))
    with fails("unavailable"):
        admin.status()


@pytest.mark.parametrize("text", ["x\nclear --all", "x --all", "x' --all '", "--all", "--writer=me", ""])
def test_admin_arguments_stay_text(daemon, text):
    daemon.client(name="me").put(DENSE, range(8), {"k": rows(8)})
    for call in (
        lambda: daemon.admin.evict(text),
        lambda: daemon.admin.clear(manifest=text),
        daemon.admin.clear,
    ):
        with invalid():
            call()
    assert daemon.admin.stats()["tokens"] == 8
