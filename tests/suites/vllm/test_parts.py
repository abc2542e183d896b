"""What no engine on a CPU reaches."""

import math

import pytest
import torch

import statecache
from statecache.vllm import _transfers
from statecache.vllm._groups import Group
from statecache.vllm._messages import Pages
from statecache.vllm._pools import Pool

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
