"""--upstream joins servers whose flags the proxy can't see."""

import models
import pytest
from support import assert_right, check, complete, request, reuse, store, tokens

PROMPT = tokens(0)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_upstreams_share_state(join, start_upstream, bare):
    store(join(start_upstream()), PROMPT)
    assert reuse(check(join(start_upstream("-np", 2)), bare, PROMPT)) == (199, 199)


@pytest.mark.parametrize("change", ["rope", "lora"])
def test_an_upstream_that_differs_misses(site, join, start_upstream, start_bare, change):
    lora = models.write_lora(site.directory / "lora.gguf")
    flags = {"rope": ("--rope-freq-base", 500), "lora": ("--lora", lora)}[change]
    store(join(start_upstream()), PROMPT)
    assert reuse(check(join(start_upstream(*flags)), start_bare(*flags), PROMPT)) == (0, 0)


def test_an_upstream_whose_file_is_no_longer_the_one_that_it_loaded_runs_uncached(
    site, join, start_upstream, start_bare, model
):
    """The two differ in one token, which no probe would find."""
    store(join(start_upstream()), PROMPT)
    tuned = models.write(site.directory / "tuned.gguf", "dense")
    models.set_embedding(tuned, ord("z"), 1.0)
    link = site.directory / "current.gguf"
    link.symlink_to(tuned)
    upstream = start_upstream(model=link)
    link.unlink()
    link.symlink_to(model)
    proxy = join(upstream)
    assert reuse(check(proxy, start_bare(model=tuned), PROMPT)) == (0, 0)
    assert "changed after the server started" in proxy.log


def test_one_proxy_keeps_unlike_upstreams_apart(join, start_upstream, start_bare):
    settings = [(), ("--rope-freq-base", 500)]
    proxy = join(*(start_upstream(*flags) for flags in settings))
    assert len({replica["manifest"] for replica in proxy.status()["replicas"]}) == 2
    bare = [start_bare(*flags) for flags in settings]
    for seed in (0, 1, 2, 0, 1, 2):
        reply = store(proxy, tokens(seed))
        assert_right(reply, bare[int(reply.headers["X-Statecache-Replica"])], tokens(seed))


@pytest.mark.parametrize("fault", ["no slot path", "another slot path"])
def test_an_upstream_that_cannot_save_for_us_runs_uncached(site, join, start_bare, bare, fault):
    proxy = join(start_bare(*(() if fault == "no slot path" else ("--slot-save-path", site.directory))))
    assert "--slot-save-path" in proxy.until_logged("replica 0 runs uncached: .*")[0]
    assert "X-Statecache-Bypass" in check(proxy, bare, PROMPT).headers


def test_model_names_the_file_when_the_servers_path_is_not_ours(site, join, start_upstream, model):
    store(join(start_upstream()), PROMPT)
    path = models.write(site.directory / "model.gguf", "dense")
    upstream = start_upstream(model=path)
    path.unlink()
    assert "--model" in join(upstream).until_logged("replica 0 runs uncached: .*")[0]
    assert reuse(store(join(upstream, own=("--model", model)), PROMPT)) == (199, 199)


def test_the_others_carry_on_when_an_upstream_dies(join, start_upstream, bare):
    upstreams = [start_upstream(), start_upstream()]
    proxy = join(*upstreams)
    holder = int(store(proxy, PROMPT).headers["X-Statecache-Replica"])
    upstreams[holder].kill()
    reply = complete(proxy, PROMPT)
    assert (reply.headers["X-Statecache-Replica"], *reuse(reply)) == (str(1 - holder), 199, 199)
    assert_right(reply, bare, PROMPT)


def test_an_upstream_that_comes_back_with_other_settings_misses(site, join, start_upstream, start_bare):
    upstream, flags = start_upstream(), ("--rope-freq-base", 500)
    proxy, bare = join(upstream), start_bare(*flags)
    store(proxy, PROMPT)
    store(proxy, tokens(1))
    upstream.kill()
    start_upstream(*flags, port=upstream.port)
    reply = proxy.until(
        lambda: (r := proxy.call("/completion", request(PROMPT))).status == 200 and r, "a reply"
    )
    assert_right(reply, bare, PROMPT)
