"""Follows what an engine computes its state from: its weights, and each request's adapter.

SGLang tells a back end about neither, so this stands in front of a few of the scheduler's methods. Every rank
gets the same calls, and so comes to the same answers.
"""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any

from sglang.srt import runtime_context as context
from sglang.srt.distributed.communication_op import control_request_all_gather_object

from .._checksum import bytes_of
from .._digests import digest_of
from .._engines import intercept
from .._guard import Guard, log
from .._model_config import settings_of
from ._identity import checkpoint_of, draft_runners_of, started_ns

_UPDATES = re.compile("UpdateWeights?From|(Begin|End|Plugin)WeightUpdate")
_READING_CHECKS = ("snapshot", "compare", "checksum", "raw_checksum")
# An adapter's digest starts with the first. A request that brings that along gets the second in its place.
_ADAPTER_MARK, _FOREIGN_MARK = "\x1esc", "\x1dsc"


def _may_write_weights(request: Any) -> bool:
    kind = type(request).__name__
    if kind == "CheckWeightsReqInput":
        return request.action not in _READING_CHECKS
    if kind == "ReleaseMemoryOccupationReqInput":
        features = context.get_exec().features
        loses_memory = features.enable_memory_saver and not features.enable_weights_cpu_backup
        return bool(loses_memory) and "weights" in (request.tags or ["weights"])
    return _UPDATES.match(kind) is not None


def _digest_of_adapter(adapter: Any) -> str:
    """Of what SGLang has loaded, which may have come as tensors, or from files that have changed."""
    if not hasattr(adapter, "statecache_digest"):
        groups = [layer.weights for layer in adapter.layers]
        tensors = [
            (number, name, tensor.dtype, tensor.shape, hashlib.sha256(bytes_of(tensor).numpy()).hexdigest())
            for number, group in enumerate(
                [*groups, adapter.embedding_layers, adapter.added_tokens_embeddings]
            )
            for name, tensor in sorted(group.items())
        ]
        adapter.statecache_digest = digest_of(
            [tensors, adapter.scaling, settings_of(adapter.config.hf_config)]
        )
    digest: str = adapter.statecache_digest
    return digest


class Watch:
    """Made while SGLang builds its scheduler, whose thread it serves. Any thread may read `epoch`."""

    def __init__(
        self, scheduler: Any, run: str, on_request: Callable[[Any], None], on_flush: Callable[[], None]
    ) -> None:
        """`run` tells this engine from every other. Without a scheduler there are no calls to follow."""
        # Empty while the engine has its first weights. None if nothing may be stored or restored.
        self.epoch: str | None = ""
        self._scheduler = scheduler
        self._run = run
        self._on_request = on_request
        self._on_flush = on_flush
        self._guard = Guard()
        self._origin: str | None = ""  # of the weights
        self._is_mixed = False  # SGLang's own cache may have pages of other weights
        self._clears = 0
        self._may_have_clones = False
        self._has_reloaded = False
        if scheduler is not None:
            self._runner = scheduler.tp_worker.model_runner
            self._first = checkpoint_of(self._runner)
            self._first_commit = self._first.commit()
            self._started_ns = started_ns()
            intercept(scheduler, "_process_input_request", self._around_input)
            intercept(scheduler, "_record_kv_event_lora_name", self._around_adapter_name)
            intercept(scheduler, "_add_request_to_queue", self._around_queueing)
            intercept(scheduler, "flush_cache", self._around_flush)
            intercept(scheduler, "record_weight_version_change", self._around_new_version)

    def start_afresh(self) -> None:
        """From now on the engine shares state with no other, whatever its weights are."""
        self._clears += 1
        self._set(None if self._may_have_clones else f"{self._run}-{self._clears}-", self._is_mixed)

    def _set(self, origin: str | None, is_mixed: bool) -> None:
        self._origin, self._is_mixed = origin, is_mixed
        self.epoch = None if is_mixed else origin

    def _around_input(self, process: Any, request: Any) -> Any:
        # Every process that is restored from a checkpoint has this one's name for its run.
        self._may_have_clones |= type(request).__name__ == "CheckpointReqInput"
        if not _may_write_weights(request):
            return process(request)
        self._set(None, True)
        self._has_reloaded = False
        result = process(request)
        if self._have_all_reloaded(request):
            self._set("", self._is_mixed)
        else:
            self._guard.warn_once(
                "the weights may have changed since the engine started, so nothing is stored or restored "
                "until it loads its first files again, or its HiCache storage is cleared"
            )
        return result

    def _around_new_version(self, record: Any, *arguments: Any, **keywords: Any) -> Any:
        """SGLang calls it only after an update that succeeded."""
        self._has_reloaded = True
        return record(*arguments, **keywords)

    def _have_all_reloaded(self, request: Any) -> bool:
        """Whether every rank has read its first files again, as after it has released its memory."""
        # Pipeline stages load one after another, and so can't ask each other.
        if type(request).__name__ != "UpdateWeightFromDiskReqInput" or context.get_parallel().pp_size > 1:
            return False
        first = self._first
        # Both caches must agree, since a reload looks only in the default one.
        commits = {first.commit(), dataclasses.replace(first, download_dir=None).commit()}
        has_first_weights = (
            self._has_reloaded
            and request.model_path == first.name
            and request.load_format in (None, first.load_format)
            and first.holds_weights
            and not draft_runners_of(self._scheduler)  # they would be given the same files
            and commits == {self._first_commit} - {None}
            and first.is_unchanged_since(self._started_ns)
        )
        return all(control_request_all_gather_object(has_first_weights))

    def _around_flush(self, flush: Any, *arguments: Any, **keywords: Any) -> bool:
        is_empty: bool = flush(*arguments, **keywords)
        if is_empty:
            self._set(self._origin, False)
            self._on_flush()
        return is_empty

    def _around_adapter_name(self, record: Any, request: Any, name: str | None) -> Any:
        """SGLang keys an adapter's pages by an id, which is random or stands for a name and a path. That
        would lose their hits at a restart, or keep them for other files, so its content takes over."""
        # Otherwise a request without the adapter could store its state under the adapter's keys.
        request.extra_key = request.extra_key and request.extra_key.replace(_ADAPTER_MARK, _FOREIGN_MARK)
        if request.lora_id is not None:
            manager = self._runner.lora_manager
            adapter, known = manager.loras.get(request.lora_id), manager.lora_refs.get(request.lora_id)
            content = self._run if adapter is None else _digest_of_adapter(adapter)
            digest = digest_of([content, known.lora_name if known else request.lora_id])
            own = _ADAPTER_MARK + digest[len(_ADAPTER_MARK) - len(request.lora_id) :]
            request.extra_key = request.extra_key.replace(request.lora_id, own)
        return record(request, name)

    def _around_queueing(self, add: Any, request: Any, is_retracted: bool = False) -> Any:
        try:
            if not is_retracted:
                self._on_request(request)
        except Exception:
            log.exception("statecache: a request's kv_hints or its salt weren't noted")
        return add(request, is_retracted)
