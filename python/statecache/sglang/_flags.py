"""How SGLang is told to load the back end."""

from collections.abc import Mapping
from typing import Any

from .._errors import InvalidArgumentError
from .._options import ServerOptions

LOADING = {
    "backend_name": "statecache",
    "module_path": "statecache.sglang",
    "class_name": "StatecacheStorage",
    "interface_v1": 1,  # without it SGLang copies every page
    "hicache_storage_pass_prefix_keys": True,  # without it a page's parent isn't known
}
_SGLANG_KEYS = (
    *LOADING,
    "file_storage_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "tp_lcm_size",
)


def options_of(
    extra_config: Mapping[str, Any], section: str = "--hicache-storage-backend-extra-config"
) -> ServerOptions:
    if not extra_config.get("interface_v1"):
        raise InvalidArgumentError(
            f'{section} lacks "interface_v1": 1; python -m statecache.sglang prints the right flags'
        )
    own = {key: value for key, value in extra_config.items() if key not in _SGLANG_KEYS}
    return ServerOptions.parse(own, section)
