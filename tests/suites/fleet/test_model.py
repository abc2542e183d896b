"""A real model on several machines."""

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


class Engine:
    """A model that must answer as it does without statecache."""

    def __init__(self):
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
        document = tokenizer.encode(DOCUMENT)
        assert len(document) > 256 + 32
        self.shared_tokens = len(document) + 1  # the questions start alike
        self.prompts = [document + tokenizer.encode(question) for question in QUESTIONS]
        self._expected = [generate(self._model, prompt) for prompt in self.prompts]

    def restored_tokens(self, node, number):
        wrap(self._model, node.client(), always_restore=True, timeout=60)
        output, expected = generate(self._model, self.prompts[number]), self._expected[number]
        assert output.sequences.tolist() == expected.sequences.tolist()
        torch.testing.assert_close(output.logits, expected.logits, atol=5e-4, rtol=1e-4)
        assert self._model.statecache.drain()
        node.settle()
        return self._model.statecache.last.restored_tokens[0]


pytestmark = pytest.mark.filterwarnings("error::statecache.transformers.BypassWarning")


@pytest.fixture(scope="module")
def loaded_engine():
    return Engine()


@pytest.fixture
def engine(loaded_engine, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    return loaded_engine


def test_a_model_resumes_from_what_other_daemons_hold(engine, peers):
    *nodes, last = peers.nodes(4, peer_min_tokens=1)
    restored = []
    for number, node in enumerate(nodes):
        restored.append(engine.restored_tokens(node, number))
        node.announce()
    assert restored == [0, engine.shared_tokens, engine.shared_tokens]

    nodes[0].kill()
    assert engine.restored_tokens(last, 1) == len(engine.prompts[1]) - 1
    assert last.stat("peer_pulls") >= 1


def test_three_daemons_share_a_prefix_and_a_wiped_one_comes_back_warm(engine, fleet):
    nodes, shared = [fleet.node() for _ in QUESTIONS], engine.shared_tokens
    assert [engine.restored_tokens(node, number) for number, node in enumerate(nodes)] == [0, shared, shared]

    for node in nodes:
        node.wipe()
    assert engine.restored_tokens(nodes[0].start(), 1) == len(engine.prompts[1]) - 1
    assert nodes[0].stat("s3_fetched_objects") >= 2
