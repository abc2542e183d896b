"""`statecache report`, after traffic through real engines, and as a page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import day_of_traffic
from terminal import PROGRAMS, WAIT_SECONDS, free_port
from test_examples import fetch, of_kind, serve_llama

WRAPPED = """
import json, statecache, torch
from statecache.transformers import wrap
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
model = wrap(model, statecache.Client(name="notebook"), timeout=30, always_restore=True)
counts = []
for question in range(3):
    tokens = torch.tensor([[*range(100, 300), *range(1000 + 50 * question, 1040 + 50 * question)]])
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=1)
    model.statecache.drain()
    counts.append([tokens.numel(), model.statecache.last.restored_tokens[0]])
print(json.dumps(counts))
"""

MEASURE = """<script>
const all = (selector) => [...document.querySelectorAll(selector)];
const boxes = all("svg text").map((text) => text.getBoundingClientRect());
const meet = (a, b) =>
  a !== b && a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
document.body.textContent = JSON.stringify({
  is_too_wide: document.documentElement.scrollWidth > innerWidth,
  labels_overlap: boxes.some((a) => boxes.some((b) => meet(a, b))),
  restored_heights: all("rect").filter((_, i) => i % 4 == 0).map((bar) => bar.getBoundingClientRect().height),
  fetched: performance.getEntriesByType("resource").length,
});
</script>"""


def test_the_report_answers_four_questions_and_agrees_with_two_engines(terminal):
    (terminal.directory / "wrapped.py").write_text(WRAPPED)
    (command,) = (example.text for example in of_kind("cli") if example.text.startswith("statecache report"))
    address = f"127.0.0.1:{free_port()}"
    llama_counts = []
    with terminal.daemon(str(PROGRAMS / "statecached")):
        for questions in (["one", "two"], ["three", "four"]):  # the restart empties the server's own cache
            with serve_llama(terminal, of_kind("llama")[0], address):
                for question in questions:
                    chat = {
                        "messages": [{"role": "user", "content": "hello " * 40 + question}],
                        "max_tokens": 4,
                    }
                    usage = json.loads(fetch(f"http://{address}/v1/chat/completions", chat)[1])["usage"]
                    llama_counts.append(
                        [usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]]
                    )
                    fetch(f"http://{address}/statecache?wait=1")
        wrap_counts = json.loads(
            terminal.run("python wrapped.py", cwd=terminal.directory)[0].splitlines()[-1]
        )
        terminal.cli("flush")
        text, answer = terminal.run(command, command + " --json")
    print(text)

    for is_wrap, counts in ((False, llama_counts), (True, wrap_counts)):
        rows = [row for row in json.loads(answer)["clients"] if (row["client"] == "notebook") == is_wrap]
        assert sum(row["requests"] for row in rows) == len(counts)
        assert sum(row["prompt_tokens"] for row in rows) == sum(prompt for prompt, _ in counts)
        cached = sum(row["restored_tokens"] + row["engine_cached_tokens"] for row in rows)
        assert cached == sum(cached for _, cached in counts)
        assert sum(row["restored_tokens"] for row in rows) >= 240
        assert sum(row["saved_prefill_seconds"] for row in rows) > 0
    assert "That spared the engines" in text
    assert re.search(r"hottest prefixes\n.*\n(.*\n)?.* 200 +3 +no\n", text)
    assert "Twice the disk would give 0.0 more points" in text
    assert "Hit rate over time" in text


def chromium(directory, page, *flags):
    offline = [
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
        "--disable-background-networking",
    ]
    command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--hide-scrollbars", *offline]
    command += [f"--user-data-dir={directory}/profile", *flags, page.as_uri()]
    environment = os.environ | {"HOME": str(directory), "XDG_CONFIG_HOME": str(directory)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=WAIT_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_page_shows_why_the_hit_rate_dropped(terminal, monkeypatch):
    page = terminal.directory / "report.html"
    daemon = day_of_traffic.run(terminal.directory / "store", monkeypatch)
    try:
        terminal.cli(f"report --html {page} --admin-socket {daemon.admin_socket}")
        print(terminal.cli(f"report --admin-socket {daemon.admin_socket}"))
        answer, lately = daemon.admin.report(), daemon.admin.report(since="3h")
    finally:
        daemon.stop()
    assert (len(answer["periods"]), answer["totals"]["requests"]) == (24, 24 * 36)
    assert (answer["drop"]["start"], answer["drop"]["cause"]) == ("2026-12-14T14:00:00Z", "diverged")
    assert lately["periods"] == answer["periods"][-4:]
    assert "fell most at 2026-12-14 14:00" in page.read_text()

    measured = terminal.directory / "measured.html"
    measured.write_text(re.sub(r"<meta http-equiv.*", "", page.read_text()).replace("</body>", MEASURE))
    for width in (1000, 500):
        shown = chromium(terminal.directory, measured, f"--window-size={width},900", "--dump-dom")
        facts = json.loads(re.search(r"<body>(.*?})", shown, re.S)[1])
        assert (facts["is_too_wide"], facts["labels_overlap"], facts["fetched"]) == (False, False, 0)
        scales = [
            h / p["hit_rate"] for h, p in zip(facts["restored_heights"], answer["periods"], strict=True)
        ]
        assert 50 < min(scales) <= max(scales) < 1.02 * min(scales)

    picture = terminal.directory / "report.png"
    chromium(terminal.directory, page, "--window-size=980,1290", f"--screenshot={picture}")
    assert picture.stat().st_size > 20_000
    if "README_SUITE_PICTURE" in os.environ:
        shutil.copy(picture, Path(os.environ["README_SUITE_PICTURE"]))
