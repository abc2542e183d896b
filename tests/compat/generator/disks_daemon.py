"""Starts a daemon on several disks, for the generator and for the tests."""

import statecache as sc


def daemon_on(disks, kind=sc.Daemon, **settings):
    """A Daemon has no keyword for further disks, which take a flag each."""
    daemon = kind(disks[0], capacity="1GiB", **settings)
    daemon._flags += [f"--data-dir={disk}" for disk in disks[1:]]
    return daemon
