"""Whole SGLang engines on the CPU, with a random two-layer Llama."""

import os
import shutil
import signal

import pytest
import torch
from engine_support import Reported, stalled, text, wait_until
from server import PAGE, Server, write_adapter, write_model

import statecache

PROMPT = text(200, 0)
WHOLE_PAGES = 192


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("files")
    for seed in (1, 2):
        write_model(directory / f"model-{seed}", seed)
    shutil.copytree(directory / "model-1", directory / "copy")
    return directory


def hints(*actions):
    return {
        "protocol_version": "0.1",
        "message_id": "m",
        "actions": [
            {"action_id": str(number), "action_type": kind, "action_version": "1", "payload": payload}
            for number, (kind, payload) in enumerate(actions)
        ],
    }


def flood(daemon):
    """Twice the capacity, which under LRU leaves nothing older."""
    tensor = {"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 1 << 16]}
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "flood"}, "tensors": [tensor]})
    rows = {"rows": torch.zeros(16, 1 << 16, dtype=torch.uint8)}
    for _ in range(64):
        daemon.client().put_blocks(manifest, [statecache.KeyedBlock(os.urandom(8), 16, rows)])


class TestOneEngine:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, files, tmp_path_factory):
        directory = tmp_path_factory.mktemp("engine")
        lora = ["--enable-lora", "--lora-backend", "torch_native", "--lora-paths", f"a={files / 'adapter'}"]
        with statecache.Daemon(directory / "store", capacity="32MiB", eviction="lru") as daemon:
            write_adapter(files / "adapter", 1)
            with Server(daemon, files / "model-1", directory / "first.log", *lora) as first:
                replies = {None: first.fresh(PROMPT), "a": first.fresh(PROMPT, lora_path="a")}
            os.kill(daemon.pid, signal.SIGKILL)
            daemon.stop()
            daemon.start()
            shutil.copytree(files / "adapter", files / "first-adapter")
            write_adapter(files / "adapter", 2)
            with Server(daemon, files / "copy", directory / "second.log", *lora) as second:
                yield second, replies

    def test_a_new_engine_restores_after_both_were_killed(self, started):
        server, first = started
        reply = server.fresh(PROMPT)
        assert (first[None].cached, reply.cached) == (0, WHOLE_PAGES)
        reply.assert_like(first[None])
        branch = PROMPT[:100] + text(50, 1)
        reply = server.fresh(branch)
        assert reply.cached == 96
        reply.assert_like(server.uncached(branch))

    def test_an_adapter_is_known_by_its_content(self, started, files):
        server, first = started
        assert first["a"].cached == 0
        assert first["a"].logprobs != first[None].logprobs
        assert [server.fresh(PROMPT, lora_path="a").cached for _ in range(2)] == [0, WHOLE_PAGES]
        server.post("/unload_lora_adapter", lora_name="a")
        server.post("/load_lora_adapter", lora_name="a", lora_path=str(files / "first-adapter"))
        reply = server.fresh(PROMPT, lora_path="a")
        assert reply.cached == WHOLE_PAGES
        reply.assert_like(first["a"])

    def test_the_report_has_sglangs_own_counts(self, started):
        server, _ = started
        prompt, reported = text(200, 8), Reported(server.daemon)
        replies = [server.fresh(prompt), server.ask(prompt[:100]), server.ask(prompt), server.ask(prompt)]
        assert [reply.cached for reply in replies] == [0, 96, 96, 0]
        totals = reported.after(4)
        assert (totals["prompt_tokens"], totals["restored_tokens"]) == (700, 192)
        assert totals["engine_cached_tokens"] + 192 == sum(reply.all_cached for reply in replies)
        assert totals["untimed_tokens"] == 0

    def test_a_cleared_salt_takes_that_users_pages_alone(self, started):
        server, _ = started
        prompt = text(WHOLE_PAGES - 2, 9)  # the reply completes its last page
        users = [{"cache_salt": "alice"}, {"cache_salt": "alice", "lora_path": "a"}, {"cache_salt": "bob"}]
        blocks = server.daemon.admin.stats()["blocks"]
        for user in users:
            server.fresh(prompt, **user)
        server.daemon.admin.clear(salt="alice")
        assert server.daemon.admin.stats()["blocks"] == blocks + WHOLE_PAGES // PAGE
        assert [server.fresh(prompt, **user).cached for user in users] == [0, 0, WHOLE_PAGES - PAGE]

    def test_a_planted_wrong_byte_would_show(self, started):
        """The other tests mean something only if the comparison notices wrong state."""
        from sglang.srt.mem_cache.utils import get_hash_str

        server, _ = started
        daemon, prompt = server.daemon, text(PAGE + 1, 2)
        right = server.fresh(prompt)
        (listed,) = daemon.admin.manifests()["manifests"]
        manifest = statecache.Manifest.load(daemon.directory / "manifests" / f"{listed['id']}.json")
        (key,) = get_hash_str(prompt[:PAGE], page_size=PAGE)
        page = {
            name: torch.empty(manifest.shape(name, PAGE), dtype=torch.bfloat16) for name in ("key", "value")
        }
        client = daemon.client()
        with client.get_blocks(manifest, [key])[0] as hit:
            hit.read(page)
        daemon.admin.evict(hit.prefix_id)
        page["value"].view(torch.uint8).view(-1)[1] = 0x47
        client.put_blocks(manifest, [statecache.KeyedBlock(key, PAGE, page)])
        reply = server.fresh(prompt)
        assert reply.cached == PAGE
        with pytest.raises(AssertionError):
            reply.assert_like(right)

    def test_a_damaged_file_ends_the_hit(self, started):
        server, _ = started
        prompt, before = text(200, 3), set(server.daemon.directory.glob("blocks/*/*"))
        right = server.fresh(prompt)
        max(set(server.daemon.directory.glob("blocks/*/*")) - before, key=lambda path: path.name).write_bytes(
            b"rot"
        )
        short, mended = server.fresh(prompt), server.fresh(prompt)
        assert short.cached < mended.cached == WHOLE_PAGES
        short.assert_like(right)
        mended.assert_like(right)

    def test_other_weights_share_nothing(self, started, files):
        server, first = started
        blocks = server.daemon.admin.stats()["blocks"]
        server.post("/update_weights_from_disk", model_path=str(files / "model-2"))
        other = server.fresh(PROMPT)
        assert other.cached == server.fresh(PROMPT).cached == 0
        assert other.tokens != first[None].tokens
        assert server.daemon.admin.stats()["blocks"] == blocks

        server.post("/hicache/storage-backend/clear")
        replies = [server.fresh(PROMPT) for _ in range(2)]
        assert [reply.cached for reply in replies] == [0, WHOLE_PAGES]
        replies[1].assert_like(other)

        # SGLang's own cache still has the other weights' pages then.
        prompt = text(200, 4)
        server.ask(prompt[:100])
        wait_until(lambda: server.daemon.admin.stats()["blocks"] == blocks + 12 + 6)
        server.post("/update_weights_from_disk", model_path=str(files / "copy"), flush_cache=False)
        server.ask(prompt)
        assert server.fresh(prompt).cached == 0
        reply = server.fresh(PROMPT)
        assert reply.cached == WHOLE_PAGES
        reply.assert_like(first[None])

    def test_hints_retain_and_release(self, started):
        server, _ = started
        kept, other = text(200, 5), text(200, 6)
        nonsense = [
            ("storage.retain", {"lease_id": 7}),
            ("storage.retain", {"lease_id": "x", "ttl_s": "long"}),
        ]
        server.fresh(
            kept, kv_hints=hints(("storage.retain", {"lease_id": "agent"}), ("storage.prefetch", {}))
        )
        server.fresh(other, kv_hints=hints(*nonsense, ("no.such", {})))
        server.fresh(
            text(5, 7), kv_hints=hints(("storage.release", {"lease_id": "agent"})), cache_salt="another"
        )
        flood(server.daemon)
        assert [server.fresh(prompt).cached for prompt in (kept, other)] == [WHOLE_PAGES, 0]
        server.fresh(text(5, 7), kv_hints=hints(("storage.release", {"lease_id": "agent"})))
        flood(server.daemon)
        assert server.fresh(kept).cached == 0

    def test_a_full_dead_or_stalled_daemon_costs_hits_only(self, started):
        server, first = started
        daemon = server.daemon

        def assert_misses():
            reply = server.fresh(PROMPT)
            assert reply.cached == 0
            reply.assert_like(first[None])

        daemon.admin.clear(all=True)
        daemon.admin.set("min_free", "1000TiB")
        assert_misses()
        assert_misses()
        daemon.stop()
        assert_misses()
        daemon.start()
        assert [server.fresh(PROMPT).cached for _ in range(2)] == [0, WHOLE_PAGES]
        with stalled(daemon):
            assert_misses()
        wait_until(lambda: server.fresh(PROMPT).cached == WHOLE_PAGES)


