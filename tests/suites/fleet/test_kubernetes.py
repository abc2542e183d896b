"""config/kubernetes.yaml agrees with the image and the daemon. No cluster is involved."""

import re
import tomllib
from pathlib import Path

import yaml
from states import put, restore, text
from support import check_config, free_port, page

ROOT = Path(__file__).parents[3]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
IMAGE = dict(re.findall(r"(STATECACHE_\w+)=(\S+)", DOCKERFILE))
OBJECTS = {each["kind"]: each for each in yaml.safe_load_all((ROOT / "config/kubernetes.yaml").read_text())}
POD = OBJECTS["DaemonSet"]["spec"]["template"]["spec"]
(DAEMON,) = POD["containers"]
CONFIG = OBJECTS["ConfigMap"]["data"][Path(IMAGE["STATECACHE_CONFIG"]).name]
SETTINGS = tomllib.loads(CONFIG)


def volume_of(pod, file):
    mounts = pod["containers"][0]["volumeMounts"]
    (name,) = [mount["name"] for mount in mounts if Path(mount["mountPath"]) == Path(file).parent]
    (volume,) = [volume for volume in pod["volumes"] if volume["name"] == name]
    return volume


def test_the_config_passes_the_check_and_serves_the_probes(fleet, server, proxy, tmp_path):
    (tmp_path / "statecache.toml").write_text(CONFIG)
    own = [f"--s3-endpoint={proxy.endpoint}", f"--s3-credentials-file={server.credentials_file}"]
    done = check_config("--config", tmp_path / "statecache.toml", *own)
    assert (done.returncode, proxy.requests) == (0, []), done.stdout
    assert SETTINGS["s3_url"] in done.stdout

    port = free_port()
    node = fleet.node(config=tmp_path / "statecache.toml", metrics_listen=f"127.0.0.1:{port}")
    put(node.client(), text(100))
    node.settle()
    assert restore(fleet.node().client(), text(100)) == 100
    ports = {each["name"]: each["containerPort"] for each in DAEMON["ports"]}
    for probe in (DAEMON["livenessProbe"]["httpGet"], DAEMON["readinessProbe"]["httpGet"]):
        assert SETTINGS["metrics_listen"] == f"0.0.0.0:{ports[probe['port']]}"
        assert page(port, probe["path"])


def test_the_daemon_has_the_user_and_the_paths_of_the_image():
    context = POD["securityContext"]
    assert context["runAsNonRoot"]
    assert f"\nUSER {context['runAsUser']}:{context['runAsGroup']}\n" in DOCKERFILE
    assert volume_of(POD, IMAGE["STATECACHE_CONFIG"])["configMap"] == OBJECTS["ConfigMap"]["metadata"]
    assert volume_of(POD, SETTINGS["s3_credentials_file"])["secret"]["defaultMode"] == 0o440
    assert not {f"STATECACHE_{name.upper()}" for name in SETTINGS} & IMAGE.keys()

    ids = {name: number for number, name in re.findall(r"groupadd --gid (\d+) (\S+)", DOCKERFILE)}
    directories = re.findall(r"install -d -m (\d+) -o (\S+) -g (\S+) (\S+)", DOCKERFILE)
    assert POD["initContainers"][0]["command"][-1].splitlines() == [
        f"install -d -m {mode} -o {ids[owner]} -g {ids[group]} {path}"
        for mode, owner, group, path in directories
    ]


def test_the_engine_reaches_the_data_socket_and_nothing_else():
    engine, socket = OBJECTS["Pod"]["spec"], IMAGE["STATECACHE_SOCKET"]
    assert engine["containers"][0]["env"] == [{"name": "STATECACHE_ADDRESS", "value": socket}]
    assert engine["volumes"] == [volume_of(engine, socket)] == [volume_of(POD, socket)]
    assert volume_of(POD, IMAGE["STATECACHE_ADMIN_SOCKET"]) not in engine["volumes"]
    context = engine["securityContext"]
    assert f"--gid {context['supplementalGroups'][0]} statecache-clients" in DOCKERFILE
    assert context["runAsUser"] not in (0, POD["securityContext"]["runAsUser"])  # those need no grant
