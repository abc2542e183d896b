"""clear and gc."""

import concurrent.futures
import time

import pytest
from proxy import s3_error
from states import BLOCK, DENSE, HYBRID, put, put_blocks, restore, restore_blocks, text
from support import wait_for

import statecache as sc

SCOPES = [("a", DENSE), ("a", HYBRID), ("b", DENSE), ("b", HYBRID)]


def refuse(_):
    return s3_error(403, "AccessDenied")


def hits(node):
    return [restore(node.client(namespace=name), text(200), manifest) for name, manifest in SCOPES]


def fill(node):
    for name, manifest in SCOPES:
        put(node.client(namespace=name), text(200), manifest)
    node.settle()


def wait_for_a_poll(proxy):
    proxy.take()
    wait_for(lambda: sum(request.is_poll for request in proxy.requests) >= 2)


@pytest.mark.parametrize(
    ("scope", "left"),
    [
        ({"all": True}, [0, 0, 0, 0]),
        ({"namespace": "a"}, [0, 0, 200, 200]),
        ({"manifest": DENSE}, [0, 200, 0, 200]),
        ({"namespace": "b", "manifest": HYBRID}, [200, 200, 200, 0]),
    ],
    ids=["all", "namespace", "manifest", "both"],
)
def test_a_clear_reaches_the_bucket_and_every_daemon(fleet, scope, left):
    first, second, stopped = fleet.node(), fleet.node(), fleet.node()
    fill(first)
    assert hits(second) == hits(stopped) == [200] * 4
    stopped.stop()
    before = fleet.objects()
    answer = first.admin.clear(**scope)["bucket"]
    removed = [before[key] for key in before.keys() - fleet.objects().keys()]
    assert answer == {
        "reached": True,
        "removed_objects": len(removed),
        "removed_bytes": sum(removed),
        "error": None,
    }
    assert len(removed) == len(before) * left.count(0) // 4
    assert hits(first) == hits(fleet.node()) == left
    wait_for(lambda: hits(second) == left)
    stopped.start()
    wait_for(lambda: hits(stopped) == left)

    fill(second)
    assert hits(first) == hits(fleet.node()) == [200] * 4


def test_a_local_clear_leaves_the_bucket_alone(fleet):
    node = fleet.node()
    fill(node)
    objects = fleet.objects()
    assert node.admin.clear(all=True, local=True)["bucket"] is None
    assert fleet.objects() == objects
    assert hits(node) == [200] * 4
    assert node.stat("s3_fetched_objects") == 16


def test_a_clear_that_does_not_reach_the_bucket_says_so_and_is_sent_later(fleet, proxy):
    node = fleet.node(proxy)
    fill(node)
    proxy.spoil(refuse, lambda request: request.method == "PUT")
    answer = node.admin.clear(namespace="a")["bucket"]
    assert (answer["reached"], answer["removed_objects"]) == (False, 0)
    assert "AccessDenied" in answer["error"]
    status, said = node.cli("clear", "--namespace", "a")
    assert (status, "AccessDenied" in said) == (3, True)
    assert hits(fleet.node()) == [200] * 4

    node.kill()
    assert node.start().bucket["pending_clears"] >= 1
    assert hits(node) == [0, 0, 200, 200]  # though it could read them from the bucket
    put(node.client(namespace="a"), text(100, 1))
    proxy.heal()
    node.settle()
    reader = fleet.node()
    assert hits(reader) == [0, 0, 200, 200]
    assert restore(reader.client(namespace="a"), text(100, 1)) == 100


