"""A real model on three machines."""

import pytest
import torch
import transformers

from statecache.transformers import wrap

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = " ".join(f"Shelf {number} of the library holds {number * 7} books." for number in range(24))
QUESTIONS = ["\nHow many books are on shelf 3?", "\nWhich shelf is empty?", "\nName one shelf."]


def generate(model, prompt):
    ids = torch.tensor([prompt])
    options = {
        "max_new_tokens": 6,
        "do_sample": False,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)


@pytest.mark.filterwarnings("error::statecache.transformers.BypassWarning")
def test_three_daemons_share_a_prefix_and_a_wiped_one_comes_back_warm(fleet, monkeypatch, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    document = tokenizer.encode(DOCUMENT)
    assert len(document) > 256 + 32
    prompts = [document + tokenizer.encode(question) for question in QUESTIONS]
    expected = [generate(model, prompt) for prompt in prompts]
    nodes = [fleet.node() for _ in prompts]

    def restored_tokens(node, number):
        wrap(model, node.client(), always_restore=True, timeout=60)
        output = generate(model, prompts[number])
        assert output.sequences.tolist() == expected[number].sequences.tolist()
        torch.testing.assert_close(output.logits, expected[number].logits, atol=5e-4, rtol=1e-4)
        assert model.statecache.drain()
        node.settle()
        return model.statecache.last.restored_tokens[0]

    shared = len(document) + 1  # the questions start alike
    assert [restored_tokens(node, number) for number, node in enumerate(nodes)] == [0, shared, shared]

    for node in nodes:
        node.wipe()
    assert restored_tokens(nodes[0].start(), 1) == len(prompts[1]) - 1
    assert nodes[0].stat("s3_fetched_objects") >= 2
