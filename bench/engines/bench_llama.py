"""statecache-llama, beside a bare llama-server with its default settings."""

import json
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path

import llama_gguf
import llama_workloads
import misses_and_hits
from llama_programs import Server, Site

CHATS = 20
SYSTEM_SENTENCES = 100
CHAT_REPLY_TOKENS = 32
_NOUNS = ("orders", "refunds", "invoices", "parcels", "accounts", "repairs", "gifts", "returns")


class Engine:
    def __init__(self, server: Server) -> None:
        self._server = server

    def ask(self, prompt: list[int], reply_tokens: int) -> tuple[float, int]:
        body = {
            "prompt": prompt,
            "n_predict": reply_tokens,
            "temperature": 0,
            "stream": True,
            # After random tokens the model may say half a character, which the server fails on.
            "grammar": "root ::= [ -~]+",
        }
        started = time.perf_counter()
        with self._server.send("/completion", body) as connection:
            response = connection.getresponse()
            if response.status != 200:
                raise RuntimeError(f"/completion gave {response.status}: {response.read()!r}")
            events = [(time.perf_counter(), line[6:]) for line in response if line.startswith(b"data: ")]
        reused = int(json.loads(events[-1][1])["timings"]["cache_n"])
        if int(response.headers.get("X-Statecache-Restored", reused)) != reused:
            raise RuntimeError("the hit came from the server's own slot, and not from the store")
        return events[0][0] - started, reused

    def settle(self) -> None:
        llama_workloads.settle(self._server)


def _chats() -> list[dict[str, object]]:
    draw = random.Random(1)
    rules = (f"Desk {draw.randrange(100)} handles {draw.choice(_NOUNS)}." for _ in range(SYSTEM_SENTENCES))
    system = {"role": "system", "content": " ".join(rules)}
    questions = (f"I am customer {n}. Who handles {draw.choice(_NOUNS)}?" for n in range(CHATS))
    reply = {"temperature": 0, "max_tokens": CHAT_REPLY_TOKENS, "ignore_eos": True}
    return [{"messages": [system, {"role": "user", "content": question}], **reply} for question in questions]


def disk(command: Sequence[object]) -> None:
    """Each chat is saved as a slot file by the server that the proxy stores it from."""
    with Site() as site:
        site.daemon()
        slots = site.directory / "slots"
        slots.mkdir()
        server = site.server(*command, "-np", 1, "--cache-ram", 0, "--slot-save-path", slots)
        proxy = site.proxy("--slot-dir", slots, "--upstream", server.url)
        slot_bytes = tokens = 0
        for chat in _chats():
            proxy.ok("/v1/chat/completions", chat)
            Engine(proxy).settle()
            saved = server.ok("/slots/0?action=save", {"filename": "chat.bin"}).json
            slot_bytes += (slots / "chat.bin").stat().st_size
            tokens += saved["n_saved"]
        if (saves := proxy.status()["saves"]) != CHATS:
            raise RuntimeError(f"{saves} of {CHATS} chats were stored")
        stored = site.stored_bytes()
    print(f"llama.cpp, {CHATS} chats of {tokens // CHATS} tokens that share a system prompt")
    print(f"  {stored / 1e6:.1f} MB in the store, {slot_bytes / 1e6:.1f} MB as slot files", flush=True)


def beside_bare(dense: Path, threads: int, only: str | None) -> dict[str, float]:
    usual, crowded = [], []
    print(f"{'llama.cpp with its own caches on':<46}{'bare, s':>8}{'proxy':>8}{'ratio':>8}")
    for title, model in (("dense", dense), ("hybrid", llama_gguf.random_hybrid())):
        with Site() as site:
            site.daemon()
            template = site.directory / "template.jinja"
            template.write_text(llama_gguf.TOOLS_TEMPLATE)
            flags = (
                "-m",
                model,
                "-t",
                threads,
                "--temp",
                0,
                "--chat-template-file",
                template,
            )
            comparison = llama_workloads.Comparison(site, title, flags)
            if only != "users_bare":
                usual += comparison.with_usual_caches()
            if only != "worst_bare":
                crowded.append(comparison.with_small_caches())
    ratios = {"worst_bare": usual and usual + crowded, "users_bare": crowded}
    return {name: min(each) for name, each in ratios.items() if each}


def first_tokens(command: Sequence[object]) -> dict[str, float]:
    with Site() as site:
        site.daemon()
        bare = Engine(site.server(*command))
        # With these flags a hit can come only from the daemon.
        cached = Engine(site.proxy("--", "llama-server", *command, "-np", 1, "--cache-ram", 0))
        return misses_and_hits.compare("llama.cpp", bare, cached, "ttft_hit", misses_and_hits.PREFIX_TOKENS)


def measure(only: str | None) -> dict[str, float]:
    try:
        model = llama_gguf.smollm2()
    except OSError as error:
        print(f"{llama_gguf.SMOLLM2} can't be had: {error}\nThe llama.cpp ratios are left out.")
        return {}
    # llama.cpp counts the machine's cores, even those that this process may not use.
    threads = len(os.sched_getaffinity(0))
    command = ["-m", model, "-t", threads]
    print(f"llama.cpp with {llama_gguf.SMOLLM2} in f16", flush=True)
    ratios: dict[str, float] = {}
    if only in (None, "disk"):
        disk(command)
    if only in (None, "ttft_hit"):
        ratios |= first_tokens(command)
    if only in (None, "worst_bare", "users_bare"):
        ratios |= beside_bare(model, threads, only)
    return ratios


if __name__ == "__main__":
    misses_and_hits.main(measure, "llama_")
