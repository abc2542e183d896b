"""Beside the bare server with the same flags and its own caches on, the proxy computes no more tokens, and
holds up no request."""

import base64
import contextlib
import struct
from pathlib import Path

import llama_gguf
import models
import pytest
from llama_programs import eventually
from support import assert_nothing_lost, assert_right, chat, check, complete, message, request, text, tokens

ENDLESS = {"n_predict": 100_000, "ignore_eos": True, "stream": True}
LONG = ("-c", 131072)
# On builds that write version 2, the proxy's own prefill moves the server's checkpoint by a token.
SLACK = 1


def ask(server, api, turns, **fields):
    """Gives the reply, and the tokens that were computed."""
    body = chat(*turns, **fields)
    system, *messages = body.pop("messages")
    if api == "messages":
        reply = server.ok("/v1/messages", body | {"system": system["content"], "messages": messages}).json
        return reply["content"][0]["text"], reply["usage"]["input_tokens"]
    if api == "responses":
        items = [each | {"type": "message"} for each in messages]
        reply = server.ok("/v1/responses", body | {"instructions": system["content"], "input": items}).json
        usage = reply["usage"]
        return reply["output"][0]["content"][0]["text"], usage["input_tokens"] - usage[
            "input_tokens_details"
        ]["cached_tokens"]
    reply = server.ok("/v1/chat/completions", body | {"messages": [system, *messages]}).json
    said = reply["choices"][0]["message"]
    return said["content"] or said["reasoning_content"], reply["timings"]["prompt_n"]


def converse(server, api, users=1, rounds=4, repeats_replies=True, **fields):
    """The users take turns. Gives the tokens that each request computed."""
    histories, computed = [[text(user, 700)] for user in range(users)], []
    for turn in range(rounds):
        for user, history in enumerate(histories):
            history.append(text(20 + 10 * turn + user, 100))
            said, count = ask(server, api, history, **fields)
            history.append(said if repeats_replies else text(99, 8))
            computed.append(count)
    return computed


def assert_no_more(ours, theirs, slack=SLACK):
    assert min(ours) < ours[0], "nothing was reused, so this shows nothing"
    assert all(our <= their + slack for our, their in zip(ours, theirs, strict=True)), (ours, theirs)


@pytest.mark.parametrize("family", ["dense", "window", "hybrid"])
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_chats(start, start_usual, api):
    proxy = start()
    for case in ({}, {"users": 3}, {"users": 2, "repeats_replies": False}):
        ours, theirs = (
            converse(proxy, api, cache_salt=str(case), **case),
            converse(start_usual(), api, **case),
        )
        assert_no_more(ours, theirs)


@pytest.mark.parametrize("family", ["dense", "hybrid"])
@pytest.mark.parametrize("flags", [(), ("-np", 2)], ids=["unified", "two slots"])
def test_more_users_than_slots_while_the_daemon_is_dead(daemon, start, start_usual, flags):
    daemon.kill()
    ours, theirs = (converse(server(*flags), "chat", users=5, rounds=3) for server in (start, start_usual))
    assert_no_more(ours, theirs)
    assert max(ours[5:]) < 150


@pytest.mark.parametrize("users", [1, 2])
def test_a_template_that_drops_its_opening_from_finished_turns(site, start, start_usual, users):
    path = models.write(site.directory / "thinking.gguf", "hybrid", template=models.THINKING_TEMPLATE)
    proxy = start(model=path)
    ours, theirs = (
        converse(server, "chat", users, repeats_replies=False) for server in (proxy, start_usual(model=path))
    )
    assert_no_more(ours, theirs)
    assert max(ours[users:]) < 150  # the question, the reply before it and their marks


@pytest.mark.usefixtures("needs_current")
@pytest.mark.parametrize(
    "template", [llama_gguf.TOOLS_TEMPLATE, models.THINKING_TEMPLATE], ids=["plain", "thinking"]
)
def test_a_long_question_is_edited(site, start, start_usual, template):
    path = models.write(site.directory / "edited.gguf", "hybrid", template=template)

    def computed(server):
        return [ask(server, "chat", [text(0, 700), text(seed, 900)])[1] for seed in (1, 2, 3)]

    assert_no_more(computed(start(model=path)), computed(start_usual(model=path)))


def test_a_lora_in_the_request(site, start, start_usual):
    flags = ("--lora", models.write_lora(site.directory / "lora.gguf"))
    own = {"users": 2, "lora": [{"id": 0, "scale": 0.5}]}
    assert_no_more(converse(start(*flags), "chat", **own), converse(start_usual(*flags), "chat", **own))


