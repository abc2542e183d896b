"""Packed bf16 beside plain bf16, on a real model's state. docs/performance.md describes it."""

import contextlib
import os
import statistics
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import misses_and_hits
import torch
import transformers
from bench_quality import MODELS
from bench_s3 import alternate, new_daemon, print_rates, wait_for_uploads
from s3_server import S3Server

import statecache

TOKENS = 2048
COPIES = 20  # of that state in each run, which makes 0.94 GB
ROUNDS = 9


class State:
    """What the model computes in bf16 for Python's reference manual, and touched buffers to read it into."""

    def __init__(self) -> None:
        name = MODELS["smollm2"]
        model: Any = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        self._tokens = tokenizer(" ".join(topics["specialnames"].split())[: 10 * TOKENS]).input_ids[:TOKENS]
        cache = transformers.DynamicCache()
        model(torch.tensor([self._tokens]), cache=cache, use_cache=True)
        layers: list[Any] = list(cache.layers)
        self.values: dict[str, torch.Tensor] = {
            f"{role}.{number}": values.contiguous()
            for number, layer in enumerate(layers)
            for role, values in (("key", layer.keys), ("value", layer.values))
        }
        _, heads, _, width = self.values["key.0"].shape
        common = {"layers": len(layers), "dtype": "bf16", "shape": ["batch", heads, "prefix_tokens", width]}
        tensors = [{"name": role + ".{layer}", "role": role, **common} for role in ("key", "value")]
        self.manifest = statecache.Manifest({"version": 1, "identity": {"weights": name}, "tensors": tensors})
        self.raw_bytes = self.manifest.size(TOKENS).raw_bytes
        self.buffers = [
            {name: torch.ones_like(values) for name, values in self.values.items()} for _ in range(COPIES)
        ]

    def prompt(self, number: int) -> statecache.Prompt:
        return statecache.Prompt([number, *self._tokens[1:]])

    def check_and_clear_buffers(self) -> None:
        for buffers in self.buffers:
            for name, values in self.values.items():
                if not torch.equal(buffers[name].view(torch.int16), values.view(torch.int16)):
                    raise RuntimeError(f"{name} was read wrong")
                buffers[name].zero_()


class Side:
    def __init__(self, daemon: statecache.Daemon, state: State) -> None:
        self.puts: list[float] = []
        self.reads: list[float] = []
        self.daemon = daemon
        self._client = daemon.client()
        self._state = state

    def run(self) -> None:
        state = self._state
        prompts = [state.prompt(len(self.puts) * COPIES + number) for number in range(COPIES)]
        os.sync()
        started = time.perf_counter()
        for prompt in prompts:
            self._client.put(state.manifest, prompt, state.values)
        self.puts.append(time.perf_counter() - started)
        self.daemon.admin.flush()
        started = time.perf_counter()
        for prompt, buffers in zip(prompts, state.buffers, strict=True):
            with self._client.lookup(state.manifest, prompt) as hit:
                hit.read(buffers, threads=2)
        self.reads.append(time.perf_counter() - started)
        state.check_and_clear_buffers()


def local(state: State, directory: Path) -> dict[str, float]:
    filling_rounds = 3
    with contextlib.ExitStack() as daemons:
        packed, plain = (
            Side(
                daemons.enter_context(
                    statecache.Daemon(directory / packing, capacity="2G", eviction="lru", packing=packing)
                ),
                state,
            )
            for packing in ("on", "off")
        )
        alternate(filling_rounds + ROUNDS, packed.run, plain.run)
        stats = packed.daemon.admin.stats()
    gigabytes = COPIES * state.raw_bytes / 1e9
    print(f"{'Packing':<36}{'GB/s':>7}{'spread':>19}   ({gigabytes:.2f} GB, into a full store)")
    for name, side in (("packed", packed), ("plain", plain)):
        del side.puts[:filling_rounds], side.reads[:filling_rounds]
        print_rates(f"put, {name}", gigabytes, side.puts)
        print_rates(f"warm read, {name}", gigabytes, side.reads)
    return {
        "packed_size": stats["raw_bytes"] / stats["stored_bytes"],
        "packed_read": statistics.median(plain.reads) / statistics.median(packed.reads),
        "packed_put": statistics.median(plain.puts) / statistics.median(packed.puts),
    }


def bucket(state: State, directory: Path) -> dict[str, float]:
    with (
        S3Server(directory / "s3") as server,
        new_daemon(directory / "writer", server) as daemon,
    ):
        daemon.client().put(state.manifest, state.prompt(0), state.values)
        wait_for_uploads(daemon)
        return {"packed_bucket_size": state.raw_bytes / sum(server.sizes("bench/data/").values())}


def measure(only: str | None) -> dict[str, float]:
    with torch.inference_mode(), tempfile.TemporaryDirectory() as name:
        state = State()
        ratios = {} if only == "packed_bucket_size" else local(state, Path(name))
        if only in (None, "packed_bucket_size"):
            ratios |= bucket(state, Path(name))
    return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure)