@pytest.mark.parametrize("writer_is", ["cut off", "killed", "uploading", "not polling", "new and cut off"])
def test_the_queue_of_another_daemon_brings_nothing_back(fleet, proxy, writer_is):
    if writer_is == "new and cut off":
        proxy.spoil(refuse)
    clearer = fleet.node()
    writer = fleet.node(proxy, s3_poll_interval="1h" if writer_is == "not polling" else "100ms")
    if writer_is != "new and cut off":
        put(writer.client(), text(10, 1))
        writer.settle()
        is_held = writer_is in ("uploading", "not polling")
        proxy.spoil(proxy.hold if is_held else refuse, lambda request: not is_held or request.method == "PUT")
    proxy.take()
    put(writer.client(), text(300), sync=True)
    put_blocks(writer.client(), [0], sync=True)
    if writer_is in ("uploading", "not polling"):
        wait_for(lambda: any(request.method == "PUT" for request in proxy.requests))
    if writer_is == "killed":
        writer.kill()

    assert clearer.admin.clear(all=True)["bucket"]["reached"]
    proxy.heal()
    writer.start().settle()
    for node in (clearer, fleet.node()):
        assert restore(node.client(), text(300)) == 0
        assert restore_blocks(node.client(), [0]) == [0]
    if writer_is == "uploading":  # it deletes what landed too late
        wait_for(lambda: fleet.objects() == fleet.objects("manifest"))
    assert clearer.admin.gc()["objects"] == len(fleet.objects()) == 0


def test_a_longer_put_does_not_carry_cleared_rows_back(fleet):
    clearer, writer = fleet.node(), fleet.node(s3_poll_interval="1h")
    put(writer.client(), text(200))
    writer.settle()
    assert clearer.admin.clear(all=True)["bucket"]["reached"]
    assert put(writer.client(), text(400)).reused_tokens == 200
    writer.settle()
    assert restore(fleet.node().client(), text(400)) == 0


@pytest.mark.parametrize("local", [False, True])
def test_a_fetch_in_flight_does_not_outlive_a_clear(fleet, proxy, local):
    writer, reader = fleet.node(), fleet.node(proxy)
    put(writer.client(), text(BLOCK))
    writer.settle()
    fetched = proxy.deliver_blocks_late()
    assert restore(reader.client(), text(BLOCK), timeout=0.6) == 0
    wait_for(lambda: fetched)
    reader.admin.clear(all=True, local=local)
    proxy.heal()
    reader.settle()
    reader.admin.drain()
    assert restore(reader.client(), text(BLOCK)) == 0


def test_clears_at_the_same_time_are_all_kept(fleet, proxy):
    nodes = [fleet.node(proxy) for _ in range(2)]
    fill(nodes[0])
    witness = fleet.node()
    assert hits(witness) == [200] * 4
    proxy.take()
    proxy.spoil(proxy.hold, lambda request: request.method == "PUT")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        answers = [
            pool.submit(node.admin.clear, namespace=name, manifest=manifest)
            for node, (name, manifest) in zip(nodes, SCOPES[1:3], strict=True)
        ]
        wait_for(lambda: sum(request.method == "PUT" for request in proxy.requests) == 2)
        proxy.heal()
        assert [answer.result()["bucket"]["reached"] for answer in answers] == [True] * 2
    wait_for(lambda: hits(witness) == [200, 0, 0, 200])


def test_an_old_clear_takes_nothing_from_a_new_daemon(fleet, proxy):
    assert fleet.node().admin.clear(all=True)["bucket"]["reached"]
    node = fleet.node(proxy)
    fill(node)
    node.kill()
    node.start()
    wait_for_a_poll(proxy)
    assert hits(fleet.node()) == [200] * 4


@pytest.mark.parametrize("content", [None, b"", b"nonsense"], ids=["deleted", "empty", "nonsense"])
def test_a_lost_record_of_clears_brings_nothing_back(fleet, server, proxy, content):
    node = fleet.node(proxy)
    fill(node)
    old = {key: server.get(key) for key in fleet.objects()}
    assert node.admin.clear(namespace="a")["bucket"]["reached"]
    for key, data in old.items():  # as an upload that was under way leaves them
        server.put(key, data)
    if content is None:
        server.delete(f"{fleet.prefix}/clears")
    else:
        server.put(f"{fleet.prefix}/clears", content)
    wait_for_a_poll(proxy)
    assert hits(node) == [0, 0, 200, 200]
    assert hits(fleet.node()) == [0, 0, 200, 200]


