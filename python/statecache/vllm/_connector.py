"""vLLM's connector interface, passed on to the scheduler's half or to a worker's."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import base

import statecache

from .._options import Options
from ._groups import groups_of, refuse
from ._messages import EndedSaves, Orders, RankManifest
from ._scheduler import Scheduler
from ._worker import Worker

_MAX_RANKS = 64


class StatecacheConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Loads and saves run on threads of their own, so the hooks that vLLM calls in each layer do nothing."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        transfer = vllm_config.kv_transfer_config
        self._options = Options.parse(transfer.kv_connector_extra_config)
        self._groups = groups_of(vllm_config, kv_cache_config)
        if vllm_config.parallel_config.world_size > _MAX_RANKS:
            refuse(f"more than {_MAX_RANKS} ranks")
        # vLLM's default would fail a request for a fault in the cache. Its scheduler reads this next.
        transfer.kv_load_failure_policy = "recompute"
        self._scheduler: Scheduler
        self._worker: Worker

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for half in (getattr(self, "_scheduler", None), getattr(self, "_worker", None)):
            if half is not None:
                half.close()

    # In the scheduler's process.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._scheduler = Scheduler(self._vllm_config, self._groups, self._options, gpu_block_pool)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Mapping[tuple[int, int], RankManifest]) -> None:
        texts = [text for rank in sorted(metadata) if (text := metadata[rank].json) is not None]
        if len(texts) == len(metadata):
            self._scheduler.set_manifests([*map(statecache.Manifest, texts)])

    def on_new_request(self, request: Any) -> None:
        self._scheduler.arrived(request)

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
        # vLLM asks only when it has no request to run. If that is a pause, it needs every page back next.
        self._scheduler.drop_kept_pages()
        return self._scheduler.is_saving

    def has_pending_block_frees(self) -> bool:
        return self._scheduler.is_saving

    def reset_cache(self) -> bool:
        return True  # the scheduler's Watch has seen the call, and knows whether it is part of a pause

    # In each worker's.

    def register_kv_caches(self, kv_caches: Mapping[str, Any]) -> None:
        # It gives all its connectors one handshake, and hides their failure policy from the scheduler.
        if get_kv_transfer_group() is not self:
            refuse("running inside MultiConnector")
        self._worker = Worker(
            self._vllm_config, self._kv_cache_config, self._groups, self._options, kv_caches
        )

    def get_handshake_metadata(self) -> RankManifest:
        return RankManifest(self._worker.manifest.to_json() if self._worker.knows_weights else None)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata().loads)

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata().saves)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.ended_loads()
        failed = {request_id for request_id, is_valid in ended.items() if not is_valid}
        return base.KVConnectorTransferResults(finished_recving=set(ended), failed_recving=failed)

    def build_connector_worker_meta(self) -> EndedSaves | None:
        ranks = self._worker.ended_saves()
        return EndedSaves(ranks) if ranks else None
