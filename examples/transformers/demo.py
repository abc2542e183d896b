"""Two replicas of a chat model answer questions on one long document, and share its state."""

import argparse
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import statecache
from statecache.transformers import wrap

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
DOCUMENT = Path(__file__).parents[2] / "docs" / "operating.md"
DOCUMENT_TOKENS = 3000
REPLY_TOKENS = 24


@dataclass(frozen=True)
class Answer:
    first_token_s: float
    prompt_tokens: int
    restored_tokens: int
    text: str


class Stopwatch:
    """A streamer. The first thing that it is given is the prompt."""

    def __init__(self) -> None:
        self.times = [time.perf_counter()]

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


replica: dict[str, Any] = {}  # of this process


def start_replica(address: str, models: tuple[str, ...], document: str) -> str:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in models:
        try:
            tokenizer = AutoTokenizer.from_pretrained(name)
            model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            break
        except OSError:
            if name == models[-1]:
                raise
    limit = min(DOCUMENT_TOKENS, model.config.max_position_embeddings - 128)
    document = tokenizer.decode(tokenizer.encode(document, add_special_tokens=False)[:limit])
    replica.update(model=wrap(model, statecache.Client(address)), tokenizer=tokenizer, document=document)
    return name


def ask(question: str) -> Answer:
    model, tokenizer = replica["model"], replica["tokenizer"]
    text = f"{replica['document']}\n\nAnswer in one sentence. {question}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    else:
        inputs = tokenizer(f"{text}\nAnswer:", return_tensors="pt")
    watch = Stopwatch()
    output = model.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False, streamer=watch)
    model.statecache.drain()
    reuse = model.statecache.last
    reply = tokenizer.decode(output[0, reuse.prompt_tokens[0] :], skip_special_tokens=True)
    return Answer(watch.times[2] - watch.times[0], reuse.prompt_tokens[0], reuse.restored_tokens[0], reply)


def chart(title: str, answers: dict[str, Answer]) -> str:
    longest_s = max(answer.first_token_s for answer in answers.values())
    height = 50 + 34 * len(answers)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="760" height="{height}" font-family="sans-serif" '
        'font-size="14">',
        f'<rect width="760" height="{height}" fill="white"/>',
        f'<text x="12" y="26" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (label, answer) in enumerate(answers.items()):
        top, width = 44 + 34 * row, 380 * answer.first_token_s / longest_s
        colour = "#1a7f64" if answer.restored_tokens else "#8c959f"
        lines += [
            f'<text x="12" y="{top + 17}">{escape(label)}</text>',
            f'<rect x="300" y="{top}" width="{width:.1f}" height="24" fill="{colour}"/>',
            f'<text x="{308 + width:.1f}" y="{top + 17}">{answer.first_token_s:.2f} s</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"a name on the hub, or a directory (default: {MODELS[0]})")
    parser.add_argument("--document", type=Path, default=DOCUMENT, help="a UTF-8 text file")
    parser.add_argument("--chart", type=Path, help="also draw the times into this SVG file")
    arguments = parser.parse_args()
    models = (arguments.model,) if arguments.model else MODELS
    try:
        document = arguments.document.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"can't read the document: {error}")

    answers: dict[str, Answer] = {}

    def show(label: str, process: ProcessPoolExecutor, question: str) -> None:
        answer = answers[label] = process.submit(ask, question).result()
        reused = f"{answer.restored_tokens} of {answer.prompt_tokens} tokens restored"
        print(f"\n{label}: first token after {answer.first_token_s:.2f} s, {reused}")
        print(f"  {question}\n  {answer.text.strip()!r}", flush=True)

    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, spawn) as first,
        ProcessPoolExecutor(1, spawn) as second,
    ):
        with statecache.Daemon(directory) as daemon:
            starts = [
                each.submit(start_replica, daemon.address, models, document) for each in (first, second)
            ]
            name, _ = (start.result() for start in starts)
            print(f"Two replicas of {name} are running.", flush=True)
            show("Replica A, cold", first, "What is this document about?")
            show("Replica B, from A's state", second, "What does the capacity bound?")
            os.kill(daemon.pid, signal.SIGKILL)
        with daemon:
            show("Replica B, after kill -9 and a restart", second, "How is the daemon installed?")

    if arguments.chart:
        tokens = min(answer.prompt_tokens for answer in answers.values())
        title = (
            f"Time to first token: {name.rpartition('/')[2]}, {tokens:,} tokens, {os.cpu_count()} CPU cores"
        )
        arguments.chart.write_text(chart(title, answers))


if __name__ == "__main__":
    main()
