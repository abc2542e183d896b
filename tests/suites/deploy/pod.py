"""A real daemon, started from the rendered objects as a kubelet would, in a directory that stands for /."""

import json
import os
import random
import struct
import subprocess
import tempfile
import tomllib
from pathlib import Path

from chart import IMAGE_ENV, ROOT, config_text, pod_spec, volume_of
from loopback import ServerProcess

MANIFEST = ROOT / "examples/first-hit/manifest.json"


def prompt(seed, length=512):
    return random.Random(seed).choices(range(50000), k=length)


def state_of(tokens):
    """A safetensors file for MANIFEST."""
    size = len(tokens) * 64
    names = [f"layers.{layer}.{role}" for layer in (0, 1) for role in ("key", "value")]
    tensor = {"dtype": "F16", "shape": [1, 2, len(tokens), 16]}
    tensors = {name: tensor | {"data_offsets": [i * size, (i + 1) * size]} for i, name in enumerate(names)}
    header = json.dumps(tensors).encode()
    finite = bytes(byte & 0x3F for byte in range(256))
    return (
        struct.pack("<Q", len(header))
        + header
        + random.Random(tokens[0]).randbytes(4 * size).translate(finite)
    )


class Pod:
    """`secrets` maps each Secret's name to its keys and their text. Only the daemon's ports differ from the
    chart's: they are free ones on loopback."""

    def __init__(self, root, objects, secrets=None):
        self.root = root
        self._objects = objects
        self._spec = pod_spec(objects)
        (self.container,) = self._spec["containers"]
        self.settings = tomllib.loads(config_text(objects))
        for mount in self.container["volumeMounts"]:
            self.path(mount["mountPath"]).mkdir(parents=True)
        self.project(secrets or {})

        variables = dict(IMAGE_ENV)
        for each in self.container.get("env", []):
            if reference := each.get("valueFrom", {}).get("secretKeyRef"):
                variables[each["name"]] = secrets[reference["name"]][reference["key"]]
            else:
                variables[each["name"]] = each["value"]
        # Nothing else is inherited, so no daemon finds the AWS account of whoever runs this.
        self._environment = {"PATH": os.environ["PATH"], "HOME": str(root)} | {
            name: "\n".join(
                str(self.path(line)) if line.startswith("/") else line for line in text.split("\n")
            )
            for name, text in variables.items()
        }

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def project(self, secrets):
        """Writes the config's volume as a kubelet does: a new folder each time, behind links."""
        config = IMAGE_ENV["STATECACHE_CONFIG"]
        files = {}
        for source in volume_of(self._spec, config)["projected"]["sources"]:
            if secret := source.get("secret"):
                files |= {item["path"]: secrets[secret["name"]][item["key"]] for item in secret["items"]}
            else:
                assert source["configMap"]["name"] == self._objects["ConfigMap"]["metadata"]["name"]
                files |= self._objects["ConfigMap"]["data"]
        mount = self.path(config).parent
        folder = Path(tempfile.mkdtemp(prefix="..", dir=mount))
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
            (folder / name).chmod(0o440)
        (mount / "..new").symlink_to(folder.name)
        (mount / "..new").replace(mount / "..data")
        for name in {Path(name).parts[0] for name in files}:
            if not (mount / name).is_symlink():
                (mount / name).symlink_to(f"..data/{name}")

    def run(self, *command):
        return subprocess.run(
            command, env=self._environment, cwd=self.root, capture_output=True, text=True, timeout=60
        )

    def check_config(self):
        """The settings as the daemon understands them, with the chart's own ports."""
        done = self.run("statecached", "--check-config")
        assert done.returncode == 0, done.stderr
        return tomllib.loads(done.stdout)

    def admin(self, *words):
        done = self.run("statecache", *words, "--json")
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def _client(self, command, tokens, *flags):
        (self.root / "tokens.json").write_text(json.dumps(tokens))
        return self.run("statecache", command, f"--manifest={MANIFEST}", "--tokens=tokens.json", *flags)

    def put(self, tokens, *flags):
        """The exit status."""
        (self.root / "put.safetensors").write_bytes(state_of(tokens))
        return self._client("put", tokens, "--input=put.safetensors", *flags).returncode

    def restores(self, tokens, *flags):
        """Whether a get gives all that `put` stores for them."""
        done = self._client("get", tokens, "--output=got.safetensors", "--timeout=40s", *flags)
        assert done.returncode in (0, 1), done.stderr
        payload = state_of(tokens)[-256 * len(tokens) :]
        return done.returncode == 0 and (self.root / "got.safetensors").read_bytes().endswith(payload)

    @property
    def metrics_address(self):
        return self.admin("status")["metrics_listen"]

    def __enter__(self):
        self.check_config()
        ports = [key for key in ("listen", "metrics_listen") if key in self.settings]
        flags = [f"--{key.replace('_', '-')}=127.0.0.1:0" for key in ports]
        self._process = ServerProcess(
            ["statecached", *flags],
            lambda: self.run("statecache", "status").returncode == 0,
            env=self._environment,
            cwd=self.root,
        )
        return self

    def __exit__(self, *_):
        self._process.kill()
