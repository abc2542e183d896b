"""Writes a store with the daemon's clock in 2020, so that what has expired and what is past stay so."""

import os
import shutil
from pathlib import Path
from unittest import mock

import torch
from models import MANIFESTS, prompt
from record import save_json
from writer import Writer, native

import statecache as sc

CAPACITY = "32MiB"
YEAR = 365 * 86400
WIDE_TOKENS = 64


def faked_clock(**variables):
    (library,) = Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1")
    clock = variables | {"TZ": "UTC", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    return mock.patch.dict(os.environ, clock, LD_PRELOAD=str(library), FAKETIME_FORCE_MONOTONIC_FIX="0")


def write_ghosts(writer):
    """Half again as much as fits. It is then cleared, so that only the sample remembers it."""
    wide, prompts = sc.Manifest(MANIFESTS["wide"]), [prompt(WIDE_TOKENS, 100 * n) for n in range(48)]
    rows = {"k": torch.zeros(wide.shape("k", WIDE_TOKENS), dtype=torch.uint8)}
    for given in prompts:
        writer.client("sample").put(wide, native(given), rows, sync=True)
    writer.daemon.admin.clear(namespace="sample")
    writer.put("wide", prompt(1))  # keeps the manifest known
    return [given["tokens"][0][0] for given in prompts]


def write_usage(writer):
    """Each figure differs from the others, so that two can't change places."""
    plain, client = sc.Manifest(MANIFESTS["plain"]), writer.client("billed", "engine")
    writer.put("plain", prompt(16), "billed")
    client.lookup(plain, native(prompt(40)), request=1).release()
    outcome = sc.Outcome(
        request=1,
        prompt_tokens=40,
        engine_cached_tokens=3,
        restored_tokens=8,
        restore_seconds=0.25,
        prefill_tokens=29,
        prefill_seconds=14.5,
    )
    client.report(plain, outcome)
    while not (report := writer.daemon.admin.report(namespace="billed"))["totals"]["requests"]:
        pass
    assert report["totals"]["saved_prefill_seconds"] == 4
    assert report["totals"]["lost_tokens"]["not_restored"] == 5
    return {name: report[name] for name in ("since", "totals", "clients")}


def gains_of(store, first_tokens):
    with sc.Daemon(store, capacity=CAPACITY) as daemon:
        client = daemon.client(namespace="sample", lookup_timeout=60)
        for first in first_tokens:
            client.lookup(sc.Manifest(MANIFESTS["wide"]), native(prompt(WIDE_TOKENS, first))).release()
        daemon.admin.flush()
        sizes = daemon.admin.report(since="1h")["disk"]["other_sizes"]
    assert sizes[0]["hit_rate_gain"] < 0 < sizes[1]["hit_rate_gain"], sizes
    return sizes


def write_aged(folder, scratch):
    store = scratch / "aged"
    with faked_clock(FAKETIME="@2020-01-02 03:00:00"), sc.Daemon(store, capacity=CAPACITY) as daemon:
        writer = Writer(daemon)
        first_tokens = write_ghosts(writer)
        report = write_usage(writer)
        # In another unit, one of the two would change its fate.
        writer.put("plain", prompt(9, 200), time_to_live=YEAR)
        writer.put("plain", prompt(9, 300), time_to_live=100 * YEAR)
        lapsed, lasting = (writer.read("plain", prompt(9, first), 9) for first in (200, 300))
    assert report["since"].startswith("2020")
    shutil.copytree(store, folder / "store")
    sample = {
        "first_tokens": first_tokens,
        "tokens": WIDE_TOKENS,
        "other_sizes": gains_of(store, first_tokens),
    }
    expected = {
        "capacity": CAPACITY,
        "lapsed": lapsed,
        "lasting": lasting,
        "report": report,
        "sample": sample,
    }
    save_json(folder / "expected.json", expected)
