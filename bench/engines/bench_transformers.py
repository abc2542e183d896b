"""The transformers adapter, beside the same model without it."""

import copy
import tempfile
import time
from typing import Any

import batch_work
import misses_and_hits
import torch
import transformers

import statecache
from statecache.transformers import wrap

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")


class Engine:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache = getattr(model, "statecache", None)
        self._times: list[float] = []

    # As a streamer, it is given the prompt and then each token.
    def put(self, _: object) -> None:
        self._times.append(time.perf_counter())

    def end(self) -> None:
        pass

    def ask(self, prompt: list[int], reply_tokens: int) -> tuple[float, int]:
        ids = torch.tensor([prompt])
        self._times = [time.perf_counter()]
        lengths = {"min_new_tokens": reply_tokens, "max_new_tokens": reply_tokens}
        self._model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, streamer=self, **lengths
        )
        return self._times[2] - self._times[0], self._cache.last.restored_tokens[0] if self._cache else 0

    def settle(self) -> None:
        if self._cache:
            drained, stats = self._cache.drain(), self._cache.stats()
            if not drained or stats.refused or stats.dropped_puts or stats.failed_puts:
                raise RuntimeError(f"a put was lost: {stats}")


def measure(only: str | None) -> dict[str, float]:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in MODELS:
        try:
            # On a CPU without bf16 instructions, f32 gives the uncached side its best time.
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            break
        except OSError as error:
            print(f"{name} can't be had: {error}")
    else:
        print("The transformers ratios are left out.")
        return {}
    prefix = min(misses_and_hits.PREFIX_TOKENS, model.config.max_position_embeddings - 128)
    with tempfile.TemporaryDirectory() as directory, statecache.Daemon(directory, capacity="4G") as daemon:
        cached = wrap(copy.deepcopy(model), daemon.client())
        print(f"transformers {transformers.__version__} with {name}")
        ratios = misses_and_hits.compare("transformers", Engine(model), Engine(cached), only, prefix)
        return ratios | batch_work.compare(
            model, cached, misses_and_hits.Prompts(first_token=500), only, prefix
        )


if __name__ == "__main__":
    misses_and_hits.main(measure)
