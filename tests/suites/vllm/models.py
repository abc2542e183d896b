"""Small random models and adapters."""

import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

SIZE = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 4, "initializer_range": 0.1}
SIZE |= {"intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZE |= {"max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WINDOW = {"sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"] * 2}
RECURRENT = {"layer_types": ["linear_attention", "full_attention"] * 2, "num_experts": 2}
RECURRENT |= {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
RECURRENT |= {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "head_dim": 128}
CHUNKED = {"attention_chunk_size": 128, "no_rope_layers": [1, 0] * 2, "moe_layers": []}
CHUNKED |= {"interleave_moe_layer_step": 0, "intermediate_size_mlp": 128, "num_local_experts": 2}
SINKS = WINDOW | {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 64}
# vLLM's own CPU kernel for rope gives MLA wrong results, which also depend on how a prefill is split.
LATENT_COMPILATION = {"custom_ops": ["none"]}
LATENT = {
    "kv_lora_rank": 512,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "head_dim": 64,
}
LATENT |= {"v_head_dim": 128, "first_k_dense_replace": 4, "num_key_value_heads": 4, "num_hidden_layers": 2}


def write_model(directory, family, settings, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(CONFIG_MAPPING[family](**(SIZE | settings)))
    for name, parameter in model.named_parameters():
        # Random gates forget within a few tokens, and a wrong recurrent state would go unnoticed.
        if name.endswith("A_log"):
            parameter.data.fill_(-6)
    model.save_pretrained(directory)
    return directory


def write_tokenizer(directory):
    """A token for each byte, and a chat template."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({each: n for n, each in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}<assistant>"
    transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=template).save_pretrained(
        directory
    )


def write_adapter(directory, seed, inputs=576, outputs=192):
    torch.manual_seed(seed)
    directory.mkdir(exist_ok=True)
    layer = "base_model.model.model.layers.0.self_attn.v_proj"
    tensors = {
        f"{layer}.lora_A.weight": torch.randn(8, inputs) / 8,
        f"{layer}.lora_B.weight": torch.randn(outputs, 8) / 8,
    }
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return directory


def write_vision_model(directory, tokenizer_name):
    """Each image is 256 tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    transformers.LlavaProcessor(
        images,
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    ).save_pretrained(directory)
    vision = {"model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 64}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 4}
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=SIZE | {"model_type": "llama", "vocab_size": len(tokenizer)},
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(directory)
    # vLLM knows the names of published checkpoints.
    weights = load_file(directory / "model.safetensors").items()
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in weights}
    save_file(renamed, directory / "model.safetensors")
    return directory


def repoint(link, target):
    """As a rollout does, in one step."""
    link.with_name("next").symlink_to(target)
    link.with_name("next").replace(link)


def write_eagle_head(directory, model):
    """A draft layer for a Llama of SIZE."""
    torch.manual_seed(3)
    config = transformers.AutoConfig.from_pretrained(model, num_hidden_layers=1)
    config.save_pretrained(directory)
    weights = AutoModelForCausalLM.from_config(config).model.state_dict()
    weights = {
        name: each for name, each in weights.items() if name.startswith("layers.") and "input_" not in name
    }
    weights["fc.weight"] = torch.randn(config.hidden_size, 2 * config.hidden_size) / 16
    save_file(weights, directory / "model.safetensors")
    return directory


def add_mtp_layer(directory):
    """To a Qwen3-Next of RECURRENT, as a copy of one of its attention layers."""
    weights = load_file(directory / "model.safetensors")
    hidden = SIZE["hidden_size"]
    layer = {name: each.clone() for name, each in weights.items() if name.startswith("model.layers.1.")}
    weights |= {name.replace("model.layers.1.", "mtp.layers.0."): each for name, each in layer.items()}
    weights |= {
        f"mtp.{name}.weight": torch.zeros(hidden)
        for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    weights["mtp.fc.weight"] = torch.randn(hidden, 2 * hidden) / 16
    save_file(weights, directory / "model.safetensors")
    return directory
