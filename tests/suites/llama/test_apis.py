"""The APIs of coding agents and editors, through their makers' own clients."""

import json

import anthropic
import models
import openai
import pytest
from llama_programs import WAIT_SECONDS
from support import assert_nothing_lost, chat, message, request, text, tokens

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
dense_and_hybrid = pytest.mark.parametrize("family", ["dense", "hybrid"])

CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Oslo"]}}, "required": ["city"]}
# These leave a random model no choice but a well-formed call.
BIAS = {str(models.END_OF_TURN): 100, str(models.TOOL_CALL): 50, "9": -50, "10": -50, "32": -50}


def connected(library, kind, url):
    transport = library.DefaultHttpxClient(trust_env=False)
    return kind(base_url=url, api_key="none", max_retries=0, timeout=WAIT_SECONDS, http_client=transport)


def ask_anthropic(server, stream, checksum="0a1b2", extra=None, **fields):
    """Gives the reply, the prompt's tokens and those that were reused."""
    call = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [{"type": "text", "text": "rain"}]}
    body = {
        "model": "tiny",
        "max_tokens": 8,
        "system": [
            {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={checksum};"},
            {"type": "text", "text": text(0)},
        ],
        "tools": [{"name": "weather", "description": "Tells it", "input_schema": CITY}],
        "messages": [
            {"role": "user", "content": "Hello"},
            {"role": "assistant", "content": [{"type": "text", "text": "I'll look."}, call]},
            {"role": "user", "content": [result, {"type": "text", "text": "And now?"}]},
        ],
        "extra_body": {"temperature": 0} | (extra or {}),
    } | fields
    with connected(anthropic, anthropic.Anthropic, server.url) as client:
        if stream:
            with client.messages.stream(**body) as events:
                reply = events.get_final_message()
        else:
            reply = client.messages.create(**body)
    blocks = [block.text if block.type == "text" else (block.name, block.input) for block in reply.content]
    usage = reply.usage
    answer = (blocks, reply.stop_reason, reply.stop_sequence, usage.output_tokens)
    return answer, usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def ask_responses(server, stream, extra=None):
    said = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "I'll look."}],
    }
    body = {
        "model": "tiny",
        "max_output_tokens": 8,
        "temperature": 0,
        "instructions": text(0),
        "tools": [{"type": "function", "name": "weather", "parameters": CITY}],
        "input": [
            {"role": "user", "content": "Hello"},
            said,
            {
                "type": "function_call",
                "call_id": "call_1",
                "name": "weather",
                "arguments": '{"city": "Oslo"}',
            },
            {"type": "function_call_output", "call_id": "call_1", "output": "rain"},
            {"role": "user", "content": [{"type": "input_text", "text": "And now?"}]},
        ],
        "extra_body": extra,
    }
    with connected(openai, openai.OpenAI, f"{server.url}/v1") as client:
        reply = client.responses.create(**body, stream=stream)
        reply = list(reply)[-1].response if stream else reply
    return reply.output_text, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


every_api = pytest.mark.parametrize("ask", [ask_anthropic, ask_responses], ids=["messages", "responses"])


@dense_and_hybrid
@both_ways
@every_api
def test_a_conversation_with_tools_hits_in_another_replica(start, bare, ask, stream):
    expected, length, _ = ask(bare, stream)
    first, second = start(), start()
    assert ask(first, stream) == (expected, length, 0)
    assert_nothing_lost(first)
    answer, _, reused = ask(second, stream)
    assert answer == expected
    assert length - 4 <= reused == second.status()["restored_tokens"]


@dense_and_hybrid
@every_api
def test_a_salt_holds(start, ask):
    proxy = start()
    for salt in ({"cache_salt": "a"}, {"cache_salt": "b"}, {"cache_salt": 7}, {"cache_salt": "c" * 2000}, {}):
        assert ask(proxy, False, extra=salt)[2] == 0
    assert_nothing_lost(proxy)
    for asked, other in ((proxy, "d"), (start(), "e")):
        assert ask(asked, True, extra={"cache_salt": "a"})[2] > 400
        assert ask(asked, True, extra={"cache_salt": other})[2] == 0


def test_the_checksum_in_claude_codes_system_prompt_costs_no_hit(start):
    first = start()
    _, length, _ = ask_anthropic(first, False)
    assert_nothing_lost(first)
    assert ask_anthropic(start(), False, checksum="77777")[2] == length - 1


