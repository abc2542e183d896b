"""What no engine on a CPU reaches."""

import math
from fractions import Fraction
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.kv_cache_interface import MLAAttentionSpec
from vllm.v1.worker.utils import AttentionGroup

import statecache
from statecache.vllm import _groups, _pools, _transfers
from statecache.vllm._groups import Group
from statecache.vllm._messages import Pages
from statecache.vllm._pools import Pool
from statecache.vllm._releases import RELEASE, CacheGroup

STATE = Group(16, is_state=True)


def test_staging_moves_the_pages_that_direct_access_does(daemon):
    rows, state = Group(16), STATE

    def cache():
        # Tokens before heads, with two of the kernel's pages in each of the table's.
        keys = torch.randn(24, 8, 4, 64).transpose(1, 2)[..., :32]
        return Pool("k", "key", keys, 2), Pool("s", "state", torch.randint(256, (12, 100), dtype=torch.uint8))

    source, direct, staged = cache(), cache(), cache()
    for copy, original in zip(staged, direct, strict=True):
        copy.array.copy_(original.array)
    tensors = [source[0].describe(rows), source[1].describe(state)]
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "w"}, "tensors": tensors})
    client, staging = daemon.client(), _transfers.OnDevice(torch.device("cpu"), buffer_bytes=20_000)
    with client.begin_put(manifest, list(range(80))) as put:
        runs = [(rows, [source[0]], Pages(0, [7, 3, 9, 1, 5])), (state, [source[1]], Pages(4, [2]))]
        assert staging.save(put, manifest, runs, None, lambda: None)
        put.commit()
    with client.lookup(manifest, list(range(80))) as hit:
        for transfer, pools in ((_transfers.Direct(), direct), (staging, staged)):
            transfer.load(hit, (rows, [pools[0]], Pages(1, [4, 11, 0, 2])), None)
            transfer.load(hit, (state, [pools[1]], Pages(4, [6])), None)
    assert torch.equal(
        direct[0].array[[8, 9, 22, 23, 0, 1, 4, 5]], source[0].array[[6, 7, 18, 19, 2, 3, 10, 11]]
    )
    assert torch.equal(direct[1].array[6], source[1].array[2])
    assert all(torch.equal(one.array, other.array) for one, other in zip(direct, staged, strict=True))


@pytest.mark.parametrize("transfer", [_transfers.Direct(), _transfers.OnDevice(torch.device("cpu"))])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("sign", [1, -1])
def test_nan_is_found_in_packed_pages_and_not_in_their_padding(daemon, transfer, dtype, sign):
    values = torch.ones(3, 8)
    values[0, :2] = torch.tensor([400, -400])
    values[1, 5] = math.copysign(math.nan, sign)
    first, padding = torch.zeros(3, 4, dtype=torch.uint8), torch.full((3, 8), 255, dtype=torch.uint8)
    pages = torch.cat([first, values.to(dtype).view(torch.uint8), padding], dim=1)
    pool = Pool("s", "state", pages, packed=((torch.float16, 4), (dtype, 8 * dtype.itemsize)))
    manifest = statecache.Manifest(
        {"version": 1, "identity": {"weights": "n"}, "tensors": [pool.describe(STATE)]}
    )
    for page in range(3):
        with daemon.client().begin_put(manifest, [page]) as put:
            assert transfer.save(put, manifest, [(STATE, [pool], Pages(0, [page]))], None, lambda: None) == (
                page != 1
            )


def test_a_groups_part_of_the_identity_stays_as_it_is():
    assert str(Group(16, 2)) == "Group(page_tokens=16, window_pages=2, is_state=False, chunk_tokens=0)"


@pytest.mark.skipif(RELEASE < (0, 36), reason="0.32 doesn't split such a page")
def test_a_padded_page_that_its_kernel_splits_is_moved_whole(daemon):
    """As with DeepSeek V4 and --block-size 512. The kernel's second page then ends in the padding."""
    spec = MLAAttentionSpec(
        block_size=512,
        num_kv_heads=1,
        head_size=512,
        dtype=torch.uint8,
        tokens_per_state=4,
        state_content_bytes=584,
        alignment=576,
        cache_dtype_str="fp8_ds_mla",
        model_version="deepseek_v4",
    )
    blocks = torch.randint(256, (3, 2 * spec.page_size_bytes), dtype=torch.uint8)  # of two layers
    cache = blocks[:, : spec.unpadded_page_size_bytes].unflatten(1, (1, 128, 584))
    theirs = SimpleNamespace(kv_cache_spec=spec, kernel_block_size=256)
    bound = AttentionGroup.map_kv_cache_to_kernel_blocks(theirs, cache)
    context = SimpleNamespace(static_forward_context={"a": SimpleNamespace(kv_cache=bound)})
    layer = _pools._attention_layer(SimpleNamespace(compilation_config=context), "a", cache, spec)
    group, pools, neighbour = Group(512), layer.pools(slice(None)), blocks[:, spec.page_size_bytes :].clone()
    tensors = [pool.describe(group) for pool in pools]
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "padded"}, "tensors": tensors})
    with daemon.client().begin_put(manifest, list(range(512))) as put:
        assert _transfers.Direct().save(put, manifest, [(group, pools, Pages(0, [1]))], None, lambda: None)
        put.commit()
    with daemon.client().lookup(manifest, list(range(512))) as hit:
        _transfers.Direct().load(hit, (group, pools, Pages(0, [2])), None)
    assert torch.equal(bound[8:10], bound[4:6])
    assert torch.equal(blocks[:, spec.page_size_bytes :], neighbour)


@pytest.mark.parametrize(
    ("kind", "pooled", "is_cacheable", "cause"),
    [
        ("full", 128, True, "128 tokens in each row of a, with full pages of 64 tokens"),
        ("full", Fraction(1, 2), True, "1/2 tokens in each row"),
        ("window", 4, True, "4 tokens in each row of a, with window pages"),
        ("window", 1, False, "--no-swa-bounded-replay"),
        ("ring", 1, False, "--enable-prefix-caching"),
        ("HiSparseHot", 1, True, "a cache of the kind HiSparseHot"),
    ],
)
def test_a_cache_whose_pages_may_not_hold_a_whole_prefix_is_refused(kind, pooled, is_cacheable, cause):
    config = SimpleNamespace(cache_config=SimpleNamespace(enable_prefix_caching=False))
    group = CacheGroup(kind, 64, {"a": SimpleNamespace(tokens_per_state=pooled)}, 127, is_cacheable)
    with pytest.raises(ValueError, match=cause):
        _groups._group_of(config, group)
