"""The README's line, and what an operator then sees and does."""

import json
import subprocess
from pathlib import Path

import pytest
from engine_support import Reported, text
from models import write_model, write_tokenizer

import statecache


@pytest.fixture(scope="module")
def engine(start, tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), "llama", {"num_hidden_layers": 2})
    write_tokenizer(model)
    with start(model, "--return-tokens-as-token-ids") as started:
        yield started


def run_cli(daemon, command, *arguments):
    program = Path(statecache.__file__).with_name("bin") / "statecache"
    places = ["--connect", daemon.address, "--admin-socket", daemon.admin_socket]
    done = subprocess.run([program, command, *places, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_an_operator_finds_a_prompt_that_a_server_stored(engine, daemon, tmp_path):
    prompt = text(300, 0)
    (tmp_path / "prompt.json").write_text(json.dumps(prompt))

    def cli(command):
        named = ["--manifest", manifest[:8], "--tokens", tmp_path / "prompt.json", "--salt", "team"]
        return run_cli(daemon, command, *named)

    first, second = (engine.fresh(prompt, cache_salt="team") for _ in range(2))
    assert (first.cached, second.cached) == (0, 288)
    second.assert_like(first)

    manifest = daemon.admin.manifests()["manifests"][0]["id"]
    (line,) = (each for each in engine.log.read_text().splitlines() if "statecache: using" in each)
    assert daemon.address in line
    assert manifest[:12] in line
    metrics = dict(each.rsplit(" ", 1) for each in engine.http.get("/metrics").text.splitlines())
    labels = '{engine="0",model_name="model"}'
    assert metrics[f"vllm:statecache_restored_tokens_total{labels}"] == "288.0"
    assert metrics[f"vllm:statecache_daemon_up{labels}"] == "1.0"
    assert any(each["name"].startswith("vllm-") for each in daemon.admin.clients()["clients"])

    assert "hit: 288 of 300 tokens (complete)" in cli("explain")
    assert cli("pin").count("pinned 288 tokens") == 2
    cli("unpin")
    cli("evict")
    assert engine.fresh(prompt, cache_salt="team").cached == 0


def test_warm_stores_and_pins_a_system_prompt(engine, daemon, tmp_path):
    system = "Answer as a librarian would. " * 10 + "Be brief."
    (tmp_path / "prompts.txt").write_text(system)
    warmed = run_cli(daemon, "warm", "--url", str(engine.http.base_url), tmp_path / "prompts.txt", "--pin")
    assert "stored 288 tokens" in warmed
    assert len(daemon.admin.list(pinned=True)["prefixes"]) == 2  # one for each part

    def cached_in_chat(**options):
        engine.forget()
        messages = [{"role": "system", "content": system}, {"role": "user", "content": "Good morning. " * 9}]
        body = {"messages": messages, "max_tokens": 1, "kv_transfer_params": {"statecache": options}}
        return engine.post("/v1/chat/completions", **body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    reported = Reported(daemon)
    cached = [cached_in_chat(store=False), cached_in_chat(), cached_in_chat()]
    assert cached == [288, 288, 448]
    assert reported.after(3)["restored_tokens"] == sum(cached)
