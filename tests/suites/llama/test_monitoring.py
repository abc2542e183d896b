"""What operators see of the proxy and of each replica."""

import json
import re
import signal

from llama_programs import eventually, program
from support import complete, store, tokens


def samples_of(proxy, key=None):
    lines = proxy.ok("/metrics", key=key).body.decode().splitlines()
    types = [line.split()[2] for line in lines if line.startswith("# TYPE")]
    assert len(types) == len(set(types))
    return {name: float(value) for name, value in (line.rsplit(" ", 1) for line in lines if line[0] != "#")}


def test_metrics_have_every_replica_and_the_proxys_own(daemon, start):
    store(start(), tokens(0))
    proxy = start("--metrics", replicas=2)
    complete(proxy, tokens(0))
    complete(proxy, tokens(1, 50), cache_prompt=False)
    samples = samples_of(proxy)
    computed = [samples[f'llamacpp:prompt_tokens_total{{replica="{replica}"}}'] for replica in (0, 1)]
    assert 49 <= computed[1] - computed[0] <= 50  # beside what each computed for the proxy's probes
    assert samples["statecache_llama_restored_tokens_total"] == 199
    assert samples["statecache_llama_computed_tokens_total"] == 51
    assert samples['statecache_llama_bypasses_total{reason="cache_prompt"}'] == 1
    assert samples["statecache_llama_daemon_up"] == 1
    daemon.kill()
    eventually(lambda: samples_of(proxy)["statecache_llama_daemon_up"] == 0, "the daemon's absence")


def test_metrics_need_the_servers_key_and_not_its_flag(start):
    proxy = start("--api-key", "right")
    assert proxy.call("/metrics").status == 401
    assert samples_of(proxy, "right")['statecache_llama_replica_ready{replica="0"}'] == 1


def test_a_save_that_the_daemon_never_got_has_failed(daemon, start):
    proxy = start()
    store(proxy, tokens(0))
    daemon.kill()
    complete(proxy, tokens(1))
    status = proxy.settle()
    assert (status["saves"], status["failed_saves"]) == (1, 1)


def test_each_replica_has_its_number_in_the_log_and_a_client_name(site, start):
    proxy = start(replicas=2, own=("--client-name", "chat"))
    for seed in (0, 1):
        store(proxy, tokens(seed))
    assert set(re.findall(r"^replica (\d): .*model loaded", proxy.log, re.MULTILINE)) == {"0", "1"}
    assert all(
        re.match(r"replica \d: |\S+ statecache-llama |listening", line) for line in proxy.log.splitlines()
    )
    clients = json.dumps(json.loads(site.run(program("statecache"), "clients", "--json").stdout))
    assert set(re.findall(r'"chat[^"]*"', clients)) == {'"chat-0"', '"chat-1"'}


def test_an_idle_slot_is_saved_without_being_asked(start):
    proxy = start()
    complete(proxy, tokens(0))
    eventually(lambda: proxy.status()["stored_puts"] == 1, "the save")


def test_a_stop_saves_the_slots(start):
    first = start()
    complete(first, tokens(0))
    first.child.send_signal(signal.SIGINT)
    first.child.wait(30)
    assert complete(start(), tokens(0)).restored == 199
