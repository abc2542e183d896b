"""A small inference engine on transformers that keeps its state in statecache, through the CLI.

Each run is one process with one job: `engine.py store|resume MODEL DIRECTORY`. The directory holds the job's
JSON, and takes what the job produced.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache, Qwen3_5ForCausalLM, Qwen3_5TextConfig

NEW_TOKENS = 24


def load_model(name):
    if name != "hybrid":
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    torch.manual_seed(7)  # every process makes the same weights
    config = Qwen3_5TextConfig(
        vocab_size=50257,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        layer_types=["linear_attention", "full_attention"] * 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=16,
        initializer_range=0.2,
    )
    model = Qwen3_5ForCausalLM(config).eval()
    for layer in model.model.layers[::2]:
        # Random gates forget within a few tokens, and a wrong recurrent state would go unnoticed.
        layer.linear_attn.A_log.data.fill_(-7)
    return model


def tensors_of(cache):
    tensors = {}
    for index, layer in enumerate(cache.layers):
        if hasattr(layer, "recurrent_states"):
            parts = {"conv": layer.conv_states[0], "recurrent": layer.recurrent_states[0]}
        else:
            parts = {"key": layer.keys, "value": layer.values}
        tensors |= {f"layers.{index}.{part}": tensor.contiguous().clone() for part, tensor in parts.items()}
    return tensors


def cache_of(model, tensors, length):
    cache = DynamicCache(config=model.config)
    for index, layer in enumerate(cache.layers):
        if hasattr(layer, "recurrent_states"):
            layer.update_conv_state(tensors[f"layers.{index}.conv"])
            layer.update_recurrent_state(tensors[f"layers.{index}.recurrent"])
            layer.cumulative_length_linear.fill_(length)
        else:
            layer.update(tensors[f"layers.{index}.key"], tensors[f"layers.{index}.value"])
    return cache


def manifest_of(model_name, tensors, cache_type):
    specs = []
    for name, tensor in tensors.items():
        part = name.rpartition(".")[2]
        role = part if part in ("key", "value") else "state"
        shape = ["batch", *tensor.shape[1:]]
        if role != "state":
            shape[2] = "prefix_tokens"
        specs.append({"name": name, "role": role, "dtype": "f32", "shape": shape})
    storage = {} if cache_type == "exact" else {"cache_type_k": cache_type, "cache_type_v": cache_type}
    identity = {"weights": model_name, "engine": "transformers"}
    return {"version": 1, "identity": identity, "storage": storage, "tensors": specs}


def statecache(job, command, manifest, tokens, *flags):
    line = [job["cli"], command, "--json", "--manifest", manifest, "--tokens", "-", *map(str, flags)]
    run = subprocess.run(line, input=json.dumps(tokens), capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, f"statecache {command}: {run.stdout}{run.stderr}"
    return json.loads(run.stdout)


def generate(model, prompt, cache=None):
    """Returns the greedy continuation, the first step's log-probabilities and the tokens that it computed."""
    fed = []
    embeddings = model.get_input_embeddings()
    with embeddings.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].shape[1])):
        output = model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt), dtype=torch.long),
            cache=cache,
            do_sample=False,
            min_new_tokens=NEW_TOKENS,
            max_new_tokens=NEW_TOKENS,
            pad_token_id=0,
            output_logits=True,
            return_dict_in_generate=True,
        )
    return output.sequences[0, len(prompt) :].tolist(), output.logits[0][0].double().log_softmax(0), fed[0]


def divergence(expected, actual):
    return torch.sum(expected.exp() * (expected - actual)).item()


def store(model_name, model, job, directory):
    """Prefills the prompt, and stores its state at each of the job's lengths."""
    cache = DynamicCache(config=model.config)
    result = {}
    done = 0
    for length in job["lengths"]:
        model(torch.tensor([job["prompt"][done:length]]), cache=cache, logits_to_keep=1)
        done = length
        tensors = tensors_of(cache)
        state = directory / f"computed-{length}.safetensors"
        save_file(tensors, state, metadata={"format": "pt"})
        for cache_type in job["cache_types"]:
            manifest = directory / f"{cache_type}.json"
            manifest.write_text(json.dumps(manifest_of(model_name, tensors, cache_type)))
            result[cache_type] = statecache(job, "put", manifest, job["prompt"][:length], "--input", state)
    return result


def resume(model, job, directory):
    """Generates without the cache, and then from what each manifest has stored."""
    prompt = job["prompt"]
    continuation, expected, _ = generate(model, prompt)
    result = {"continuation": continuation}
    for cache_type in job["cache_types"]:
        state = directory / f"got-{cache_type}.safetensors"
        flags = ["--output", state, "--max-tokens", len(prompt) - 1]
        hit = statecache(job, "get", directory / f"{cache_type}.json", prompt, *flags)
        tensors = load_file(state)
        cache = cache_of(model, tensors, hit["tokens"])
        save_file(tensors_of(cache), directory / f"restored-{cache_type}.safetensors")
        continuation, actual, computed = generate(model, prompt, cache)

        # The control: with one kind of tensor wiped, the same restore must give another answer.
        part = "recurrent" if any(name.endswith("recurrent") for name in tensors) else "value"
        wiped = {name: tensor * (not name.endswith(part)) for name, tensor in tensors.items()}
        _, control, _ = generate(model, prompt, cache_of(model, wiped, hit["tokens"]))
        result[cache_type] = {
            "hit": hit,
            "computed_tokens": computed,
            "continuation": continuation,
            "divergence": divergence(expected, actual),
            "control_divergence": divergence(expected, control),
        }
    return result


def main(action, model_name, directory):
    job = json.loads((directory / f"{action}-job.json").read_text())
    model = load_model(model_name)
    with torch.no_grad():
        if action == "store":
            result = store(model_name, model, job, directory)
        else:
            result = resume(model, job, directory)
    (directory / f"{action}-result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
