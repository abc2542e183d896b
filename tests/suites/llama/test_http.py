"""To a client, the proxy is llama-server."""

import gzip
import json
import socket

import models
import openai
import pytest
from llama_programs import WAIT_SECONDS, eventually
from support import assert_nothing_lost, chat, check, complete, request, reuse, store, text, tokens

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:openai")

CHAT = chat(text(0), "Hello")
ENDLESS = {"prompt": tokens(5), "n_predict": 100_000, "ignore_eos": True}
CITY = {"type": "object", "properties": {"city": {"type": "string", "enum": ["Oslo"]}}, "required": ["city"]}
# The grammar and the bias leave a random model no choice but a well-formed call.
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}],
    "tool_choice": "required",
    "parallel_tool_calls": False,
    "max_tokens": 200,
    "logit_bias": {str(models.END_OF_TURN): 100, str(models.TOOL_CALL): 50, "9": -50, "10": -50, "32": -50},
}
PIXEL = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAkQBADs="


def client(server):
    transport = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key="none",
        max_retries=0,
        timeout=WAIT_SECONDS,
        http_client=transport,
    )


def is_generating(proxy):
    return any(slot["is_processing"] for slot in proxy.ok("/slots").json)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "completions"])
def test_the_openai_client_works(start, bare, api, stream, repeat_hit):
    def ask(server):
        with client(server) as connected:
            if api == "chat":
                raw = connected.chat.completions.with_raw_response.create(**CHAT, stream=stream)
            else:
                body = {"model": "tiny", "prompt": text(0), "temperature": 0, "max_tokens": 8}
                raw = connected.completions.with_raw_response.create(**body, stream=stream)
            parts = list(raw.parse()) if stream else [raw.parse()]
        choices = [part.choices[0] for part in parts]
        if api == "chat":
            pieces = [(choice.delta if stream else choice.message).content or "" for choice in choices]
        else:
            pieces = [choice.text for choice in choices]
        return "".join(pieces), parts[-1].timings, raw.headers.get("X-Statecache-Restored")

    expected, timings, _ = ask(bare)
    assert len(expected) == 8
    for restored in (0, timings["prompt_n"] - 200 + repeat_hit):
        proxy = start()
        answer, timings, header = ask(proxy)
        assert (answer, header) == (expected, str(restored))
        assert timings["cache_n"] == restored
        assert_nothing_lost(proxy)


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_come_through(start, bare, stream):
    def call(server):
        with client(server) as connected:
            raw = connected.chat.completions.with_raw_response.create(**CHAT | TOOLS, stream=stream)
            choices = [part.choices[0] for part in (raw.parse() if stream else [raw.parse()])]
        messages = [choice.delta if stream else choice.message for choice in choices]
        functions = [made.function for message in messages for made in message.tool_calls or []]
        assert choices[-1].finish_reason == "tool_calls"
        assert "".join(function.name or "" for function in functions) == "weather"
        arguments = "".join(function.arguments or "" for function in functions)
        return arguments, int(raw.headers.get("X-Statecache-Restored", 0))

    expected, _ = call(bare)
    assert json.loads(expected) == {"city": "Oslo"}
    first = start()
    assert call(first) == (expected, 0)
    assert_nothing_lost(first)
    length = bare.ok("/v1/chat/completions", CHAT | TOOLS).json["usage"]["prompt_tokens"]
    assert call(start()) == (expected, length - 1)


def test_the_order_of_a_requests_keys_is_kept(start, bare):
    """A template prints tools as they were written, so sorting their keys would change the prompt."""
    body = CHAT | {"tools": TOOLS["tools"], "tool_choice": "none"}
    first = start()
    first.ok("/v1/chat/completions", body)
    assert_nothing_lost(first)
    prompt = bare.ok("/apply-template", body).json["prompt"]
    assert '"name": "weather", "' in prompt
    reply = complete(start(), prompt)
    assert reply.restored == reply.json["tokens_evaluated"] - 1


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_stream_arrives_while_it_is_produced(start, path):
    proxy = start("-c", 131072)
    with proxy.send(path, ENDLESS | {"stream": True}) as connection:
        response = connection.getresponse()
        assert response.headers["Content-Type"].startswith("text/event-stream")
        assert response.readline().startswith(b"data: {")
        assert is_generating(proxy)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("fields", [{"stream": True}, {}, {"cache_prompt": False}], ids=str)
