"""SGLang's storage interface. Each host pool has a manifest of its own, and each page is a keyed block."""

import collections
import time
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolName, PoolTransferResult
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.utils import get_storage_hash_str
from sglang.srt.runtime_context import get_disagg

import statecache

from .._blocks import BlockStore
from .._engines import caller_of_class, refuse, with_replica_name
from .._guard import Guard, log
from .._kv_hints import Hints, Wish
from .._notes import Notes
from .._terms import Terms, user_salt_of
from ._events import Events, format_of_events, notes_of
from ._flags import options_of
from ._identity import identity_of
from ._outcomes import Outcomes
from ._pages import Pages, pages_of
from ._policies import leading, limits_the_hit, restorable_pages
from ._pools import PoolStore
from ._salts import Salts
from ._watch import Watch

_KV = str(PoolName.KV)
_MAX_OPEN_WISHES = 256


def _check(config: Any, scheduler: Any, has_events: bool) -> None:
    if get_disagg().disaggregation_decode_enable_offload_kvcache:
        refuse("--disaggregation-decode-enable-offload-kvcache")
    if hasattr(scheduler, "_request_dispatcher"):
        refuse(
            "being attached to an engine that runs", "its weights may have changed; pass the flags at launch"
        )
    if config.unified_suffixes is not None or config.unified_pool_plans is not None:
        refuse("--hicache-storage-key-scheme unified")
    if config.dcp_size > 1 or config.kv_sharded_store:
        refuse("decode context parallelism, or a sharded KV cache")
    if has_events and (config.pp_size > 1 or config.attn_cp_size > 1):
        refuse('"events" with pipeline or context parallelism')


def _flags(count: int, total: int) -> list[bool]:
    return [index < count for index in range(total)]


