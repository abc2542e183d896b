"""What a keyed block says of itself to a feed's readers: here, the engine's event that announces it."""

import math
from typing import Any

import msgspec
import numpy as np

NOTE = "statecache.note"

_LENGTH_BYTES = 4
# Upper bounds on what msgpack takes.
_TOKEN_BYTES, _HASH_BYTES, _OTHER_BYTES = 5, 36, 512


class Notes:
    """The notes of a manifest's blocks, which all have one size."""

    def __init__(self, rows: int, token_ids: int, hashes: int = 1) -> None:
        room = _LENGTH_BYTES + token_ids * _TOKEN_BYTES + (hashes + 1) * _HASH_BYTES + _OTHER_BYTES
        self._shape = (rows, math.ceil(room / rows))

    def tensor(self) -> dict[str, Any]:
        return {"name": NOTE, "role": "rows", "dtype": "u8", "shape": ["prefix_tokens", self._shape[1]]}

    def pack(self, content: object) -> np.ndarray[Any, Any]:
        """A note says nothing if its content is None, or doesn't fit."""
        note = np.zeros(self._shape, np.uint8)
        packed = b"" if content is None else msgspec.msgpack.encode(content)
        packed = len(packed).to_bytes(_LENGTH_BYTES, "little") + packed
        if len(packed) <= note.size:
            note.reshape(-1)[: len(packed)] = np.frombuffer(packed, np.uint8)
        return note


def unpack(note: bytes, kind: Any) -> Any:
    """None unless it holds such a value. Any writer in the namespace may have made it."""
    length = int.from_bytes(note[:_LENGTH_BYTES], "little")
    try:
        return msgspec.msgpack.decode(note[_LENGTH_BYTES : _LENGTH_BYTES + length], type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
