"""The dashboard's queries, in a real Prometheus that scrapes a real daemon. Grafana itself isn't involved."""

import json
import os
import re

import pytest
from chart import CHART, render
from pod import Pod, prompt
from prometheus import NODE, Prometheus

DASHBOARD = json.loads((CHART / "grafana-dashboard.json").read_text())
QUERIES = {
    (panel["title"], target["legendFormat"]): target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", [])
}
ALL = {"job": "statecache", "instance": ".*", "namespace": ".*", "__range": "5m", "__rate_interval": "5m"}
LONG, SHORT = 4096, 512  # tokens; a long prompt takes 1 MiB


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen the tenant "chat" hit every time, and "search" cycle through more than the store holds."""
    grant = {"write": [f"user:{os.getuid()}"]}
    objects = render(
        {
            "settings": {"capacity": "16 MiB", "eviction": "lru"},
            "tenants": {"chat": grant, "search": grant},
            "podMonitor": {"enabled": True, "interval": "500ms"},
        }
    )
    chat, search = ("--namespace=chat", "--client-name=web"), ("--namespace=search", "--client-name=batch")
    with (
        Pod(tmp_path_factory.mktemp("pod"), objects) as pod,
        Prometheus(tmp_path_factory.mktemp("prometheus"), objects, pod.metrics_address) as started,
    ):
        # Prometheus takes a series' first sample as its start.
        assert not pod.restores(prompt("chat", SHORT), *chat)
        assert not pod.restores(prompt("search", SHORT), *search)
        started.advance()
        assert pod.put(prompt("chat", SHORT), *chat) == 0
        for _ in range(3):
            assert pod.restores(prompt("chat", SHORT), *chat)
        for seed in [*range(20)] * 2:
            if not pod.restores(prompt(seed, LONG), *search):
                assert pod.put(prompt(seed, LONG), *search) == 0
        started.advance()
        yield started


def expand(expression, **chosen):
    return re.sub(r"\$(\w+)", lambda match: (ALL | chosen)[match[1]], expression)


def shown(prometheus, title, legend, **chosen):
    """What that query draws, by the name that Grafana gives each series."""
    return {
        re.sub(r"{{(\w+)}}", lambda match, labels=labels: labels[match[1]], legend): value
        for labels, value in prometheus.query(expand(QUERIES[title, legend], **chosen))
    }


def test_no_query_is_left_out():
    assert len(QUERIES) == json.dumps(DASHBOARD).count('"expr"') > 0


@pytest.mark.parametrize(("title", "legend"), QUERIES)
def test_every_query_returns_data(prometheus, title, legend):
    assert shown(prometheus, title, legend)
    assert not shown(prometheus, title, legend, instance="another-node")
    # One side of an "or" could hide a wrong name on the other.
    names = set(re.findall(r"statecache_\w+", QUERIES[title, legend]))
    assert names <= set(prometheus.ask("label/__name__/values"))


def test_the_variables_offer_the_job_the_node_and_the_tenants(prometheus):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered[variable["name"]] = prometheus.ask(
                f"label/{label}/values", **{"match[]": expand(selector)}
            )
    assert offered == {"job": ["statecache"], "instance": [NODE], "namespace": ["chat", "search"]}


def test_the_label_namespace_is_only_ever_the_tenant(prometheus):
    assert prometheus.ask("label/namespace/values") == ["chat", "search"]
    assert prometheus.ask("label/kubernetes_namespace/values") == ["infra"]


def test_it_shows_what_was_restored_and_for_whom(prometheus):
    restored = shown(prometheus, "Tokens restored", "restored", namespace="chat")["restored"]
    assert 3 * SHORT <= restored < 6 * SHORT  # Prometheus extrapolates beyond the first sample
    rates = shown(prometheus, "Hit rate by namespace", "{{namespace}}")
    assert rates == pytest.approx({"chat": 1, "search": 0}, abs=0.3)
    (model,) = shown(prometheus, "Tokens restored by model", "{{model}} {{manifest}}")
    assert "toy" in model


def test_it_blames_eviction_and_recommends_a_bigger_disk(prometheus):
    lost = shown(prometheus, "Why were tokens lost?", "{{reason}}")
    assert lost["evicted"] > sum(lost.values()) / 2
    # Twice the disk would hold the first round, and so serve the second.
    assert shown(prometheus, "Twice the disk would add", "gain")["gain"] == pytest.approx(0.5, abs=0.2)


def test_a_healthy_daemon_shows_no_failure(prometheus):
    for title, legend in QUERIES:
        if title == "Failing now":
            assert shown(prometheus, title, legend) == {legend: 0}
