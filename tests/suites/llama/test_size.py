"""`statecache size` on a GGUF file, against the manifest that the proxy makes from the real server."""

import json

import models
import pytest
from llama_programs import program
from support import store, tokens


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_gguf_file_gives_the_size_that_the_proxy_stores(site, start, model, family):
    store(start(), tokens(0))

    def size(*words):
        run = site.run(program("statecache"), "size", *words, "--prompt-tokens", 1000, "--json")
        assert run.returncode == 0, run.stdout
        return json.loads(run.stdout)["raw_bytes"]

    # Some builds need a row or two more than attention sees, in each of the two layers that slide.
    row_bytes = 2 * 2 * models.WIDTH * 2 if family == "window" else 0
    assert size() - size(model) in (0, row_bytes, 2 * row_bytes)
