"""Caches that pool their history or index it, against the logits of a model that isn't wrapped."""

import copy
import json

import pytest
import torch
from models import CSA, EXPERTS, HCA, INDEXER, LATENT, generate, make, plain, text, watching
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from statecache.transformers import BypassWarning

POOLED = ["deepseek_v4", "qwen4_text", "qwen4_exp_text"]
INDEXED = ["deepseek_v32", "glm_moe_dsa"]
TEXT = text(300, 1)


@pytest.mark.parametrize("family", POOLED + INDEXED)
def test_every_length_resumes(cached, reused, family):
    model = cached(family)
    assert reused(model, TEXT[:1], max_new_tokens=1) == [0]
    for length in range(1, 35):
        assert reused(model, TEXT[: length + 1], max_new_tokens=1) == [length]
    assert reused(model, TEXT[:70], max_new_tokens=20) == [35]


@pytest.mark.parametrize("length", [127, 128, 129, 255, 256, 257])
def test_both_sides_of_the_real_pooling_boundaries(cached, reused, length):
    reference = make("deepseek_v4", compress_rates={CSA: 4, HCA: 128}, sliding_window=128)
    model = cached(copy.deepcopy(reference))
    assert reused(model, TEXT[:length], reference=reference, max_new_tokens=1) == [0]
    assert reused(model, [*TEXT[:length], 2], reference=reference) == [length]
    assert reused(model, TEXT[:length] + text(140, 2), reference=reference) == [length]


@pytest.mark.parametrize("family", POOLED + INDEXED)
def test_rows_of_a_padded_batch_end_in_different_places_of_their_groups(cached, reused, family):
    model = cached(family)
    prompts = [text(length, length) for length in (3, 15, 16, 17, 34)]
    assert reused(model, *prompts, max_new_tokens=1) == [0] * 5
    assert reused(model, *(prompt + text(9, 2) for prompt in prompts)) == [3, 15, 16, 17, 34]


@pytest.mark.parametrize("family", INDEXED)
def test_indexer_keys_are_cut_at_any_token(cached, reused, family):
    model = cached(family)
    assert [reused(model, TEXT[:length] + text(20, length))[0] for length in (60, 37)] == [0, 37]


def test_a_checkpoint_holds_only_the_unpooled_tokens(cached):
    tensors = json.loads(cached("deepseek_v4").statecache.manifest.to_json())["tensors"]
    found = {each["name"]: (each["role"], each["shape"][1]) for each in tensors}
    assert found["layers.1.compressor"] == found["layers.1.indexer"] == ("rows", {"prefix_tokens_div": 4})
    assert found["layers.2.compressor"] == ("rows", {"prefix_tokens_div": 16})
    assert found["layers.2.compressor.pending"] == ("state", {"prefix_tokens_rem": 16})
    assert found["layers.1.compressor.overlap"][0] == "state"
    assert not any(name.endswith(".value") for name in found), "its values are its keys"


def test_prompts_share_their_pooled_rows(cached, reused, daemon):
    model = cached("deepseek_v4")
    reused(model, TEXT[:250], max_new_tokens=1)
    before = daemon.admin.stats()["put_raw_bytes"]
    assert reused(model, [*TEXT[:250], 2], max_new_tokens=1) == [250]
    size = model.statecache.manifest.size
    pooled_bytes = size(16 * 16).raw_bytes - size(16).raw_bytes
    assert daemon.admin.stats()["put_raw_bytes"] - before <= size(251).raw_bytes - pooled_bytes * 0.9


@pytest.mark.parametrize("family", POOLED + INDEXED)
def test_a_lossy_restore_is_close(cached, family):
    # It attends to every token, so that rounding can't change which are picked.
    picks_all = {"indexer_budget" if "qwen" in family else "index_topk": 512}
    model = cached(make(family, **picks_all), cache_type="q8_0")
    generate(model, TEXT[:50], max_new_tokens=1)
    assert model.statecache.drain()
    actual = generate(model, TEXT[:51], max_new_tokens=1).logits[0]
    expected = generate(make(family, **picks_all), TEXT[:51], max_new_tokens=1).logits[0]
    assert model.statecache.last.restored_tokens == (50,)
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 0.1


@pytest.mark.parametrize("family", POOLED + INDEXED)
def test_rows_that_part_within_a_group_do_not_write_to_each_other(cached, reused, family):
    prompts = [TEXT[:42] + text(9 + row, 2 + row) for row in range(3)]
    with watching() as seen:
        assert reused(cached(family), *prompts, reference=plain(family)) == [0, 0, 0]
    assert sum(seen["fed"]) == 42 + 9 + 10 + 11


def test_latents_without_a_rope_part(cached, reused):
    settings = LATENT | INDEXER | EXPERTS | {"qk_rope_head_dim": 0, "index_kpool": 4, "hc_mult": 2}
    settings |= {
        "layer_types": ["linear_attention", "indexed_attention"] * 2,
        "mlp_layer_types": ["dense"] * 4,
    }
    settings |= {"linear_head_dim": 16, "linear_num_heads": 2, "n_group": 1}
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    torch.manual_seed(0)
    config = CONFIG_MAPPING["glm5_next"](text_config=settings, vision_config=vision)
    reference = AutoModelForImageTextToText.from_config(config).eval()
    model = cached(copy.deepcopy(reference))
    assert [reused(model, TEXT[:length], reference=reference)[0] for length in (30, 45)] == [0, 30]


def test_an_indexer_that_counts_columns_is_not_cached_with_padding(cached, reused):
    sparse = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 4, "index_topk_blocks": 3}
    sparse |= {"layer_types": ["full_attention", "indexed_attention"] * 2, "mlp_layer_types": ["dense"] * 4}
    reference = make("minimax_m3_vl_text", head_dim=16, rotary_dim=8, dense_intermediate_size=32, **sparse)
    model = cached(copy.deepcopy(reference))
    assert [reused(model, TEXT[:length], reference=reference)[0] for length in (30, 45)] == [0, 30]
    with pytest.warns(BypassWarning, match="padding changes"):
        reused(model, TEXT[:30], TEXT[:33], reference=reference)
