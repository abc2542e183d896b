"""vLLM's connector interface, passed on to the scheduler's half or to a worker's."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.v1.worker.worker_base import WorkerBase

from .._engines import caller_of_class, log_as_vllm_does, with_replica_name
from ._groups import groups_of
from ._identity import identity_of
from ._messages import Orders, Report
from ._metrics import Metrics, Stats
from ._options import EngineOptions
from ._pools import layers_of
from ._releases import announce_steps_early
from ._scheduler import Scheduler
from ._worker import Worker


class StatecacheConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Loads and saves run on threads of their own, so the hooks that vLLM calls in each layer do nothing."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_as_vllm_does()
        transfer = vllm_config.kv_transfer_config
        options = EngineOptions.parse(transfer.kv_connector_extra_config)
        self._options = with_replica_name(options, "vllm", transfer.engine_id)
        self._groups = groups_of(vllm_config, kv_cache_config)
        outer = caller_of_class(MultiConnector)
        self._is_alone = outer is None
        # vLLM's default would fail a request for a fault in the cache. Its scheduler reads this next.
        (outer or self)._kv_transfer_config.kv_load_failure_policy = "recompute"
        self._scheduler: Scheduler
        self._worker: Worker

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in (getattr(self, "_scheduler", None), getattr(self, "_worker", None)):
            if half is not None:
                half.close()

    def get_kv_connector_stats(self) -> Stats | None:
        return self._scheduler.take_stats() if self.role == base.KVConnectorRole.SCHEDULER else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler's process.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler = Scheduler(
            self._vllm_config, self._groups, self._options, kv_cache_manager, is_alone=self._is_alone
        )

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], Any]) -> None:
        """It is another connector's. vLLM's default refuses it if there are pipeline stages."""

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrived(request)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.allocated(request, blocks, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.note_output(connector_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Sequence[list[int]]) -> tuple[bool, None]:
        self._scheduler.finished(request, block_ids)
        return False, None

    def has_pending_push_work(self) -> bool:
        return self._scheduler.is_transferring

    def reset_cache(self) -> bool:
        return True  # the scheduler's Watch has seen the call, and knows whether it is part of a pause

    # In each worker's.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        config, vllm_worker = self._vllm_config, caller_of_class(WorkerBase)
        layers = layers_of(config, self._kv_cache_config, self._groups, kv_caches)
        identity = identity_of(config, vllm_worker, self._options.weights)
        self._worker = Worker(config, self._groups, layers, identity, self._options)
        if vllm_worker is not None:
            announce_steps_early(vllm_worker.model_runner, self.handle_preemptions)

    def unregister_kv_caches(self) -> None:
        self._worker.drain()

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        if isinstance(kv_connector_metadata, Orders):
            self._worker.cancel_saves(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.ended_loads()
        failed = {request_id for request_id, is_valid in ended.items() if not is_valid}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.report()


# A MultiConnector finds the class of a connector's figures by this name.
with contextlib.suppress(ValueError):  # it is registered already
    KVConnectorFactory.register_connector("StatecacheConnector", __package__, "StatecacheConnector")
