"""Runs a page's commands in bash, where every default leads into a private directory."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import time

from pages import ROOT

WAIT_SECONDS = 300
PROGRAMS = ROOT / "build/release/bin"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Terminal:
    def __init__(self, directory):
        self.directory = directory
        settings = ("STATECACHE_", "LLAMA_", "NOTIFY_SOCKET")
        self.environment = {
            name: value
            for name, value in os.environ.items()
            if name == "STATECACHE_JOBS" or not name.startswith(settings)
        }
        # Downloaded models stay where they are.
        caches = os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", str(directory)) + "/.cache"
        self.environment.setdefault("HF_HOME", f"{caches}/huggingface")
        self.environment["HF_HUB_DISABLE_TELEMETRY"] = "1"
        for name in ("XDG_RUNTIME_DIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
            self.environment[name] = str(directory)

    def run(self, *commands, cwd=ROOT):
        """Runs them in one shell, and gives what each printed. All must succeed."""
        script = "".join(f"{{ {command}\n}} 2>&1 || exit\nprintf '\\0'\n" for command in commands)
        shell = self._shell(script, cwd, subprocess.PIPE)
        try:
            outputs = shell.communicate(timeout=WAIT_SECONDS)[0].split("\0")
        finally:
            _kill_group(shell)
        assert shell.returncode == 0, f"{commands[len(outputs) - 1]} gave {shell.returncode}:\n{outputs[-1]}"
        return outputs[:-1]

    def cli(self, arguments):
        return self.run(f"{shlex.quote(str(PROGRAMS / 'statecache'))} {arguments}")[0]

    @contextlib.contextmanager
    def serve(self, command, probe, cwd=ROOT):
        """Runs a server from when `probe` stops failing to the block's end, where Ctrl-C must end it well."""
        with (self.directory / "servers.log").open("a") as log:
            server = self._shell(f"exec {command}", cwd, log)
        try:
            deadline = time.monotonic() + WAIT_SECONDS
            while True:
                assert server.poll() is None, f"{command} ended with status {server.returncode}"
                try:
                    probe()
                    break
                except (AssertionError, OSError):
                    if time.monotonic() > deadline:
                        raise
                    time.sleep(0.1)
            yield
            os.killpg(server.pid, signal.SIGINT)
            assert server.wait(WAIT_SECONDS) == 0
        finally:
            _kill_group(server)
            print((self.directory / "servers.log").read_text(errors="replace")[-3000:])

    def daemon(self, command):
        return self.serve(command, lambda: self.cli("status"))

    def _shell(self, script, cwd, output):
        return subprocess.Popen(
            ["bash", "-c", script],
            cwd=cwd,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )


def _kill_group(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
