"""State is stored under what really computed it, or not at all."""

import base64
import io
import shutil

import numpy as np
import pytest
from engine import ENVIRONMENT, REAL, Reply
from engine_support import text
from models import repoint, write_adapter, write_model, write_vision_model
from PIL import Image

FLAGS = ["--skip-tokenizer-init", "--return-tokens-as-token-ids", "--worker-cls", "workers.Worker"]
LORA = ["--dtype", "bfloat16", "--enable-lora"]
PROMPT = text(400, 0)


def stored_blocks(daemon):
    return daemon.admin.stats()["blocks"]


def assert_uncached(engine, prompt=PROMPT, **fields):
    """It restores nothing, and stores nothing of a new prompt."""
    before = stored_blocks(engine.daemon)
    assert engine.fresh(prompt, **fields).cached == 0
    engine.fresh(text(400, 99), **fields)
    assert stored_blocks(engine.daemon) == before


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """All of them are older than any engine."""
    directory = tmp_path_factory.mktemp("files")
    for seed in (1, 2):
        write_model(directory / f"model-{seed}", "llama", {}, seed)
        write_adapter(directory / f"adapter-{seed}", seed, 128, 64)
    return directory


class TestAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, start, files):
        (files / "adapter").symlink_to("adapter-1")
        with start(files / "model-1", *FLAGS, *LORA, namespace="adapters") as started:
            for name in ("adapter-1", "adapter-2"):
                started.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(files / name))
            yield started

    @staticmethod
    def load(engine, name, path, **fields):
        engine.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **fields)

    def test_a_rollout_under_one_name_and_path(self, engine, files):
        right = engine.uncached(PROMPT, model="adapter-2")
        self.load(engine, "live", files / "adapter")
        first = engine.ask(PROMPT, model="live")
        assert first.logprobs != pytest.approx(right.logprobs, abs=0.05)
        engine.post("/v1/unload_lora_adapter", lora_name="live")
        repoint(files / "adapter", "adapter-2")
        self.load(engine, "live", files / "adapter")
        second = engine.ask(PROMPT, model="live")
        # With vLLM's own cache empty, and under a name that only ever had the second version.
        restored = engine.fresh(PROMPT, model="adapter-2")
        assert restored.cached == 384
        restored.assert_like(right, 0.03)
        second.assert_like(right, 0.03)

    def test_a_cleared_salt_is_gone_under_an_adapter_too(self, engine, daemon):
        users = [{"model": "adapter-1", "cache_salt": salt} for salt in ("alice", "bob")]
        for user in users:
            engine.fresh(PROMPT, **user)
        daemon.admin.clear(salt="alice")
        assert [engine.fresh(PROMPT, **user).cached for user in users] == [0, 384]

    def test_a_link_that_moves_before_the_first_request(self, engine, files):
        repoint(files / "adapter", "adapter-1")
        self.load(engine, "moved", files / "adapter")
        repoint(files / "adapter", "adapter-2")
        assert_uncached(engine, model="moved")
        assert engine.log.read_text().count("LoRA 'moved' isn't cached") == 1

    def test_new_files_loaded_in_place(self, engine, files, tmp_path):
        prompt = text(400, 1)
        right = [engine.uncached(prompt, model=f"adapter-{seed}") for seed in (1, 2)]
        for seed in (1, 2):
            shutil.copytree(files / f"adapter-{seed}", tmp_path, dirs_exist_ok=True)
            self.load(engine, "trained", tmp_path, load_inplace=seed == 2)
            engine.ask(prompt, model="trained").assert_like(right[seed - 1], 0.03)
        for seed in (1, 2):
            restored = engine.fresh(prompt, model=f"adapter-{seed}")
            assert restored.cached == 384
            restored.assert_like(right[seed - 1], 0.03)

    def test_an_adapter_that_a_trainer_hands_to_the_workers(self, engine, files):
        assert engine.fresh(PROMPT, model="adapter-2").cached == 384
        engine.call_workers("add_trained_adapter", files / "adapter-1")
        assert_uncached(engine, model="adapter-2")


