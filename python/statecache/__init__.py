"""Keeps what language models computed for prompts, for any process to reuse.

`Daemon` runs a private store on a directory, and a `Client` puts and reads numpy arrays and torch tensors
under a `Manifest`. A `CaptureQueue` does the puts behind an engine. Times are in seconds.
"""

from . import _native
from ._admin import Admin
from ._capture import Capture, CaptureQueue, CaptureStats
from ._capture_shape import CapturePhase, CaptureRequestShape, ObservationAxis, ObservationPoint
from ._client import Admission, Client, KeyedBlock, MissingRows, Put, PutResult
from ._daemon import Daemon
from ._errors import CaptureError, CaptureErrorKind, Error, ErrorCode, InvalidArgumentError
from ._feed import Change, ChangeKind, Feed
from ._hit import Hit, StoredSegment
from ._manifest import (
    Manifest,
    ManifestDifference,
    ManifestIdentity,
    ManifestStorage,
    PayloadSize,
    TensorSpec,
    TopologyPlace,
)
from ._outcome import Outcome
from ._prompt import Match, MediaMark, Prompt, StopReason
from ._values import (
    CacheQuantType,
    DType,
    KvStorage,
    LinearFormats,
    Role,
    ServePrecision,
    StateTensorDimension,
    Transform,
)
from ._views import TensorView

__version__: str = _native.VERSION

__all__ = [
    "Admin",
    "Admission",
    "CacheQuantType",
    "Capture",
    "CaptureError",
    "CaptureErrorKind",
    "CapturePhase",
    "CaptureQueue",
    "CaptureRequestShape",
    "CaptureStats",
    "Change",
    "ChangeKind",
    "Client",
    "DType",
    "Daemon",
    "Error",
    "ErrorCode",
    "Feed",
    "Hit",
    "InvalidArgumentError",
    "KeyedBlock",
    "KvStorage",
    "LinearFormats",
    "Manifest",
    "ManifestDifference",
    "ManifestIdentity",
    "ManifestStorage",
    "Match",
    "MediaMark",
    "MissingRows",
    "ObservationAxis",
    "ObservationPoint",
    "Outcome",
    "PayloadSize",
    "Prompt",
    "Put",
    "PutResult",
    "Role",
    "ServePrecision",
    "StateTensorDimension",
    "StopReason",
    "StoredSegment",
    "TensorSpec",
    "TensorView",
    "TopologyPlace",
    "Transform",
]

# Tracebacks and pickles then name the classes as users do, and the private modules are free to change.
for _name in __all__:
    globals()[_name].__module__ = __name__
