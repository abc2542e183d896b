"""examples/llama-embed, built as a user would: against an installed statecache and llama.cpp."""

import shutil
import subprocess
from pathlib import Path

import models
import pytest
from llama_programs import program
from support import complete, text

EXAMPLE = Path(__file__).parents[3] / "examples" / "llama-embed"
PACKAGE = """
add_library(llama INTERFACE IMPORTED)
target_include_directories(llama INTERFACE "{0}")
target_link_libraries(llama INTERFACE "{0}/libllama.so" "{0}/libggml.so" "{0}/libggml-base.so")
"""


@pytest.fixture(scope="module")
def embed(tmp_path_factory):
    work = tmp_path_factory.mktemp("embed")
    programs = Path(shutil.which("llama-server")).resolve().parent
    llama = programs.parent
    if (programs / "llama.h").exists():  # as ./dev builds it
        llama = work
        (work / "llama-config.cmake").write_text(PACKAGE.format(programs))
    elif not any(llama.glob("lib*/cmake/llama")):
        pytest.skip(f"the llama-server on PATH has no CMake package under {llama}")
    for arguments in (
        ["--install", program("statecached").parents[1], "--prefix", work / "prefix"],
        [
            "-S",
            EXAMPLE,
            "-B",
            work / "build",
            "-G",
            "Ninja",
            f"-DCMAKE_PREFIX_PATH={work / 'prefix'};{llama}",
        ],
        ["--build", work / "build"],
    ):
        subprocess.run(["cmake", *arguments], check=True, timeout=300)
    return work / "build" / "llama-embed"


@pytest.mark.parametrize("family", models.FAMILIES)
def test_a_second_run_restores_and_gives_the_servers_next_token(site, daemon, embed, model, bare):
    expected = complete(bare, text(0)).json["tokens"][0]
    for weights, restored in [("first", 0), ("first", 199), ("second", 0)]:
        result = site.run(embed, model, weights, text(0))
        assert result.returncode == 0, result.stderr
        assert result.stdout == f"restored {restored} of 200 tokens\nnext token: {expected}\n"