def test_gc_removes_the_oldest_and_leaves_foreign_keys(fleet, server):
    node = fleet.node()
    foreign = [f"{fleet.prefix}{rest}" for rest in ("/notes.txt", "/data/a & b+c.txt", "-other/data/x")]
    put(node.client(), text(5 * BLOCK))
    node.settle()
    time.sleep(1.1)  # S3 gives times in seconds
    put(node.client(), text(5 * BLOCK, 1))
    node.settle()
    sizes = fleet.objects()
    for key in foreign:
        server.put(key, b"mine")

    whole = {"removed_objects": 0, "removed_bytes": 0, "objects": len(sizes), "bytes": sum(sizes.values())}
    assert node.admin.gc().items() >= whole.items()
    answer = node.admin.gc(max_size=whole["bytes"] - sum(fleet.objects("b").values()) // 2)
    assert (answer["removed_objects"], answer["removed_bytes"] + answer["bytes"]) == (5, whole["bytes"])
    client = fleet.node().client()
    assert (restore(client, text(5 * BLOCK)), restore(client, text(5 * BLOCK, 1))) == (0, 5 * BLOCK)

    status, answer = node.cli("gc", "--max-size", "0", "--json")
    assert (status, answer["objects"], answer["bytes"]) == (0, 0, 0)
    assert node.admin.clear(all=True)["bucket"]["reached"]
    assert [server.get(key) for key in foreign] == [b"mine"] * 3


def test_gc_and_clear_go_past_a_page_of_1000(fleet, server):
    node = fleet.node()
    put(node.client(), text(1100 * BLOCK))
    node.settle()
    sizes = fleet.objects()
    assert len(sizes) > 1100
    answer = node.admin.gc(max_size=sum(sizes.values()) - 50 * max(sizes.values()))
    left = fleet.objects()
    assert (answer["objects"], answer["bytes"]) == (len(left), sum(left.values()))
    assert 1000 < len(left) == len(sizes) - answer["removed_objects"] <= len(sizes) - 50
    assert node.admin.clear(all=True)["bucket"]["removed_objects"] == len(left)
    assert fleet.objects() == {}


def test_gc_removes_what_a_clear_could_not(fleet, proxy):
    node, other = fleet.node(proxy), fleet.node()
    fill(node)
    proxy.spoil(refuse, lambda request: request.method in ("DELETE", "POST"))
    answer = node.admin.clear(namespace="a")["bucket"]
    assert (answer["reached"], answer["removed_objects"], "AccessDenied" in answer["error"]) == (
        True,
        0,
        True,
    )
    with pytest.raises(sc.Error, match="AccessDenied"):
        node.admin.gc()
    assert hits(fleet.node()) == [0, 0, 200, 200]
    answer = other.admin.gc()
    assert answer["removed_objects"] == answer["objects"] == len(fleet.objects()) == 10
    assert hits(fleet.node()) == [0, 0, 200, 200]


def test_a_bucket_without_versions_needs_no_permission_for_them(fleet, proxy):
    node = fleet.node(proxy)
    fill(node)
    proxy.spoil(refuse, lambda request: "version" in request.target)
    assert node.cli("clear", "--all")[0] == node.cli("gc")[0] == 0
    assert fleet.objects() == {}


def test_without_a_bucket(tmp_path):
    with sc.Daemon(tmp_path) as daemon:
        assert daemon.admin.status()["bucket"] is daemon.admin.clear(all=True)["bucket"] is None
        with pytest.raises(sc.Error, match="s3_url"):
            daemon.admin.gc()


def test_a_clear_that_is_sent_late_does_not_hide_another(fleet, proxy):
    late, other = fleet.node(proxy), fleet.node()
    fill(late)
    proxy.spoil(refuse)
    assert not late.admin.clear(all=True)["bucket"]["reached"]
    put(late.client(), text(200))
    assert other.admin.clear(all=True)["bucket"]["reached"]
    proxy.heal()
    late.settle()
    assert restore(late.client(), text(200)) == restore(other.client(), text(200)) == 0


def test_a_clear_that_waits_outlasts_the_disk_that_it_was_saved_on(fleet, proxy, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    node = fleet.node(proxy, first)
    node.stop()
    node._flags.append(f"--data-dir={second}")
    node.start()
    put(node.client(), text(200))
    node.settle()
    proxy.spoil(lambda _: s3_error(503, "SlowDown"))
    assert not node.admin.clear(all=True)["bucket"]["reached"]
    assert node.cli("drain", "--disk", str(first))[0] == 0
    node.stop()
    proxy.heal()
    fleet.node(proxy, second).settle()
    assert restore(fleet.node().client(), text(200)) == 0
