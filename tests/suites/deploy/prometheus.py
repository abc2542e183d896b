"""A real Prometheus on loopback, which scrapes a pod as the Prometheus Operator would have it."""

import json
import math
import time
import urllib.parse

from loopback import ServerProcess, fetch, free_ports, wait_for

NODE = "node-1"


def scrape_config(objects, address):
    monitor = objects["PodMonitor"]
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert endpoint.keys() == {"port", "interval", "relabelings"}, "this doesn't know the others' effect"
    namespace = monitor["metadata"]["namespace"]
    discovered = {"__meta_kubernetes_namespace": namespace, "__meta_kubernetes_pod_node_name": NODE}
    job = objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"][monitor["spec"]["jobLabel"]]
    # The operator sets these before the monitor's own rules run.
    added = {"job": job, "namespace": namespace, "pod": "cache-x7k2p", "container": "statecached"}
    names = {"sourceLabels": "source_labels", "targetLabel": "target_label"}
    return {
        "job_name": "podMonitor",
        "scrape_interval": endpoint["interval"],
        "static_configs": [{"targets": [address], "labels": discovered | added}],
        "relabel_configs": [
            {names.get(key, key): value for key, value in rule.items()} for rule in endpoint["relabelings"]
        ],
    }


class Prometheus:
    def __init__(self, directory, objects, target):
        self._directory = directory
        self._moment = {}
        self._address = f"127.0.0.1:{free_ports(1)[0]}"
        (directory / "prometheus.yml").write_text(
            json.dumps({"scrape_configs": [scrape_config(objects, target)]})
        )

    def ask(self, call, **arguments):
        return json.loads(fetch(self._address, f"/api/v1/{call}?{urllib.parse.urlencode(arguments)}"))["data"]

    def query(self, expression):
        """The labels and value of each series. NaN and infinity are left out, since they draw nothing."""
        result = self.ask("query", query=expression, **self._moment)["result"]
        series = [(each["metric"], float(each["value"][1])) for each in result]
        return [(labels, value) for labels, value in series if math.isfinite(value)]

    def advance(self):
        """Waits for a scrape. Queries then run as of that one, since a later one may time out."""
        self._moment = {}
        later = f"timestamp(statecache_build_info) > {time.time()}"
        ((_, scraped),) = wait_for(lambda: self.query(later))
        self._moment = {"time": scraped + 0.002}

    def __enter__(self):
        command = ["prometheus", f"--web.listen-address={self._address}"]
        self._process = ServerProcess(command, lambda: self.query("up == 1"), cwd=self._directory)
        return self

    def __exit__(self, *_):
        self._process.kill()
