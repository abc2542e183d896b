"""Which files count as an engine's weights, and which changes to them are noticed."""

import time
from types import SimpleNamespace

import pytest
from models import repoint

from statecache._model_files import changed_since
from statecache.vllm._weights import digest_of_weights


def now():
    time.sleep(0.02)  # files' times are coarse
    moment = time.time_ns()
    time.sleep(0.02)
    return moment


def write(path, content=b"weights"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def digest(directory):
    model = SimpleNamespace(model=str(directory), model_weights="", revision=None)
    load = SimpleNamespace(load_format="auto", download_dir=None)
    return digest_of_weights(
        SimpleNamespace(model_config=model, load_config=load, instance_id=f"{now()}_dp1"), model
    )


def test_weights_in_subfolders_count_and_the_folders_name_does_not(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "memo"))
    for name, subfolder, content in (
        ("a", "tower", b"1"),
        ("b", "tower", b"1"),
        ("c", "tower", b"2"),
        ("d", "x", b"1"),
    ):
        write(tmp_path / name / "model.safetensors")
        write(tmp_path / name / subfolder / "model.safetensors", content)
    write(tmp_path / "b" / "original" / "model.safetensors")
    a, b, c, d = (digest(tmp_path / name) for name in "abcd")
    assert a == b
    assert len({a, c, d}) == 3


def swap(place, name):
    (place / name).rename(place / "old")
    (place / f"{name}.new").rename(place / name)


CHANGES = {
    "a file is written": lambda top: write(top / "releases/1/model/w"),
    "the first link moves": lambda top: repoint(top / "current", "releases/2"),
    "a link behind it moves": lambda top: repoint(top / "releases/stable", "2"),
    "the folder is swapped": lambda top: swap(top / "releases/1", "model"),
    "and then marked": lambda top: (swap(top / "releases/1", "model"), write(top / "releases/1/model/ready")),
    "a folder above is swapped": lambda top: swap(top / "releases", "1"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_on_the_way_to_a_file_is_noticed_and_its_neighbours_are_not(tmp_path, change):
    for folder in ("1/model", "1/model.new", "1.new/model", "2/model"):
        write(tmp_path / "releases" / folder / "w")
    (tmp_path / "releases/stable").symlink_to("../releases/1")
    (tmp_path / "current").symlink_to("releases/stable")
    files, began = [tmp_path / "current/model/w"], now()
    write(tmp_path / "log")
    write(tmp_path / "releases/3/model/w")
    assert changed_since(files, began) is None
    CHANGES[change](tmp_path)
    assert changed_since(files, began) is not None