def test_a_hubs_model_is_known_by_its_commit(daemon, files, tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--team--model"
    (repository / "refs").mkdir(parents=True)
    for seed in (1, 2):
        shutil.copytree(files / f"model-{seed}", repository / "snapshots" / (str(seed) * 40))
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    (repository / "refs/main").write_text("1" * 40)
    with Server(daemon, "team/model", tmp_path / "log") as server:
        restored = [server.fresh(PROMPT).cached]
        for seed in (2, 1):
            (repository / "refs/main").write_text(str(seed) * 40)
            server.post("/update_weights_from_disk", model_path="team/model")
            restored.append(server.fresh(PROMPT).cached)
    assert restored == [0, 0, WHOLE_PAGES]
    daemon.admin.clear(all=True)


def test_two_ranks_with_quantized_pages_and_no_host_cache(daemon, files, tmp_path):
    flags = ["--tp-size", 2, "--hicache-host-memory-mode", "buffer_only"]
    storage = 'storage={"cache_type_k": "q8_0", "cache_type_v": "q8_0"}'
    with Server(daemon, files / "model-1", tmp_path / "log", *flags, options=[storage]) as server:
        reported = Reported(daemon)
        first = server.fresh(PROMPT, cache_salt="alice")
        server.post("/update_weights_from_disk", model_path=str(files / "model-1"))
        second = server.fresh(PROMPT, cache_salt="alice")
        assert reported.after(2)["restored_tokens"] == WHOLE_PAGES
    assert (first.cached, second.cached) == (0, WHOLE_PAGES)
    second.assert_like(first, 0.1)
    stats = daemon.admin.stats()
    assert len(daemon.admin.manifests()["manifests"]) == 2
    assert stats["stored_bytes"] / stats["raw_bytes"] == 34 / 64
    daemon.admin.clear(salt="alice")
    assert daemon.admin.stats()["blocks"] == 0
