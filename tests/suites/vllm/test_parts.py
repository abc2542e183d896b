"""What no engine on a CPU reaches."""

import time

import numpy as np
import pytest
import torch
from vllm.lora.request import LoRARequest

import statecache
from statecache.vllm import _transfers
from statecache.vllm._groups import Group
from statecache.vllm._identity import Adapters
from statecache.vllm._messages import Pages, Prefix
from statecache.vllm._pools import Pool


def test_staging_moves_the_pages_that_direct_access_does(daemon, monkeypatch):
    monkeypatch.setattr(_transfers, "_STAGED_BYTES", 20_000)
    rows, state = Group(16), Group(16, is_state=True)

    def cache():
        # Tokens before heads, with two of the kernel's pages in each of the table's.
        keys = torch.randn(24, 8, 4, 64).transpose(1, 2)[..., :32]
        return Pool("k", "key", keys, 2), Pool("s", "state", torch.randint(256, (12, 100), dtype=torch.uint8))

    source, direct, staged = cache(), cache(), cache()
    for copy, original in zip(staged, direct, strict=True):
        copy.array.copy_(original.array)
    tensors = [source[0].describe(rows), source[1].describe(state)]
    manifest = statecache.Manifest({"version": 1, "identity": {"weights": "w"}, "tensors": tensors})
    client, staging = daemon.client(), _transfers.Staged(torch.device("cpu"))
    with client.begin_put(manifest, list(range(80))) as put:
        staging.save(put, rows, [source[0]], Pages(0, [7, 3, 9, 1, 5]))
        staging.save(put, state, [source[1]], Pages(4, [2]))
        put.commit()
    with client.lookup(manifest, list(range(80))) as hit:
        for transfer, pools in ((_transfers.Direct(), direct), (staging, staged)):
            transfer.load(hit, rows, [pools[0]], Pages(1, [4, 11, 0, 2]))
            transfer.load(hit, state, [pools[1]], Pages(4, [6]))
    assert torch.equal(
        direct[0].array[[8, 9, 22, 23, 0, 1, 4, 5]], source[0].array[[6, 7, 18, 19, 2, 3, 10, 11]]
    )
    assert torch.equal(direct[1].array[6], source[1].array[2])
    assert all(torch.equal(one.array, other.array) for one, other in zip(direct, staged, strict=True))


@pytest.mark.parametrize(
    ("media", "same_pages"), [((20, 30, "b"), 1), ((21, 29, "a"), 1), ((20, 30, "a"), 4)]
)
def test_other_media_part_ways_at_their_first_page(media, same_pages):
    tokens = np.zeros(70, np.uint32)
    one, other = (Prefix(tokens, (item,), "").prompt(16).marks for item in ((20, 30, "a"), media))
    assert [a == b for a, b in zip(one, other, strict=True)] == [page < same_pages for page in range(4)]


def test_an_adapter_that_vllm_may_have_read_in_another_form_has_no_digest(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "memo"))
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(b"old")
    adapters = Adapters()
    running, unused = (LoRARequest("a", number, str(tmp_path)) for number in (1, 2))
    assert adapters.digest(running) is not None
    assert not adapters.has_changed(running)
    time.sleep(0.05)  # files' times are coarse
    weights.write_bytes(b"new")
    assert adapters.has_changed(running)
    assert adapters.digest(unused) is None
