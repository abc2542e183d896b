"""The README's line, and what an operator then sees and does."""

import json
import subprocess
from pathlib import Path

from engine_support import text
from models import write_model

import statecache


def test_an_operator_finds_a_prompt_that_a_server_stored(start, daemon, tmp_path):
    prompt = text(300, 0)
    (tmp_path / "prompt.json").write_text(json.dumps(prompt))

    def cli(command):
        program = Path(statecache.__file__).with_name("bin") / "statecache"
        places = ["--connect", daemon.address, "--admin-socket", daemon.admin_socket]
        named = ["--manifest", manifest[:8], "--tokens", tmp_path / "prompt.json", "--salt", "team"]
        return subprocess.run(
            [program, command, *places, *named], capture_output=True, text=True, check=True
        ).stdout

    model = write_model(tmp_path / "model", "llama", {"num_hidden_layers": 2})
    with start(model, "--skip-tokenizer-init", "--return-tokens-as-token-ids") as engine:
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