@pytest.mark.parametrize("fields", [{"n": 2}, {"id_slot": 1}], ids=str)
def test_requests_that_pick_slots(start, start_usual, fields):
    assert_no_more(*(converse(server(), "chat", users=2, **fields) for server in (start, start_usual)))


def test_several_prompts_in_a_request(start, start_usual):
    def computed(server):
        batches = ([tokens(0, 500) + tokens(seed + turn, 20) for seed in (10, 70)] for turn in range(50))
        return [
            sum(each["timings"]["prompt_n"] for each in complete(server, batch).json) for batch in batches
        ]

    assert_no_more(computed(start()), computed(start_usual()))


def test_context_shift_goes_on_and_its_rows_are_not_stored(start, bare):
    flags, prompt = ("-c", 256, "-np", 1, "--context-shift"), tokens(0)
    proxy = start(*flags)
    reply = complete(proxy, prompt, n_predict=400, n_keep=-1, n_probs=0).json
    assert reply["tokens_predicted"] == 400
    assert proxy.settle()["stored_puts"] == 0
    check(proxy, bare, tokens(1))
    assert check(start(*flags), bare, tokens(1)).restored == 199


@pytest.mark.parametrize("given_by", ["flag", "request"])
def test_chunks_are_shifted_and_their_rows_are_not_stored(start, start_usual, bare, given_by):
    flags, fields = (("--cache-reuse", 32), {}) if given_by == "flag" else ((), {"n_cache_reuse": 32})
    head, cut, tail = tokens(0, 100), tokens(1, 100), tokens(2, 300)
    proxy, reused = start(*flags), []
    for server in (proxy, start_usual(*flags, "--slot-prompt-similarity", 0.01, "--cache-ram", 0)):
        complete(server, head + cut + tail, **fields)
        reused.append(complete(server, head + tail + tokens(3, 10), **fields).cache_n)
    assert reused == [400, 400]
    assert_nothing_lost(proxy)
    assert check(start(), bare, head + tail + tokens(3, 10)).restored == 100


@pytest.mark.parametrize("family", ["window"])
def test_a_full_window_is_cut_back_to_any_token(start, bare):
    proxy, document = start("--swa-full"), tokens(0, 900)
    complete(proxy, document)
    assert check(proxy, bare, document[:600] + tokens(1, 20)).cache_n == 600


def test_the_server_keeps_its_slots_and_context(start, start_usual):
    ours, theirs = (server().ok("/props").json for server in (start, start_usual))
    assert ours["total_slots"] == theirs["total_slots"] > 1
    assert ours["default_generation_settings"]["n_ctx"] == theirs["default_generation_settings"]["n_ctx"]


def test_with_no_cache_prompt_a_request_must_ask_for_reuse(start):
    proxy = start("--no-cache-prompt")
    reused = [complete(proxy, tokens(0), **fields).cache_n for fields in ({}, {}, {"cache_prompt": True})]
    assert reused == [0, 0, 199]


def working_slots(proxy):
    return sum(slot["is_processing"] for slot in proxy.ok("/slots").json)


@pytest.mark.parametrize(
    ("path", "body", "slots"),
    [
        ("/completion", {"prompt": tokens(5)}, 1),
        ("/completion", {"prompt": tokens(5), "cache_prompt": False}, 1),
        ("/completion", {"prompt": tokens(5), "n": 2}, 2),
        ("/completion", {"prompt": [tokens(5), tokens(6)]}, 2),
        ("/v1/messages", message(text(5), max_tokens=100_000, cache_salt="a"), 1),
    ],
    ids=["cached", "cache_prompt", "n", "prompts", "messages"],
)
def test_no_request_holds_up_another_while_a_slot_is_free(start, bare, path, body, slots):
    """The others would go on for minutes."""
    proxy = start(*LONG, "--ignore-eos")
    with contextlib.ExitStack() as running:
        running.enter_context(proxy.send("/completion", ENDLESS | {"prompt": tokens(4), "id_slot": 3}))
        eventually(lambda: working_slots(proxy) == 1, "the first reply")
        running.enter_context(proxy.send("/completion", ENDLESS | {"prompt": tokens(7), "id_slot": 3}))
        running.enter_context(proxy.send(path, ENDLESS | body))
        eventually(lambda: working_slots(proxy) == 1 + slots, "the second reply")
        assert_right(complete(proxy, tokens(0)), bare, tokens(0))
        proxy.ok("/v1/messages/count_tokens", message("a"))
        assert working_slots(proxy) == 1 + slots


