"""Usage: _tether.py PARENT_PID PROGRAM [ARGUMENT...]

Becomes the program, which the kernel then kills when the thread that started this one ends. It is a script
because code between fork and exec isn't safe in a process with threads.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, *command = sys.argv[1:]
    # SIGKILL also ends a daemon that hangs, and the store is made to survive it.
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)) != 0:
        sys.exit(f"can't tie the daemon to its parent: {os.strerror(ctypes.get_errno())}")
    if os.getppid() != int(parent):
        sys.exit("the daemon's parent has ended")
    try:
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"can't run {command[0]!r}: {error.strerror}")


if __name__ == "__main__":
    main()
