"""Finds the memory of numpy arrays and torch tensors. torch is used only if the caller has imported it."""

import sys
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import _checks
from ._errors import InvalidArgumentError

# numpy and torch agree on these names.
_DTYPES = {
    "float64": "f64",
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "int32": "i32",
    "uint32": "u32",
    "int64": "i64",
    "uint8": "u8",
}


class Array(Protocol):
    """A numpy array or a torch tensor."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Memory(NamedTuple):
    """Where an array's elements lie on the host. `owner` keeps them there."""

    owner: object
    address: int
    dtype: str
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements


def is_torch(array: object) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_on_device(array: Any) -> bool:
    return is_torch(array) and not array.is_cpu


def bad_tensor(name: str, problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"tensor {name!r}: {problem}")


def check_array(name: str, array: Any, *, is_written: bool) -> None:
    if isinstance(array, np.ndarray):
        if is_written and not array.flags.writeable:
            raise bad_tensor(name, "it is read-only, expected an array that can be filled")
    elif not is_torch(array):
        raise bad_tensor(name, f"it is a {type(array).__name__}, expected a numpy array or a torch tensor")
    elif array.layout != sys.modules["torch"].strided or array.is_nested or array.is_meta:
        raise bad_tensor(name, "it is sparse, nested or without data, expected a dense tensor")
    elif is_written and array.requires_grad:
        raise bad_tensor(name, "it requires grad, expected a tensor that can be filled; pass its detach()")
    elif is_written and array.is_neg():
        raise bad_tensor(name, "it is a negated view, expected a tensor that can be filled")


def memory_of(name: str, array: Any) -> Memory:
    """Takes an array on the host that passed `check_array`. A single value has the shape (1,)."""
    if isinstance(array, np.ndarray):
        size = array.itemsize
        dtype = _dtype(name, array.dtype.name if array.dtype.isnative else array.dtype.str)
        if any(
            stride % size and extent > 1 for stride, extent in zip(array.strides, array.shape, strict=True)
        ):
            raise bad_tensor(name, f"its strides are {array.strides}, expected multiples of {size} bytes")
        address = array.__array_interface__["data"][0]
        strides = tuple(stride // size for stride in array.strides)
    else:
        dtype = _dtype(name, str(array.dtype).removeprefix("torch."))
        array = array.resolve_neg()
        try:
            size, address, strides = array.element_size(), array.data_ptr(), array.stride()
        except RuntimeError as error:
            raise bad_tensor(name, f"it has no memory of its own: {error}") from None
    return Memory(array, address, dtype, size, tuple(array.shape) or (1,), strides or (1,))


def _dtype(name: str, dtype: str) -> str:
    if dtype not in _DTYPES:
        raise bad_tensor(name, f"its dtype is {dtype}, expected one of {', '.join(_DTYPES)}")
    return _DTYPES[dtype]


def integers(name: str, values: Any, *, max_rank: int) -> np.ndarray[Any, np.dtype[np.uint32]]:
    """Copies a list or an array of integers that fit in 32 bits."""
    expected = f"a list or an array of integers from 0 to {_checks.MAX_UINT32}"
    try:
        array = np.asarray(values.cpu() if is_torch(values) else values)
    except (TypeError, ValueError, RuntimeError):
        raise _checks.invalid(name, values, expected + ", in rows of one length") from None
    if array.ndim > max_rank:
        raise InvalidArgumentError(
            f"{name} has the shape {array.shape}, expected a rank of at most {max_rank}"
        )
    if array.ndim == 0 or (array.size > 0 and array.dtype.kind not in "iu"):
        raise _checks.invalid(name, values, expected)
    for value in (array.min(), array.max()) if array.size > 0 else ():
        _checks.count(f"one of {name}", int(value), _checks.MAX_UINT32)
    return array.astype(np.uint32)
