"""The package's exceptions."""

import enum


class ErrorCode(enum.StrEnum):
    """Why a call failed. A miss is not an error."""

    INVALID_ARGUMENT = enum.auto()
    UNKNOWN_MANIFEST = enum.auto()
    MISSING_PREFIX = enum.auto()
    LEASE_GONE = enum.auto()
    DAMAGED = enum.auto()
    NO_SPACE = enum.auto()
    REFUSED = enum.auto()
    BUSY = enum.auto()
    UNAVAILABLE = enum.auto()
    DEADLINE_EXCEEDED = enum.auto()
    IO = enum.auto()
    PROTOCOL = enum.auto()
    VERSION_MISMATCH = enum.auto()
    INTERNAL = enum.auto()


class Error(Exception):
    """A failed call. The message names the cause, and `code` says what kind it is."""

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        super().__init__(message)
        self.code = code


class InvalidArgumentError(Error, ValueError):
    """The input is wrong, and will be wrong again."""

    def __init__(self, message: str) -> None:
        super().__init__(message, ErrorCode.INVALID_ARGUMENT)


class CaptureErrorKind(enum.StrEnum):
    """What a `CaptureError` found."""

    # In the order of the C++ enumeration.
    INVALID_REQUEST = enum.auto()
    INVALID_PREDICTION = enum.auto()
    OVERFLOW = enum.auto()
    RANK_MISMATCH = enum.auto()
    EXTENT_MISMATCH = enum.auto()


class CaptureError(InvalidArgumentError):
    """A shape that doesn't fit its `CaptureRequestShape`. `axis` is the one at fault, if there is one."""

    kind: CaptureErrorKind
    axis: int | None


def error_of(code: str, message: str) -> Error:
    if code == ErrorCode.INVALID_ARGUMENT:
        return InvalidArgumentError(message)
    # A newer daemon may have more codes.
    return Error(message, ErrorCode(code) if code in list(ErrorCode) else ErrorCode.INTERNAL)


def capture_error_of(kind: int, message: str, axis: int | None) -> CaptureError:
    error = CaptureError(message)
    error.kind = list(CaptureErrorKind)[kind]
    error.axis = axis
    return error
