"""Knows media by their content. vLLM knows one by the UUID that its client gave, if there is one."""

import secrets
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from vllm.multimodal.hasher import MultiModalHasher

_MIN_REMEMBERED = 65536


@dataclass(frozen=True)
class _Known:
    variant: str  # all that the encoder's output depends on
    digest: str | None
    data: weakref.ref[Any] | None


class Media:
    """For one thread."""

    def __init__(self, config: Any) -> None:
        media, lora = config.model_config.multimodal_config, config.lora_config
        # With that cache, the scheduler gets an item's address in place of its values.
        self.sees_content = media is None or media.mm_processor_cache_type != "shm"
        self._adapts_encoder = lora is not None and lora.enable_tower_connector_lora
        # Both forget the least recently used, and vLLM's cache holds fewer media than it has pages.
        self._limit = max(_MIN_REMEMBERED, config.cache_config.num_gpu_blocks or 0)
        self._first_named: OrderedDict[str, _Known] = OrderedDict()
        # So that no client can name its own media after a replacement.
        self._secret = secrets.token_hex(16)

    def identify(self, feature: Any, adapter_token: str) -> str | None:
        """The digest of its content, if that is at hand. If vLLM's own caches may have something else under
        its identifier, it gets another one."""
        first = self._first_named.get(feature.identifier)
        data = feature.data
        if data is None:
            digest = None
        elif first is not None and first.data is not None and first.data() is data:
            digest = first.digest
        else:
            digest = MultiModalHasher.hash_kwargs(
                "sha256", modality=feature.modality, data=data.get_data(), mask=feature.mm_position.is_embed
            )
        variant = (digest or secrets.token_hex(16)) + (adapter_token if self._adapts_encoder else "")
        if first is not None and first.variant != variant and digest is not None:
            self._first_named.move_to_end(feature.identifier)
            feature.identifier = self._secret + variant
            return digest
        known = _Known(variant, digest, None if data is None else weakref.ref(data))
        self._first_named[feature.identifier] = known
        self._first_named.move_to_end(feature.identifier)
        if len(self._first_named) > self._limit:
            self._first_named.popitem(last=False)
        return digest
