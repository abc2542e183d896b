"""An engine's pages as keyed blocks. Every call blocks, and a fault in one is a miss."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from ._client import Client, KeyedBlock
from ._errors import Error, ErrorCode
from ._guard import Guard
from ._manifest import Manifest
from ._terms import Terms
from ._views import Tensors

_MAX_KEYS_IN_CALL = 1024
_MAX_BYTES_IN_CALL = 512 << 20  # what one timeout covers; a read's threads idle between calls


class BlockStore:
    """One manifest's blocks. Threads may share it. Its user reports each request's outcome."""

    def __init__(self, client: Client, manifest: Manifest, guard: Guard) -> None:
        self.manifest = manifest
        self._client = client
        self._guard = guard
        block_bytes = manifest.size(manifest.block_tokens).raw_bytes
        self._batch = min(max(_MAX_BYTES_IN_CALL // block_bytes, 1), _MAX_KEYS_IN_CALL)

    def probe(self, keys: Sequence[str], *, counts_losses: bool) -> list[bool]:
        """Whether each is stored. A request's tokens must be counted in only one probe."""
        tokens = self._guard.attempt_or_log(
            lambda: self._client.probe_blocks(self.manifest, keys, counts_losses=counts_losses)
        )
        return [count > 0 for count in tokens or [0] * len(keys)]

    def read(self, keys: Sequence[str], buffers_of: Callable[[int], Tensors], threads: int = 1) -> int:
        """How many of the first blocks were filled. Nothing writes to a buffer once this returns."""
        filled = 0

        def fill() -> None:
            nonlocal filled
            for start in range(0, len(keys), self._batch):
                hits = self._client.get_blocks(
                    self.manifest, keys[start : start + self._batch], is_reported=True
                )
                try:
                    found = takewhile(lambda hit: hit.tokens > 0, hits)
                    reads = [(hit, buffers_of(index)) for index, hit in enumerate(found, start)]
                    try:
                        self._client.read_blocks(reads, threads=threads)
                        filled += len(reads)
                    except Error as error:
                        if error.code != ErrorCode.DAMAGED:
                            raise
                        # The blocks before the damaged one are still a hit.
                        for hit, buffers in reads:
                            hit.read(buffers)
                            filled += 1
                    if len(reads) < len(hits):
                        return
                finally:
                    for hit in hits:
                        hit.release()

        self._guard.attempt_or_log(fill)
        return filled

    def write(self, count: int, block_of: Callable[[int], KeyedBlock | None], terms: Terms) -> int:
        """How many of the first blocks are stored. It stops at None, which stands for state with NaN."""
        stored = 0

        def put() -> None:
            nonlocal stored
            while stored < count:
                wanted = range(stored, min(stored + self._batch, count))
                blocks = [block for block in takewhile(bool, map(block_of, wanted)) if block is not None]
                self._client.put_blocks(
                    self.manifest, blocks, time_to_live=terms.time_to_live, user_salt=terms.user_salt
                )
                stored += len(blocks)
                if len(blocks) < len(wanted):
                    self._guard.warn_once("this engine computed state with NaN, which isn't stored")
                    return

        self._guard.attempt_or_log(put)
        return stored
