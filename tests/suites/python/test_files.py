"""Files as editors, shells and libraries save them, through the CLI, the daemon and Python."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch

import statecache as sc

PROGRAMS = Path(sc.__file__).parent / "bin"
TOKEN = "a-token-for-these-tests-0123456789"
ROWS = {"name": "k", "role": "key", "dtype": "f32", "shape": ["prefix_tokens", 4]}
MANIFEST = {"version": 1, "identity": {"weights": "größe"}, "tensors": [ROWS]}

SAVED_AS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "two-boms": lambda text: f"\ufeff{text}".encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "powershell": lambda text: f"\ufeff{text}".replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "blank-lines": lambda text: f"\n{text}".replace("\n", " \n\t\n").encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture(params=SAVED_AS)
def save(request, tmp_path):
    def write(name, text):
        (tmp_path / name).write_bytes(SAVED_AS[request.param](text))
        return tmp_path / name

    return write


def run(program, *words):
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("STATECACHE_", "AWS_"))
    }
    environment |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
    return subprocess.run(
        [PROGRAMS / program, *words], capture_output=True, text=True, timeout=60, env=environment
    )


def cli(*words):
    return json.loads(run("statecache", *words, "--json").stdout)


def test_every_file_reads_the_same_however_it_is_saved(save, tmp_path):
    manifest = save("manifest.json", json.dumps(MANIFEST, indent=2, ensure_ascii=False) + "\n")
    assert sc.Manifest.load(manifest) == sc.Manifest(MANIFEST)
    save("granted", f"# the team's\nanother-{TOKEN}\n{TOKEN}\n")
    token_file = save("token", f"# mine\n{TOKEN}\n")
    config = save(
        "config.toml", 'Capacity = "64 mib"\n[Namespaces.team]\nWRITE = [\n"Token-File:granted",\n]\n'
    )
    with sc.Daemon(tmp_path / "store", config=str(config)) as daemon:
        assert daemon.admin.stats()["capacity_bytes"] == 64 << 20
        client = daemon.client(namespace="team", token_file=token_file)
        client.put(sc.Manifest(MANIFEST), [5, 60, 700], {"k": torch.ones(3, 4)})
        flags = ["--connect", daemon.address, "--namespace", "team", "--token-file", token_file]
        for text in ("5\n60\n700\n", "5,\n60,\n700,\n", "[\n5,\n60,\n700\n]\n"):
            found = cli("lookup", "--manifest", manifest, "--tokens", save("ids", text), *flags)
            assert (found["tokens"], found["reason"]) == (3, "complete")


def check_credentials(path):
    bucket = ["--s3-url=s3://bucket", "--s3-endpoint=https://s3.invalid", f"--s3-credentials-file={path}"]
    return run("statecached", "--check-config", *bucket)


def test_aws_credentials_are_found_however_they_are_saved(save):
    key = "[other]\naws_secret_access_key = other\n[Default]\nAWS_ACCESS_KEY_ID = id\n"
    assert check_credentials(save("whole", f"{key}aws_secret_access_key=secret\n")).returncode == 0
    assert "has no secret access key" in check_credentials(save("half", key)).stderr


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(MANIFEST).replace("}]", "},\n]").encode(), "line 2, column 1: a trailing comma"),
        (json.dumps(MANIFEST).replace("]}]}", "]}], }").encode(), "a trailing comma"),
        (json.dumps(MANIFEST).replace("tensors", "Tensors").encode(), "did you mean 'tensors'"),
        (json.dumps(MANIFEST, ensure_ascii=False).encode("cp1252"), "save it as UTF-8"),
        (json.dumps(MANIFEST).encode("utf-32"), "UTF-32"),
        (json.dumps(MANIFEST).encode("utf-16-le"), "UTF-16 without a byte order mark"),
        (json.dumps(MANIFEST).encode("utf-16")[:-1], "starts as UTF-16"),
    ],
    ids=["list-comma", "object-comma", "case", "cp1252", "utf-32", "unmarked", "cut"],
)
def test_a_manifest_that_cannot_be_read_has_its_cause_named(tmp_path, content, cause):
    path = tmp_path / "manifest.json"
    path.write_bytes(content)
    assert cause in cli("manifest", "check", path)["error"]
    with pytest.raises(sc.InvalidArgumentError, match=cause):
        sc.Manifest.load(path)


@pytest.mark.parametrize("separator", ",;")
def test_a_separator_after_a_granted_token_is_named(tmp_path, separator):
    (tmp_path / "granted").write_text(f"\n{TOKEN}{separator}\n")
    (tmp_path / "config.toml").write_text('[namespaces.team]\nwrite = ["token-file:granted"]\n')
    refusal = run("statecached", "--check-config", "--config", tmp_path / "config.toml").stderr
    assert f"line 2: remove the '{separator}'" in refusal
    assert TOKEN not in refusal


DTYPES = {"f64": torch.float64, "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"i32": torch.int32, "u32": torch.uint32, "i64": torch.int64, "u8": torch.uint8}


def raw(tensor):
    return tensor.flatten().view(torch.uint8).tolist() if tensor.numel() else []


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt", "note": 'größe "1"\n'}], ids=str)
@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_safetensors_go_in_and_out_as_the_libraries_save_and_load_them(
    shared_daemon, tmp_path, library, metadata
):
    dtypes = {name: dtype for name, dtype in DTYPES.items() if (library, name) != ("numpy", "bf16")}
    specs = [ROWS | {"name": name, "dtype": name, "shape": ["prefix_tokens", 5]} for name in dtypes]
    tensors = {name: torch.arange(15).reshape(3, 5).to(dtype) for name, dtype in dtypes.items()}
    specs += [
        ROWS | {"name": "pooled", "shape": [{"prefix_tokens_div": 4}, 2]},
        {"name": "pending é", "role": "state", "dtype": "f16", "shape": [2, {"prefix_tokens_rem": 3}]},
        {"name": "step", "role": "state", "dtype": "i64", "shape": ["scalar"]},
    ]
    tensors |= {"pooled": torch.zeros(0, 2), "pending é": torch.zeros(2, 0).half(), "step": torch.tensor(7)}
    given, got = tmp_path / "given.safetensors", tmp_path / "got.safetensors"
    if library == "torch":
        specs.append(ROWS | {"name": "fp8", "dtype": "u8"})
        tensors["fp8"] = torch.arange(12).reshape(3, 4).to(torch.float8_e4m3fn)
        safetensors.torch.save_file(tensors, given, metadata)
    else:
        safetensors.numpy.save_file(
            {name: tensor.numpy() for name, tensor in tensors.items()}, given, metadata
        )
    (tmp_path / "manifest.json").write_text(json.dumps(MANIFEST | {"tensors": specs}))
    (tmp_path / "ids").write_text("1 2 3")
    request = [
        "--manifest",
        tmp_path / "manifest.json",
        "--tokens",
        tmp_path / "ids",
        "--salt",
        str(tmp_path),
    ]
    request += ["--connect", shared_daemon.address]
    put = cli("put", *request, "--input", given)
    assert put.get("tokens") == 3, put
    assert cli("get", *request, "--output", got)["tokens"] == 3
    with safetensors.safe_open(got, library) as file:
        loaded = {name: torch.as_tensor(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    assert {name: raw(tensor) for name, tensor in loaded.items()} == {
        name: raw(tensor) for name, tensor in tensors.items()
    }
    assert (loaded["pooled"].shape, loaded["pending é"].shape, loaded["step"].shape) == ((0, 2), (2, 0), (1,))
