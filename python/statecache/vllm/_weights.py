"""Which weights a worker has: the files that they came from, and whether they have changed in memory.

All of it runs in a worker's process, on the thread that runs the model.
"""

import secrets
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import weight_checksum

from .._checksum import checksum
from .._digests import digest_of
from .._engines import intercept
from .._guard import log
from .._model_files import Checkpoint


def started_ns(config: Any) -> int:
    """When vLLM made its config, which is before it read any weights."""
    return int(config.instance_id.partition("_")[0])  # Ray's data-parallel ranks add a suffix


def _checkpoint_of(config: Any, model_config: Any) -> Checkpoint:
    name, loading = model_config.model_weights or model_config.model, config.load_config
    return Checkpoint(name, model_config.revision, loading.download_dir, loading.load_format)


def digest_of_weights(config: Any, model_config: Any) -> str | None:
    """None, with a warning, if it isn't certain which files vLLM read."""
    advice = 'name the weights with "weights" in kv_connector_extra_config'
    return _checkpoint_of(config, model_config).digest(started_ns(config), advice)


def models_of(worker: Any) -> list[torch.nn.Module]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


class Loads:
    """Follows the calls that load weights into a running model. Some kernels keep weights in a form of their
    own, which no checksum reaches."""

    count = 0  # in this process, for a scheduler that shares it

    def __init__(self, worker: Any) -> None:
        self.origin = ""  # empty while the weights are those of the start
        self._config = worker.vllm_config
        self._started_ns = started_ns(self._config)
        self._first = _checkpoint_of(self._config, self._config.model_config)
        for module in {module for model in models_of(worker) for module in model.modules()}:
            if hasattr(module, "load_weights"):
                intercept(module, "load_weights", self._load)
        runner = worker.model_runner
        intercept(runner, "reload_weights", self._reload)
        if self._config.lora_config is not None:
            intercept(runner.lora_manager, "_load_adapter", self._load_adapter)

    def _load_adapter(self, load: Any, lora: Any) -> Any:
        # Trainers pass an adapter's weights in a request of their own class, whatever its path says.
        return load(lora) if type(lora) is LoRARequest else self._load(load, lora)

    def _load(self, load: Any, *arguments: Any, **keywords: Any) -> Any:
        self.origin = secrets.token_hex(16)
        Loads.count += 1
        return load(*arguments, **keywords)

    def _reload(self, reload: Any, weights_iterator: Any = None, *arguments: Any, **keywords: Any) -> None:
        self._load(reload, weights_iterator, *arguments, **keywords)
        # This is how an engine gets its weights back after a sleep of level 2.
        if weights_iterator is None and self._reads_first_files():
            self.origin = ""

    def _reads_first_files(self) -> bool:
        now = _checkpoint_of(self._config, self._config.model_config)
        return now == self._first and now.is_unchanged_since(self._started_ns)


def fingerprint(worker: Any) -> str:
    """Changes when the model's weights, modules or hooks do. It is comparable only within one process."""
    try:
        models, runner = models_of(worker), worker.model_runner
        if not hasattr(runner, "statecache_loads"):
            runner.statecache_loads = Loads(worker)
        moves_experts = worker.vllm_config.parallel_config.enable_eplb  # between ranks, as it balances load
        weights = {
            f"{number}.{name}": tensor
            for number, model in enumerate(models)
            for name, tensor in weight_checksum._weights(model)
            if tensor.numel() and not tensor.is_meta and not (moves_experts and ".experts." in name)
        }
        code = [
            (
                name,
                id(type(each)),
                id(vars(each).get("forward")),
                *each._forward_pre_hooks,
                *each._forward_hooks,
            )
            for model in models
            for name, each in model.named_modules()
        ]
        return digest_of([runner.statecache_loads.origin, checksum(weights), code])
    except Exception:
        log.exception("statecache: the weights can't be checked, so they count as changed")
        return secrets.token_hex(16)
