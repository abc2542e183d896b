"""Small configs of the models with sparse or compressed attention. Their caches have the real formats."""

import json

_COMMON = {"vocab_size": 256, "hidden_size": 256, "max_position_embeddings": 4096, "dtype": "bfloat16"}
_COMMON |= {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False, "eos_token_id": 2}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "norm_topk_prob": True}
_EXPERTS |= {"moe_intermediate_size": 128, "topk_method": "noaux_tc", "routed_scaling_factor": 1.5}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 32, "q_lora_rank": 128, "qk_rope_head_dim": 64}
_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
_YARN |= {"beta_fast": 32, "beta_slow": 1}

_SPARSE_MLA = _COMMON | _EXPERTS | _INDEXER | {"kv_lora_rank": 512, "index_topk": 2048}
_SPARSE_MLA |= {"num_hidden_layers": 2, "first_k_dense_replace": 2, "n_group": 1, "topk_group": 1}
_SPARSE_MLA |= {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 128}

DEEPSEEK_V32 = _SPARSE_MLA | {"architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32"}
DEEPSEEK_V32 |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "rope_theta": 10000, "rope_scaling": _YARN}

GLM_5 = _SPARSE_MLA | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}
GLM_5 |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "indexer_rope_interleave": True}
GLM_5 |= {"rope_parameters": {"rope_theta": 1000000, "rope_type": "default"}}

DEEPSEEK_V4 = _COMMON | _EXPERTS | _INDEXER | {"architectures": ["DeepseekV4ForCausalLM"]}
DEEPSEEK_V4 |= {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4]}
DEEPSEEK_V4 |= {"head_dim": 512, "num_attention_heads": 16, "num_key_value_heads": 1, "sliding_window": 128}
DEEPSEEK_V4 |= {"index_topk": 512, "o_groups": 2, "o_lora_rank": 128, "num_hash_layers": 4}
DEEPSEEK_V4 |= {"hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 3, "swiglu_limit": 10.0}
DEEPSEEK_V4 |= {"scoring_func": "sqrtsoftplus", "rope_theta": 10000, "compress_rope_theta": 160000}
DEEPSEEK_V4 |= {"rope_scaling": _YARN, "moe_intermediate_size": 32}

QWEN_4 = _COMMON | {"architectures": ["Qwen4ExpForCausalLM"], "model_type": "qwen4_exp_text"}
QWEN_4 |= {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}
QWEN_4 |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128, "hc_lowrank": 32}
QWEN_4 |= {"output_gate_type": "sigmoid"}
QWEN_4 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 2}
QWEN_4 |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
QWEN_4 |= {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_budget": 2048}
QWEN_4 |= {"indexer_compress_ratio": 4, "rope_parameters": {"rope_theta": 10000, "rope_type": "default"}}


def write_config(directory, config):
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config))
    return directory
