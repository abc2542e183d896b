"""Compiles each variant of the kernels for one architecture, such as 90. It needs no GPU."""

import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from statecache.gpu import _kernels
from statecache.gpu._layout import GROUPS_IN_TILE, KERNEL_OPTIONS, target_of
from statecache.gpu._placement import DTYPES

TYPES = {"buffer": "i64", "segments_at": "i64", "count": "i32", "tables": "*i64", "first_tensor": "i32"}

variants = [
    (_kernels.decode, dict(each)) for each in sorted({tuple(target_of(dtype).items()) for dtype in DTYPES})
]
variants += [(_kernels.gather, {"BYTES": size, "GROUPS": GROUPS_IN_TILE}) for size in (1, 2, 4, 8)]
for kernel, constants in variants:
    source = ASTSource(kernel, {name: TYPES.get(name, "constexpr") for name in kernel.arg_names}, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32), options=KERNEL_OPTIONS)
    assert compiled.asm["cubin"]
    assert not re.search(r"\bfma\.|\.ftz\b", compiled.asm["ptx"]), "it would round otherwise than the CPU"
    print("compiled", kernel.__name__, constants)
