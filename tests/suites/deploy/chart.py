"""Renders the chart, and reads what it must agree with: the Dockerfile and the examples of its docs."""

import json
import re
import subprocess
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[3]
CHART = ROOT / "packaging/helm/statecache"
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE_ENV = dict(re.findall(r"(STATECACHE_\w+)=(\S+)", DOCKERFILE))
DOCS = (ROOT / "docs/kubernetes.md").read_text()
ENGINE, EXAMPLE = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", DOCS, re.DOTALL))


def helm(*words, values):
    values = {"image": {"repository": "registry.example.com/statecache"}} | values
    command = ["helm", *words, CHART, "--namespace=infra", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, timeout=60)


def render(values):
    """The objects by kind. The dashboard's ConfigMap is under "Dashboard"."""
    done = helm("template", "cache", values=values)
    assert done.returncode == 0, done.stderr
    return {
        "Dashboard" if each["metadata"]["name"].endswith("-dashboard") else each["kind"]: each
        for each in yaml.safe_load_all(done.stdout)
    }


def pod_spec(objects):
    return objects["DaemonSet"]["spec"]["template"]["spec"]


def config_text(objects):
    return objects["ConfigMap"]["data"][Path(IMAGE_ENV["STATECACHE_CONFIG"]).name]


def volume_of(spec, file):
    """The volume that the pod's container has that file's directory from."""
    (container,) = spec["containers"]
    (name,) = [
        each["name"] for each in container["volumeMounts"] if Path(each["mountPath"]) == Path(file).parent
    ]
    (volume,) = [volume for volume in spec["volumes"] if volume["name"] == name]
    return volume
