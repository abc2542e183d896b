"""The rendered objects agree with Kubernetes' schemas, the image, the docs and each other."""

import json
import re
import tomllib

import kubernetes_validate
import pytest
from chart import (
    CHART,
    DOCKERFILE,
    DOCS,
    ENGINE,
    EXAMPLE,
    IMAGE_ENV,
    ROOT,
    config_text,
    helm,
    pod_spec,
    render,
    volume_of,
)

EXTRAS = {
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"disk": "nvme"},
    "priorityClassName": "high",
    "serviceAccountName": "statecache",
    "podLabels": {"team": "ml", "app.kubernetes.io/name": "other"},
    "podAnnotations": {"owner": "ml"},
    "maxUnavailable": 2,
    "extraEnv": [
        {"name": "AWS_SECRET_ACCESS_KEY", "valueFrom": {"secretKeyRef": {"name": "s3", "key": "key"}}}
    ],
    "extraVolumes": [{"name": "memory", "emptyDir": {"medium": "Memory"}}],
    "extraVolumeMounts": [{"name": "memory", "mountPath": "/memory"}],
}
each_kind_of_values = pytest.mark.parametrize(
    "values", [{}, EXAMPLE | EXTRAS], ids=["defaults", "everything"]
)


@pytest.fixture(scope="module")
def defaults():
    return render({})


@pytest.fixture(scope="module")
def example():
    return render(EXAMPLE)


@each_kind_of_values
def test_helm_lint_passes(values):
    done = helm("lint", "--strict", values=values)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout


@each_kind_of_values
def test_the_objects_fit_the_schemas_and_select_the_pods(values):
    objects = render(values)
    labels = objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"]
    for kind, each in objects.items():
        if kind != "PodMonitor":  # its schema is the operator's
            kubernetes_validate.validate(each, "1.30", strict=True)
        if "spec" in each:
            selector = each["spec"]["podSelector" if kind == "NetworkPolicy" else "selector"]
            assert selector["matchLabels"].items() <= labels.items()
    assert labels["app.kubernetes.io/name"] == "statecache"


def test_the_defaults_need_no_operator_and_no_secret(defaults):
    assert defaults.keys() == {"ConfigMap", "DaemonSet", "NetworkPolicy"}
    assert "secret" not in json.dumps(defaults).lower()


