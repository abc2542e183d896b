import json

import pytest
from engine import PAGE, Engine
from local import Offloading
from models import write_model
from router import check_events


class WithoutTokenizer(Engine):
    def ask(self, prompt, **fields):
        return super().ask(prompt, logprobs=None, **fields)


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model", "llama", {"num_hidden_layers": 2})


def publishing_on(port):
    return {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://*:{port}"}


def test_the_connector(daemon, model, tmp_path):
    def start(port):
        flags = ["--kv-events-config", json.dumps(publishing_on(port)), "--skip-tokenizer-init"]
        return WithoutTokenizer(daemon, model, tmp_path / f"{port}.log", *flags, events=True)

    check_events(daemon, start, PAGE)


def test_the_tier(daemon, model):
    check_events(
        daemon,
        lambda port: Offloading(daemon, model, {"events": True}, kv_events_config=publishing_on(port)),
        PAGE,
    )


def test_events_need_a_publisher(daemon, model):
    with pytest.raises(ValueError, match="set enable_kv_cache_events in --kv-events-config"):
        Offloading(daemon, model, {"events": True})