def test_a_client_that_leaves_frees_its_slot(start, bare, fields):
    proxy = start("-c", 131072)
    with proxy.send("/completion", ENDLESS | fields):
        eventually(lambda: is_generating(proxy), "the reply to start")
    check(proxy, bare, ENDLESS["prompt"] + tokens(1, 20))
    assert proxy.status()["replicas"][0]["busy_slots"] == 0


def test_a_client_that_leaves_the_queue_is_never_served(start, bare):
    proxy = start("-c", 131072)
    with proxy.send("/completion", ENDLESS):
        eventually(lambda: is_generating(proxy), "the reply to start")
        with proxy.send("/completion", ENDLESS | {"prompt": tokens(6)}):
            proxy.status()
    check(proxy, bare, tokens(0))


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_errors_come_through_unchanged(start, bare):
    proxy = start()
    picture = [{"type": "image_url", "image_url": {"url": PIXEL}}]
    requests = [
        ("/completion", b"{not json"),
        ("/completion", b""),
        ("/completion", b"[1]"),
        ("/completion", {}),
        ("/completion", request([])),
        ("/completion", request([97, 1 << 20, 98])),
        ("/completion", request([97, -5, 98])),
        ("/completion", request(tokens(0, 5000))),
        ("/completion", request(tokens(0, 5000), stream=True)),
        ("/completion", request(tokens(0), json_schema={"type": "nonsense"})),
        ("/v1/completions", {"prompt": 1.5}),
        ("/v1/chat/completions", {"messages": "hello"}),
        ("/v1/chat/completions", chat("a", picture)),
        ("/v1/chat/completions", CHAT | {"tool_choice": "sometimes"}),
        ("/v1/embeddings", {"input": "a"}),
        ("/nowhere", None),
    ]
    for path, body in requests:
        ours, theirs = proxy.call(path, body), bare.call(path, body)
        assert theirs.status >= 400, body
        assert ours.status == theirs.status, body
        assert (ours.body, ours.headers["Content-Type"]) == (theirs.body, theirs.headers["Content-Type"])
    check(proxy, bare, tokens(0))


def test_other_endpoints_pass_through(start, bare):
    proxy = start()
    for path, body in [("/health", None), ("/tokenize", {"content": "héllo"}), ("/apply-template", CHAT)]:
        assert proxy.ok(path, body).body == bare.ok(path, body).body
    assert proxy.ok("/v1/models").json["data"][0]["id"].endswith("dense.gguf")
    assert proxy.ok("/props?x=1").json["total_slots"] == 4
    assert proxy.call("/slots/0?action=save", {"filename": "mine"}).status == 501


@pytest.mark.parametrize(
    "fields",
    [{"prompt": [tokens(0), tokens(1)]}, {"cache_prompt": False}],
    ids=lambda fields: next(iter(fields)),
)
def test_what_cannot_be_keyed_passes_uncached(start, fields):
    store(start(), tokens(0))
    proxy = start("-np", 2)
    assert proxy.ok("/completion", request(tokens(0)) | fields).headers["X-Statecache-Bypass"]
    status = proxy.settle()
    assert status["restores"] == status["saves"] == 0


@pytest.mark.parametrize("fields", [{"n": 2}, {"n_cmpl": 2}, {"id_slot": 1}], ids=str)
def test_a_request_that_picks_slots_hits_too(start, fields):
    store(start(), tokens(0))
    assert complete(start("-np", 2), tokens(0), **fields).restored == 199


