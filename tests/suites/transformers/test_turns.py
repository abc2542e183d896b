"""Chat templates that open a reply with tokens that they leave out once it is history."""

import pytest
from models import VOCABULARY, generate, make, text, watching
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

FAMILIES = ["gemma3_text", "qwen3_5_text", "deepseek_v4"]
ASSISTANT, THINK = [3], [4, 5]
TEMPLATE = "{% for m in messages %}{{ 't2' if m.role == 'user' else 't3' }} {{ m.content }} {% endfor %}t3 "


def tokenizer(opening="t4 t5"):
    vocabulary = {f"t{number}": number for number in range(VOCABULARY)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="t9"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE + opening)


@pytest.fixture
def chat(reused):
    """Gives the tokens that each of four turns computes."""

    def run(model, seed=1, opening=THINK):
        history, computed = text(599, seed) + ASSISTANT, []
        for turn in range(4):
            prompt = history + opening
            computed.append(len(prompt) - reused(model, prompt, max_new_tokens=3)[0])
            history += text(99, 10 + turn) + ASSISTANT
        return computed

    return run


@pytest.mark.parametrize("family", FAMILIES)
def test_the_template_says_where_the_next_turn_parts(cached, chat, family):
    model = cached(family, tokenizer=tokenizer())
    assert chat(model) == [602, 102, 102, 102]
    assert model.statecache.stats().stored_puts == 2 * 4, "it takes the place of the prompt's checkpoint"


def test_the_template_beside_the_model_is_found(cached, chat, tmp_path):
    make("gemma3_text").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    assert chat(cached(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))) == [602, 102, 102, 102]


@pytest.mark.parametrize("family", FAMILIES)
def test_without_a_template_the_first_chat_teaches_it(cached, chat, family):
    model = cached(family)
    # A window's rows can be cut after the guess, and fixed state can't.
    assert chat(model) == [602, 102 if family == "gemma3_text" else 108, 102, 102]
    assert chat(model, seed=2) == [602, 102, 102, 102]


def test_a_template_that_drops_nothing_costs_no_further_pass(cached, chat):
    with watching() as seen:
        assert chat(cached("gemma3_text", tokenizer=tokenizer("")), opening=[]) == [600, 100, 100, 100]
    assert seen["fed"] == [100] * 3


@pytest.mark.parametrize("family", [*FAMILIES, "jamba"])
def test_a_cold_batch_stays_together(cached, reused, family):
    model = cached(family, tokenizer=tokenizer())
    histories = [text(length, length) + ASSISTANT for length in (40, 25)]
    with watching() as seen:
        assert reused(model, *(history + THINK for history in histories)) == [0, 0]
    assert seen["fed"][0] == 2 * 41
    assert reused(model, *(history + text(9, 3) + THINK for history in histories)) == [41, 26]


def test_a_reply_that_keeps_its_opening_still_resumes_at_its_end(cached, reused):
    model, prompt = cached("qwen3_5_text", tokenizer=tokenizer()), text(40, 1) + THINK
    samples = generate(model, prompt, do_sample=True, num_return_sequences=2).sequences.tolist()
    assert model.statecache.drain()
    assert [reused(model, [*sample, 2])[0] for sample in samples] == [49, 49]
