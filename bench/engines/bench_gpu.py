"""Restores to a GPU, beside a plain copy and a cold prefill. It needs only the wheel."""

import argparse
import itertools
import json
import platform
import tempfile
from typing import Any

import torch

import statecache
from statecache.gpu import Transfers
from statecache.gpu._rates import Shape, median_seconds, report

QUESTION_TOKENS = 64
CPU_SHAPE = Shape(layers=2, heads=2, head_values=64, tokens=1024)


def first_token(device: torch.device, shape: Shape) -> float:
    """A cold prefill's time over a hit's, for a random Llama with four query heads to each key head."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    from statecache.transformers import wrap

    width = 4 * shape.heads * shape.head_values
    config = LlamaConfig(
        vocab_size=128256 if shape == Shape() else 1000,
        hidden_size=width,
        intermediate_size=7 * width // 2,
        num_hidden_layers=shape.layers,
        num_attention_heads=4 * shape.heads,
        num_key_value_heads=shape.heads,
        max_position_embeddings=2 * shape.tokens,
    )
    with device:
        model: Any = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    document, firsts = torch.randint(1000, (1, shape.tokens), device=device), itertools.count(10)

    def ask() -> None:
        question = torch.full((1, QUESTION_TOKENS), next(firsts), device=device)
        prompt = torch.cat([document, question], dim=1)
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, do_sample=False)

    cold = median_seconds(device, ask)
    with tempfile.TemporaryDirectory() as directory, statecache.Daemon(directory, capacity="4GiB") as daemon:
        wrap(model, daemon.client(), always_restore=True, timeout=60)
        ask()
        model.statecache.drain()
        hit = median_seconds(device, ask)
        if model.statecache.last.restored_tokens != (shape.tokens,):
            raise RuntimeError(f"the document wasn't restored: {model.statecache.last}")
    print(f"The first token takes {cold:.3f} s cold, and {hit:.3f} s after a hit.")
    return cold / hit


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only")
    arguments = parser.parse_args()
    has_gpu = torch.cuda.is_available()
    device, shape = (torch.device("cuda", 0), Shape()) if has_gpu else (torch.device("cpu"), CPU_SHAPE)
    if has_gpu:
        print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, Linux {platform.release()}")
    else:
        print(
            "There is no GPU, so its ratios are skipped. The same steps run on the CPU, with a small shape."
        )
    ratios: dict[str, float] = {}
    if arguments.only != "gpu_ttft_hit":
        ratios |= {f"gpu_restore_{name}": ratio for name, ratio in report(Transfers(device), shape).items()}
    if arguments.only in (None, "gpu_ttft_hit"):
        try:
            ratios["gpu_ttft_hit"] = first_token(device, shape)
        except ImportError as error:
            print(f"gpu_ttft_hit is skipped: {error}")
    ratios = {
        name: round(ratio, 3) for name, ratio in ratios.items() if has_gpu and arguments.only in (None, name)
    }
    for name, ratio in ratios.items():
        print(f"  {ratio:.2f} {name}")
    if arguments.json:
        print(json.dumps({"ratios": ratios}))


if __name__ == "__main__":
    main()