def test_with_no_slots_only_clients_lose_the_endpoint(start):
    proxy = start(*LONG, "--no-slots")
    assert proxy.call("/slots").status == 501
    with proxy.send("/completion", ENDLESS | {"prompt": tokens(4), "n": 2}) as connection:
        connection.getresponse().readline()
        complete(proxy, tokens(0))


@pytest.mark.usefixtures("needs_current")
def test_a_stream_that_goes_on_without_its_client_holds_up_nobody(start):
    proxy = start(*LONG)
    with proxy.send(
        "/completion", ENDLESS | {"prompt": tokens(4)}, headers={"X-Conversation-Id": "a"}
    ) as connection:
        connection.getresponse().readline()
    for seed in range(6):
        complete(proxy, tokens(seed + 10))
    assert working_slots(proxy) == 1
    proxy.kill()


def test_calls_that_take_no_slot_pass_while_all_are_busy(start, is_current):
    proxy = start(*LONG, "-np", 1)
    with proxy.send("/completion", ENDLESS | {"prompt": tokens(4), "cache_salt": "a"}):
        eventually(lambda: working_slots(proxy) == 1, "the reply")
        assert proxy.call("/api/show", {"model": "tiny"}).status == 404
        assert proxy.call("/completion", b"{not json").status >= 400
        if not is_current:
            return
        assert proxy.ok("/v1/chat/completions/input_tokens", chat("a", "b")).json["input_tokens"] > 2
        assert not proxy.ok("/v1/chat/completions/control", {"id": "none", "action": "reasoning_end"}).json[
            "success"
        ]


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_draft_model_is_as_good_after_a_restore(start, start_usual, model, is_current):
    flags = ("-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0)

    def drafts(server):
        reply = complete(server, tokens(0, 600), n_predict=48, n_probs=0)
        return reply.json["timings"]["draft_n_accepted"] / reply.json["timings"]["draft_n"], reply

    expected, first = drafts(start_usual(*flags))[0], start(*flags)
    drafts(first)
    assert_nothing_lost(first)
    accepted, reply = drafts(start(*flags))
    assert accepted >= expected > 0.9
    assert (
        reply.restored >= 596
        if is_current
        else "with your flags alone: this build leaves the draft" in first.log
    )


def picture(shade):
    pixels = bytes([shade, 255 - shade, 0, 0])
    header = struct.pack("<2sI4xIIiiHH24x", b"BM", 58, 54, 40, 1, 1, 1, 24)
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/bmp;base64,{base64.b64encode(header + pixels).decode()}"},
    }


def test_a_server_with_a_projector(site, start, start_usual, bare, is_current):
    flags = ("--mmproj", models.write_projector(site.directory / "projector.gguf"))

    def chat_about_pictures(server):
        histories, replies = [[text(user, 500), [picture(200 * user)]] for user in range(2)], []
        for turn in range(3):
            for history in histories:
                replies.append(ask(server, "chat", history))
                history += [replies[-1][0], text(turn + 9, 50)]
        return zip(*replies, strict=True)

    proxy = start(*flags)
    (our_replies, ours), (their_replies, theirs) = map(chat_about_pictures, (proxy, start_usual(*flags)))
    assert our_replies == their_replies
    assert_no_more(ours, theirs)
    assert proxy.settle()["stored_puts"] == 0
    check(proxy, bare, tokens(0))
    assert check(start(*flags), bare, tokens(0)).restored == (199 if is_current else 0)


@pytest.mark.parametrize(
    "flags", [("--embeddings", "--pooling", "mean"), ("--sleep-idle-seconds", 600)], ids=str
)
def test_a_server_that_cannot_be_cached_has_the_users_flags_alone(start, start_usual, flags):
    proxy = start(*flags)
    assert proxy.log.count("replica 0 runs uncached, with your flags alone: ") == 1
    words = Path(f"/proc/{proxy.pid_of(0)}/cmdline").read_text().split("\0")[:-1]
    assert words[:-2] == proxy.child.args[proxy.child.args.index("--") + 1 :]
    assert_no_more(
        converse(proxy, "messages", users=2), converse(start_usual(*flags), "messages", users=2), 0
    )


def test_a_build_that_refuses_the_proxys_flags_runs_without_them(site, daemon, model):
    launcher = site.directory / "old.sh"
    launcher.write_text('case "$*" in *--cache-ram*) exit 1;; esac; exec llama-server "$@"')
    proxy = site.proxy("--", "sh", launcher, "-m", model, "-c", 512, "--fit", "off")
    assert "with your flags alone: it doesn't start with" in proxy.log
    assert proxy.ok("/completion", request(tokens(0))).headers["X-Statecache-Bypass"] == "uncached replica"