@both_ways
def test_tool_calls_come_through_messages(start, stream):
    fields = {"tool_choice": {"type": "any"}, "max_tokens": 200}
    options = {"extra_params": {"logit_bias": BIAS, "parallel_tool_calls": False}}
    answer, *_ = ask_anthropic(start(), stream, extra=options, **fields)
    assert answer[:2] == ([("weather", {"city": "Oslo"})], "tool_use")


@both_ways
def test_a_stop_sequence_comes_through_messages(start, bare, stream, is_current):
    (whole,), *_ = ask_anthropic(bare, False, tools=[])[0]
    fields = {"tools": [], "stop_sequences": [whole[-2:]]}
    answer, *_ = ask_anthropic(start(), stream, **fields)
    assert answer[:3] == ([whole[: whole.index(whole[-2:])]], "end_turn", whole[-2:] if is_current else None)


def test_errors_of_these_apis_come_through(start, bare):
    proxy = start()
    for path, body in [
        ("/v1/messages", {"model": "tiny"}),
        ("/v1/messages", message(text(0, 5000))),
        ("/v1/messages", message(text(0, 5000), stream=True)),
        ("/v1/responses", {"input": 5}),
        ("/v1/responses", {"input": [{"role": "assistant", "content": 5}, 7, {"type": "reasoning"}]}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
    ]:
        ours, theirs = proxy.call(path, body), bare.call(path, body)
        assert min(ours.status, theirs.status) >= 400, body
        assert ours.json["error"]["message"]
        assert len(body) == 1 or ours.body == theirs.body


@pytest.mark.parametrize(
    ("marks", "flags"),
    [(5, ()), (3, ()), (5, ("--spm-infill",)), (5, ("-b", 256)), (5, ("-c", 2400))],
    ids=["files", "snippets", "suffix first", "prefix and suffix cut", "files cut"],
)
def test_infill_hits_in_another_replica(site, start, marks, flags):
    path = models.write(site.directory / "infill.gguf", "dense", infill_marks=models.INFILL_MARKS[:marks])
    body = {"input_prefix": text(1, 300), "input_suffix": text(2, 100), "prompt": "de", "n_predict": 2}
    body |= {"input_extra": [{"filename": "a.py", "text": text(3)}, {"text": text(4)}], "cache_salt": "a"}
    first, second = start(*flags, model=path), start(*flags, model=path)
    length = first.ok("/infill", body).json["tokens_evaluated"]
    assert_nothing_lost(first)
    assert second.ok("/infill", body | {"cache_salt": "b"}).cache_n == 0
    reply = second.ok("/infill", body)
    assert reply.restored == reply.cache_n == length - 1


def figures_in(value):
    """Every count of reused tokens in a reply, and every count of all of the prompt's."""
    if isinstance(value, list):
        return [figure for each in value for figure in figures_in(each)]
    if not isinstance(value, dict):
        return []
    own = [
        ("reused", value[key])
        for key in ("cache_n", "cached_tokens", "cache_read_input_tokens", "cache")
        if key in value
    ]
    own += [("all", value[key]) for key in ("prompt_n", "prompt_tokens", "input_tokens") if key in value]
    return own + figures_in(list(value.values()))


@pytest.mark.parametrize("family", ["hybrid"])
@pytest.mark.parametrize("flags", [(), ("--ctx-checkpoints", 0)], ids=["usual", "no checkpoints"])
def test_a_cold_request_reports_nothing_reused(site, start, flags):
    """The proxy's own prefill looks like reuse to the server."""
    path = models.write(site.directory / "thinking.gguf", "hybrid", template=models.THINKING_TEMPLATE)
    proxy, salts = start(*flags, model=path), map(str, range(100))
    for path, body in [
        ("/completion", request(tokens(0), n_probs=0, return_progress=True)),
        ("/v1/completions", {"prompt": text(0), "max_tokens": 2}),
        ("/v1/chat/completions", chat(text(0), "a", stream_options={"include_usage": True})),
        ("/v1/responses", {"input": text(0), "max_output_tokens": 2}),
        ("/v1/messages", message(text(0))),
    ]:
        for stream in (False, True):
            before = proxy.status()["computed_tokens"]
            lines = proxy.ok(path, body | {"stream": stream, "cache_salt": next(salts)}).body.splitlines()
            figures = figures_in([json.loads(line.removeprefix(b"data: ")) for line in lines if b"{" in line])
            computed = proxy.status()["computed_tokens"] - before
            assert computed >= 200
            assert {count for kind, count in figures if kind == "reused"} == {0}, (path, figures)
            assert max(count for kind, count in figures if kind == "all") == computed, (path, figures)