class StatecacheStorage(HiCacheStorage):
    """SGLang calls the `batch_` methods on threads of their own, so only those wait for the daemon."""

    rank_keyed_mha_drafts = True

    def __init__(self, storage_config: Any, _unused: Any = None) -> None:
        self._config = config = storage_config
        self._scheduler = scheduler = caller_of_class(Scheduler)
        options = options_of(config.extra_config)
        _check(config, scheduler, options.events)
        identity = identity_of(scheduler, options.weights)
        self._identity = identity.fields
        self._options = with_replica_name(options, "sglang", identity.run)
        self._client = self._options.client()
        self._guard = Guard()
        self._watch = Watch(scheduler, identity.run, self._note_request, self._announce_again)
        self._salts = Salts()
        # Every rank has the same requests.
        self._is_counted = config.tp_rank == config.pp_rank == config.attn_cp_rank == 0
        self._outcomes = (
            Outcomes(scheduler, self._report) if scheduler is not None and self._is_counted else None
        )
        # A decode engine's pages come from prefill engines, and it isn't certain what computed those.
        self._may_write = get_disagg().disaggregation_mode != "decode"
        self._pools: dict[str, PoolStore] = {}
        self._hints = Hints(self._client)
        self._wishes: collections.deque[tuple[Wish, frozenset[str]]] = collections.deque(
            maxlen=_MAX_OPEN_WISHES
        )
        self._events: Events | None = None
        self.publishes_kv_events = options.events
        self.kv_event_shard = config.tp_rank
        self.kv_event_shard_count = 1 if config.is_rank_replicated else config.tp_size

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.register_mem_host_pool_v2(mem_pool_host, _KV)

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: Any) -> None:
        name = str(host_pool_name)
        if self._identity is None or name in self._pools:
            return
        # SGLang ends the model's name with the dtype that it means, where a pool may have bytes.
        dtype = self._config.model_name.rpartition("dtype_")[2]
        pages = pages_of(host_pool, getattr(torch, dtype) if dtype.startswith("float8") else None)
        # With EAGLE, an event has a pair of ids for each token.
        notes = Notes(pages.tokens, 3 * pages.slots) if self.publishes_kv_events and name == _KV else None
        manifest = self._manifest_of(self._identity, name, host_pool, pages, dtype, notes)
        self._pools[name] = PoolStore(pages, BlockStore(self._client, manifest, self._guard), notes)
        address = self._client.address
        log.info(
            "statecache: using the daemon at %r for %s, with the manifest %s", address, name, manifest.id[:12]
        )
        if notes is not None and self.kv_event_shard < self.kv_event_shard_count:
            self._events = Events(self._client, manifest, lambda: self._watch.epoch == "")

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return leading(self._probe(_KV, keys))

    def batch_exists_v2(self, keys: list[str], pool_transfers: Any = None, extra_info: Any = None) -> Any:
        keys = keys[: self.batch_exists(keys)]
        hits, common = {_KV: len(keys)} if keys else {}, set(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            if not common:
                break
            if lengths := restorable_pages(transfer, self._probe(transfer.name, keys)):
                hits[transfer.name] = lengths[-1]
            if limits_the_hit(transfer):
                common.intersection_update(lengths)
        return PoolTransferResult(max(common, default=0), hits, sorted(common))

    def batch_get_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._read(_KV, keys, host_indices)

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = collections.defaultdict(list)
        for each in transfers:
            results[each.name] += self._read(each.name, each.keys or [], each.host_indices)
        return dict(results)

    def batch_set_v1(self, keys: list[str], host_indices: Any, extra_info: Any = None) -> list[bool]:
        return self._write(_KV, keys, host_indices, extra_info, is_chain=True)

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = collections.defaultdict(list)
        for each in transfers:
            # A window or a recurrent state doesn't need the ones before it, which may be evicted first.
            is_chain = each.hit_policy == PoolHitPolicy.ALL_PAGES and each.name != PoolName.MAMBA
            results[each.name] += self._write(
                each.name, each.keys or [], each.host_indices, extra_info, is_chain=is_chain
            )
        return dict(results)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def _refuse_copies(self, *arguments: Any, **keywords: Any) -> None:
        raise NotImplementedError("statecache moves pages only through the v1 and v2 calls")

    get = set = batch_get = batch_set = _refuse_copies

    def pending_kv_events(self) -> int:
        return int(self._events is not None and self._events.has_any())

    def take_kv_events(self) -> list[Any]:
        return [] if self._events is None else self._events.take()

    def clear(self) -> None:
        """It only hides the state, since other replicas use it too. `statecache clear` deletes it."""
        self._watch.start_afresh()

    def close(self) -> None:
        self._wishes.clear()
        self._pools = {}
        if self._events is not None:
            self._events.close()

    def _manifest_of(
        self, identity: dict[str, Any], name: str, pool: Any, pages: Pages, dtype: str, notes: Notes | None
    ) -> statecache.Manifest:
        config = self._config
        # These are the pools that SGLang has every rank write, even where the ranks' attention is the same.
        is_draft = name in (PoolName.DRAFT, PoolName.DRAFT_SWA) and isinstance(pool, MHATokenToKVPoolHost)
        is_shared = config.is_rank_replicated and name != PoolName.MAMBA and not is_draft
        topology = {
            "tensor": {"size": 1, "rank": 0}
            if is_shared
            else {"size": config.tp_size, "rank": config.tp_rank},
            "pipeline": {"size": config.pp_size, "rank": config.pp_rank},
            "context": {"size": config.attn_cp_size, "rank": config.attn_cp_rank},
        }
        layout = [
            type(pool).__name__,
            pool.layout,
            getattr(pool, "dtype", None),
            getattr(pool, "storage_format_tag", None),
            pages.slots,
        ]
        extra = {
            "cache_dtype": dtype,
            "layers": f"{getattr(pool, 'start_layer', None)} to {getattr(pool, 'end_layer', None)}",
            "layout": " ".join(map(str, layout)),
            "pool": name,
        }
        if notes is not None:
            extra["events"] = format_of_events()
        tensors = pages.tensors()
        return statecache.Manifest(
            {
                "version": 1,
                "label": f"{config.model_name.rpartition('-dtype_')[0][-150:]} on SGLang ({name})",
                "identity": identity | {"topology": topology, "extra": identity["extra"] | extra},
                "block_tokens": pages.tokens,
                "storage": dict(self._options.storage or {}) if tensors[0]["dtype"] != "u8" else {},
                "tensors": tensors if notes is None else [*tensors, notes.tensor()],
            }
        )

    def _own_keys(self, name: str, keys: Sequence[str]) -> tuple[PoolStore | None, list[str]]:
        """No pool while it isn't certain what computes the state."""
        epoch = self._watch.epoch
        return None if epoch is None else self._pools.get(str(name)), [f"{epoch}{key}" for key in keys]

    def _probe(self, name: str, keys: Sequence[str]) -> list[bool]:
        pool, own = self._own_keys(name, keys)
        counts_losses = self._is_counted and name == _KV  # other pools cover the same tokens
        return [False] * len(keys) if pool is None else pool.probe(own, counts_losses=counts_losses)

    def _read(self, name: str, keys: Sequence[str], slots: Any) -> list[bool]:
        pool, own = self._own_keys(name, keys)
        began = time.monotonic()
        filled = 0 if pool is None else pool.read(own, slots)
        if self._outcomes is not None:
            self._outcomes.note_read(time.monotonic() - began)
        return _flags(filled, len(keys))

    def _write(
        self, name: str, keys: Sequence[str], slots: Any, extra_info: Any, *, is_chain: bool
    ) -> list[bool]:
        before = ((extra_info and extra_info.prefix_keys) or [])[-1:]
        pool, own = self._own_keys(name, [*before, *keys])
        if pool is None or not self._may_write:
            # SGLang would log a failure for every page.
            return [True] * len(keys)
        parents = ["", *own][len(before) :] if is_chain else [""] * len(keys)
        own = own[len(before) :]
        terms = Terms(user_salt=user_salt_of(self._salts.of_pages(keys)))
        # Under a later epoch the keys differ, and so no note is found.
        written = pool.write(own, slots, parents, notes_of(extra_info), terms)
        for wish, wanted in self._wishes.copy():
            if wish.is_open and (retained := [key for key in own[:written] if key in wanted]):
                self._hints.retain_blocks(wish, pool.manifest, retained)
        return _flags(written, len(keys))

    def _report(self, outcome: statecache.Outcome) -> None:
        if (pool := self._pools.get(_KV)) is not None:
            self._client.report(pool.manifest, outcome)

    def _note_request(self, request: Any) -> None:
        self._salts.note_request(request, self._scheduler.tree_cache.tree_core)
        self._follow_hints(request)

    def _follow_hints(self, request: Any) -> None:
        """SGLang passes hints only with lookups, and makes none for a prompt that it mostly has."""
        scope = (
            request._user_cache_salt,
            self._config.tp_rank,
            self._config.pp_rank,
            self._config.attn_cp_rank,
        )
        if not self._pools or (wish := self._hints.take(request.kv_hints, request.session_id, scope)) is None:
            return
        cache = self._scheduler.tree_cache
        prompt = RadixKey(
            request.cache_key_token_ids(request.origin_input_ids),
            extra_key=request.extra_key,
            is_bigram=cache.tree_core.is_eagle,
            cache_salt=request.cache_salt,
            media_identity=request.media_prefix_identity.slice(0, len(request.origin_input_ids)),
        ).page_aligned(cache.page_size)
        keys = get_storage_hash_str(prompt, page_size=cache.page_size) if len(prompt) else []
        for name in self._pools:
            pool, own = self._own_keys(name, keys)
            if pool is None:
                return
            if wish.prefetches:
                self._hints.prefetch_blocks(pool.manifest, own)
            self._hints.retain_blocks(wish, pool.manifest, own)
        if wish.is_open:
            self._wishes.append((wish, frozenset(own)))

    def _announce_again(self) -> None:
        """A flush tells the routers to forget all that the engine has announced."""
        if self._events is not None:
            self._events.repeat()
