"""Every example in the README is found by its content, and is either run or reported as skipped."""

import json
import os
import re
import shlex
import urllib.request
from pathlib import Path

import pytest
from pages import ROOT, examples
from terminal import PROGRAMS, WAIT_SECONDS, free_port

README = examples((ROOT / "README.md").read_text())

# An example belongs to the first kind that matches its start. Each kind has a test below.
KINDS = {
    "daemon": r"\./dev run\b",
    "cli": r"statecache |export PATH=|cd examples/",
    "package": r"\./dev package$",
    "build": r"\./dev build\b",
    "help": r"\./dev help$",
    "llama": r"statecache-llama ",
    "vllm": r"vllm serve ",
    "sglang": r"python -m sglang\.launch_server ",
    "transformers": r"(?s).*from statecache\.transformers import wrap",
    "long": r"\./dev (test|lint|bench|demo|wheel)\b",
    "listed": r"git clone |cd statecache$|\.ci/run$|python3 -m venv |pip install ",
}


def kind_of(example):
    return next((kind for kind, pattern in KINDS.items() if re.match(pattern, example.text)), None)


def of_kind(kind):
    return [example for example in README if kind_of(example) == kind]


def each(kind):
    return pytest.mark.parametrize("example", of_kind(kind), ids=lambda example: example.text[:40])


def fetch(url, body=None):
    """Gives the headers and the text."""
    request = urllib.request.Request(url, body and json.dumps(body).encode())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(request, timeout=WAIT_SECONDS) as reply:
        return reply.headers, reply.read().decode()


def test_every_example_is_run_or_listed():
    assert [example.text for example in README if not kind_of(example)] == [], "add these to KINDS"
    unchecked = [example.text for example in README if example.shown_output and kind_of(example) != "cli"]
    assert unchecked == [], "no test compares the output that is shown for these"
    assert {"daemon", "cli", "llama", "vllm", "sglang", "transformers"} <= set(map(kind_of, README))


def test_a_new_example_is_noticed():
    page = "```sh\nstatecache stats \\\n  --json  # prose\n# {}\nfrobnicate\n```\n```python\nprint(1)\n```\n"
    assert [(kind_of(example), example.text, example.shown_output) for example in examples(page)] == [
        ("cli", "statecache stats --json", ["{}"]),
        (None, "frobnicate", []),
        (None, "print(1)", []),
    ]


def test_the_command_line_prints_what_is_shown(terminal):
    # The block that stores a prompt comes first. The others go on in its terminal.
    put = next(example for example in README if example.text.startswith("statecache put "))
    session = sorted(of_kind("cli"), key=lambda example: example.block != put.block)
    assert put.shown_output
    with terminal.daemon("./dev run"):
        outputs = terminal.run(*(example.text for example in session))
    for example, output in zip(session, outputs, strict=True):
        if example.shown_output:
            assert output.splitlines() == example.shown_output, example.text
        elif example.text.startswith("statecache top"):
            assert "restored" in output
        elif example.text.startswith("statecache explain"):
            assert "diverged" in output


@each("daemon")
def test_the_daemon_serves_with_those_flags(terminal, example):
    address = f"127.0.0.1:{free_port()}"
    command = re.sub(r"(?<=--metrics-listen )\S+", address, example.text)
    with terminal.daemon(command):
        assert str(terminal.directory) in terminal.cli("status")
        if address in command:
            assert "statecache_capacity_bytes" in fetch(f"http://{address}/metrics")[1]


@each("package")
def test_the_package_has_the_daemon_and_its_units(terminal, example):
    # That file lists what the user installed, and may be root's.
    installed = "cat build/release/install_manifest.txt || true"
    contents = "dpkg-deb --contents build/package/statecache_*.deb"
    before, _, files, after = terminal.run(installed, example.text, contents, installed)
    assert before == after
    assert "/usr/bin/statecached\n" in files
    assert "/statecached.service\n" in files


@pytest.mark.parametrize("command", [example.text for example in of_kind("build")] or ["./dev build"])
def test_the_build_gives_the_proxy(terminal, command):
    _, usage = terminal.run(command, "build/release/bin/statecache-llama --help")
    assert "--replicas" in usage