class TestWeights:
    @pytest.fixture(scope="class")
    @classmethod
    def started(cls, start, files):
        with start(files / "model-1", *FLAGS, namespace="weights") as engine:
            yield engine, engine.fresh(PROMPT)

    @pytest.fixture
    def engine(self, started):
        """Each test ends with the first weights, and so with its hits."""
        engine, first = started
        yield engine
        reply = engine.fresh(PROMPT)
        assert reply.cached == 384
        reply.assert_like(first)

    @pytest.mark.parametrize("level", [1, 2])
    def test_a_sleep_keeps_sharing(self, engine, level):
        engine.post(f"/sleep?level={level}")
        engine.post("/wake_up")
        assert engine.fresh(PROMPT).cached == 384

    def test_a_write_to_one_weight(self, engine):
        engine.call_workers("scale_one_weight", 4)
        assert_uncached(engine)
        engine.call_workers("scale_one_weight", 0.25)
        assert engine.log.read_text().count("the model has changed") == 1

    def test_pages_of_other_weights_that_vllm_still_has_are_not_saved(self, engine):
        prompt = text(400, 2)
        engine.call_workers("scale_one_weight", 4)
        engine.ask(prompt)
        engine.call_workers("scale_one_weight", 0.25)
        assert engine.ask(prompt + text(100, 3)).cached == 384
        assert engine.fresh(prompt).cached == 0

    def test_a_hook(self, engine):
        engine.call_workers("steer")
        assert_uncached(engine)
        engine.call_workers("stop_steering")

    def test_nan_is_not_stored(self, engine):
        prompt = text(400, 4)
        right = engine.uncached(prompt)
        engine.call_workers("compute_nan", True)
        engine.ask(prompt, logprobs=None)
        engine.forget()
        engine.call_workers("compute_nan", False)
        for cached in (0, 384):
            reply = engine.fresh(prompt)
            assert reply.cached == cached
            reply.assert_like(right)
        assert engine.log.read_text().count("computed state with NaN") == 1

    def test_loaded_weights_until_the_first_files_are_read_again(self, engine, files):
        engine.call_workers("load_norms", files / "model-1", 2)
        assert_uncached(engine)
        engine.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": f"{files}/model-2"})
        assert_uncached(engine)
        engine.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": f"{files}/model-1"})


def test_a_link_that_moves_while_the_engine_starts(start, daemon, files, tmp_path, monkeypatch):
    (tmp_path / "model").symlink_to(files / "model-1")
    monkeypatch.setitem(ENVIRONMENT, "ROLL_OUT_AFTER_LOAD", str(files / "model-2"))
    with start(tmp_path / "model", *FLAGS, namespace="rollout") as engine:
        assert_uncached(engine)
        assert engine.log.read_text().count("changed while the engine started") == 1


def describe(engine, seed, uuid=None, **fields):
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(64, 64, 3), dtype=np.uint8)).save(
        file, "png"
    )
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [
        {"type": "image_url", "image_url": {"url": url}, "uuid": uuid},
        {"type": "text", "text": "What?"},
    ]
    body = {"model": "model", "messages": [{"role": "user", "content": content}], "max_tokens": 3}
    answer = engine.post("/v1/chat/completions", **body, temperature=0, logprobs=True, **fields).json()
    steps = answer["choices"][0]["logprobs"]["content"]
    cached = (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return Reply(cached, [step["token"] for step in steps], [step["logprob"] for step in steps])


def test_media_count_by_content_and_not_by_their_uuid(start, tmp_path):
    def as_new_replica():
        engine.forget()
        engine.post("/reset_mm_cache")
        engine.post("/reset_encoder_cache")

    with start(write_vision_model(tmp_path, REAL), namespace="media") as engine:
        right = describe(engine, 2, cache_salt="alone")
        first = describe(engine, 1, "image-1")
        assert first.logprobs != pytest.approx(right.logprobs, abs=2e-3)
        as_new_replica()
        second = describe(engine, 2, "image-1")
        assert second.cached == 0
        second.assert_like(right)
        for seed, expected in ((1, first), (2, right)):
            as_new_replica()
            restored = describe(engine, seed, f"another name {seed}")
            assert restored.cached == 256
            restored.assert_like(expected)
