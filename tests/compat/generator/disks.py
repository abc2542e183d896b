"""Writes a store on several disks, which has lost its first home and has state in a memory tier."""

import shutil
import tempfile
from pathlib import Path

from disks_daemon import daemon_on
from models import prompt
from record import save_json
from writer import Writer


def write_spread(writer, disks, first):
    """Prompts of one file each, until every disk has two. Returns their reads by the disk's name."""
    reads = {disk.name: [] for disk in disks}
    for given in (prompt(8, first + 10 * number) for number in range(64)):
        before = {disk: set(disk.glob("blocks/*/*")) for disk in disks}
        writer.put("plain", given)
        (disk,) = [disk for disk in disks if set(disk.glob("blocks/*/*")) != before[disk]]
        reads[disk.name].append(writer.read("plain", given, 8))
        if min(map(len, reads.values())) >= 2:
            return reads
    raise AssertionError("a disk gets no files")


def write_disks(folder, scratch):
    disks = lost, home, other = [scratch / name for name in ("lost", "home", "other")]
    with daemon_on(disks) as daemon:
        reads = write_spread(Writer(daemon), disks, 1000)
    assert (lost / "index/CURRENT").exists()

    # It isn't mounted from now on. Its label still names it as the home, in an earlier epoch.
    shutil.move(lost, folder / "lost")
    lost.mkdir()
    with daemon_on(disks) as daemon:
        writer = Writer(daemon)
        for name, more in write_spread(writer, [home, other], 2000).items():
            reads[name] += more
        reads["lost"] = [writer.read("plain", read["prompt"], 0) for read in reads["lost"]]
        daemon.admin.pin(reads["other"][0]["prefix_id"])

    with tempfile.TemporaryDirectory(dir="/dev/shm") as parent:
        memory = {"memory_capacity": "8MiB", "memory_dir": parent, "memory_save_time": "0s"}
        with daemon_on(disks, **memory) as daemon:
            writer = Writer(daemon)
            # Its first block is on a disk, so that one hit reads from both tiers.
            longer = prompt(20, reads["other"][0]["prompt"]["tokens"][0][0])
            writer.put("plain", longer, sync=False)
            reads["memory"] = [writer.read("plain", longer, 20)]
        (tier,) = Path(parent).iterdir()
        assert any(tier.glob("blocks/*/*"))
        shutil.copytree(tier, folder / "memory" / tier.name)
    assert (home / "index/CURRENT").exists()
    for disk in (home, other):
        shutil.copytree(disk, folder / disk.name)
    save_json(folder / "reads.json", reads)
