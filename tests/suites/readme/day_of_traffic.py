"""Made-up traffic for a real daemon, whose clock is set to each hour of a day in turn."""

import random
import time
from pathlib import Path

import numpy as np

import statecache as sc

HOURS = 24
DATED_HOURS = range(14, 18)  # in these, the support bot's prompt starts with the time
PREFILL_TOKENS_PER_SECOND = 4000


def manifest_of(label):
    rows = {"name": "rows", "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", 256]}
    return sc.Manifest({"version": 1, "label": label, "identity": {"weights": label}, "tensors": [rows]})


class Bot:
    """Chats after one system prompt, which the engine's own cache sometimes has."""

    def __init__(self, name, model, system_tokens, chats):
        self.name, self.manifest, self._random = name, manifest_of(model), random.Random(name)
        self._system = self.text(system_tokens)
        self._chats = [[] for _ in range(chats)]

    def text(self, tokens):
        return [self._random.randrange(50000) for _ in range(tokens)]

    def serve(self, client, is_dated):
        chat = self._random.choice(self._chats)
        if len(chat) > 3000:
            chat.clear()
        chat += self.text(self._random.randrange(200, 700))
        prompt = self.text(8 if is_dated else 0) + self._system + chat
        number = self._random.getrandbits(63)
        with client.lookup(self.manifest, prompt, request=number) as hit:
            found = hit.tokens
        cached = min(found, len(self._system)) if self._random.random() < 0.3 else 0
        computed = len(prompt) - found
        outcome = sc.Outcome(
            request=number,
            prompt_tokens=len(prompt),
            engine_cached_tokens=cached,
            restored_tokens=found - cached,
            restore_seconds=(found - cached) / 200_000,
            prefill_tokens=computed,
            prefill_seconds=computed / PREFILL_TOKENS_PER_SECOND,
        )
        client.report(self.manifest, outcome)
        client.put(self.manifest, prompt, {"rows": np.zeros((len(prompt), 256), "u1")})


def run(directory, monkeypatch):
    """Gives the daemon, which still runs in the last hour."""
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    bots = [Bot("support-bot", "chat 8B", 1500, 16), Bot("code-agent", "coder 32B", 900, 10)]
    daemon = sc.Daemon(directory, capacity="10MiB")
    for hour in range(HOURS):
        daemon.stop()
        with monkeypatch.context() as patch:
            patch.setenv("LD_PRELOAD", str(library))
            patch.setenv("FAKETIME", f"@2026-12-14 {hour:02}:50:00")
            patch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
            patch.setenv("TZ", "UTC")
            daemon.start()
        requests = 0
        for bot, count in zip(bots, (24, 12), strict=True):
            client = daemon.client(name=bot.name, lookup_timeout=60)
            for _ in range(count):
                bot.serve(client, bot is bots[0] and hour in DATED_HOURS)
            requests += count
        deadline = time.monotonic() + 60
        while daemon.admin.stats()["requests"] < requests and time.monotonic() < deadline:
            time.sleep(0.01)
    return daemon
