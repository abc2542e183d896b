"""Checks the kernels on this machine's GPU, and prints the rates of a restore. It needs 2 GiB there."""

import argparse
import platform
import sys

import torch

from ._check import check_kernels
from ._rates import Shape, report
from ._transfers import Transfers


def main() -> int:
    """Gives 0 if the kernels are right, 1 if they can't be used, and 2 without that GPU."""
    parser = argparse.ArgumentParser("python -m statecache.gpu", description=__doc__)
    parser.add_argument("--device", type=int, default=0, metavar="N", help="the GPU's number; 0 by default")
    number = parser.parse_args().device
    if not 0 <= number < torch.cuda.device_count():
        print(
            f"there is no GPU {number}: torch {torch.__version__} finds {torch.cuda.device_count()}",
            file=sys.stderr,
        )
        return 2
    torch.cuda.set_device(number)
    device = torch.device("cuda", number)
    print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}, Linux {platform.release()}")
    kernels = check_kernels(device)
    if isinstance(kernels, str):
        print(f"The kernels can't be used, so the CPU decodes: {kernels}")
    else:
        print("The kernels give the same bits as the CPU.")
    report(Transfers(device, use_kernels=not isinstance(kernels, str)), Shape())
    return 1 if isinstance(kernels, str) else 0


if __name__ == "__main__":
    sys.exit(main())