def test_the_image_has_the_projects_version(defaults):
    (version,) = re.findall(r"project\(statecache VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    assert pod_spec(defaults)["containers"][0]["image"].endswith(f":{version}")
    assert f"the tag `{version}`" in DOCS


def test_the_daemon_has_the_user_and_the_paths_of_the_image(example):
    spec = pod_spec(example)
    context = spec["securityContext"]
    assert f"\nUSER {context['runAsUser']}:{context['runAsGroup']}\n" in DOCKERFILE
    assert volume_of(spec, IMAGE_ENV["STATECACHE_CONFIG"])["projected"]["defaultMode"] == 0o440
    assert context["fsGroup"] == context["runAsGroup"]
    assert (
        not {f"STATECACHE_{name.upper()}" for name in tomllib.loads(config_text(example))} & IMAGE_ENV.keys()
    )

    ids = {name: number for number, name in re.findall(r"groupadd --gid (\d+) (\S+)", DOCKERFILE)}
    directories = re.findall(r"install -d -m (\d+) -o (\S+) -g (\S+) (\S+)", DOCKERFILE)
    assert spec["initContainers"][0]["command"][-1].splitlines() == [
        f"install -d -m {mode} -o {ids[owner]} -g {ids[group]} {path}"
        for mode, owner, group, path in directories
    ]


def test_the_daemon_has_no_privileges(defaults):
    spec = pod_spec(defaults)
    assert spec["securityContext"]["runAsNonRoot"]
    assert (spec["automountServiceAccountToken"], spec["enableServiceLinks"]) == (False, False)
    assert spec["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": True,
        "capabilities": {"drop": ["ALL"]},
    }
    assert "initContainers" not in pod_spec(render({"hostPaths": {"prepare": False}}))


def test_the_engine_reaches_the_data_socket_and_nothing_else(defaults):
    kubernetes_validate.validate(ENGINE, "1.30", strict=True)
    daemon, engine, socket = pod_spec(defaults), ENGINE["spec"], IMAGE_ENV["STATECACHE_SOCKET"]
    assert engine["containers"][0]["env"] == [{"name": "STATECACHE_ADDRESS", "value": socket}]
    assert engine["volumes"] == [volume_of(engine, socket)] == [volume_of(daemon, socket)]
    assert volume_of(daemon, IMAGE_ENV["STATECACHE_ADMIN_SOCKET"]) not in engine["volumes"]
    context = engine["securityContext"]
    assert f"--gid {context['supplementalGroups'][0]} statecache-clients" in DOCKERFILE
    assert context["runAsUser"] not in (0, daemon["securityContext"]["runAsUser"])  # those need no grant


def test_only_prometheus_and_peers_reach_the_ports(defaults, example):
    monitoring = {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}
    metrics = {"from": [monitoring], "ports": [{"port": 9464}]}
    peers = {"from": [{"podSelector": example["DaemonSet"]["spec"]["selector"]}], "ports": [{"port": 7411}]}
    assert defaults["NetworkPolicy"]["spec"]["ingress"] == [metrics]
    assert example["NetworkPolicy"]["spec"]["ingress"] == [metrics, peers]
    assert render({"networkPolicy": {"metricsFrom": []}})["NetworkPolicy"]["spec"]["ingress"] == []

    ports = {each["name"]: each["containerPort"] for each in pod_spec(example)["containers"][0]["ports"]}
    assert ports[example["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["port"]] == 9464
    assert tomllib.loads(config_text(example))["listen"] == f"0.0.0.0:{ports['data']}"


def test_a_changed_config_replaces_each_pod_after_the_old_one_has_ended(defaults):
    before, after = (
        defaults["DaemonSet"]["spec"],
        render({"settings": {"capacity": "1T"}})["DaemonSet"]["spec"],
    )
    assert before["template"] != after["template"]
    assert after["updateStrategy"]["rollingUpdate"]["maxSurge"] == 0


def test_the_dashboard_is_shipped_unchanged(example):
    (shipped,) = example["Dashboard"]["data"].values()
    assert json.loads(shipped) == json.loads((CHART / "grafana-dashboard.json").read_text())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": {}}, "image.repository is required"),
        ({"tenant": {}}, "tenant"),
        ({"tenants": {"a": {"write": ["user:1"], "ttl": "1h"}}}, "ttl"),
        ({"tenants": {"a": {"quota": "1G"}}}, "tenants.a needs write or read"),
        ({"tenants": {"a": {"write": ["hunter2"]}}}, "tenants.a.write[0]: expected secret:NAME"),
        ({"bucket": {"url": "s3://a/b"}}, "needs bucket.endpoint"),
        ({"bucket": EXAMPLE["bucket"] | {"credentialsSecret": ""}}, "needs bucket.credentialsSecret"),
        ({"bucket": EXAMPLE["bucket"] | {"endpoint": "https://a:hunter2@b"}}, "has a password"),
        ({"directory": {"url": "valkey://:hunter2@valkey"}}, "use directory.urlSecret"),
        ({"directory": EXAMPLE["directory"] | {"tlsSecret": ""}}, "needs directory.tlsSecret"),
        ({"extraEnv": [{"name": "AWS_SECRET_ACCESS_KEY", "value": "hunter2"}]}, "secretKeyRef"),
        ({"extraEnv": [{"name": "STATECACHE_DIRECTORY", "value": "valkey://:hunter2@a"}]}, "secretKeyRef"),
        ({"settings": {"metrics_listen": "off"}}, "the probes need"),
        ({"hostPaths": {"store": "/run/statecache/statecache"}}, "must lie outside"),
        ({"hostPaths": {"store": "/mnt"}}, "gets a new owner"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_is_refused_without_repeating_a_secret(values, message):
    done = helm("template", "cache", values=values)
    assert done.returncode != 0
    assert message in done.stderr
    assert "hunter2" not in done.stderr
