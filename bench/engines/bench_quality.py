"""What each way of storing state does to a real model's predictions. docs/quantization.md describes it."""

import argparse
import json
import math
import re
import tempfile
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers

import statecache

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "distilgpt2": "distilbert/distilgpt2"}
TOPICS = ("execmodel", "specialnames", "compound", "formatstrings", "types", "debugger")
PREFIX_TOKENS = 512
SCORED_TOKENS = 128
GROUPED_TYPES = ("q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
MAX_ERRORS = (0.02, 0.05)
RECOMMENDED = {"cache_type_k": "q5_0", "cache_type_v": "q4_0", "transform": True}
FP8_LIMIT = 448

State = dict[str, torch.Tensor]


class Score(NamedTuple):
    bits: float
    kl: float
    top1: float
    perplexity: float


def settings() -> Iterator[tuple[str, dict[str, Any]]]:
    for name in ("f16", "bf16", *GROUPED_TYPES):
        storage = {"cache_type_k": name, "cache_type_v": name}
        yield name, storage
        if name in GROUPED_TYPES:
            yield f"{name} + transform", storage | {"transform": True}
    yield "recommended", RECOMMENDED
    for bound in MAX_ERRORS:
        yield f"max_error {bound} + transform", {"max_error": bound, "transform": True}


class Trial:
    """One model, the state of each text's prefix, and the model's own predictions for what follows."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        # Underlines and indentation are too easy to predict.
        texts = [" ".join(re.sub(r"[-=*+~|]{3,}", " ", topics[topic]).split()) for topic in TOPICS]
        length = PREFIX_TOKENS + SCORED_TOKENS + 1
        self._ids = torch.tensor([tokenizer(text).input_ids[:length] for text in texts])
        cache = transformers.DynamicCache()
        self._model.base_model(self._ids[:, :PREFIX_TOKENS], cache=cache, use_cache=True)
        layers: list[Any] = list(cache.layers)
        self._layers = len(layers)
        self.state: State = {}
        for number, layer in enumerate(layers):
            self.state |= {f"key.{number}": layer.keys, f"value.{number}": layer.values}
        self._expected = self._predict(self.state)
        self._probabilities = self._expected.exp()
        self._first_choices = self._expected.argmax(-1)

    def _predict(self, state: State) -> torch.Tensor:
        cache = transformers.DynamicCache()
        for number in range(self._layers):
            cache.update(state[f"key.{number}"], state[f"value.{number}"], number)
        logits: torch.Tensor = self._model(self._ids[:, PREFIX_TOKENS:-1], cache=cache).logits
        return logits.log_softmax(-1)

    def score(self, state: State, bits: float) -> Score:
        actual = self._expected if state is self.state else self._predict(state)
        loss = -actual.gather(-1, self._ids[:, PREFIX_TOKENS + 1 :, None]).double().mean()
        kl = (self._expected - actual).mul_(self._probabilities).sum(-1).double().mean()
        top1 = (actual.argmax(-1) == self._first_choices).double().mean()
        return Score(bits, max(float(kl), 0.0), float(top1), math.exp(loss))

    def through_store(self, client: statecache.Client, storage: dict[str, Any]) -> Score:
        _, heads, _, width = self.state["key.0"].shape
        common = {"layers": self._layers, "dtype": "f32", "shape": ["batch", heads, "prefix_tokens", width]}
        tensors = [{"name": role + ".{layer}", "role": role, **common} for role in ("key", "value")]
        manifest = statecache.Manifest(
            {"version": 1, "identity": {"weights": self._name}, "storage": storage, "tensors": tensors}
        )
        restored = {name: torch.full_like(tensor, math.nan) for name, tensor in self.state.items()}
        stored_bytes = 0
        for row, ids in enumerate(self._ids):
            prompt = statecache.Prompt(ids[:PREFIX_TOKENS].tolist(), salt=str(row))
            sources = {name: tensor[row : row + 1] for name, tensor in self.state.items()}
            stored_bytes += client.put(manifest, prompt, sources).stored_bytes
            with client.lookup(manifest, prompt, timeout=60) as hit:
                hit.read({name: tensor[row : row + 1] for name, tensor in restored.items()})
        return self.score(restored, 8 * stored_bytes / sum(tensor.numel() for tensor in restored.values()))

    def through_fp8(self) -> Score:
        """As vLLM's fp8 cache with its default scale of 1."""
        rounded = {
            name: tensor.clamp(-FP8_LIMIT, FP8_LIMIT).to(torch.float8_e4m3fn).float()
            for name, tensor in self.state.items()
        }
        return self.score(rounded, 8)


def measure(name: str, daemon: statecache.Daemon) -> dict[str, float]:
    trial = Trial(name)
    exact = trial.score(trial.state, 32)
    scores: dict[str, Score] = {}

    def report(label: str, score: Score) -> None:
        scores[label] = score
        change = score.perplexity / exact.perplexity - 1
        figures = f"{score.bits:>6.2f}{score.kl:>11.6f}{score.top1:>8.1%}{score.perplexity:>12.3f}"
        print(f"  {label:<28}{figures}{change:>+9.2%}", flush=True)

    print(f"{name}: {len(TOPICS)} texts, {PREFIX_TOKENS} tokens restored and {SCORED_TOKENS} scored in each")
    print(f"  {'':<28}{'bits':>6}{'KL':>11}{'top-1':>8}{'perplexity':>12}")
    report("f32, exact", exact)
    report("fp8 e4m3", trial.through_fp8())
    for label, storage in settings():
        report(label, trial.through_store(daemon.client(), storage))
    return {
        "q4_0_kl_gain": scores["q4_0"].kl / scores["q4_0 + transform"].kl,
        "recommended_f16_size": scores["f16"].bits / scores["recommended"].bits,
        "recommended_perplexity": scores["recommended"].perplexity / scores["f16"].perplexity,
        "recommended_fp8_kl_gain": scores["fp8 e4m3"].kl / scores["recommended"].kl,
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ratios: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as directory, statecache.Daemon(directory, capacity="1G") as daemon:
        for short, name in MODELS.items():
            with torch.no_grad():
                ratios |= {f"{short}_{key}": round(value, 4) for key, value in measure(name, daemon).items()}
    for name, ratio in ratios.items():
        print(f"  {ratio:.3f} {name}")
    if arguments.json:
        print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
