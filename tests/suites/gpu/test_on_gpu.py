"""What only a GPU can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_same_bits, manifest_of, rows, store

from statecache import TensorView
from statecache.gpu import Transfers


def test_the_self_check_passes(gpu):
    result = subprocess.run([sys.executable, "-m", "statecache.gpu"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_new_thread_restores_beside_a_busy_stream_and_opens_no_other_context(gpu, client):
    manifest = manifest_of(rows("k{layer}", "bf16", 8, 128, layers=16, store="q8_0"))
    expected, pages = store(client, manifest, 4096), torch.randperm(256)
    pools = {name: torch.zeros(256, 16, 8, 128, dtype=torch.bfloat16, device=gpu) for name in expected}
    views = {name: TensorView(pool.transpose(1, 2), pages=pages) for name, pool in pools.items()}
    transfers, matrix = Transfers(gpu, buffer_bytes=4 << 20), torch.randn(8192, 8192, device=gpu)
    with client.lookup(manifest, list(range(4096))) as hit, ThreadPoolExecutor(1) as thread:
        hit.read(expected)
        restore = thread.submit(
            transfers.restore, hit, views, after=torch.cuda.current_stream(gpu).record_event()
        )
        while not restore.done():
            (matrix @ matrix).sum().item()
        restore.result()
    for name, pool in pools.items():
        assert_same_bits(pool[pages].flatten(0, 1).transpose(0, 1), expected[name], name)
    assert transfers.uses_kernels
    assert [n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)] == [gpu.index]


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {}),
        ("gemma3_text", {"head_dim": 16, "sliding_window": 12, "sliding_window_pattern": 2}),
        ("lfm2", {"full_attn_idxs": [1, 3]}),
    ],
)
def test_wrap_restores_through_the_pipeline(device, client, monkeypatch, tmp_path, family, fields):
    """Without a GPU, the same code runs on the CPU under the interpreter."""
    transformers = pytest.importorskip("transformers", "5.27")
    from statecache.transformers import _store, wrap

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    transfers = Transfers(device, use_kernels=True)
    monkeypatch.setattr(_store, "transfers_to", lambda _: transfers)
    size = {
        "vocab_size": 200,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "eos_token_id": None,
    }
    config = transformers.CONFIG_MAPPING[family](
        **size, num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2, **fields
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).eval()
    prompt = torch.randint(10, 200, (1, 70), device=device)

    def logits(length):
        options = {
            "max_new_tokens": 1,
            "do_sample": False,
            "return_dict_in_generate": True,
            "output_logits": True,
        }
        return model.generate(
            prompt[:, :length], attention_mask=torch.ones_like(prompt[:, :length]), **options
        ).logits

    expected = logits(70)
    wrap(model, client, always_restore=True, timeout=60)
    logits(50)
    assert model.statecache.drain()
    torch.testing.assert_close(logits(70), expected, atol=2e-3, rtol=1e-3)
    assert model.statecache.last.restored_tokens == (50,)
    assert transfers.pinned_bytes > 0

    def run_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transfers, "_add_buffers", run_out_of_memory)
    assert model.statecache.drain()
    prompt = torch.cat([prompt, prompt[:, :9]], dim=1)
    logits(79)
    assert model.statecache.last.restored_tokens == (70,)