def test_media_passes_uncached(start):
    """This model has no projector, so the server's refusal is what comes through."""
    proxy, picture = start(), [{"type": "image_url", "image_url": {"url": PIXEL}}]
    for path, body in [
        ("/v1/chat/completions", chat("a", picture)),
        ("/completion", {"prompt": {"prompt_string": "a", "multimodal_data": [PIXEL.split(",")[1]]}}),
    ]:
        assert proxy.call(path, body).headers["X-Statecache-Bypass"]


def test_a_prompt_is_the_same_as_text_as_tokens_and_mixed(start, bare):
    words = text(0)
    store(start(), words)
    for prompt in (list(words.encode()), [words[:50], *words[50:].encode()]):
        assert reuse(check(start(), bare, prompt)) == (199, 199)


def test_a_connection_serves_many_requests_and_chunked_ones(start):
    proxy = start()
    with proxy.send("/health") as connection:
        connection.getresponse().read()
        kept = connection.sock
        for stream in (True, False, True):
            body = json.dumps(request(tokens(0), stream=stream)).encode()
            connection.request("POST", "/completion", iter([body[:100], body[100:]]))
            response = connection.getresponse()
            assert (response.status, b'"timings"' in response.read()) == (200, True)
        assert connection.sock is kept


def test_a_client_that_expects_100_continue_gets_it(start):
    """curl waits for it before it sends a large body."""
    proxy, body = start(), json.dumps(request(tokens(0))).encode()
    head = (
        f"POST /completion HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(("127.0.0.1", proxy.port), 10) as raw, raw.makefile("rb") as lines:
        raw.sendall(head.encode())
        assert lines.readline().startswith(b"HTTP/1.1 100")
        lines.readline()
        raw.sendall(body)
        assert lines.readline().startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize("given_by", ["flag", "file", "variable", "upstream"])
def test_api_keys_are_passed_on_and_never_logged(site, start, join, start_upstream, given_by):
    key, wrong = "sk-right-4f1c9a", "sk-wrong-77b2e0"
    (site.directory / "keys").write_text(f"{key}\n")
    started = {
        "flag": lambda: start("--api-key", key),
        "file": lambda: start("--api-key-file", site.directory / "keys"),
        "variable": lambda: start(LLAMA_API_KEY=key),
        "upstream": lambda: join(start_upstream("--api-key", key), LLAMA_API_KEY=key),
    }[given_by]
    a, b = started(), started()
    complete(a, tokens(0), key)
    assert a.ok("/statecache?wait=1", key=key).json["stored_puts"] == 1
    for refused in (None, wrong):
        assert b.call("/completion", request(tokens(0)), refused).status == 401
        assert b.call("/v1/chat/completions", CHAT, refused).status == 401
    assert b.ok("/statecache", key=key).json["restores"] == 0
    assert reuse(complete(b, tokens(0), key)) == (199, 199)
    stored = b"".join(path.read_bytes() for path in (site.directory / "store").rglob("*") if path.is_file())
    for secret in (key, wrong):
        assert secret.encode() not in stored
        assert not any(secret in process.log for process in site.processes)


@pytest.mark.parametrize("family", ["dense"])
def test_a_compressed_body_is_refused_because_it_could_hide_a_salt(start):
    body = gzip.compress(b'{"prompt": "a", "cache_salt": "alice"}')
    with start().send("/completion", body, headers={"Content-Encoding": "gzip"}) as connection:
        reply = connection.getresponse()
        assert (reply.status, b"without a Content-Encoding" in reply.read()) == (415, True)


@pytest.mark.parametrize("family", ["dense"])
def test_a_body_that_nests_without_end_is_refused(start):
    proxy = start()
    reply = proxy.call("/completion", b'{"prompt": ' + b"[" * 100_000)
    assert (reply.status, "256 levels" in reply.json["error"]["message"]) == (400, True)
    assert proxy.call("/completion", request('\\"' + "[" * 300)).status == 200
