"""Times restores from a warm store through a real daemon, beside a plain copy of the same raw bytes."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from .._daemon import Daemon
from .._manifest import Manifest
from .._views import TensorView
from ._transfers import Transfers

ROUNDS = 5
PAGE_TOKENS = 16
STORAGES: dict[str, dict[str, object]] = {
    "exact": {},
    "q8": {"cache_type_k": "q8_0", "cache_type_v": "q8_0"},
    "small": {"cache_type_k": "q5_0", "cache_type_v": "q4_0", "transform": True},
}


@dataclass(frozen=True)
class Shape:
    """The defaults are those of an 8B model."""

    layers: int = 32
    heads: int = 8
    head_values: int = 128
    tokens: int = 8192

    def manifest(self, storage: dict[str, object]) -> Manifest:
        shape = [self.heads, "prefix_tokens", self.head_values]
        tensors = [
            {
                "name": f"layers.{{layer}}.{role}",
                "layers": self.layers,
                "role": role,
                "dtype": "bf16",
                "shape": shape,
            }
            for role in ("key", "value")
        ]
        return Manifest(
            {"version": 1, "identity": {"weights": "rates"}, "storage": storage, "tensors": tensors}
        )


def median_seconds(device: torch.device, work: Callable[[], object]) -> float:
    """After a round that warms up."""
    times = []
    for _ in range(ROUNDS + 1):
        started = time.perf_counter()
        work()
        if device.type != "cpu":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


def measure(transfers: Transfers, shape: Shape) -> dict[str, float]:
    """GB/s of the engine's bytes: "copy", and a restore into scattered pages for each storage."""
    device, count = transfers.device, shape.tokens // PAGE_TOKENS
    pools = torch.empty(
        2 * shape.layers,
        count,
        PAGE_TOKENS,
        shape.heads,
        shape.head_values,
        dtype=torch.bfloat16,
        device=device,
    )
    pinned = torch.zeros(pools.shape, dtype=pools.dtype, pin_memory=device.type != "cpu")
    seconds = {"copy": median_seconds(device, functools.partial(pools.copy_, pinned, non_blocking=True))}
    del pinned
    pages, prompt = torch.randperm(count).tolist(), list(range(shape.tokens))
    for name, storage in STORAGES.items():
        manifest = shape.manifest(storage)
        views = {
            spec.name: TensorView(pool.transpose(1, 2), pages=pages)
            for spec, pool in zip(manifest.tensors, pools, strict=True)
        }
        # Channels have means of their own, as real keys do, so that the transform has some to store.
        pools.normal_().add_(torch.randn(shape.heads, shape.head_values, device=device))
        expected = pools[-1].float()
        with tempfile.TemporaryDirectory() as directory, Daemon(directory, capacity="4GiB") as daemon:
            client = daemon.client()
            with client.begin_put(manifest, prompt, dict.fromkeys(views, 0)) as put:
                transfers.save(manifest, views, put.write)
                put.commit()
            pools.zero_()

            def restore(manifest: Manifest = manifest, views: dict[str, TensorView] = views) -> None:
                with client.lookup(manifest, prompt) as hit:  # noqa: B023 - it is called in this round
                    transfers.restore(hit, views)

            seconds[name] = median_seconds(device, restore)
        if (pools[-1] - expected).norm() > (0.1 if storage else 0) * expected.norm():
            raise RuntimeError(f"the restore from {name} storage gave other values than were saved")
    return {name: pools.nbytes / each / 1e9 for name, each in seconds.items()}


def report(transfers: Transfers, shape: Shape) -> dict[str, float]:
    """Prints the rates, and gives each restore's over the copy's."""
    rates = measure(transfers, shape)
    copy = rates.pop("copy")
    print(f"{shape.tokens} tokens of {shape.layers} layers, in pages of {PAGE_TOKENS}, in GB/s of raw state")
    print(f"  {'a plain copy to the device':<30}{copy:>7.1f}")
    for name, rate in rates.items():
        print(
            f"  {f'a restore from {name} storage':<30}{rate:>7.1f}{rate / copy:>7.2f} times the copy",
            flush=True,
        )
    return {name: rate / copy for name, rate in rates.items()}