@each("help")
def test_help_lists_this_suite(terminal, example):
    assert "\n  readme " in terminal.run(example.text)[0]


def serve_llama(terminal, example, address):
    directory = Path(os.environ["README_SUITE_LLAMA_DIR"])
    server = (directory / "llama-server").readlink()
    terminal.environment["PATH"] = f"{PROGRAMS}:{terminal.environment['PATH']}:{server.parent}"
    # Port 8080 may be someone else's, and on a busy machine the default timeout could turn a hit into a miss.
    command = example.text.replace(" ", f" --listen {address} --timeout 30s ", 1)

    def probe():
        assert all(
            replica["ready"] for replica in json.loads(fetch(f"http://{address}/statecache")[1])["replicas"]
        )

    return terminal.serve(command, probe, cwd=directory)


@each("llama")
def test_the_proxy_restores_a_prompt_after_a_restart(terminal, example):
    address = f"127.0.0.1:{free_port()}"
    chat = {"messages": [{"role": "user", "content": "hello " * 40}], "max_tokens": 4}

    def restored_tokens():
        with serve_llama(terminal, example, address):
            headers, _ = fetch(f"http://{address}/v1/chat/completions", chat)
            fetch(f"http://{address}/statecache?wait=1")
        return int(headers["X-Statecache-Restored"])

    with terminal.daemon(str(PROGRAMS / "statecached")):
        assert restored_tokens() == 0
        assert restored_tokens() >= 240


@each("transformers")
def test_the_second_run_restores_all_but_the_last_token(terminal, example):
    (terminal.directory / "example.py").write_text(example.text)
    first, second = terminal.run("python example.py", "python example.py", cwd=terminal.directory)
    report = re.compile(r"(.*)\nReuse\(prompt_tokens=\((\d+),\), restored_tokens=\((\d+),\)")
    answer, prompt_tokens, restored_tokens = report.search(first).groups()
    assert restored_tokens == "0"
    assert report.search(second).groups() == (answer, prompt_tokens, str(int(prompt_tokens) - 1))


def test_the_first_example_of_the_python_page(terminal):
    example = next(e for e in examples((ROOT / "docs/python.md").read_text()) if e.language == "python")
    (terminal.directory / "example.py").write_text(example.text)
    (output,) = terminal.run("python example.py", cwd=terminal.directory)
    shown = re.findall(r"print\(.*\)  # (.*)", example.text)
    assert shown
    assert output.splitlines() == shown


@each("vllm")
def test_vllm_is_told_of_a_connector_that_exists(example):
    words = shlex.split(example.text)
    config = json.loads(words[words.index("--kv-transfer-config") + 1])
    module = ROOT.joinpath("python", *config["kv_connector_module_path"].split("."), "__init__.py")
    assert re.search(rf'__all__ = .*"{config["kv_connector"]}"', module.read_text())
    pytest.skip("only the connector's name was checked; ./dev test vllm starts vLLM")


@each("sglang")
def test_sglang_takes_its_flags_from_a_module_that_exists(example):
    module = re.search(r"\$\(python -m (\S+)\)", example.text)[1]
    assert ROOT.joinpath("python", *module.split("."), "__main__.py").is_file()
    pytest.skip("only the module's name was checked; ./dev test sglang starts SGLang")


@each("long")
def test_a_long_command_exists(terminal, example):
    _, command, *rest = shlex.split(example.text)
    usage = terminal.run("./dev help")[0]
    commands, suites = usage.split("\nSuites:")
    assert f"\n  {command} " in commands
    if command == "test" and rest and not rest[0].startswith("-"):
        assert f"\n  {rest[0]} " in suites
    pytest.skip(f"it exists, and is too long to run here: {example.text}")


@each("listed")
def test_a_setup_command_parses(terminal, example):
    terminal.run(f"bash -n -c {shlex.quote(example.text)}")
    pytest.skip(f"only its syntax was checked: {example.text}")
