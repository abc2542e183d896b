"""What users do with a llama-server, timed through the proxy and without it. docs/llama.md has the method."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from llama_programs import Proxy, Server, Site

ROUNDS = 3
REPLY_TOKENS = 24
QUESTION_WORDS = 48
SMALL_CACHE_RAM_MIB = 128
# Each is one token.
_WORDS = ["time", "year", "people", "way", "day", "man", "thing", "woman"]
_WORDS += ["life", "child", "world", "school", "state", "family", "student", "group"]
_TOOL = {
    "name": "read",
    "description": "Reads a file",
    "input_schema": {"type": "object", "properties": {"path": {"type": "string"}}},
}


class Chat:
    """One user's conversation about a document that no other has."""

    def __init__(self, draw: random.Random, document_words: int) -> None:
        self._draw = random.Random(draw.random())
        self._document = f"{self._draw.randrange(10**6)} {self._words(document_words)}"
        self._turns: list[dict[str, Any]] = []

    def _words(self, count: int) -> str:
        return " ".join(self._draw.choices(_WORDS, k=count))

    def ask(self, server: Server) -> None:
        self._turns.append({"role": "user", "content": self._words(QUESTION_WORDS)})
        messages = [{"role": "system", "content": self._document}, *self._turns]
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "ignore_eos": True}
        reply = server.ok("/v1/chat/completions", body)
        self._turns.append({"role": "assistant", "content": reply.json["choices"][0]["message"]["content"]})

    def use_tool(self, server: Server) -> None:
        """These models call no tools, so a call takes the place of the reply."""
        self._turns = self._turns or [{"role": "user", "content": self._words(QUESTION_WORDS)}]
        body = {"system": self._document, "tools": [_TOOL], "messages": self._turns, "stream": True}
        server.ok("/v1/messages", body | {"max_tokens": REPLY_TOKENS})
        name = f"call_{len(self._turns)}"
        call = {"type": "tool_use", "id": name, "name": "read", "input": {"path": self._words(2)}}
        result = {"type": "tool_result", "tool_use_id": name, "content": self._words(150)}
        self._turns += [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]


def _one_chat(server: Server, draw: random.Random) -> None:
    chat = Chat(draw, 1000)
    for _ in range(8):
        chat.ask(server)


def _more_users_than_slots(server: Server, draw: random.Random) -> None:
    def converse(chat: Chat) -> None:
        for _ in range(3):
            chat.ask(server)

    with ThreadPoolExecutor(6) as users:
        list(users.map(converse, [Chat(draw, 500) for _ in range(6)]))


def _users_in_turn(server: Server, draw: random.Random, users: int = 3, words: int = 600) -> None:
    for chat in [Chat(draw, words) for _ in range(users)] * 4:
        chat.ask(server)


def _agent(server: Server, draw: random.Random) -> None:
    chat = Chat(draw, 1000)
    for _ in range(8):
        chat.use_tool(server)


def _misses(server: Server, draw: random.Random) -> None:
    for _ in range(8):
        Chat(draw, 450).ask(server)


def settle(server: Server) -> None:
    if isinstance(server, Proxy) and (status := server.settle())["failed_saves"]:
        raise RuntimeError(f"a save was lost: {status}")


Workload = Callable[[Server, random.Random], None]
_WORKLOADS: dict[str, Workload] = {
    "one chat": _one_chat,
    "three users in turn": _users_in_turn,
    "six users at once": _more_users_than_slots,
    "an agent with tools": _agent,
    "all misses": _misses,
}


class Comparison:
    """Both servers get the same flags and the same requests, with no pause between two."""

    def __init__(self, site: Site, title: str, flags: Sequence[object]) -> None:
        self._site, self._title, self._flags = site, title, flags

    def _start(self, *more: object) -> list[Server]:
        flags = (*self._flags, *more)
        return [self._site.server(*flags), self._site.proxy("--", "llama-server", *flags)]

    def _report(self, name: str, bare_s: float, ours_s: float) -> float:
        print(
            f"  {f'{self._title}, {name}':<44}{bare_s:>8.2f}{ours_s:>8.2f}{bare_s / ours_s:>8.2f}", flush=True
        )
        return bare_s / ours_s

    def _time(self, name: str, servers: Sequence[Server], workload: Workload, rounds: int) -> float:
        times: list[list[float]] = [[], []]
        for number in range(rounds):
            for side in (0, 1) if number % 2 else (1, 0):
                started = time.perf_counter()
                workload(servers[side], random.Random(f"{name} {number}"))
                times[side].append(time.perf_counter() - started)
                settle(servers[side])  # so that its last save doesn't slow the other
        return self._report(name, *map(statistics.median, times))

    def with_usual_caches(self) -> list[float]:
        servers = self._start()
        chats = [[Chat(random.Random(user), 1000) for user in range(2)] for _ in servers]
        for server, own in zip(servers, chats, strict=True):
            for chat in own:
                chat.ask(server)
            settle(server)
        ratios = [self._time(name, servers, workload, ROUNDS) for name, workload in _WORKLOADS.items()]

        for server in servers:
            server.stop()
        servers, times = self._start(), []
        for server, own in zip(servers, chats, strict=True):
            started = time.perf_counter()
            for chat in own:
                chat.ask(server)
            times.append(time.perf_counter() - started)
            server.stop()
        return [*ratios, self._report("two chats after a restart", *times)]

    def with_small_caches(self) -> float:
        servers = self._start("--cache-ram", SMALL_CACHE_RAM_MIB)
        name = "more users than the caches hold"
        ratio = self._time(name, servers, lambda server, draw: _users_in_turn(server, draw, 8, 1200), 1)
        for server in servers:
            server.stop()
        return ratio
