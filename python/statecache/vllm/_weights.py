"""Which weights a worker has: the files that they came from, and whether they have changed in memory.

All of it runs in a worker's process, on the thread that runs the model.
"""

import secrets
from pathlib import Path
from typing import Any

import torch
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import weight_checksum

from .._checksum import checksum
from .._digests import digest_of, digest_of_files
from .._guard import log
from ._engine import intercept
from ._files import changed_since, directory_of, is_local, started_ns, weight_files
from ._groups import refuse

_FILE_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "mistral", "pt", "gguf", "bitsandbytes")
_ADVICE = 'name the weights with "weights" in kv_connector_extra_config'


def _source_of(model_config: Any) -> tuple[str, str | None]:
    return model_config.model_weights or model_config.model, model_config.revision


def _files_of(config: Any, name: str, revision: str | None) -> tuple[Path, list[Path]]:
    place = directory_of(name, revision, config.load_config.download_dir)
    return place, weight_files(place, config.load_config.load_format)


def _replaced(name: str, files: list[Path], since_ns: int) -> Path | None:
    # vLLM settles on one commit of a hub's repository before it loads, and a commit never changes.
    return changed_since(files, since_ns) if is_local(name) else None


def digest_of_weights(config: Any, model_config: Any) -> str | None:
    """Of the files that vLLM loaded. None, with a warning, if they may not be the ones there now."""
    if (load_format := config.load_config.load_format) not in _FILE_LOADERS:
        refuse(f"--load-format {load_format} by itself", _ADVICE)
    name, revision = _source_of(model_config)
    try:
        place, files = _files_of(config, name, revision)
        if not files:
            raise FileNotFoundError(f"{str(place)!r} has none")
        digest = digest_of_files(files, place.parent if place.is_file() else place)
        replaced = _replaced(name, files, started_ns(config))
    except (OSError, ValueError) as error:
        refuse(f"weights whose files can't be read ({error})", _ADVICE)
    if replaced is None:
        return digest
    log.warning(
        "statecache: nothing is stored or restored, because %r changed while the engine started, "
        "and it isn't certain which weights vLLM read; start it again, or %s",
        str(replaced),
        _ADVICE,
    )
    return None


def _models(worker: Any) -> list[torch.nn.Module]:
    return [model for model in (worker.get_model(), worker.get_draft_model()) if model is not None]


class Loads:
    """Follows the calls that load weights into a running model. Some kernels keep weights in a form of their
    own, which no checksum reaches."""

    count = 0  # in this process, for a scheduler that shares it

    def __init__(self, worker: Any) -> None:
        self.origin = ""  # empty while the weights are those of the start
        self._config = worker.vllm_config
        self._started_ns = started_ns(self._config)
        self._first_source = _source_of(self._config.model_config)
        for module in {module for model in _models(worker) for module in model.modules()}:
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
        name, revision = self._first_source
        try:
            return (
                _source_of(self._config.model_config) == self._first_source
                and _replaced(name, _files_of(self._config, name, revision)[1], self._started_ns) is None
            )
        except (OSError, ValueError):
            return False


def fingerprint(worker: Any) -> str:
    """Changes when the model's weights, modules or hooks do. It is comparable only within one process."""
    try:
        models, runner = _models(worker), worker.model_runner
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
