"""Publishes what the daemon holds as vLLM's own KV events, under its hashes and with its block size.

vLLM asks a connector for events only after a step. So that an idle engine announces too, these go straight to
its publisher, whose queue any thread may use.
"""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVEventBatch
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import hash_block_tokens, maybe_convert_block_hash
from vllm.v1.core.sched.interface import SchedulerInterface
from vllm.v1.engine.core import EngineCore

import statecache

from .._announcer import Announcer, Block, Description
from .._engines import caller_of_class, intercept, refuse
from .._notes import Notes, unpack
from ._releases import cache_group

_MEDIUM = "STORAGE"
# A chunk's hashes, its parent's, its token ids, and its adapter's name.
_Note = tuple[list[bytes], bytes | None, list[int], str | None]


class _Hashes(list[bytes]):
    """A list that can be referred to weakly."""


class Events:
    """Made while vLLM builds its scheduler. It announces one cache group, with full attention."""

    def __init__(self, config: Any, is_restoring: Callable[[], bool]) -> None:
        if not (config.kv_events_config and config.kv_events_config.enable_kv_cache_events):
            refuse('"events" without a publisher', "set enable_kv_cache_events in --kv-events-config")
        if config.num_prefill_lookahead_tokens or getattr(config, "num_hash_lookahead_tokens", 0):
            refuse('"events" with a draft model, whose block hashes cover the tokens after a block')
        self._engine = caller_of_class(EngineCore)
        self._scheduler = caller_of_class(SchedulerInterface)
        groups = [*map(cache_group, self._scheduler.kv_cache_config.kv_cache_groups)]
        self.group = next((index for index, group in enumerate(groups) if group.kind == "full"), 0)
        self._page_tokens = groups[self.group].page_tokens
        self._is_restoring = is_restoring
        self._is_attached = False
        self._announcer: Announcer | None = None

    def start(self, client: statecache.Client, manifests: Sequence[statecache.Manifest]) -> None:
        self._announcer = Announcer(client, manifests, self)

    def close(self) -> None:
        if self._announcer is not None:
            self._announcer.close()

    def is_restoring(self) -> bool:
        # The engine seeds its hashes last, after it has made its scheduler and publisher.
        if not self._is_attached and getattr(self._engine, "request_block_hasher", None):
            intercept(self._scheduler.kv_event_publisher, "publish", self._around_publish)
            self._is_attached = True
        return self._is_attached and self._is_restoring()

    def describe(self, change: statecache.Change, parent: Block | None) -> Description | None:
        raise NotImplementedError

    def removed(self, hashes: list[bytes]) -> Any:
        return BlockRemoved([*map(maybe_convert_block_hash, hashes)], _MEDIUM, group_idx=self.group)

    def publish(self, events: list[Any]) -> None:
        self._scheduler.kv_event_publisher.publish(KVEventBatch(ts=time.time(), events=events))

    def _around_publish(self, publish: Callable[[Any], None], batch: Any) -> None:
        publish(batch)
        if self._announcer is not None and any(type(event) is AllBlocksCleared for event in batch.events):
            self._announcer.repeat()

    def _description(
        self, hashes: list[bytes], parent: bytes | None, token_ids: Any, lora_name: str | None = None
    ) -> Description:
        def stored(first: int, end: int) -> Any:
            before = hashes[first - 1] if first else parent
            return BlockStored(
                block_hashes=[*map(maybe_convert_block_hash, hashes[first:end])],
                parent_block_hash=before and maybe_convert_block_hash(before),
                token_ids=[*map(int, token_ids[first * self._page_tokens : end * self._page_tokens])],
                block_size=self._page_tokens,
                lora_id=None,
                medium=_MEDIUM,
                lora_name=lora_name,
                group_idx=self.group,
            )

        return Description(hashes, stored)


class PromptEvents(Events):
    """For the connector, whose feed has token ids. It hashes them as vLLM does."""

    def __init__(self, config: Any, is_restoring: Callable[[], bool]) -> None:
        super().__init__(config, is_restoring)
        self._hash = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        # The manifests of an engine's ranks hold the same tokens, which are then hashed once.
        self._known: weakref.WeakValueDictionary[object, _Hashes] = weakref.WeakValueDictionary()

    def describe(self, change: statecache.Change, parent: Block | None) -> Description | None:
        before: Any = None
        if change.begin_token > 0:
            pages = 0 if parent is None else (change.begin_token - parent.begin_token) // self._page_tokens
            if parent is None or not 0 < pages <= len(parent.hashes):
                return None
            before = parent.hashes[pages - 1]
        # A mark stands for media, which vLLM's hash knows by a name that the store doesn't have.
        length = min((mark.position for mark in change.marks), default=change.end_token) - change.begin_token
        token_ids = change.token_ids[:length]
        if len(token_ids) < self._page_tokens:
            return None
        key = (before, self._hash(token_ids.tobytes()))
        if (hashes := self._known.get(key)) is None:
            hashes = self._known[key] = self._hashes_of(before, token_ids.tolist())
        return self._description(hashes, before, token_ids)

    def _hashes_of(self, last: bytes | None, token_ids: list[int]) -> _Hashes:
        hashes, step = _Hashes(), self._scheduler.hash_block_size
        for end in range(step, len(token_ids) + 1, step):
            last = hash_block_tokens(self._hash, last, token_ids[end - step : end], None)
            if end % self._page_tokens == 0:
                hashes.append(last)
        return hashes


class ChunkEvents(Events):
    """For the tier, whose keyed blocks carry their hashes and token ids in notes."""

    def identity(self, config: Any) -> str:
        """Engines that seed their hashes differently have none in common."""
        return f"{config.cache_config.prefix_caching_hash_algo} {os.environ.get('PYTHONHASHSEED')}"

    def notes(self, rows: int, chunk_tokens: int) -> Notes:
        return Notes(rows, chunk_tokens, chunk_tokens // self._page_tokens)

    def note_of(self, request: Any, begin: int, end: int) -> _Note:
        def hash_at(position: int) -> bytes:
            return bytes(request.block_hashes[position // self._scheduler.hash_block_size - 1])

        return (
            [*map(hash_at, range(begin + self._page_tokens, end + 1, self._page_tokens))],
            hash_at(begin) if begin else None,
            [*map(int, request.all_token_ids[begin:end])],
            request.lora_request and request.lora_request.lora_name,
        )

    def describe(self, change: statecache.Change, parent: Block | None) -> Description | None:
        note: _Note | None = unpack(change.note, _Note)
        return note and self._description(*note)
