import json

import pytest
from router import check_events
from server import PAGE, Server, write_model


@pytest.mark.parametrize("ranks", [1, 2])
def test_sglang(daemon, tmp_path, ranks):
    model = write_model(tmp_path / "model", 1)

    def start(port):
        events = json.dumps({"publisher": "zmq", "endpoint": f"tcp://*:{port}"})
        flags = ["--kv-events-config", events, "--tp-size", ranks]
        return Server(daemon, model, tmp_path / f"{port}.log", *flags, options=["events=true"])

    check_events(daemon, start, PAGE)
